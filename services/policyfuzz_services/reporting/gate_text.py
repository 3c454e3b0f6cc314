"""The gates of a search, an estimate and a sign-off, as sentences and as JUnit cases."""

from policyfuzz_services.domain.gates import CrashGate, Gate, obstacles
from policyfuzz_services.domain.intervals import tests_to_show
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.signoff import Decision
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.reporting import estimate_text, notice_text
from policyfuzz_services.reporting.junit import Entry
from policyfuzz_services.reporting.phrases import listed, percent

_OPENINGS = {"pass": "Passed", "fail": "Failed", "inconclusive": "Inconclusive"}


def of_search(summary: Summary, fail_on: CrashGate) -> str:
    evidence = summary.evidence(fail_on)
    return _sentence(evidence, _crash_reason(evidence, fail_on), summary.notices)


def of_estimate(found: Estimate) -> str:
    assert found.evidence
    return _sentence(found.evidence, _rate_reason(found), found.notices)


def of_signoff(decision: Decision, estimate: Estimate) -> str:
    """Returns the verdict, with the reason of each part of the gate that has decided it."""
    assert decision.evidence
    reasons = []
    if estimate.evidence == decision.evidence:
        reasons.append(_rate_reason(estimate, is_stage=True))
    if decision.fail_on and decision.crash_evidence == decision.evidence:
        reasons.append(_crash_reason(decision.evidence, decision.fail_on))
    return _sentence(decision.evidence, ", and ".join(reasons), decision.notices)


def estimate_suites(found: Estimate) -> dict[str, list[Entry]]:
    assert found.evidence and found.gate
    return _suites(found.gate, found.evidence, of_estimate(found), found, found.notices)


def signoff_suites(decision: Decision, estimate: Estimate) -> dict[str, list[Entry]]:
    assert decision.evidence and decision.gate
    sentence = of_signoff(decision, estimate)
    return _suites(decision.gate, decision.evidence, sentence, estimate, decision.notices)


def _sentence(evidence: Gate, reason: str, notices: list[Notice]) -> str:
    if in_the_way := obstacles(evidence, notices):
        sentence = notice_text.inconclusive_sentence(in_the_way)
        return sentence if evidence == "pass" else f"{sentence} As it is set up, {reason}."
    sentence = f"{_OPENINGS[evidence]}: {reason}."
    if waivers := list(dict.fromkeys(notice.code for notice in notices if notice.accepted)):
        sentence += f" Waived: {listed(waivers)}."
    return sentence


def _crash_reason(evidence: Gate, fail_on: CrashGate) -> str:
    failure = "failure" if fail_on == "any" else "failure that may be avoidable"
    if evidence == "inconclusive":
        return "the search has not finished, or has not judged its episodes"
    return f"no {failure} was found" if evidence == "pass" else f"a {failure} was found"


def _rate_reason(found: Estimate, is_stage: bool = False) -> str:
    assert found.at_most
    limit = percent(found.at_most)
    if found.evidence == "pass":
        is_shown = (found.plain_bound or found.high) < found.at_most
        return f"the failure rate is {'shown' if is_shown else 'estimated'} to be below {limit}"
    if found.evidence == "fail":
        return f"the failure rate is above {limit}"
    needed, step = tests_to_show(found.at_most), "Run more --tests"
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


def _suites(
    gate: Gate, evidence: Gate, sentence: str, estimate: Estimate, notices: list[Notice]
) -> dict[str, list[Entry]]:
    name = "failure rate" if estimate.at_most else "no failure"
    entries = [Entry(name, "passed" if gate == "pass" else "failure", sentence)]
    for check, rate in estimate.rates.items() if estimate.at_most else ():
        assert estimate.at_most
        limit = percent(estimate.at_most)
        message = f"Its rate is {estimate_text.rate_text(rate)}, and the limit {limit}."
        if rate.high >= estimate.at_most:
            entries.append(Entry(check, "skipped" if gate == "pass" else "failure", message))
        else:
            entries.append(Entry(check, "skipped" if gate == "inconclusive" else "passed", message))
    suites = {"gate": entries}
    if notices:
        suites["notices"] = notice_text.junit_entries(notices, obstacles(evidence, notices))
    return suites
