"""How far a search has come, in the same words for the terminal and the report."""

from typing import TYPE_CHECKING

from policyfuzz_services.reporting.phrases import counted, number

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary


def least_margins(summary: "Summary") -> str:
    """Lists those that no test broke; a return says nothing of that once a test has crashed."""
    from policyfuzz_services.domain.margins import OF_RETURN

    return ", ".join(
        f"{name} {number(least)}"
        for name, least in summary.least_margins.items()
        if (not summary.crashes if name == OF_RETURN else least > 0 or not summary.crashes)
    )


def last_new_kind(summary: "Summary") -> str:
    since = summary.tests_since_new_kind
    return "" if since is None else f"{counted(since, 'test')} ago"
