"""Decides the gate of an estimate. By default only a bound that assumes nothing can pass it."""

from collections.abc import Collection

from policyfuzz_services.domain.gates import Gate, decide, waived
from policyfuzz_services.domain.intervals import interval, tests_to_show
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.notices.estimates import SUBSET_ASSUMPTION
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.sampling import IDENTICAL_EPISODES

_OF_GATE = (IDENTICAL_EPISODES.code, SUBSET_ASSUMPTION.code)


def gated(found: Estimate, at_most: float | None, accept: Collection[str]) -> Estimate:
    """Returns the estimate with its waivers and, if there is a limit, with its gate."""
    notices = [notice for notice in found.notices if notice.code not in _OF_GATE]
    if not at_most:
        return found.replace(notices=waived(notices, accept))
    evidence, assumptions = _evidence(found, at_most)
    notices = waived([*notices, *assumptions], accept)
    gate = decide(evidence, notices)
    return found.replace(
        notices=notices, at_most=at_most, evidence=evidence, gate=gate, passed=gate == "pass"
    )


def _evidence(found: Estimate, at_most: float) -> tuple[Gate, list[Notice]]:
    """Returns what the episodes show, and the assumptions without which they do not show it."""
    assert found.plain_bound is not None
    if found.low > at_most:
        return "fail", []
    if found.plain_bound < at_most:
        return "pass", []
    repeats = IDENTICAL_EPISODES(cases=found.tests, episodes=found.different_episodes)
    if interval(found.failures, found.tests)[1] < at_most:
        return "pass", [repeats]
    if found.method == "subset" and found.high < at_most:
        assumption = SUBSET_ASSUMPTION(bound=found.plain_bound, needed=tests_to_show(at_most))
        return "pass", [assumption, repeats] if found.is_mostly_repeats else [assumption]
    return "inconclusive", []
