"""What a regression gate found, in sentences."""

from collections.abc import Iterator

from policyfuzz_services.domain.gates import obstacles
from policyfuzz_services.domain.intervals import ALPHA
from policyfuzz_services.domain.jobs.regress import (
    ANY_FAILURE,
    DEFAULT_MARGIN,
    RateChange,
    Regression,
)
from policyfuzz_services.domain.margins import OF_CRASH_RULE
from policyfuzz_services.domain.notices.evidence import TOO_FEW_CASES
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import counted, listed, number, percent, points, shift

_SHOWN = 10


def _findings(done: Regression) -> Iterator[str]:
    paired, level = done.paired, f"{percent(1 - min(done.alpha, ALPHA))} interval"
    yield (
        f"Of {counted(paired.cases, 'fresh case')} the old agent fails {paired.before:,} and the "
        f"new one {paired.after:,} ({paired.broken:,} broken, {paired.fixed:,} mended)."
    )
    if difference := done.difference:
        yield f"The failure rate changes by {shift(difference, 100, 'points', level)}."
    for name, change in done.requirements.items():
        yield f"  {name}: {_change(change)}"
    if returns := done.returns:
        yield (
            f"The mean return goes from {number(returns.before)} to {number(returns.after)}, a "
            f"change of {shift(returns.difference, level=level)}."
        )


def _change(change: RateChange) -> str:
    counts = f"broken in {change.paired.before:,} before and in {change.paired.after:,} now"
    return f"{counts}, {shift(change.difference, 100, 'points')}"


def check_phrase(names: list[str]) -> str:
    """Returns the checks as they read after "worse on"."""
    words = {ANY_FAILURE: "failures as a whole", OF_CRASH_RULE: "the crash rule"}
    return listed([words.get(name, f"the requirement {name}") for name in names])


def verdict(done: Regression) -> str:
    if done.errors:
        return f"Broken: {done.errors:,} of the episodes ended in an error."
    if blocking := obstacles(done.evidence, done.notices):
        return notice_text.inconclusive_sentence(blocking)
    if done.gate == "inconclusive":
        reasons = [notice.text for notice in done.notices if notice.code == TOO_FEW_CASES.code]
        return " ".join(["Inconclusive:", *reasons])
    if not done.checks:
        # An earlier release stored it, and judged by another rule.
        return "Passed." if done.passed else "Failed."
    if done.passed:
        margin = points(done.margin or DEFAULT_MARGIN)
        return f"Passed: no failure rate is higher by {margin} or more."
    if failing := done.checks_with("fail"):
        paired = {ANY_FAILURE: done.paired} | {n: c.paired for n, c in done.requirements.items()}
        p_value = min(paired[name].p_worse for name in failing)
        return (
            f"Failed: the new agent is worse on {check_phrase(failing)} (p = {p_value:.2g}, and "
            f"the limit is {done.alpha / len(done.checks):.2g})."
        )
    return "Failed: with --strict, no stored case may crash."


def gate_entry(done: Regression) -> Entry:
    message = " ".join([verdict(done), *map(str.strip, _findings(done))])
    return Entry("not worse", "passed" if done.passed else "failure", message)


def requirement_entries(done: Regression) -> list[Entry]:
    return [
        Entry(
            name,
            "passed" if done.checks[name] == "pass" else "failure",
            f"Of {counted(change.paired.cases, 'case')}, {_change(change)}.",
        )
        for name, change in done.requirements.items()
    ]


def lines(done: Regression) -> list[str]:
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
        verdict(done),
    ]
