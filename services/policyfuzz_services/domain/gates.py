"""The answer for CI, from a job's evidence and the notices of all its stages."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias

from policyfuzz_services.domain.notices import campaigns, environments
from policyfuzz_services.domain.notices.notice import EARLIER_CAUTION, Notice, deduplicate_notices

Gate: TypeAlias = Literal["pass", "fail", "inconclusive"]
CrashGate: TypeAlias = Literal["any", "avoidable"]
"""Which crashes fail a gate: all, or all but those on which the validator fails too."""

# One episode of any stage that meets the crash rule settles these.
_CRASH_RULE_CODES = {
    environments.CRASH_RULE_UNMET.code,
    environments.INFO_KEY_UNSEEN.code,
    environments.NEVER_TERMINATED.code,
}
# These matter only in the random episodes behind a rate.
_SAMPLE_CODES = {
    environments.REQUIREMENT_OPEN.code,
    environments.REQUIREMENT_SELDOM_TESTED.code,
    environments.REQUIREMENT_UNTESTED.code,
    campaigns.ONE_ENV_SEED.code,
    campaigns.IDENTICAL_EPISODES.code,
}


def apply_waivers(notices: Iterable[Notice], accept: Collection[str]) -> list[Notice]:
    """Returns the notices, with exactly those marked as accepted whose codes are in `accept`."""
    unique = deduplicate_notices(notices)
    return [notice.replace(accepted=notice.code in accept) for notice in unique]


def worst_gate(parts: Iterable[Gate | None]) -> Gate | None:
    """Returns the worst answer among a gate's parts, ignoring the None of a part not asked for."""
    return max(filter(None, parts), key=["pass", "inconclusive", "fail"].index, default=None)


def blocking_notices(evidence: Gate, notices: Iterable[Notice]) -> list[Notice]:
    """Returns the notices that keep the evidence from deciding the gate."""
    if evidence == "fail":
        notices = [notice for notice in notices if notice.severity == "blocks-gate"]
    return [notice for notice in notices if notice.is_blocking]


def decide_gate(evidence: Gate, notices: Iterable[Notice]) -> Gate:
    """Returns the gate. `evidence` is what the episodes show if the set-up is taken as right."""
    return "inconclusive" if blocking_notices(evidence, notices) else evidence


def drop_settled_notices(
    estimate_notices: Sequence[Notice], search_notices: Sequence[Notice]
) -> list[Notice]:
    """Returns an estimate's notices, without warnings about the crash rule that the search refutes.

    Such a warning says that the rule may never be met. It is kept only if the search gave it too.
    """
    codes = {notice.code for notice in search_notices}
    # A search of a release without codes may have had the same doubt.
    settled = set() if EARLIER_CAUTION.code in codes else _CRASH_RULE_CODES - codes
    return [notice for notice in estimate_notices if notice.code not in settled]


def merge_stage_notices(
    estimate_notices: Sequence[Notice], *other_stages: Sequence[Notice]
) -> list[Notice]:
    """Returns an estimate's notices, and then what each of the other stages adds to them."""
    notices = list(estimate_notices)
    for stage in other_stages:
        covered = _CRASH_RULE_CODES | _SAMPLE_CODES | {notice.code for notice in notices}
        notices += [notice for notice in stage if notice.code not in covered]
    return notices
