"""Notices and gates as sentences, the same in the terminal, the report and JUnit."""

from collections.abc import Iterable
from typing import Literal

from policyfuzz_services.domain.gates import CrashGate, Gate, blocking_notices
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.phrases import join_words

_OPENINGS = {"pass": "Passed", "fail": "Failed", "inconclusive": "Inconclusive"}


def notice_label(notice: Notice) -> str:
    """Returns the word that introduces a caution: "Waived", "Unresolved" or "Caution"."""
    if notice.accepted:
        return "Waived"
    return "Unresolved" if notice.is_blocking else "Caution"


def format_notice(notice: Notice) -> str:
    """Returns a notice as one line of text, with its label and its code if it is a caution."""
    if not notice.is_caution:
        return notice.text
    return f"{notice_label(notice)}: {notice.text} [{notice.code}]"


def format_notices(notices: Iterable[Notice]) -> list[str]:
    """Returns a line for each notice, with the gravest last, where a terminal's reader looks."""
    return [format_notice(n) for n in sorted(notices, key=lambda n: (n.is_caution, n.is_blocking))]


def inconclusive_sentence(obstacles: list[Notice]) -> str:
    """Returns the verdict of a gate that these notices block, with the step that comes next."""
    first, codes = obstacles[0], list(dict.fromkeys(notice.code for notice in obstacles))
    sentence = f"Inconclusive: {first.text} To waive this, pass --accept {first.code}."
    if len(codes) > 1:
        sentence += f" Also unresolved: {join_words(codes[1:])}."
    return sentence


def junit_cases(notices: Iterable[Notice], obstacles: list[Notice]) -> list[JunitCase]:
    """Returns a test case for each notice, which fails if the notice blocks the gate."""
    cases = []
    for notice in notices:
        if notice in obstacles:
            cases.append(JunitCase(notice.code, "failure", format_notice(notice)))
        else:
            status: Literal["skipped", "passed"] = "skipped" if notice.accepted else "passed"
            cases.append(JunitCase(notice.code, status, format_notice(notice)))
    return cases


def gate_sentence(evidence: Gate, reason: str, notices: list[Notice]) -> str:
    """Returns a gate's verdict as a sentence, from the evidence, its reason and the notices."""
    if obstacles := blocking_notices(evidence, notices):
        sentence = inconclusive_sentence(obstacles)
        return sentence if evidence == "pass" else f"{sentence} As it is set up, {reason}."
    sentence = f"{_OPENINGS[evidence]}: {reason}."
    if waivers := list(dict.fromkeys(notice.code for notice in notices if notice.accepted)):
        sentence += f" Waived: {join_words(waivers)}."
    return sentence


def crash_gate_reason(evidence: Gate, fail_on: CrashGate) -> str:
    """Returns the clause that says why the gate on crashes has this evidence."""
    failure = "failure" if fail_on == "any" else "failure that may be avoidable"
    if evidence == "inconclusive":
        return "the search has not finished, or has not judged its episodes"
    return f"no {failure} was found" if evidence == "pass" else f"a {failure} was found"
