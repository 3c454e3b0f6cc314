"""The exit statuses of commands, and the gate that a command line asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from policyfuzz_services.domain.gates import CrashGate, Gate, apply_waivers, decide_gate
from policyfuzz_services.domain.notices.notice import Notice, WithNotices
from policyfuzz_services.domain.summary import Summary

SUCCESS, GATE_FAILED, WRONG_INPUT, BROKEN, INTERRUPTED = 0, 1, 2, 3, 130

GatedResult = TypeVar("GatedResult", bound=WithNotices)


@dataclass(frozen=True)
class GateFlags:
    """The flags `--fail-on-crash`, `--fail-on-avoidable-crash` and `--accept` of one command."""

    fail_on: CrashGate | None = None
    accept: Sequence[str] = ()

    def add_waivers(self, notices: list[Notice]) -> list[Notice]:
        """Returns the notices with the codes of `--accept` waived too."""
        already_waived = (notice.code for notice in notices if notice.accepted)
        return apply_waivers(notices, [*already_waived, *self.accept])

    def decide_anew(self, result: GatedResult, evidence: Gate | None) -> GatedResult:
        """Returns a result with its `gate` and `passed` decided again, if `--accept` was given."""
        if not (self.accept and evidence):
            return result
        notices = self.add_waivers(result.notices)
        gate = decide_gate(evidence, notices)
        return result.replace(notices=notices, gate=gate, passed=gate == "pass")

    def apply_to(self, summary: Summary) -> Summary:
        """Returns a campaign's summary with the notices and waivers that these flags imply."""
        summary = summary.with_gate_severities() if self.fail_on else summary
        return summary.replace(notices=self.add_waivers(summary.notices))

    def decide(self, summary: Summary) -> Gate | None:
        """Returns a campaign's gate, or None if the flags ask for no gate."""
        return self.apply_to(summary).gate(self.fail_on) if self.fail_on else None


NO_GATE = GateFlags()


def gate_exit_status(gate: Gate | None) -> int:
    """Returns 0 for a pass or for no gate, and 1 for a failed or inconclusive gate."""
    return SUCCESS if gate in (None, "pass") else GATE_FAILED


def campaign_exit_status(summary: Summary, flags: GateFlags = NO_GATE) -> int:
    """Returns the exit status of a campaign that has stopped. A fault outranks the gate."""
    if summary.status == "failed":
        return WRONG_INPUT if summary.reason == "setup" else BROKEN
    if summary.status == "interrupted":
        return INTERRUPTED if summary.reason == "cancelled" else BROKEN
    if summary.errors:
        return BROKEN
    return gate_exit_status(flags.decide(summary))
