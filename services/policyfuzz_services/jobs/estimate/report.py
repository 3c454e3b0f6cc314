"""The failure rate as a section of a campaign's report.

What an estimate found, in sentences.
"""

from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN
from policyfuzz_services.domain.gates import Gate, blocking_notices
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.statistics import tests_needed_to_bound
from policyfuzz_services.jobs.estimate.models import Estimate, FailureRate
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.notice_text import gate_sentence
from policyfuzz_services.reporting.page import Section
from policyfuzz_services.reporting.phrases import format_count, join_words, percent, shell_quote
from policyfuzz_services.reporting.tables import Table

_MOST_SPANS = 12


def rate_text(found: Estimate | FailureRate) -> str:
    """It names no rate that has not been shown."""
    rate, low, high = (percent(own, found.high) for own in (found.rate, found.low, found.high))
    shown = rate if found.rate and found.reliable else f"below {high}"
    return f"{shown} (95% interval {low} to {high})"


def brief_rate_text(found: Estimate | FailureRate) -> str:
    text = rate_text(found).replace("95% interval ", "")
    return text.partition(" (")[0] if text.startswith("below") else text


def estimate_summary(found: Estimate) -> list[str]:
    how = f", by subset simulation in {format_count(found.episodes, 'test')}"
    sentences = [
        f"{found.failures:,} of {found.tests:,} random cases fail.",
        f"The failure rate is {rate_text(found)}{how * (found.method == 'subset')}.",
    ]
    if found.invalid:
        sentences.append(f"The environment refused another {found.invalid:,} cases.")
    return sentences


def estimate_lines(found: Estimate) -> list[str]:
    lines = estimate_summary(found)
    if found.broken and (of_rule := found.rates.get(CRASH_RULE_MARGIN)):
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
        lines += [f"  {join_words(case.broken)}: {case.text}" for case in found.likeliest]
    return [*lines, *notice_text.lines(found.notices)]


def estimate_gate_sentence(found: Estimate) -> str:
    assert found.evidence
    return gate_sentence(found.evidence, rate_gate_reason(found), found.notices)


def estimate_suites(found: Estimate) -> dict[str, list[JunitCase]]:
    assert found.evidence and found.gate
    return rate_gate_suites(
        found.gate, found.evidence, estimate_gate_sentence(found), found, found.notices
    )


def rate_gate_reason(found: Estimate, is_stage: bool = False) -> str:
    assert found.at_most
    limit = percent(found.at_most)
    if found.evidence == "pass":
        is_shown = (found.plain_bound or found.high) < found.at_most
        return f"the failure rate is {'shown' if is_shown else 'estimated'} to be below {limit}"
    if found.evidence == "fail":
        return f"the failure rate is above {limit}"
    needed, step = tests_needed_to_bound(found.at_most), "Run more --tests"
    if found.is_mostly_repeats:
        step = "Let more of the set-up vary, since identical episodes count once"
    elif found.rate >= found.at_most:
        step += " to tell, though it is probably higher"
    elif found.tests < needed:
        share = ", and the estimate gets a fifth of them" if is_stage else ""
        step += f"; showing it takes {needed:,} random cases without a failure{share}"
    return (
        f"the failure rate is not shown to be below {limit}, since it may be as high as "
        f"{percent(found.high)}. {step}"
    )


def rate_gate_suites(
    gate: Gate, evidence: Gate, sentence: str, estimate: Estimate, notices: list[Notice]
) -> dict[str, list[JunitCase]]:
    name = "failure rate" if estimate.at_most else "no failure"
    entries = [JunitCase(name, "passed" if gate == "pass" else "failure", sentence)]
    for check, rate in estimate.rates.items() if estimate.at_most else ():
        assert estimate.at_most
        limit = percent(estimate.at_most)
        message = f"Its rate is {rate_text(rate)}, and the limit {limit}."
        if rate.high >= estimate.at_most:
            entries.append(JunitCase(check, "skipped" if gate == "pass" else "failure", message))
        else:
            entries.append(
                JunitCase(check, "skipped" if gate == "inconclusive" else "passed", message)
            )
    suites = {"gate": entries}
    if notices:
        suites["notices"] = notice_text.junit_cases(notices, blocking_notices(evidence, notices))
    return suites


def estimate_section(found: Estimate) -> Section:
    each: dict[str, Estimate | FailureRate] = {"anything": found, **found.rates}
    rates = Table(
        "rates",
        "Rates under the declared distributions",
        ["What fails", "Rate (%)", "At least (%)", "At most (%)"],
        [
            [name, 100 * own.rate if own.reliable else float("nan"), 100 * own.low, 100 * own.high]
            for name, own in each.items()
        ],
        "The bounds are those of a 95% interval.",
    )
    likeliest = Table(
        "likeliest",
        "The likeliest failing cases",
        ["Breaks", "Case"],
        [[join_words(case.broken), case.text] for case in found.likeliest],
        "Of the failures seen, those nearest to the middle of the distributions.",
    )
    text = " ".join(estimate_summary(found))
    return Section(
        "Failure rate",
        [text, rates if len(found.rates) > 1 else None, likeliest if found.likeliest else None],
    )


def format_estimate(found: Estimate) -> list[str]:
    return [
        *estimate_lines(found),
        *[f"Saved in {shell_quote(found.folder)}."] * bool(found.folder),
        *([estimate_gate_sentence(found)] if found.gate else []),
    ]
