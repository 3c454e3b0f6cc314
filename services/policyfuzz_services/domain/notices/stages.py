"""Joins the notices of a search and of the measurements on it, for one gate or one report."""

from collections.abc import Sequence

from policyfuzz_services.domain.notices.environments import (
    CRASH_RULE_UNMET,
    INFO_KEY_UNSEEN,
    NEVER_TERMINATED,
)
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION, Notice
from policyfuzz_services.domain.notices.requirements import (
    REQUIREMENT_OPEN,
    REQUIREMENT_SELDOM_TESTED,
    REQUIREMENT_UNTESTED,
)
from policyfuzz_services.domain.notices.sampling import IDENTICAL_EPISODES, ONE_ENV_SEED

# One episode of any stage that meets the crash rule settles these.
_ABOUT_RULE = {kind.code for kind in (CRASH_RULE_UNMET, INFO_KEY_UNSEEN, NEVER_TERMINATED)}
# These matter only in the random episodes behind a rate.
_ABOUT_SAMPLE = {
    kind.code
    for kind in (
        REQUIREMENT_OPEN,
        REQUIREMENT_SELDOM_TESTED,
        REQUIREMENT_UNTESTED,
        ONE_ENV_SEED,
        IDENTICAL_EPISODES,
    )
}


def unsettled(of_rate: Sequence[Notice], of_search: Sequence[Notice]) -> list[Notice]:
    """Returns an estimate's notices, without those that its campaign's search has settled."""
    codes = {notice.code for notice in of_search}
    # A search of a release without codes may have had the same doubt.
    settled = set() if EARLIER_CAUTION.code in codes else _ABOUT_RULE - codes
    return [notice for notice in of_rate if notice.code not in settled]


def joined(of_rate: Sequence[Notice], *of_others: Sequence[Notice]) -> list[Notice]:
    """Returns an estimate's notices, and then what each of the other stages adds to them."""
    notices = list(of_rate)
    for stage in of_others:
        covered = _ABOUT_RULE | _ABOUT_SAMPLE | {notice.code for notice in notices}
        notices += [notice for notice in stage if notice.code not in covered]
    return notices
