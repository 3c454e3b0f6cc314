"""What a regression gate found, in sentences."""

from collections.abc import Iterator

from policyfuzz_services.domain.jobs.regress import RateChange, Regression
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import counted, listed, number, percent, points, shift

_SHOWN = 10
_LARGE_LOSS = 0.1


def gate_sentence(regression: Regression) -> str:
    gate = regression.gate
    return (
        f"Of {counted(gate.cases, 'fresh case')} the old agent fails {gate.before:,} and the new "
        f"one {gate.after:,} ({gate.broken:,} broken, {gate.fixed:,} mended). It is "
        f"{'worse' if regression.worse else 'not shown to be worse'}: p = {gate.p_worse:.2g}, "
        f"and the limit is {regression.alpha:g}."
    )


def _findings(done: Regression) -> Iterator[str]:
    level = f"{percent(1 - done.alpha)} interval"
    if difference := done.difference:
        yield f"The failure rate changes by {shift(difference, 100, 'points', level)}."
        if loss := done.smallest_visible_loss:
            yield f"These cases show a rise of {points(loss)} or more, four times in five."
    for name, own in done.requirements.items():
        yield f"  {name}: {_change(own)}"
    if returns := done.returns:
        yield (
            f"The mean return goes from {number(returns.before)} to {number(returns.after)}, a "
            f"change of {shift(returns.difference, level=level)}."
        )
    if done.margin:
        yield _margin_sentence(done)


def _change(own: RateChange) -> str:
    counts = f"broken in {own.paired.before:,} before and in {own.paired.after:,} now"
    return f"{counts}, {shift(own.difference, 100, 'points')}"


def _margin_sentence(done: Regression) -> str:
    assert done.margin
    names = f" on {listed(done.beyond_margin)}" * bool(done.beyond_margin)
    shown = "shown" if done.gate_holds else "not shown"
    return f"The new agent is {shown} to be within the margin of {points(done.margin)}{names}."


def _worsened(done: Regression) -> list[str]:
    limit = done.alpha / max(len(done.requirements), 1)
    return [name for name, own in done.requirements.items() if own.paired.p_worse <= limit]


def cautions(done: Regression) -> Iterator[str]:
    """What a pass does not show."""
    if not done.passed:
        return
    if not done.margin and done.difference and done.difference.high > _LARGE_LOSS:
        yield (
            f"With {counted(done.gate.cases, 'case')} a pass shows little: the new agent may fail "
            f"in up to {points(done.difference.high)} more of them. Raise --cases, or ask for "
            "evidence with --margin."
        )
    if not done.margin and (names := _worsened(done)):
        yield (
            f"The new agent does worse on {listed(names)}, though not on failures as a whole; "
            "--margin holds for each requirement."
        )
    if done.returns and done.returns.difference.high < 0:
        yield "The new agent's return is lower, which the gate does not count."


def gate_entry(done: Regression) -> Entry:
    message = " ".join([gate_sentence(done), *map(str.strip, _findings(done))])
    return Entry("not worse", "passed" if done.gate_holds else "failure", message)


def requirement_entries(done: Regression) -> list[Entry]:
    failing, entries = done.beyond_margin if done.margin else _worsened(done), []
    for name, own in done.requirements.items():
        entry = Entry(name, "passed", f"Of {counted(own.paired.cases, 'case')}, {_change(own)}.")
        if name in failing:
            entry = Entry(name, "skipped" if done.gate_holds else "failure", entry.message)
        entries.append(entry)
    return entries


def lines(done: Regression) -> list[str]:
    newly = done.failing_tests["newly_failing"]
    shown = ", ".join([*map(str, newly[:_SHOWN]), *["..."] * (len(newly) > _SHOWN)])
    lines = [
        f"Stored crashes  {done.fixed:,} fixed, {done.still_failing:,} still failing",
        *(
            f"  mode {own.mode:<8} {own.fixed:,} fixed, {own.still_failing:,} still failing"
            + (f": {own.rule}" if own.rule else "")
            for own in done.modes
        ),
        f"Stored passes   {done.still_passing:,} still passing, {done.newly_failing:,} newly "
        f"failing{f' (tests {shown})' * bool(newly)}",
        gate_sentence(done),
        *_findings(done),
        *notice_text.lines(done.notices),
    ]
    if done.errors:
        lines.append(f"Broken: {done.errors:,} of the episodes ended in an error.")
    elif done.gate_holds and not done.passed:
        lines.append("Failed: with --strict, no stored case may crash.")
    else:
        lines.append("Passed." if done.passed else "Failed.")
    return lines
