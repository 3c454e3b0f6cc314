"""A campaign's pages, and what can be done from them."""

import threading
from collections.abc import Callable, Sequence

import cachetools
import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard import downloads
from policyfuzz_services.dashboard.site import site
from policyfuzz_services.dashboard.stored import StoredCampaign
from policyfuzz_services.dashboard.tests_table import TestsTable
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.jobs.envelope.models import ENVELOPES
from policyfuzz_services.jobs.envelope.report import envelope_section
from policyfuzz_services.jobs.estimate.report import estimate_gate_sentence, estimate_section
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.report import findings
from policyfuzz_services.jobs.report.evidence import estimates_table
from policyfuzz_services.jobs.triage import report as triage_text
from policyfuzz_services.jobs.triage.models import TRIAGES
from policyfuzz_services.jobs.triage.report import modes_section
from policyfuzz_services.metrics.store.job_results import TRIAGE
from policyfuzz_services.reporting import canvas, subject_text
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.progress_plots import margin_title
from policyfuzz_services.runtime.files import generate_name

pages = flask.Blueprint("campaign", __name__)

TABS = {"triage": "campaign.modes", "envelope": "campaign.envelope", "estimate": "campaign.rate"}
"""Where each kind of job's result is shown."""


@pages.get("/campaign/<path:name>")
def search(name: str) -> str:
    campaign = StoredCampaign(name)
    return flask.render_template(
        "search.html",
        campaign=campaign,
        table=TestsTable(campaign),
        margin_title=margin_title(campaign.overview),
        coordinates=[c.name for c in campaign.info.input_space.coordinates if c.varies],
    )


@pages.get("/modes/<path:name>")
def modes(name: str) -> str:
    campaign = StoredCampaign(name)
    if not (found := campaign.triage):
        return _result(campaign, "triage")
    triage = triage_text.with_replay_commands(
        found, site().typed(name), campaign.manifest.spec.names_code
    )

    def make() -> Section:
        tests = campaign.overview.summary.tests
        return modes_section(triage, tests, lambda file: campaign.file(f"{TRIAGE}/{file}"))

    section = _cached(campaign.version, campaign.version_of(TRIAGES), make)
    return _result(campaign, "triage", section)


@pages.get("/envelope/<path:name>")
def envelope(name: str) -> str:
    campaign = StoredCampaign(name)
    if not campaign.evidence.envelopes:
        return _result(campaign, "envelope")
    found = campaign.evidence.envelopes[-1]
    make = canvas.plot_style()(lambda: envelope_section(found))
    section = _cached(campaign.tag, campaign.version_of(ENVELOPES), make)
    return _result(campaign, "envelope", section, found.notices)


@pages.get("/rate/<path:name>")
def rate(name: str) -> str:
    campaign = StoredCampaign(name)
    if not campaign.evidence.estimates:
        return _result(campaign, "estimate")
    found = campaign.evidence.estimates[-1]
    section = estimate_section(found)
    gate = estimate_gate_sentence(found) if found.gate else None
    blocks = [gate, *section.blocks, estimates_table(campaign.evidence)]
    return _result(campaign, "estimate", Section(section.title, blocks), found.notices)


@pages.get("/setup/<path:name>")
def setup(name: str) -> str:
    campaign = StoredCampaign(name)
    evidence = campaign.evidence
    gaps = findings.missing_measurements(campaign.overview, evidence.envelope, evidence.estimate)
    gaps = [gap.replace("DIR", site().typed(name)) for gap in gaps]
    tables = [
        *findings.setup_tables([campaign.overview]),
        findings.outcomes_table(campaign.overview),
    ]
    sections = [subject_text.untested_section(campaign.manifest, gaps), Section("Details", tables)]
    return flask.render_template("setup.html", campaign=campaign, sections=sections)


@pages.get("/export/<format_name>/<path:name>")
def export(format_name: str, name: str) -> ResponseReturnValue:
    crashes = "crashes" in flask.request.args
    parts = site().queries.export(name, format_name, crashes)
    stem = f"{name.rpartition('/')[2]}-{'crashes' if crashes else 'tests'}"
    return downloads.attachment(parts, f"{stem}.{format_name}")


@pages.post("/cancel/<path:name>")
def cancel(name: str) -> ResponseReturnValue:
    _as_campaign_or_job(lambda: site().campaigns.cancel(name), lambda: site().jobs.cancel(name))
    return flask.redirect(flask.url_for(".search", name=name), 303)


@pages.post("/resume/<path:name>")
def resume(name: str) -> ResponseReturnValue:
    _as_campaign_or_job(
        lambda: site().campaigns.resume(name, Resources()), lambda: site().jobs.resume(name)
    )
    return flask.redirect(flask.url_for(".search", name=name), 303)


@pages.post("/start/<any(triage, envelope, estimate, report):kind>/<path:name>")
def start(kind: str, name: str) -> ResponseReturnValue:
    work: dict[str, object] = {"folders": [name], "out": "report.html"}
    if kind != "report":
        tests = flask.request.form.get("tests", "").strip()
        work = {"campaign": name, "options": {"tests": tests} if tests else {}}
    spec = JobSpec.parse({kind: work}, "Invalid option")
    job = site().jobs.submit(spec, generate_name(kind, StoredCampaign(name).tag))
    if kind in TABS:
        return flask.redirect(flask.url_for(TABS[kind], name=name), 303)
    return flask.redirect(flask.url_for("job.show", name=job.id), 303)


def _as_campaign_or_job(on_campaign: Callable[[], object], on_job: Callable[[], object]) -> None:
    """A sign-off's campaign has the id of its job."""
    try:
        on_campaign()
    except NotFoundError as error:
        try:
            on_job()
        except SetupError:
            raise error from None


def _result(
    campaign: StoredCampaign,
    kind: str,
    section: Section | None = None,
    notices: Sequence[Notice] = (),
) -> str:
    return flask.render_template(
        "result.html",
        campaign=campaign,
        kind=kind,
        section=section,
        notices=[*campaign.damage, *notices],
        job=next((job for job in campaign.jobs if job.kind == kind), None),
    )


@cachetools.cached(cachetools.LRUCache(8), lambda *key: key[:2], threading.Lock())
def _cached(campaign: str, file: str, make: Callable[[], Section]) -> Section:
    """Pictures take long to draw or fetch. The first two arguments are versions."""
    return make()
