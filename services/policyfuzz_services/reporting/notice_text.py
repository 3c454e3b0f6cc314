"""Notices for people, in the same words in the terminal, the report and JUnit."""

from collections.abc import Iterable

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import listed


def label(notice: Notice) -> str:
    if notice.accepted:
        return "Waived"
    return "Unresolved" if notice.is_blocking else "Caution"


def line(notice: Notice) -> str:
    if not notice.is_caution:
        return notice.text
    return f"{label(notice)}: {notice.text} [{notice.code}]"


def lines(notices: Iterable[Notice]) -> list[str]:
    """Returns a line for each notice, with the gravest last, where a terminal's reader looks."""
    return [line(n) for n in sorted(notices, key=lambda n: (n.is_caution, n.is_blocking))]


def inconclusive_sentence(obstacles: list[Notice]) -> str:
    """Returns the verdict of a gate that these notices block, with the step that comes next."""
    first, codes = obstacles[0], list(dict.fromkeys(notice.code for notice in obstacles))
    sentence = f"Inconclusive: {first.text} To waive this, pass --accept {first.code}."
    if len(codes) > 1:
        sentence += f" Also unresolved: {listed(codes[1:])}."
    return sentence


def junit_entries(notices: Iterable[Notice], obstacles: list[Notice]) -> list[Entry]:
    """Returns a test case for each notice, which fails if the notice blocks the gate."""
    return [
        Entry(
            notice.code,
            "failure" if notice in obstacles else "skipped" if notice.accepted else "passed",
            line(notice),
        )
        for notice in notices
    ]
