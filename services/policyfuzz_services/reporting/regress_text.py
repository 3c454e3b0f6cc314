"""What a regression gate found, in sentences."""

from policyfuzz_services.domain.jobs.regress import Regression
from policyfuzz_services.reporting.phrases import counted

_SHOWN = 10


def gate_sentence(regression: Regression) -> str:
    gate = regression.gate
    return (
        f"Of {counted(gate.cases, 'fresh case')} the old agent fails {gate.before:,} and the new "
        f"one {gate.after:,} ({gate.broken:,} broken, {gate.fixed:,} mended). It is "
        f"{'worse' if regression.worse else 'not shown to be worse'}: p = {gate.p_worse:.2g}, "
        f"and the limit is {regression.alpha:g}."
    )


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
        *done.remark_lines(),
    ]
    if done.errors:
        lines.append(f"Broken: {done.errors:,} of the episodes ended in an error.")
    elif not (done.passed or done.worse):
        lines.append("Failed: with --strict, no stored case may crash.")
    else:
        lines.append("Passed." if done.passed else "Failed.")
    return lines
