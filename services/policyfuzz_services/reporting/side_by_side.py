"""Two campaigns in tables with a column each."""

from collections.abc import Mapping
from dataclasses import dataclass

from policyfuzz_services.domain.notices.campaigns import WEAK_COMPARISON
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.summary import Overview
from policyfuzz_services.jobs.envelope import report as envelope_text
from policyfuzz_services.jobs.estimate import report as estimate_text
from policyfuzz_services.jobs.report.evidence import Evidence, Verdicts
from policyfuzz_services.reporting import subject_text
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import format_count, format_number, join_words
from policyfuzz_services.reporting.tables import Table, format_cell

_UNMEASURED = "not measured"


@dataclass(frozen=True)
class Side:
    overview: Overview
    evidence: Evidence

    def totals(self) -> dict[str, str]:
        spec, summary = self.overview.manifest.spec, self.overview.summary
        first = self.overview.first_crash
        return {
            "Agent": f"{subject_text.agent_name(spec.agent)} ({spec.agent.policy[:8]})",
            "Environment": subject_text.environment_name(spec.env),
            "Failure rate": estimate_text.rate_text(self.evidence.estimate)
            if self.evidence.estimate
            else _UNMEASURED,
            "Search": f"{summary.strategy}, {summary.status}",
            "Tests": format_number(summary.tests),
            "Crashes": format_number(summary.crashes),
            "Distinct crashes": format_number(summary.distinct_crashes),
            "First crash after": "none found" if first is None else format_count(first + 1, "test"),
        }

    def verdicts(self) -> dict[str, str]:
        rows = Verdicts(self.overview, self.evidence).table().rows
        return {format_cell(row[0]): f"{row[1]} (in the search {row[3]})" for row in rows}

    def limits(self) -> dict[str, str]:
        rows = (
            envelope_text.limits_table(self.evidence.envelope).rows
            if self.evidence.envelope
            else []
        )
        return {format_cell(row[0]): format_cell(row[2]) for row in rows}


def section(first: Side, second: Side) -> Section:
    def table(
        name: str, own: Mapping[str, str], other: Mapping[str, str], note: str = ""
    ) -> Table | None:
        rows = [
            [key, own.get(key, _UNMEASURED), other.get(key, _UNMEASURED)]
            for key in {**own, **other}
        ]
        columns = ["", first.overview.summary.id, second.overview.summary.id]
        return Table(f"both-{name.lower()}", name, columns, rows, note) if rows else None

    envelope = first.evidence.envelope or second.evidence.envelope
    note = envelope_text.limits_table(envelope).note if envelope else ""
    return Section(
        "Side by side",
        [
            table("Totals", first.totals(), second.totals()),
            table("Verdicts", first.verdicts(), second.verdicts()),
            table("Tolerated", first.limits(), second.limits(), note),
        ],
    )


def notices(first: Side, second: Side) -> list[Notice]:
    own, other = (side.overview.manifest.spec for side in (first, second))
    differs = {
        "environment": own.env != other.env,
        "environment seeds": (own.env_seed, own.vary_env_seed)
        != (other.env_seed, other.vary_env_seed),
        "strategy": (own.strategy, own.settings) != (other.strategy, other.settings),
        "number of tests": first.overview.summary.tests != second.overview.summary.tests,
        "validator": [p.policy for p in own.policies[1:]] != [p.policy for p in other.policies[1:]],
        "rate that the envelopes tolerate": len(
            {s.evidence.envelope.tolerate for s in (first, second) if s.evidence.envelope}
        )
        > 1,
    }
    found = [name for name, is_different in differs.items() if is_different]
    sentences = [
        *[f"The campaigns differ in the {join_words(found)}."] * bool(found),
        "Counts of crashes rate a search, and do not say which agent is safer. Failure rates and "
        "the paired test do.",
    ]
    return [WEAK_COMPARISON(text=text) for text in sentences]
