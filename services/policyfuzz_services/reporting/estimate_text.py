"""What an estimate found, in sentences and as JUnit cases."""

from policyfuzz_services.domain.intervals import tests_to_show
from policyfuzz_services.domain.jobs.estimate import Estimate, FailureRate
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import counted, listed, percent

_MOST_SPANS = 12


def rate_text(found: Estimate | FailureRate) -> str:
    """It names no rate that has not been shown."""
    rate, low, high = (percent(own, found.high) for own in (found.rate, found.low, found.high))
    shown = rate if found.rate and found.reliable else f"below {high}"
    return f"{shown} (95% interval {low} to {high})"


def brief_rate_text(found: FailureRate) -> str:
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


def gate_sentence(found: Estimate) -> str:
    assert found.at_most
    limit = percent(found.at_most)
    if found.passed:
        return f"Passed: the failure rate is shown to be below {limit}."
    if found.low > found.at_most:
        return f"Failed: the failure rate is above {limit}."
    needed = tests_to_show(found.at_most)
    advice = f" Plain sampling would take {needed:,} tests without a failure." * (
        found.tests < needed
    )
    return (
        f"Failed: the failure rate is not shown to be below {limit}, since it may be as high as "
        f"{percent(found.high)}.{advice}"
    )


def lines(found: Estimate) -> list[str]:
    lines = summary(found)
    for name, count in found.broken.items():
        rate = f"; its rate is {rate_text(found.rates[name])}" if name in found.rates else ""
        lines.append(f"The requirement {name} is broken in {count:,}{rate}.")
    for name, span in list(found.failing_inputs.items())[:_MOST_SPANS]:
        lines.append(f"The failures have {name} from {span.low:.4g} to {span.high:.4g}.")
    if found.likeliest:
        lines.append("The likeliest failing cases:")
        lines += [f"  {listed(case.broken)}: {case.text}" for case in found.likeliest]
    return [
        *lines,
        *notice_text.lines(found.notices),
        *([gate_sentence(found)] if found.at_most else []),
    ]


def gate_entries(found: Estimate) -> list[Entry]:
    assert found.at_most
    entries = [Entry("failure rate", "passed" if found.passed else "failure", gate_sentence(found))]
    for name, rate in found.rates.items():
        message = f"Its rate is {rate_text(rate)}, and the limit {percent(found.at_most)}."
        if rate.high < found.at_most:
            entries.append(Entry(name, "passed", message))
        else:
            entries.append(Entry(name, "skipped" if found.passed else "failure", message))
    return entries
