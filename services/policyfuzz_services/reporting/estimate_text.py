"""What an estimate found, in sentences."""

from policyfuzz_services.domain.jobs.estimate import Estimate, FailureRate
from policyfuzz_services.domain.margins import OF_CRASH_RULE
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import counted, listed, percent

_MOST_SPANS = 12


def rate_text(found: Estimate | FailureRate) -> str:
    """It names no rate that has not been shown."""
    rate, low, high = (percent(own, found.high) for own in (found.rate, found.low, found.high))
    shown = rate if found.rate and found.reliable else f"below {high}"
    return f"{shown} (95% interval {low} to {high})"


def brief_rate_text(found: Estimate | FailureRate) -> str:
    text = rate_text(found).replace("95% interval ", "")
    return text.partition(" (")[0] if text.startswith("below") else text


def summary(found: Estimate) -> list[str]:
    how = f", by subset simulation in {counted(found.episodes, 'test')}"
    sentences = [
        f"{found.failures:,} of {found.tests:,} random cases fail.",
        f"The failure rate is {rate_text(found)}{how * (found.method == 'subset')}.",
    ]
    if found.invalid:
        sentences.append(f"The environment refused another {found.invalid:,} cases.")
    return sentences


def lines(found: Estimate) -> list[str]:
    lines = summary(found)
    if found.broken and (of_rule := found.rates.get(OF_CRASH_RULE)):
        lines.append(
            f"The rate of the crash rule alone, such as of falls, is {rate_text(of_rule)}."
        )
    for name, count in found.broken.items():
        rate = f"; its rate is {rate_text(found.rates[name])}" if name in found.rates else ""
        lines.append(f"The requirement {name} is broken in {count:,}{rate}.")
    for name, span in list(found.failing_inputs.items())[:_MOST_SPANS]:
        lines.append(f"The failures have {name} from {span.low:.4g} to {span.high:.4g}.")
    if found.likeliest:
        lines.append("The likeliest failing cases:")
        lines += [f"  {listed(case.broken)}: {case.text}" for case in found.likeliest]
    return [*lines, *notice_text.lines(found.notices)]
