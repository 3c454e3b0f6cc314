"""Splits a sign-off's budget among its stages.

A stage gets its share of what the earlier ones have left, and never less than its share of the
whole. A budget in time is turned into episodes at the pace measured so far.
"""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.jobs.signoff import SignoffOptions, SignoffPlan
from policyfuzz_services.domain.notices.campaigns import SIGNOFF_OVERRAN
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.summary import Summary

SHARES = {"campaign": 0.25, "triage": 0.25, "envelope": 0.3, "estimate": 0.2}
_DEFAULT_TESTS, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS = 200_000, 30, 480
_KEPT_FOR_REPORT = 0.04
_OVERRUN = 1.1


def usual_budget(info: EnvironmentInfo) -> SignoffOptions:
    seconds = _DEFAULT_TESTS / info.nominal_rate
    return SignoffOptions(time=np.clip(seconds, _LEAST_DEFAULT_SECONDS, _MOST_DEFAULT_SECONDS))


def episodes_for(stage: str, plan: SignoffPlan, campaign: Summary) -> int:
    """Returns the budget of a stage that is about to begin."""
    options, spent = plan.options, plan.total
    share_of_rest = SHARES[stage] / sum(list(SHARES.values())[list(SHARES).index(stage) :])
    if options.tests:
        return int(
            max(share_of_rest * (options.tests - spent.episodes), SHARES[stage] * options.tests)
        )
    assert options.time
    pace = campaign.tests / campaign.seconds
    # The envelope's episodes are most like the estimate's, unless they came from its cache.
    if swept := plan.spent.get("envelope"):
        pace = min(swept.episodes / swept.seconds, 2 * pace)
    usable = (1 - _KEPT_FOR_REPORT) * options.time
    episodes = pace * max(share_of_rest * (usable - spent.seconds), SHARES[stage] * usable)
    if stage == "estimate":
        # The gate rests on it, so it also keeps its share of the episodes, however slow they are.
        episodes = max(episodes, spent.episodes * SHARES[stage] / (1 - SHARES[stage]))
    return int(episodes)


def overrun(plan: SignoffPlan) -> Iterator[Notice]:
    tests, seconds, spent = plan.options.tests, plan.options.time, plan.total
    if tests and spent.episodes > tests:
        yield SIGNOFF_OVERRAN(spent=spent.episodes, budget=tests, unit="tests")
    if seconds and spent.seconds > _OVERRUN * seconds:
        yield SIGNOFF_OVERRAN(spent=spent.seconds, budget=seconds, unit="s")
