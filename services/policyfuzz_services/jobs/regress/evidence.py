"""Decides what two agents' outcomes on the same fresh cases show, check by check.

The checks are failures as a whole, the crash rule and each requirement. Any one of them can fail
the gate, so their McNemar tests share `alpha` (Bonferroni). A pass needs every check's interval to
lie below the margin, so those intervals need no such correction (an intersection-union test).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from policyfuzz_services.domain import statistics
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.gates import Gate, worst_gate
from policyfuzz_services.domain.notices.campaigns import IDENTICAL_EPISODES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import HashSet, splitmix64
from policyfuzz_services.domain.statistics import Difference, PairedOutcomes
from policyfuzz_services.jobs.regress import models
from policyfuzz_services.jobs.regress.models import RateChange, RegressOptions, ReturnChange
from policyfuzz_services.jobs.regress.notices import TOO_FEW_CASES
from policyfuzz_services.jobs.regress.report import describe_checks
from policyfuzz_services.jobs.scores import Scores
from policyfuzz_services.reporting.endings import CrashWords

_MAX_DOUBLINGS = 6


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What two agents' episodes on the same fresh cases show, before notices can block the gate."""

    changes: dict[str, RateChange]
    checks: dict[str, Gate]
    worse: bool
    """Whether a paired test found the new agent worse on any check."""
    distinct_episodes: int
    returns: ReturnChange | None
    notices: list[Notice]

    @property
    def gate(self) -> Gate:
        """The worst of the checks' gates."""
        return worst_gate(self.checks.values()) or "inconclusive"


def weigh_evidence(
    before: Scores,
    after: Scores,
    names: Sequence[str],
    options: RegressOptions,
    endings: list[str] | None = None,
) -> Evidence:
    """Returns what two agents' complete episodes show on the checks that `names` lists.

    `endings` are those of the crash rule, if they have names.
    """
    paired = CrashWords(endings).existing(paired_checks(before, after, names))
    episodes = int(mark_distinct_pairs(before, after).sum())
    worse = worse_checks(paired, options.alpha)
    alpha, margin = _interval_alpha(options.alpha), options.margin or models.DEFAULT_MARGIN
    checks: dict[str, Gate] = {}
    for name, counts in paired.items():
        difference = _rate_change(counts, len(before), alpha)
        # A stated margin allows a smaller loss, however certain that is.
        if name in worse and (not options.margin or difference.estimate > margin):
            checks[name] = "fail"
        else:
            checks[name] = "pass" if difference.high < margin else "inconclusive"
    size = len(before) if IDENTICAL_EPISODES.code in options.accept else episodes
    changes = {
        name: RateChange(paired=counts, difference=_rate_change(counts, size, alpha))
        for name, counts in paired.items()
    }
    notices, undecided = [], [name for name in checks if checks[name] == "inconclusive"]
    if "fail" not in checks.values():
        if undecided:
            needed = max(_cases_to_decide(paired[name], options) for name in undecided)
            facts = {"cases": len(before), "points": 100 * margin, "needed": needed}
            notices.append(TOO_FEW_CASES(checks=describe_checks(undecided, endings), **facts))
        elif any(
            _rate_change(counts, episodes, alpha).high >= margin for counts in paired.values()
        ):
            notices.append(IDENTICAL_EPISODES(cases=len(before), episodes=episodes))
    returns = None
    if shift := statistics.mean_difference(after.returns - before.returns, alpha):
        returns = ReturnChange(
            before=before.returns.mean(), after=after.returns.mean(), difference=shift
        )
    return Evidence(
        changes=changes,
        checks=checks,
        worse=bool(worse),
        distinct_episodes=episodes,
        returns=returns,
        notices=notices,
    )


def paired_checks(before: Scores, after: Scores, names: Sequence[str]) -> dict[str, PairedOutcomes]:
    """Returns both agents' paired failure counts, for failures as a whole and for each check.

    Without requirements the crash rule is the whole, and is not listed again.
    """
    paired = {models.ANY_FAILURE: PairedOutcomes.of(before.failed, after.failed)}
    if len(names) > 1:
        for name, old, new in zip(names, before.broken.T, after.broken.T, strict=True):
            paired[name] = PairedOutcomes.of(old, new)
    return paired


def worse_checks(paired: dict[str, PairedOutcomes], alpha: float) -> list[str]:
    """Returns the checks that got worse, with a chance of at most `alpha` of any false alarm."""
    return [name for name, counts in paired.items() if counts.p_worse <= alpha / len(paired)]


def mark_distinct_pairs(before: Scores, after: Scores) -> Array:
    """Marks the cases whose two episodes are not both those of an earlier case."""
    return HashSet().add(splitmix64(before.episode_hashes) ^ after.episode_hashes)


def min_default_cases(options: RegressOptions) -> int:
    """Returns twice the number of cases with which an unchanged agent would pass the gate.

    The factor of two leaves room for a few changed outcomes.
    """
    margin = options.margin or models.DEFAULT_MARGIN
    return 2 * math.ceil(NormalDist().inv_cdf(_interval_alpha(options.alpha) / 2) ** 2 / margin)


def _interval_alpha(alpha: float) -> float:
    """Returns the intervals' error rate, capped so that a large `alpha` cannot narrow them."""
    return min(alpha, statistics.ALPHA)


def _rate_change(counts: PairedOutcomes, size: int, alpha: float) -> Difference:
    """Returns the change over all cases, with an interval as wide as `size` cases would give.

    Dropping the repeats instead would hide a loss whose episodes are all alike.
    """
    cases = max(counts.cases, 1)
    return statistics.rate_difference(
        counts.broken * size / cases, counts.fixed * size / cases, size, alpha
    )


def _cases_to_decide(counts: PairedOutcomes, options: RegressOptions) -> int:
    """Returns about how many cases would decide a check, if its rates stay as they are."""
    size = max(2 * counts.cases, min_default_cases(options))
    for _ in range(_MAX_DOUBLINGS):
        # Half the cases would just do, which leaves room for chance.
        difference = _rate_change(counts, size // 2, _interval_alpha(options.alpha))
        is_within = difference.high < (options.margin or models.DEFAULT_MARGIN)
        if is_within or difference.low > (options.margin or 0) or not counts.cases:
            break
        size *= 2
    return size
