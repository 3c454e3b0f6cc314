"""Compares an estimate with the limit on its rate, and names what a pass would assume."""

from collections.abc import Collection

from policyfuzz_services.domain import gates
from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.notices.campaigns import IDENTICAL_EPISODES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.statistics import clopper_pearson_interval, tests_needed_to_bound
from policyfuzz_services.jobs.estimate import notices as kinds
from policyfuzz_services.jobs.estimate.budget import tests_for_stratified_gate
from policyfuzz_services.jobs.estimate.models import Estimate

_GATE_NOTICE_CODES = (
    IDENTICAL_EPISODES.code,
    kinds.IMPORTANCE_ASSUMPTION.code,
    kinds.SUBSET_ASSUMPTION.code,
)


def apply_gate(result: Estimate, at_most: float | None, accept: Collection[str]) -> Estimate:
    """Returns the estimate with its waivers and, if there is a limit `at_most`, with its gate.

    By default only a bound that assumes nothing can pass the gate.
    """
    notices = [notice for notice in result.notices if notice.code not in _GATE_NOTICE_CODES]
    if not at_most:
        return result.replace(notices=gates.apply_waivers(notices, accept))
    evidence, assumptions = _compare_with_limit(result, at_most)
    notices = gates.apply_waivers([*notices, *assumptions], accept)
    gate = gates.decide_gate(evidence, notices)
    return result.replace(
        notices=notices, at_most=at_most, evidence=evidence, gate=gate, passed=gate == "pass"
    )


def _compare_with_limit(result: Estimate, at_most: float) -> tuple[Gate, list[Notice]]:
    """Returns the gate that the episodes support, and notices for the assumptions that it needs."""
    assert result.plain_bound is not None
    if result.low > at_most:
        return "fail", []
    if result.bound < at_most:
        return "pass", []
    repeats = IDENTICAL_EPISODES(cases=result.tests, episodes=result.different_episodes)
    is_stratified = result.method == "importance"
    if not is_stratified and clopper_pearson_interval(result.failures, result.tests)[1] < at_most:
        return "pass", [repeats]
    if result.method != "monte-carlo" and result.high < at_most:
        if is_stratified:
            needed = tests_for_stratified_gate(result.rate, at_most)
            assumption = kinds.IMPORTANCE_ASSUMPTION(bound=result.bound, needed=needed)
        else:
            needed = tests_needed_to_bound(at_most)
            assumption = kinds.SUBSET_ASSUMPTION(bound=result.bound, needed=needed)
        return "pass", [assumption, repeats] if result.is_mostly_repeats else [assumption]
    return "inconclusive", []
