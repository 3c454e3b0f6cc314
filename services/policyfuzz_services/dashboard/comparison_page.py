"""Two campaigns side by side, and the paired test of their agents."""

from collections.abc import Callable

import flask
from flask.typing import ResponseReturnValue

from policyfuzz_services.dashboard.site import CampaignView, current_site
from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.jobs.envelope import report as envelope_text
from policyfuzz_services.jobs.estimate import report as estimate_text
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.reporting import subject_text
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Table, format_cell
from policyfuzz_services.robot.suite.record import suite_notice

pages = flask.Blueprint("comparison", __name__)

_UNMEASURED = "not measured"


@pages.get("/compare")
def comparison_page() -> str:
    """Renders the campaigns `a` and `b` side by side, or only the form that chooses them."""
    chosen = {side: flask.request.args.get(side, "") for side in "ab"}
    pair, section, notices = [], None, []
    if all(chosen.values()):
        pair = list(map(CampaignView, chosen.values()))
        section = _side_by_side_section(*pair)
        notices = [*pair[0].damage, *pair[1].damage, *_comparison_notices(*pair)]
    return flask.render_template(
        "comparison.html",
        names=[entry.id for entry in current_site().queries.listing() if entry.summary],
        chosen=chosen,
        pair=pair,
        section=section,
        notices=notices,
    )


@pages.post("/compare")
def start_paired_test() -> ResponseReturnValue:
    """Starts a regression job that tests the agent of campaign `b` against that of `a`."""
    site = current_site()
    old, new = (CampaignView(flask.request.args[side]) for side in "ab")
    agent = new.manifest.spec.agent
    site.campaigns.upload(new.read_file(f"policies/{agent.policy}.safetensors"))
    # It is to run as it did in its own campaign, and to take nothing from the old agent.
    stated = ["wrappers", "stochastic", "frame_stack", "statistics"]
    parameters = {"campaign": old.name, "agent": agent, "stated": stated}
    job = site.jobs.submit(JobSpec.model_validate({"regress": parameters}))
    return flask.redirect(flask.url_for("job.job_page", name=job.id), 303)


def _side_by_side_section(first: CampaignView, second: CampaignView) -> Section:
    """Returns the tables of two campaigns' totals, verdicts and limits, with a column for each."""

    def table(
        title: str, column_of: Callable[[CampaignView], dict[str, str]], note: str = ""
    ) -> Table | None:
        """Returns the table with both campaigns' values by their row titles, if it has rows."""
        left, right = column_of(first), column_of(second)
        rows = [
            [key, left.get(key, _UNMEASURED), right.get(key, _UNMEASURED)] for key in left | right
        ]
        columns = ["", first.name, second.name]
        return Table(f"both-{title.lower()}", title, columns, rows, note) if rows else None

    envelope = first.evidence.envelope or second.evidence.envelope
    note = envelope_text.limits_table(envelope).note if envelope else ""
    tables = [
        table("Totals", _totals_column),
        table("Verdicts", _verdicts_column),
        table("Tolerated", _limits_column, note),
    ]
    return Section("Side by side", tables)


def _totals_column(campaign: CampaignView) -> dict[str, str]:
    """Returns a campaign's agent, failure rate and counts as text, by their row titles."""
    spec, summary = campaign.manifest.spec, campaign.overview.summary
    first, estimate = campaign.overview.first_crash, campaign.evidence.estimate
    suite = suite_notice(campaign.manifest)
    return {
        "Agent": f"{subject_text.agent_name(spec.agent)} ({spec.agent.policy[:8]})",
        "Environment": subject_text.environment_name(spec.env),
        **({"Suite": suite.text} if suite else {}),
        "Failure rate": estimate_text.rate_text(estimate) if estimate else _UNMEASURED,
        "Search": f"{summary.strategy}, {summary.status}",
        "Tests": format_number(summary.tests),
        "Crashes": format_number(summary.crashes),
        "Distinct crashes": format_number(summary.distinct_crashes),
        "First crash after": "none found" if first is None else format_count(first + 1, "test"),
    }


def _verdicts_column(campaign: CampaignView) -> dict[str, str]:
    """Returns a campaign's verdict on the crash rule and on each requirement, by their names."""
    rows = campaign.verdicts.table().rows
    return {format_cell(row[0]): f"{row[1]} (in the search {row[3]})" for row in rows}


def _limits_column(campaign: CampaignView) -> dict[str, str]:
    """Returns how much of each coordinate a campaign's agent tolerates, if that was measured."""
    envelope = campaign.evidence.envelope
    rows = envelope_text.limits_table(envelope).rows if envelope else []
    return {format_cell(row[0]): format_cell(row[2]) for row in rows}


def _comparison_notices(first: CampaignView, second: CampaignView) -> list[Notice]:
    """Returns the notices that say how two campaigns differ, and what their counts cannot show."""
    a, b = first.manifest.spec, second.manifest.spec
    envelopes = (first.evidence.envelope, second.evidence.envelope)
    differs = {
        "environment": a.env != b.env,
        "environment seeds": (a.env_seed, a.vary_env_seed) != (b.env_seed, b.vary_env_seed),
        "strategy": (a.strategy, a.settings) != (b.strategy, b.settings),
        "number of tests": first.overview.summary.tests != second.overview.summary.tests,
        "validator": [p.policy for p in a.policies[1:]] != [p.policy for p in b.policies[1:]],
        "rate that the envelopes tolerate": len({e.tolerate for e in envelopes if e}) > 1,
    }
    sentences = []
    if differences := [name for name, is_different in differs.items() if is_different]:
        sentences.append(f"The campaigns differ in the {join_words(differences)}.")
    sentences.append(
        "Counts of crashes rate a search, and do not say which agent is safer. Failure rates and "
        "the paired test do."
    )
    return [WEAK_COMPARISON(text=text) for text in sentences]
