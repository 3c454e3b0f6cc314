"""Notices for people, in the same words in the terminal, the report and JUnit."""

from collections.abc import Iterable

from policyfuzz_services.domain.gates import CrashGate, Gate, blocking_notices
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.phrases import join_words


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
        sentence += f" Also unresolved: {join_words(codes[1:])}."
    return sentence


def junit_cases(notices: Iterable[Notice], obstacles: list[Notice]) -> list[JunitCase]:
    """Returns a test case for each notice, which fails if the notice blocks the gate."""
    return [
        JunitCase(
            notice.code,
            "failure" if notice in obstacles else "skipped" if notice.accepted else "passed",
            line(notice),
        )
        for notice in notices
    ]


_OPENINGS = {"pass": "Passed", "fail": "Failed", "inconclusive": "Inconclusive"}


def gate_sentence(evidence: Gate, reason: str, notices: list[Notice]) -> str:
    if in_the_way := blocking_notices(evidence, notices):
        sentence = inconclusive_sentence(in_the_way)
        return sentence if evidence == "pass" else f"{sentence} As it is set up, {reason}."
    sentence = f"{_OPENINGS[evidence]}: {reason}."
    if waivers := list(dict.fromkeys(notice.code for notice in notices if notice.accepted)):
        sentence += f" Waived: {join_words(waivers)}."
    return sentence


def crash_gate_reason(evidence: Gate, fail_on: CrashGate) -> str:
    failure = "failure" if fail_on == "any" else "failure that may be avoidable"
    if evidence == "inconclusive":
        return "the search has not finished, or has not judged its episodes"
    return f"no {failure} was found" if evidence == "pass" else f"a {failure} was found"
