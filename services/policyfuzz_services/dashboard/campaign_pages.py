"""A campaign's tabs, the table of its tests, and the actions that its page offers."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

import cachetools
import flask
from flask.typing import ResponseReturnValue
from werkzeug.utils import secure_filename

from policyfuzz_services.dashboard.case_page import TestRow
from policyfuzz_services.dashboard.plots import has_margins, margin_title
from policyfuzz_services.dashboard.site import CampaignView, current_site
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.failures import UNBOUNDED, margin_name
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Query, QueryPage
from policyfuzz_services.domain.text import NO_VALUE
from policyfuzz_services.jobs.envelope.models import ENVELOPES
from policyfuzz_services.jobs.envelope.report import envelope_section
from policyfuzz_services.jobs.estimate.models import ESTIMATES
from policyfuzz_services.jobs.estimate.report import (
    estimate_gate_sentence,
    estimate_motion,
    estimate_section,
)
from policyfuzz_services.jobs.options import Parameter, list_parameters
from policyfuzz_services.jobs.registry import JOBS, JobSpec
from policyfuzz_services.jobs.report import findings
from policyfuzz_services.jobs.report.evidence import estimates_table
from policyfuzz_services.jobs.triage.models import TRIAGES
from policyfuzz_services.jobs.triage.report import modes_section, with_replay_commands
from policyfuzz_services.metrics.store.job_results import TRIAGE
from policyfuzz_services.reporting import canvas, subject_text
from policyfuzz_services.reporting.motion.report import motion_section
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import format_number

pages = flask.Blueprint("campaign", __name__)

RESULT_TABS = {
    "triage": "campaign.modes_tab",
    "envelope": "campaign.envelope_tab",
    "estimate": "campaign.rate_tab",
}
"""The endpoint of the tab that shows each kind of job's result."""
_ROWS_PER_PAGE = 20
_ALL_TESTS = "all"
_OUTCOME_FILTERS = {
    _ALL_TESTS: "All tests",
    "outcome:crash": "Crashes",
    "verdict:valid": "Crashes: valid",
    "verdict:unconfirmed": "Crashes: unconfirmed",
    "outcome:pass": "Passes",
    "outcome:stopped": "Stopped early",
    "outcome:invalid": "Invalid cases",
    "outcome:error": "Errors",
}
_QUERY_ARGUMENTS = ("x", "y", "show", "sort", "order", "column", "low", "high", "after")


@pages.get("/campaign/<path:name>")
def search_tab(name: str) -> str:
    """Renders a campaign's first tab: its finding, its plots and the table of its tests."""
    campaign = CampaignView(name)
    return flask.render_template(
        "search.html",
        campaign=campaign,
        table=_TestsTable(campaign),
        margin_title=margin_title(campaign.overview),
        coordinates=[c.name for c in campaign.info.input_space.coordinates if c.varies],
    )


@pages.get("/modes/<path:name>")
def modes_tab(name: str) -> str:
    """Renders the tab with the failure modes of a campaign's latest triage."""
    campaign = CampaignView(name)
    if not campaign.triage:
        return _render_result_tab(campaign, "triage")
    arguments = current_site().command_arguments(name)
    triage = with_replay_commands(campaign.triage, arguments, campaign.manifest.spec.names_code)

    def make_section() -> Section:
        """Returns the section of failure modes, with their pictures from the store."""
        tests = campaign.overview.summary.tests
        return modes_section(triage, tests, lambda file: campaign.read_file(f"{TRIAGE}/{file}"))

    section = _cached_section(campaign.version, campaign.results_version(TRIAGES), make_section)
    return _render_result_tab(campaign, "triage", section)


@pages.get("/envelope/<path:name>")
def envelope_tab(name: str) -> str:
    """Renders the tab with a campaign's latest envelope."""
    campaign = CampaignView(name)
    if not campaign.evidence.envelopes:
        return _render_result_tab(campaign, "envelope")
    envelope = campaign.evidence.envelopes[-1]
    make_section = canvas.plot_style()(lambda: envelope_section(envelope))
    section = _cached_section(campaign.cache_key, campaign.results_version(ENVELOPES), make_section)
    return _render_result_tab(campaign, "envelope", section, envelope.notices)


@pages.get("/rate/<path:name>")
def rate_tab(name: str) -> str:
    """Renders the tab with the latest estimate of a campaign's failure rate, and earlier ones."""
    campaign = CampaignView(name)
    if not campaign.evidence.estimates:
        return _render_result_tab(campaign, "estimate")
    estimate = campaign.evidence.estimates[-1]
    section = estimate_section(estimate, campaign.manifest.environment.input_space)
    gate = estimate_gate_sentence(estimate) if estimate.gate else None
    along_motion = _cached_section(
        campaign.cache_key,
        campaign.results_version(ESTIMATES),
        lambda: motion_section(estimate_motion(estimate)),
    )
    blocks = [gate, *section.blocks, *along_motion.blocks, estimates_table(campaign.evidence)]
    section = Section(section.title, blocks)
    return _render_result_tab(campaign, "estimate", section, estimate.notices)


@pages.get("/setup/<path:name>")
def setup_tab(name: str) -> str:
    """Renders the tab with a campaign's set-up, and with what it has not tested."""
    campaign = CampaignView(name)
    overview, evidence = campaign.overview, campaign.evidence
    gaps = findings.missing_measurements(overview, evidence.envelope, evidence.estimate)
    gaps = [gap.replace("DIR", current_site().command_arguments(name)) for gap in gaps]
    tables = [*findings.setup_tables([overview]), findings.outcomes_table(overview)]
    sections = [subject_text.untested_section(campaign.manifest, gaps), Section("Details", tables)]
    return flask.render_template("setup.html", campaign=campaign, sections=sections)


@pages.get("/export/<format_name>/<path:name>")
def export_tests(format_name: str, name: str) -> ResponseReturnValue:
    """Sends a campaign's tests, or only its crashes, as a file to save."""
    crashes = "crashes" in flask.request.args
    parts = current_site().queries.export(name, format_name, crashes)
    stem = f"{name.rpartition('/')[2]}-{'crashes' if crashes else 'tests'}"
    return download_response(parts, f"{stem}.{format_name}")


@pages.post("/<any(cancel, resume):action>/<path:name>")
def cancel_or_resume(action: str, name: str) -> ResponseReturnValue:
    """Cancels or resumes a campaign, whatever runs it, and redirects to its page."""
    site = current_site()
    try:
        if action == "cancel":
            site.campaigns.cancel(name)
            site.stop_other_process(name)
        else:
            site.campaigns.resume(name, Resources())
    except NotFoundError:
        # The campaign of a sign-off on a server has the id of its job.
        if name not in (job.id for job in site.jobs.summaries()):
            raise
        (site.jobs.cancel if action == "cancel" else site.jobs.resume)(name)
    return flask.redirect(flask.url_for(".search_tab", name=name), 303)


@pages.post("/start/<any(triage, envelope, estimate, report):kind>/<path:name>")
def start_job(kind: str, name: str) -> ResponseReturnValue:
    """Starts a job on a campaign, and redirects to the page that will show its result."""
    parameters: dict[str, object] = {"folders": [name], "out": "report.html"}
    if kind in RESULT_TABS:
        typed = {field.name: flask.request.form.get(field.name, "") for field in _form_fields(kind)}
        options = {option: text.strip() for option, text in typed.items() if text.strip()}
        parameters = {"campaign": name, "options": options}
    job = current_site().jobs.submit(JobSpec.parse({kind: parameters}, "Invalid option"))
    if kind in RESULT_TABS:
        return flask.redirect(flask.url_for(RESULT_TABS[kind], name=name), 303)
    return flask.redirect(flask.url_for("job.job_page", name=job.id), 303)


def download_response(parts: Iterator[bytes], name: str) -> flask.Response:
    """Returns a response that streams `parts` as a file for the browser to save."""
    # The first part is read now, so that a refusal is a page and not an empty file.
    first = next(parts, b"")
    response = flask.Response(itertools.chain([first], parts), mimetype="application/octet-stream")
    response.headers.set("Content-Disposition", "attachment", filename=secure_filename(name))
    return response


def _form_fields(kind: str) -> list[Parameter]:
    """Returns the options of a job that its tab's form offers: its numbers and its choices."""
    return [
        parameter
        for parameter in list_parameters(JOBS[kind].options)
        if parameter.value_type in (int, float) or get_origin(parameter.value_type) is Literal
    ]


def _render_result_tab(
    campaign: CampaignView,
    kind: str,
    section: Section | None = None,
    notices: Sequence[Notice] = (),
) -> str:
    """Renders the tab of one kind of job: its result, and its progress or a form to start it."""
    return flask.render_template(
        "result.html",
        campaign=campaign,
        kind=kind,
        fields=[(field, get_args(field.value_type)) for field in _form_fields(kind)],
        section=section,
        notices=[*campaign.damage, *notices],
        job=next((job for job in campaign.jobs if job.kind == kind), None),
    )


@cachetools.cached(cachetools.LRUCache(8), lambda *key: key[:2], threading.Lock())
def _cached_section(
    campaign_version: str, results_version: str, make_section: Callable[[], Section]
) -> Section:
    """Makes a section once for each pair of versions, since its pictures are slow to get."""
    return make_section()


class _TestsTable:
    """One page of a campaign's tests, filtered and sorted as the request's address says."""

    def __init__(self, campaign: CampaignView) -> None:
        """Reads the filter, the order and the page from the URL, and queries those tests."""
        self._campaign, info = campaign, campaign.info
        stated = flask.request.args.items()
        self.arguments = {key: text for key, text in stated if text and key in _QUERY_ARGUMENTS}
        breaking = {f"broken:{name}": f"Breaks {name}" for name in info.requirements}
        self.filters = _OUTCOME_FILTERS | breaking
        default_filter = "outcome:crash" if campaign.overview.summary.crashes else _ALL_TESTS
        self.filter = self.arguments.get("show", default_filter)
        self.sort, self.is_descending = self.arguments.get("sort", "id"), "order" in self.arguments
        self.titles = {"id": "Test", "steps": "Steps", "return": "Return"}
        """The title of each column that can be filtered and sorted."""
        if has_margins(campaign.overview):
            self.titles["margin"] = "Margin"
        if info.input_space.is_disturbed:
            self.titles["severity"] = "Severity"
        self.columns = list(self.titles)
        """The columns that are shown: the usual ones, and any other that sorts or filters."""
        self.titles |= {margin_name(name): f"Margin of {name}" for name in info.requirements}
        self.titles |= {f"input_{c.name}": c.name for c in info.input_space.coordinates if c.varies}
        used = (self.sort, self.arguments.get("column"))
        self.columns += [name for name in self.titles if name in used and name not in self.columns]
        # The ids after which each page so far began, so that there is a way back.
        self._page_starts = self.arguments["after"].split(",") if "after" in self.arguments else []
        self.page, self.error = QueryPage(tests=[], total=0, skipped=0), ""
        try:
            self.page = current_site().queries.tests(self._build_query())
        except SetupError as error:
            self.error = str(error)

    def sort_url(self, column: str) -> str:
        """Returns the address that sorts by `column`, or reverses the order if it does already."""
        is_reversed = column == self.sort and not self.is_descending
        return self._url(sort=column, order="down" if is_reversed else None)

    @property
    def previous_url(self) -> str | None:
        """The address of the previous page, or None on the first."""
        if not self._page_starts:
            return None
        return self._url(after=",".join(self._page_starts[:-1]) or None)

    @property
    def next_url(self) -> str | None:
        """The address of the next page, or None on the last."""
        if self.page.next_after is None:
            return None
        return self._url(after=",".join([*self._page_starts, str(self.page.next_after)]))

    def format_cell(self, test: TestRow, column: str) -> str:
        """Returns a test's value in a column as text."""
        if isinstance(value := test[column], str):
            return value
        return NO_VALUE if value is None or abs(value) == UNBOUNDED else format_number(value)

    def _url(self, **changes: str | None) -> str:
        """Returns the address of the table's first page, with some of its arguments changed."""
        arguments: dict[str, Any] = self.arguments | {"after": None} | changes
        name = self._campaign.name
        return flask.url_for("campaign.search_tab", name=name, _anchor="tests", **arguments)

    def _build_query(self) -> Query:
        """Returns the query for the page's tests. Raises `SetupError` for a wrong filter."""
        if self.filter not in self.filters:
            raise SetupError(f"There are no tests to show as {self.filter!r:.80}.")
        query: dict[str, Any] = {
            "campaign": self._campaign.name,
            "sort": self.sort,
            "descending": self.is_descending,
            "after": self._page_starts[-1] if self._page_starts else None,
            "limit": _ROWS_PER_PAGE,
        }
        if self.filter != _ALL_TESTS:
            key, _, value = self.filter.partition(":")
            query[key] = value
        if bounds := {key: self.arguments[key] for key in ("low", "high") if key in self.arguments}:
            query["ranges"] = [{"column": self.arguments.get("column", "id"), **bounds}]
        return Query.parse(query, "The filter")
