"""What a regression gate found, in sentences."""

from collections.abc import Iterator

from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN
from policyfuzz_services.domain.gates import blocking_notices
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.regress.models import (
    ANY_FAILURE,
    DEFAULT_MARGIN,
    RateChange,
    Regression,
)
from policyfuzz_services.jobs.regress.notices import TOO_FEW_CASES
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.phrases import (
    format_count,
    format_difference,
    format_number,
    format_percentage_points,
    join_words,
    percent,
)

_SHOWN = 10


def _findings(done: Regression) -> Iterator[str]:
    paired, level = done.paired, f"{percent(1 - min(done.alpha, ALPHA))} interval"
    yield (
        f"Of {format_count(paired.cases, 'fresh case')} the old agent fails {paired.before:,} and the "
        f"new one {paired.after:,} ({paired.broken:,} broken, {paired.fixed:,} mended)."
    )
    if difference := done.difference:
        yield f"The failure rate changes by {format_difference(difference, 100, 'points', level)}."
    for name, change in done.requirements.items():
        yield f"  {name}: {_change(change)}"
    if returns := done.returns:
        yield (
            f"The mean return goes from {format_number(returns.before)} to {format_number(returns.after)}, a "
            f"change of {format_difference(returns.difference, level=level)}."
        )


def _change(change: RateChange) -> str:
    counts = f"broken in {change.paired.before:,} before and in {change.paired.after:,} now"
    return f"{counts}, {format_difference(change.difference, 100, 'points')}"


def describe_checks(names: list[str]) -> str:
    """Returns the checks as they read after "worse on"."""
    words = {ANY_FAILURE: "failures as a whole", CRASH_RULE_MARGIN: "the crash rule"}
    return join_words([words.get(name, f"the requirement {name}") for name in names])


def verdict_sentence(done: Regression) -> str:
    if done.errors:
        return f"Broken: {done.errors:,} of the episodes ended in an error."
    if blocking := blocking_notices(done.evidence, done.notices):
        return notice_text.inconclusive_sentence(blocking)
    if done.gate == "inconclusive":
        reasons = [notice.text for notice in done.notices if notice.code == TOO_FEW_CASES.code]
        return " ".join(["Inconclusive:", *reasons])
    if not done.checks:
        # An earlier release stored it, and judged by another rule.
        return "Passed." if done.passed else "Failed."
    if done.passed:
        margin = format_percentage_points(done.margin or DEFAULT_MARGIN)
        return f"Passed: no failure rate is higher by {margin} or more."
    if failing := done.checks_with("fail"):
        paired = {ANY_FAILURE: done.paired} | {n: c.paired for n, c in done.requirements.items()}
        p_value = min(paired[name].p_worse for name in failing)
        return (
            f"Failed: the new agent is worse on {describe_checks(failing)} (p = {p_value:.2g}, and "
            f"the limit is {done.alpha / len(done.checks):.2g})."
        )
    return "Failed: with --strict, no stored case may crash."


def gate_entry(done: Regression) -> JunitCase:
    message = " ".join([verdict_sentence(done), *map(str.strip, _findings(done))])
    return JunitCase("not worse", "passed" if done.passed else "failure", message)


def requirement_entries(done: Regression) -> list[JunitCase]:
    return [
        JunitCase(
            name,
            "passed" if done.checks[name] == "pass" else "failure",
            f"Of {format_count(change.paired.cases, 'case')}, {_change(change)}.",
        )
        for name, change in done.requirements.items()
    ]


def format_regression(done: Regression) -> list[str]:
    newly = done.failing_tests["newly_failing"]
    shown = ", ".join([*map(str, newly[:_SHOWN]), *["..."] * (len(newly) > _SHOWN)])
    return [
        f"Stored crashes  {done.fixed:,} fixed, {done.still_failing:,} still failing",
        *(
            f"  mode {own.mode:<8} {own.fixed:,} fixed, {own.still_failing:,} still failing"
            + (f": {own.rule}" if own.rule else "")
            for own in done.modes
        ),
        f"Stored passes   {done.still_passing:,} still passing, {done.newly_failing:,} newly "
        f"failing{f' (tests {shown})' * bool(newly)}",
        *_findings(done),
        *notice_text.lines(done.notices),
        verdict_sentence(done),
    ]
