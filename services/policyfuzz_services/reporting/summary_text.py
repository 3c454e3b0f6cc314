"""How far a search has come, in the same words for the terminal and the report."""

from typing import TYPE_CHECKING

from policyfuzz_services.domain.gates import CrashGate
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.reporting.notice_text import crash_gate_reason, gate_sentence
from policyfuzz_services.reporting.phrases import format_count, format_number

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary


def format_least_margins(summary: "Summary") -> str:
    """Lists those that no test broke; a return says nothing of that once a test has crashed."""
    from policyfuzz_services.domain.failures import RETURN_MARGIN

    return ", ".join(
        f"{name} {format_number(least)}"
        for name, least in summary.least_margins.items()
        if (not summary.crashes if name == RETURN_MARGIN else least > 0 or not summary.crashes)
    )


def format_last_new_kind(summary: "Summary") -> str:
    since = summary.tests_since_new_kind
    return "" if since is None else f"{format_count(since, 'test')} ago"


def search_gate_sentence(summary: Summary, fail_on: CrashGate) -> str:
    evidence = summary.evidence(fail_on)
    return gate_sentence(evidence, crash_gate_reason(evidence, fail_on), summary.notices)
