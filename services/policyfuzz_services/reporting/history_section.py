"""The results that a campaign has stored beside those which its report opens with."""

from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.metrics.store.evidence import Evidence
from policyfuzz_services.reporting import envelope_text, estimate_text, gate_text
from policyfuzz_services.reporting.page import Block, Section
from policyfuzz_services.reporting.phrases import percent
from policyfuzz_services.reporting.tables import Cell, Table


def history_section(evidence: Evidence) -> Section:
    blocks: list[Block | None] = [estimates_table(evidence)]
    if evidence.later_envelopes:
        latest = evidence.later_envelopes[-1]
        sentences = ["An envelope was measured after the sign-off.", *envelope_text.summary(latest)]
        blocks += [" ".join(sentences), envelope_text.limits_table(latest)]
    return Section("Other results", blocks).prefixed("other-")


def estimates_table(evidence: Evidence) -> Table | None:
    """Returns a row for each estimate, if there is more than one."""
    if len(evidence.estimates) < 2:
        return None
    rows: list[list[Cell]] = [
        [
            f"{number}{' (the verdict rests on it)' if found is evidence.estimate else ''}",
            found.episodes or found.tests,
            estimate_text.brief_rate_text(found),
            _gate(found),
        ]
        for number, found in enumerate(evidence.estimates, 1)
    ]
    note = "Oldest first. Estimates with one seed share their first cases."
    return Table("estimates", "All estimates", ["Estimate", "Tests", "Rate", "Gate"], rows, note)


def later_failure(evidence: Evidence) -> list[str]:
    """Returns a sentence if an estimate has failed its gate since a sign-off that did not."""
    failed = [found for found in evidence.later_estimates if found.gate == "fail"]
    if not failed or (evidence.verdict or evidence.estimate or failed[-1]).gate == "fail":
        return []
    return [f"An estimate has been made since. {gate_text.of_estimate(failed[-1])}"]


def _gate(found: Estimate) -> str:
    return f"{found.gate} at {percent(found.at_most)}" if found.at_most else "none"
