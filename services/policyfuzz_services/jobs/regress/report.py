"""A regression gate in words: for the terminal, and in JUnit."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN
from policyfuzz_services.domain.gates import blocking_notices
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.regress import models
from policyfuzz_services.jobs.regress.models import RateChange, Regression
from policyfuzz_services.jobs.regress.notices import TOO_FEW_CASES
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.endings import CrashWords
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_difference,
    format_number,
    format_percentage_points,
    join_words,
)

Change: TypeAlias = Literal[
    "fixed", "still_failing", "newly_failing", "still_passing", "unreproduced", "error"
]

_MAX_LISTED_TESTS = 10


@dataclass(frozen=True)
class RerunTest:
    """How one of the campaign's stored tests came out with the new agent."""

    test: int
    change: Change
    detail: str
    """The test's case, or its error."""


def format_regression(result: Regression) -> list[str]:
    """Returns the lines that the terminal shows of a regression gate."""
    lines = [f"Stored crashes  {result.fixed:,} fixed, {result.still_failing:,} still failing"]
    for mode in result.modes:
        line = f"  mode {mode.mode:<8} {mode.fixed:,} fixed, {mode.still_failing:,} still failing"
        lines.append(f"{line}: {mode.rule}" if mode.rule else line)
    passes = f"{result.still_passing:,} still passing, {result.newly_failing:,} newly failing"
    if tests := result.failing_tests["newly_failing"]:
        more = ", ..." if len(tests) > _MAX_LISTED_TESTS else ""
        passes += f" (tests {', '.join(map(str, tests[:_MAX_LISTED_TESTS]))}{more})"
    return [
        *lines,
        f"Stored passes   {passes}",
        *_fresh_case_lines(result),
        *notice_text.format_notices(result.notices),
        _verdict_sentence(result),
    ]


def regression_suites(
    result: Regression, fresh_errors: list[str], crashes: list[RerunTest], passes: list[RerunTest]
) -> dict[str, list[JunitCase]]:
    """Returns JUnit suites for the gate, the requirements, the notices and the stored tests."""
    message = " ".join([_verdict_sentence(result), *map(str.strip, _fresh_case_lines(result))])
    suites = {"gate": [JunitCase("not worse", "passed" if result.passed else "failure", message)]}
    for number, error in enumerate(fresh_errors, 1):
        suites["gate"].append(JunitCase(f"error {number}", "error", error))
    words = CrashWords(result.endings)
    if result.requirements:
        suites["requirements"] = [
            JunitCase(
                name,
                "passed" if result.checks[name] == "pass" else "failure",
                f"Of {format_count(change.paired.cases, 'case')}, "
                f"{_format_change(name, change, words)}.",
            )
            for name, change in words.existing(result.requirements).items()
        ]
    if result.notices:
        blocking = blocking_notices(result.evidence, result.notices)
        suites["notices"] = notice_text.junit_cases(result.notices, blocking)
    suites["stored_crashes"] = [_rerun_case(rerun, result.strict) for rerun in crashes]
    suites["stored_passes"] = [_rerun_case(rerun, result.strict) for rerun in passes]
    return suites


def describe_checks(names: list[str], endings: list[str] | None = None) -> str:
    """Returns the names as they read after "worse on", such as "the requirement upright"."""
    rule = CrashWords(endings).subject(CRASH_RULE_MARGIN) if endings else "the crash rule"
    words = {models.ANY_FAILURE: "failures as a whole", CRASH_RULE_MARGIN: rule}
    return join_words([words.get(name, f"the requirement {name}") for name in names])


def _fresh_case_lines(result: Regression) -> list[str]:
    """Returns lines on how the failures and the return changed on new random cases."""
    paired, level = result.paired, f"{format_percent(1 - min(result.alpha, ALPHA))} interval"
    lines = [
        f"Of {format_count(paired.cases, 'fresh case')} the old agent fails {paired.before:,} and "
        f"the new one {paired.after:,} ({paired.broken:,} broken, {paired.fixed:,} mended)."
    ]
    if result.difference:
        difference = format_difference(result.difference, 100, "points", level)
        lines.append(f"The failure rate changes by {difference}.")
    words = CrashWords(result.endings)
    for name, change in words.existing(result.requirements).items():
        lines.append(f"  {name}: {_format_change(name, change, words)}")
    if returns := result.returns:
        before, after = format_number(returns.before), format_number(returns.after)
        difference = format_difference(returns.difference, level=level)
        lines.append(f"The mean return goes from {before} to {after}, a change of {difference}.")
    return lines


def _format_change(check: str, change: RateChange, words: CrashWords) -> str:
    """Returns a phrase with both agents' failures of one kind, and their difference."""
    verb = f"it {words.verb}" if check == CRASH_RULE_MARGIN and words.endings else "broken"
    counts = f"{verb} in {change.paired.before:,} before and in {change.paired.after:,} now"
    return f"{counts}, {format_difference(change.difference, 100, 'points')}"


def _verdict_sentence(result: Regression) -> str:
    """Returns the gate's verdict with its reason."""
    if result.errors:
        return f"Broken: {result.errors:,} of the episodes ended in an error."
    if blocking := blocking_notices(result.evidence, result.notices):
        return notice_text.inconclusive_sentence(blocking)
    if result.gate == "inconclusive":
        reasons = [notice.text for notice in result.notices if notice.code == TOO_FEW_CASES.code]
        return " ".join(["Inconclusive:", *reasons])
    if not result.checks:
        # An earlier release stored it, and judged by another rule.
        return "Passed." if result.passed else "Failed."
    if result.passed:
        margin = format_percentage_points(result.margin or models.DEFAULT_MARGIN)
        return f"Passed: no failure rate is higher by {margin} or more."
    if failing := [name for name, gate in result.checks.items() if gate == "fail"]:
        paired = {name: change.paired for name, change in result.requirements.items()}
        paired[models.ANY_FAILURE] = result.paired
        p_value = min(paired[name].p_worse for name in failing)
        return (
            f"Failed: the new agent is worse on {describe_checks(failing, result.endings)} "
            f"(p = {p_value:.2g}, and the limit is {result.alpha / len(result.checks):.2g})."
        )
    return "Failed: with --strict, no stored case may crash."


def _rerun_case(rerun: RerunTest, strict: bool) -> JunitCase:
    """Returns the JUnit case of a stored test. A crash counts as a failure only with `strict`."""
    name, message = f"test {rerun.test}", f"{rerun.change.replace('_', ' ')}: {rerun.detail}"
    if rerun.change == "error":
        return JunitCase(name, "error", rerun.detail)
    if rerun.change in ("fixed", "still_passing"):
        return JunitCase(name, "passed", message)
    fails = strict and rerun.change != "unreproduced"
    return JunitCase(name, "failure" if fails else "skipped", message)
