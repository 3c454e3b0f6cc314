"""Subset simulation on each margin by itself, so that one requirement's units hide no other's.

Subset simulation misses failures that no falling margin leads to. Importance sampling from a wider
distribution meets some of those, and so serves as a cross-check.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import clopper_pearson_interval
from policyfuzz_services.jobs.estimate.chains import (
    Chains,
    ChainStates,
    Descent,
    descend_levels,
)
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

_PILOT_SHARE, _MAX_SHARE_OF_ALL_PILOTS, _CROSS_CHECK_SHARE = 0.12, 0.35, 0.08
_MAX_PILOT_EPISODES = 5_000
_LOWEST_RATE, _TYPICAL_RATE = 1e-12, 1e-8
_NEGLIGIBLE_RATIO = 1e-3
"""A check whose rate is below this share of the highest gets no run beyond its pilot."""
_PROPOSAL_DEVIATIONS = np.array([1.5, 2.0, 3.0])
_BOOTSTRAP_RESAMPLES, _BOOTSTRAP_QUANTILE = 1_000, 0.01


@dataclass(frozen=True)
class SubsetResult:
    """The failure rates that subset simulation gave, or the reason why it gave none."""

    overall: FailureRate | None = None
    """The rate of any failure; None if it is not reliable, for the `reason`."""
    reason: str = ""
    rates: dict[int, FailureRate] = field(default_factory=dict)
    """The rate of each check whose levels reached enough failures."""
    unreached: list[int] = field(default_factory=list)
    """The checks whose margins led to no failure, and which hardly add to the interval."""
    leaves_out_crash_rule: bool = False
    """Whether `overall` covers only the requirements, since the crash rule has no margin."""


class SubsetSimulation:
    """Estimates a rare failure rate by subset simulation.

    Each check (the crash rule or a requirement) gets its own simulation, called a descent, and
    their rates are added up. `random` holds independent random cases that ran to their end, which
    are the first level.
    """

    def __init__(
        self,
        space: NormalSpace,
        score: ScoreFunction,
        random: ScoredCases,
        check_names: list[str],
        rng: np.random.Generator,
    ) -> None:
        self._space, self._score, self._check_names, self._rng = space, score, check_names, rng
        self._first_level = ChainStates(
            points=space.to_points(random.cases, rng),
            scored=random,
            ancestors=np.arange(len(random)),
        )
        self._spent = 0
        self._broken_together = {tuple(row) for row in random.broken[random.failed]}
        """Each combination of checks that some episode has broken."""

    def run(self, budget: int) -> SubsetResult:
        """Spends a budget on small trial simulations, the main ones, and importance sampling."""
        pilots = self._run_pilots(budget)
        if not (highest := max(pilot.rate for pilot in pilots)):
            return SubsetResult(reason=self._explain_failure(pilots))
        cross_checked = int(_CROSS_CHECK_SHARE * budget) if self._space.dim else 0
        relevant = [pilot for pilot in pilots if pilot.rate >= _NEGLIGIBLE_RATIO * highest]
        runs: dict[int, Descent] = {}
        for pilot in sorted(relevant, key=lambda pilot: pilot.rate):
            waiting = sum(math.sqrt(other.rate) for other in relevant if other.check not in runs)
            # Even the least of them needs enough to keep its ancestors.
            share = (math.sqrt(pilot.rate) / waiting + 1 / (len(relevant) - len(runs))) / 2
            episodes = int(share * (budget - cross_checked - self._spent))
            floor = _NEGLIGIBLE_RATIO * pilot.rate
            runs[pilot.check] = self._descend(pilot.check, episodes, pilot.rate, floor)
        lower_bound = self._importance_sampling_bound(cross_checked) if cross_checked else 0
        return self._combine([runs.get(pilot.check, pilot) for pilot in pilots], lower_bound)

    def _run_pilots(self, budget: int) -> list[Descent]:
        """Runs a small subset simulation per check, for its rough rate and number of levels."""
        count = len(self._check_names)
        share = min(_PILOT_SHARE, _MAX_SHARE_OF_ALL_PILOTS / count)
        episodes = min(int(share * budget), _MAX_PILOT_EPISODES)
        pilots: list[Descent] = []
        for check in range(count):
            highest = max((pilot.rate for pilot in pilots), default=0.0)
            floor = max(_LOWEST_RATE, _NEGLIGIBLE_RATIO * highest)
            pilots.append(self._descend(check, episodes, max(floor, _TYPICAL_RATE), floor))
        return pilots

    def _descend(self, check: int, budget: int, expected: float, floor: float) -> Descent:
        """Runs `descend_levels` on one check, with new chains from the first level."""
        chains = Chains(self._space, self._score_and_count, check, self._rng)
        return descend_levels(
            self._first_level,
            chains,
            check,
            self._rng,
            budget=budget,
            expected=expected,
            floor=floor,
        )

    def _importance_sampling_bound(self, count: int) -> float:
        """Returns a lower bound on the failure rate, from cases of wider normal distributions."""
        space, rng, widths = self._space, self._rng, _PROPOSAL_DEVIATIONS
        points = rng.choice(widths, (count, 1)) * rng.standard_normal((count, space.dim))
        failed = self._score_and_count(space.to_cases(points, space.draw(count))).failed
        if not failed.any():
            return 0
        squares = np.sum(points[failed] ** 2, axis=1, keepdims=True)
        # The logarithms of each wider density over the true one.
        ratios = squares * (1 - widths**-2) / 2 - space.dim * np.log(widths)
        weights = np.exp(-logsumexp(ratios, axis=1, b=1 / len(widths)))
        resampled = [rng.poisson(1, len(weights)) @ weights for _ in range(_BOOTSTRAP_RESAMPLES)]
        return float(np.quantile(resampled, _BOOTSTRAP_QUANTILE)) / count

    def _score_and_count(self, cases: Cases) -> ScoredCases:
        """Scores cases, charges them to the budget, and notes which checks broke together."""
        scored = self._score(cases)
        self._spent += len(cases)
        self._broken_together |= set(map(tuple, np.unique(scored.broken[scored.failed], axis=0)))
        return scored

    def _combine(self, descents: list[Descent], lower_bound: float) -> SubsetResult:
        """Adds up the estimated rates of breaking the crash rule and each requirement.

        The result gives only a reason if the sum is unreliable or lies below `lower_bound`.
        """
        rates = {d.check: rate for d in descents if (rate := d.estimate()).reliable}
        if not rates:
            return SubsetResult(reason=self._explain_failure(descents))
        parts = []
        for check in rates:
            # A failure on several margins is shared among their runs, so that it counts once.
            broken_counts = descents[check].states.scored.broken[:, list(rates)].sum(axis=1)
            part = descents[check].estimate(1 / np.maximum(broken_counts, 1))
            parts.append([part.rate, part.low, part.high])
        rate, low, high = np.sum(parts, axis=0)
        unreached = [descent for descent in descents if descent.check not in rates]
        leaves_out_crash_rule = (
            self._crash_rule_lacks_margin() and 0 not in rates and not self._crashed_alone(rates)
        )
        if leaves_out_crash_rule:
            unreached = [descent for descent in unreached if descent.check]
        unknown = sum(map(self._bound_unknown_rate, unreached))
        if unknown > high:
            widest = max(unreached, key=self._bound_unknown_rate)
            return SubsetResult(reason=self._explain_failure([widest]))
        high = min(high + unknown, 1)
        random = self._first_level.scored
        plain_low = clopper_pearson_interval(int(random.failed.sum()), len(random))[0]
        if (least := max(lower_bound, plain_low)) > high:
            return SubsetResult(
                reason=f"other cases show a rate of at least {least:.2g}, above its estimate of "
                f"{rate:.2g}, so there are failures that no falling margin leads to"
            )
        return SubsetResult(
            overall=FailureRate(rate=rate, low=low, high=high),
            rates=rates,
            unreached=[descent.check for descent in unreached],
            leaves_out_crash_rule=leaves_out_crash_rule,
        )

    def _crash_rule_lacks_margin(self) -> bool:
        """Returns whether the episodes' return has to stand in for the crash rule's margin."""
        return not self._first_level.scored.has_rule_margin.any()

    def _crashed_alone(self, rates: dict[int, FailureRate]) -> bool:
        """Returns whether an episode met the crash rule and broke none of the checks in `rates`."""
        return any(row[0] and not any(row[c] for c in rates) for row in self._broken_together)

    def _bound_unknown_rate(self, descent: Descent) -> float:
        """Returns an upper bound on a check's rate where its simulation gave no reliable one."""
        broken = self._first_level.scored.broken[:, descent.check]
        plain_high = clopper_pearson_interval(int(broken.sum()), len(broken))[1]
        # Its few episodes leave the level's own probability uncertain too.
        return min(plain_high, 10 * max(descent.rough_bound, descent.rate))

    def _explain_failure(self, descents: list[Descent]) -> str:
        """Returns a clause that says why the most promising simulation gave no rate."""
        descent = min(descents, key=lambda descent: (not descent.rate, descent.probability))
        if descent.check:
            margin = f"the margin of {self._check_names[descent.check]}"
        elif self._crash_rule_lacks_margin():
            margin = "the return"
        else:
            margin = "the margin of the crash rule"
        if descent.rate:
            return f"the failures that {margin} led to descend from too few random cases"
        if descent.is_stalled and descent.probability == 1:
            return f"{margin} is flat, so nothing leads toward a failure"
        least = descent.states.margins(descent.check).min()
        return f"the levels of {margin} stalled at {least:.3g}, without a failure"
