"""A sign-off for the terminal: what its report opens with."""

from pathlib import Path

from policyfuzz_services.domain.jobs.signoff import Signoff
from policyfuzz_services.reporting import (
    envelope_text,
    estimate_text,
    gate_text,
    notice_text,
    triage_text,
)
from policyfuzz_services.reporting.phrases import counted
from policyfuzz_services.reporting.shell import quoted


def lines(done: Signoff) -> list[str]:
    lines = [*done.report.finding, ""]
    if len(done.estimate.rates) > 1:
        rates = done.estimate.rates.items()
        lines += [*(f"  {name}: {estimate_text.rate_text(rate)}" for name, rate in rates), ""]
    if found := done.envelope:
        table = envelope_text.limits_table(found)
        lines += [envelope_text.summary(found)[0], table.to_text(), table.note]
        lines += [*envelope_text.mildest_sentences(found), ""]
    lines += [*map(triage_text.heading, done.triage.modes), *[""] * bool(done.triage.modes)]
    spent = [
        f"{stage} {counted(own.episodes, 'test')} in {own.seconds:,.0f} s"
        for stage, own in done.spent.items()
    ]
    lines += [*notice_text.lines(done.notices), f"Spent: {', '.join(spent)}."]
    lines.append(f"Report: {quoted(Path(done.report.file))}")
    # Once more, since a terminal shows the end.
    return [*lines, gate_text.of_signoff(done, done.estimate)] if done.gate else lines
