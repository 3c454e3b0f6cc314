"""A sign-off for the terminal: what its report opens with."""

from pathlib import Path

from policyfuzz_services.domain.jobs.signoff import Signoff
from policyfuzz_services.reporting import envelope_text, estimate_text, triage_text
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
    lines += [*(f"Caution: {each}" for each in done.cautions), f"Spent: {', '.join(spent)}."]
    return [*lines, f"Report: {quoted(Path(done.report.file))}"]
