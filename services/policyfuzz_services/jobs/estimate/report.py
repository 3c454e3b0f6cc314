"""An estimate and its gate in words: for the terminal, as a report's section, and in JUnit."""

import math

from policyfuzz_services.domain.failures import CRASH_RULE_MARGIN
from policyfuzz_services.domain.gates import Gate, blocking_notices
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.statistics import tests_needed_to_bound
from policyfuzz_services.domain.text import format_percent
from policyfuzz_services.jobs.estimate.budget import tests_for_stratified_gate
from policyfuzz_services.jobs.estimate.models import ESTIMATES, Estimate, FailureRate
from policyfuzz_services.jobs.measurement import FailingCase
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.case_text import abridge_reported_case
from policyfuzz_services.reporting.endings import CrashWords, format_ending_counts
from policyfuzz_services.reporting.junit import JunitCase
from policyfuzz_services.reporting.motion.counts import MotionEvidence
from policyfuzz_services.reporting.motion.report import motion_sentences
from policyfuzz_services.reporting.notice_text import gate_sentence
from policyfuzz_services.reporting.page import Plot, Section, SectionSource
from policyfuzz_services.reporting.phrases import format_count, join_words, shell_quote
from policyfuzz_services.reporting.tables import Table

_MAX_SPANS = 12
_METHODS = {"importance": "importance sampling", "subset": "subset simulation"}


def format_estimate(estimate: Estimate) -> list[str]:
    """Returns the lines that the terminal shows of an estimate."""
    lines, rates = estimate_summary(estimate), estimate.rates
    words = CrashWords(estimate.endings)
    if (estimate.broken or words.endings) and CRASH_RULE_MARGIN in words.existing(rates):
        subject = f"at which it {words.verb}" if words.endings else "of the crash rule alone"
        lines.append(f"The rate {subject} is {rate_text(rates[CRASH_RULE_MARGIN])}.")
    lines += ending_sentences(estimate)
    for name, count in estimate.broken.items():
        if estimate.strata:
            lines.append(f"The rate at which it breaks {name} is {rate_text(rates[name])}.")
            continue
        rate = f"; its rate is {rate_text(rates[name])}" if name in rates else ""
        lines.append(f"The requirement {name} is broken in {count:,}{rate}.")
    lines += motion_sentences(estimate_motion(estimate))
    for name, span in list(estimate.failing_inputs.items())[:_MAX_SPANS]:
        low, high = f"{span.low:.4g}", f"{span.high:.4g}"
        values = f"at {low}" if low == high else f"from {low} to {high}"
        lines.append(f"The failures have {name} {values}.")
    if estimate.likeliest:
        lines.append("The likeliest failing cases:")
        lines += [f"  {_case_failures(case, words)}: {case.text}" for case in estimate.likeliest]
    lines += notice_text.format_notices(estimate.notices)
    if estimate.folder:
        lines.append(f"Saved in {shell_quote(estimate.folder)}.")
    if estimate.gate:
        lines.append(estimate_gate_sentence(estimate))
    return lines


def section(source: SectionSource) -> Section | None:
    """Returns the section on the estimate that a report rests on; None if there is no estimate."""
    estimate = source.result(ESTIMATES)
    return estimate_section(estimate, source.space) if estimate else None


def estimate_section(estimate: Estimate, space: InputSpace | None) -> Section:
    """Returns one estimate as a section of a report or of the dashboard."""
    words = CrashWords(estimate.endings)
    by_check: dict[str, Estimate | FailureRate] = {"anything": estimate}
    by_check |= words.labelled(estimate.rates)
    rates = Table(
        "rates",
        "Rates under the declared distributions",
        ["What fails", "Rate (%)", "At least (%)", "At most (%)"],
        [
            [name, 100 * rate.rate if rate.reliable else math.nan, 100 * rate.low, 100 * rate.high]
            for name, rate in by_check.items()
        ],
        "The bounds are those of a 95% interval.",
    )
    likeliest = Table(
        "likeliest",
        "The likeliest failing cases",
        ["The agent", "Case"],
        [
            [_case_failures(case, words), abridge_reported_case(case.text, case.input, space)]
            for case in estimate.likeliest
        ],
        "Of the failures seen, those nearest to the middle of the distributions.",
    )
    return Section(
        "Failure rate",
        [
            " ".join([*estimate_summary(estimate), *ending_sentences(estimate)]),
            rates if len(estimate.rates) > 1 else None,
            _strata_plot(estimate),
            likeliest if estimate.likeliest else None,
        ],
    )


def _strata_plot(estimate: Estimate) -> Plot | None:
    """Returns the plot of importance sampling's strata; None for another method."""
    if not estimate.strata:
        return None
    # Imported late, since the terminal's text needs no Matplotlib.
    from policyfuzz_services.jobs.estimate.plots import plot_strata

    return plot_strata(estimate.strata)


def estimate_motion(estimate: Estimate | None) -> MotionEvidence | None:
    """Returns what an estimate alone shows of a robot's motion; None if there is no motion."""
    return MotionEvidence(estimate.motion) if estimate and estimate.motion else None


def estimate_summary(estimate: Estimate) -> list[str]:
    """Returns sentences with an estimate's count of failures and its rate."""
    method = ""
    if estimate.method != "monte-carlo":
        method = f", by {_METHODS[estimate.method]} in {format_count(estimate.episodes, 'test')}"
    sentences = [f"The failure rate is {rate_text(estimate)}{method}.", *bound_sentences(estimate)]
    if estimate.strata:
        failures = sum(stratum.failures for stratum in estimate.strata)
        tests = sum(stratum.tests for stratum in estimate.strata)
        sentences.append(
            f"The rate rests on {format_count(failures, 'failure')} in {tests:,} tests, which "
            "went to risky cases more often and are weighted for that."
        )
    else:
        sentences.insert(0, f"{estimate.failures:,} of {estimate.tests:,} random cases fail.")
    if (plain := estimate.equivalent_tests or 0) > estimate.episodes:
        rounded = int(float(f"{plain:.2g}"))
        sentences.append(f"Plain sampling takes about {rounded:,} tests for so narrow an interval.")
    if estimate.invalid:
        sentences.append(f"The environment refused another {estimate.invalid:,} cases.")
    return sentences


def bound_sentences(estimate: Estimate) -> list[str]:
    """Returns a sentence with the bound that assumes nothing, if the interval ends below it."""
    if estimate.method == "monte-carlo" or estimate.bound <= estimate.high:
        return []
    return [
        "If failures hide where no test came near, it may be as high as "
        f"{format_percent(estimate.bound, estimate.high)}."
    ]


def rate_text(rate: Estimate | FailureRate) -> str:
    """Returns a rate with its 95% interval; for one that is zero or unreliable, its upper bound."""
    value, low, high = (
        format_percent(share, rate.high) for share in (rate.rate, rate.low, rate.high)
    )
    if not (rate.rate and rate.reliable):
        value = f"below {high}"
    return f"{value} (95% interval {low} to {high})"


def brief_rate_text(rate: Estimate | FailureRate) -> str:
    """Returns `rate_text` shortened for a table's cell, such as "2% (1% to 4%)" or "below 3%"."""
    text = rate_text(rate).replace("95% interval ", "")
    return text.partition(" (")[0] if text.startswith("below") else text


def estimate_gate_sentence(estimate: Estimate) -> str:
    """Returns the verdict of an estimate's gate with its reason."""
    assert estimate.evidence
    return gate_sentence(estimate.evidence, rate_gate_reason(estimate), estimate.notices)


def rate_gate_reason(estimate: Estimate, is_stage: bool = False) -> str:
    """Returns a clause on how the rate compares with its limit, with advice if undecided.

    `is_stage` is for a sign-off's estimate, which gets only a part of the budget.
    """
    assert estimate.at_most
    limit = format_percent(estimate.at_most)
    if estimate.evidence == "pass":
        is_shown = estimate.bound < estimate.at_most
        return f"the failure rate is {'shown' if is_shown else 'estimated'} to be below {limit}"
    if estimate.evidence == "fail":
        return f"the failure rate is above {limit}"
    needed, step = tests_needed_to_bound(estimate.at_most), "Run more --tests"
    share = ", and the estimate gets a fifth of them" if is_stage else ""
    if estimate.is_mostly_repeats:
        step = "Let more of the set-up vary, since identical episodes count once"
    elif estimate.rate >= estimate.at_most:
        step += " to tell, though it is probably higher"
    elif estimate.strata:
        needed = tests_for_stratified_gate(estimate.rate, estimate.at_most)
        step += f"; showing it takes about {max(needed, 2 * estimate.episodes):,}{share}"
    elif estimate.tests < needed:
        step += f"; showing it takes {needed:,} random cases without a failure{share}"
    return (
        f"the failure rate is not shown to be below {limit}, since it may be as high as "
        f"{format_percent(estimate.high)}. {step}"
    )


def estimate_suites(estimate: Estimate) -> dict[str, list[JunitCase]]:
    """Returns the JUnit suites of an estimate that has a gate."""
    assert estimate.evidence and estimate.gate
    sentence = estimate_gate_sentence(estimate)
    return rate_gate_suites(estimate.gate, estimate.evidence, sentence, estimate, estimate.notices)


def rate_gate_suites(
    gate: Gate, evidence: Gate, sentence: str, estimate: Estimate, notices: list[Notice]
) -> dict[str, list[JunitCase]]:
    """Returns JUnit suites with a case for the gate, for each failure rate, and for each notice."""
    name = "failure rate" if estimate.at_most else "no failure"
    suites = {"gate": [JunitCase(name, "passed" if gate == "pass" else "failure", sentence)]}
    if limit := estimate.at_most:
        checks = CrashWords(estimate.endings).existing(estimate.rates)
        suites["gate"] += [_rate_case(check, estimate, limit, gate) for check in checks]
    if notices:
        suites["notices"] = notice_text.junit_cases(notices, blocking_notices(evidence, notices))
    return suites


def ending_sentences(estimate: Estimate) -> list[str]:
    """Returns a sentence that tells a robot's endings apart, if it has several and met any."""
    counts = format_ending_counts(estimate.ended, "random case")
    if not (counts and len(estimate.ended) > 1):
        return []
    if estimate.strata:
        return [f"Among the {estimate.tests:,} tests that were drawn plainly, the agent {counts}."]
    return [f"The agent {counts}."]


def _case_failures(case: FailingCase, words: CrashWords) -> str:
    """Returns how a case fails, such as "falls and breaks upright"."""
    return join_words(words.failures(case.broken, case.ended))


def _rate_case(check: str, estimate: Estimate, limit: float, gate: Gate) -> JunitCase:
    """Returns the JUnit case of the crash rule's or a requirement's rate.

    The case is skipped if it would contradict the gate.
    """
    rate, subject, details = estimate.rates[check], "Its rate", []
    if check == CRASH_RULE_MARGIN and estimate.endings:
        subject = f"The rate at which the agent {CrashWords(estimate.endings).verb}"
        details = ending_sentences(estimate)
    comparison = f"{subject} is {rate_text(rate)}, and the limit {format_percent(limit)}."
    message = " ".join([comparison, *details])
    if rate.high >= limit:
        return JunitCase(check, "skipped" if gate == "pass" else "failure", message)
    return JunitCase(check, "skipped" if gate == "inconclusive" else "passed", message)
