"""A campaign's summary in words, the same for the terminal and the report."""

from policyfuzz_services.domain.failures import RETURN_MARGIN
from policyfuzz_services.domain.gates import CrashGate
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.notice_text import crash_gate_reason, gate_sentence
from policyfuzz_services.reporting.phrases import format_count, format_number


def format_least_margins(summary: Summary, words: CrashWords) -> str:
    """Returns the least margins of the checks that no test broke, such as "slow 0.02, tilt 0.4".

    The least return is left out once a test has crashed, since it does not show what was broken.
    """
    return ", ".join(
        f"{words.margin_label(name)} {format_number(least)}"
        for name, least in summary.least_margins.items()
        if not summary.crashes or (name != RETURN_MARGIN and least > 0)
    )


def format_last_new_kind(summary: Summary) -> str:
    """Returns when the last new kind of failure came, such as "120 tests ago"; empty if unknown."""
    since = summary.tests_since_new_kind
    return "" if since is None else f"{format_count(since, 'test')} ago"


def search_gate_sentence(summary: Summary, fail_on: CrashGate) -> str:
    """Returns the verdict of the gate that fails on a crash, with its reason, as a sentence."""
    evidence = summary.evidence(fail_on)
    return gate_sentence(evidence, crash_gate_reason(evidence, fail_on), summary.notices)
