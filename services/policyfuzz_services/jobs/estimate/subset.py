"""Subset simulation on each margin by itself, so that one requirement's units hide no other's.

A lower bound on the failure rate that owes nothing to the margin.

Subset simulation misses failures that no falling margin leads to. Importance sampling from a wider
distribution meets some of those.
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
    NormalSpace,
    descend,
)
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

_WIDTHS = np.array([1.5, 2.0, 3.0])
_RESAMPLES, _QUANTILE = 1_000, 0.01


def importance_sampling_bound(
    space: NormalSpace, observe: ScoreFunction, count: int, rng: np.random.Generator
) -> float:
    points = rng.choice(_WIDTHS, (count, 1)) * rng.standard_normal((count, space.dim))
    failed = observe(space.cases(points, space.draw(count))).failed
    squares = np.sum(points[failed] ** 2, axis=1, keepdims=True)
    # The logarithms of each wider density over the true one.
    ratios = squares * (1 - _WIDTHS**-2) / 2 - space.dim * np.log(_WIDTHS)
    weights = np.exp(-logsumexp(ratios, axis=1, b=1 / len(_WIDTHS))) if len(ratios) else np.zeros(0)
    resampled = [rng.poisson(1, len(weights)) @ weights for _ in range(_RESAMPLES)]
    return float(np.quantile(resampled, _QUANTILE)) / count


_PILOT_SHARE, _MOST_PILOT_SHARE, _CROSS_CHECK_SHARE = 0.12, 0.35, 0.08
_LOWEST_RATE, _TYPICAL_RATE = 1e-12, 1e-8
_NEGLIGIBLE = 1e-3
_MOST_PILOT_EPISODES = 5_000


@dataclass(frozen=True)
class SubsetResult:
    overall: FailureRate | None = None
    """None if it is not reliable, for the `reason`."""
    reason: str = ""
    rates: dict[int, FailureRate] = field(default_factory=dict)
    """By check, where the levels reached enough failures."""
    unreached: list[int] = field(default_factory=list)
    """The checks whose margins led to no failure, and which hardly add to the interval."""
    leaves_out_crash_rule: bool = False


class SubsetSimulation:
    def __init__(
        self,
        space: NormalSpace,
        observe: ScoreFunction,
        random: ScoredCases,
        names: list[str],
        rng: np.random.Generator,
    ) -> None:
        """`random` holds independent random cases that ran to their end: the first level."""
        self._space, self._run, self._names, self._rng = space, observe, names, rng
        self._random = ChainStates(
            points=space.points(random.cases, rng),
            observed=random,
            ancestors=np.arange(len(random)),
        )
        self._spent = 0
        self._combinations = {tuple(row) for row in random.broken[random.failed]}

    def run(self, budget: int) -> SubsetResult:
        pilots = self._pilots(budget)
        if not (best := max(pilot.rate for pilot in pilots)):
            return SubsetResult(reason=self._why_not(pilots))
        checked = int(_CROSS_CHECK_SHARE * budget) * bool(self._space.dim)
        wanted = [pilot for pilot in pilots if pilot.rate >= _NEGLIGIBLE * best]
        runs: dict[int, Descent] = {}
        for pilot in sorted(wanted, key=lambda own: own.rate):
            waiting = sum(math.sqrt(own.rate) for own in wanted if own.check not in runs)
            # Even the least of them needs enough to keep its ancestors.
            share = (math.sqrt(pilot.rate) / waiting + 1 / (len(wanted) - len(runs))) / 2
            own = int(share * (budget - checked - self._spent))
            runs[pilot.check] = self._descend(
                pilot.check, own, pilot.rate, _NEGLIGIBLE * pilot.rate
            )
        least = checked and importance_sampling_bound(
            self._space, self._observe, checked, self._rng
        )
        return self._combined([runs.get(pilot.check, pilot) for pilot in pilots], least)

    def _pilots(self, budget: int) -> list[Descent]:
        """Small runs, which tell how many levels each margin needs, and which margins matter."""
        count = len(self._names)
        own = int(min(_PILOT_SHARE, _MOST_PILOT_SHARE / count) * budget)
        pilots: list[Descent] = []
        for check in range(count):
            best = max([0.0, *(pilot.rate for pilot in pilots)])
            floor = max(_LOWEST_RATE, _NEGLIGIBLE * best)
            expected = max(floor, _TYPICAL_RATE)
            pilots.append(self._descend(check, min(own, _MOST_PILOT_EPISODES), expected, floor))
        return pilots

    def _descend(self, check: int, budget: int, expected: float, floor: float) -> Descent:
        chains = Chains(self._space, self._observe, check, self._rng)
        return descend(
            self._random, chains, check, self._rng, budget=budget, expected=expected, floor=floor
        )

    def _observe(self, cases: Cases) -> ScoredCases:
        observed = self._run(cases)
        self._spent += len(cases)
        self._combinations |= set(map(tuple, np.unique(observed.broken[observed.failed], axis=0)))
        return observed

    def _combined(self, descents: list[Descent], least: float) -> SubsetResult:
        rates = {d.check: rate for d in descents if (rate := d.estimate()).reliable}
        if not rates:
            return SubsetResult(reason=self._why_not(descents))
        # A failure on several margins is shared among their runs, so that it counts once.
        shared = [
            descents[check].estimate(
                1
                / np.maximum(descents[check].states.observed.broken[:, list(rates)].sum(axis=1), 1)
            )
            for check in rates
        ]
        rate, low, high = np.sum([[own.rate, own.low, own.high] for own in shared], axis=0)
        others = [descent for descent in descents if descent.check not in rates]
        is_left_out = self._has_only_return() and 0 not in rates and not self._fails_alone(rates)
        others = [descent for descent in others if descent.check or not is_left_out]
        unknown = sum(self._bound(descent) for descent in others)
        if unknown > high:
            return SubsetResult(reason=self._why_not([max(others, key=self._bound)]))
        random = self._random.observed
        least = max(least, clopper_pearson_interval(int(random.failed.sum()), len(random))[0])
        if least > (high := min(high + unknown, 1)):
            return SubsetResult(
                reason=f"other cases show a rate of at least {least:.2g}, above its estimate of "
                f"{rate:.2g}, so there are failures that no falling margin leads to"
            )
        return SubsetResult(
            overall=FailureRate(rate=rate, low=low, high=high),
            rates=rates,
            unreached=[descent.check for descent in others],
            leaves_out_crash_rule=is_left_out,
        )

    def _has_only_return(self) -> bool:
        return not self._random.observed.has_rule_margin.any()

    def _fails_alone(self, rates: dict[int, FailureRate]) -> bool:
        """Whether an episode met the crash rule and broke none of those requirements."""
        return any(row[0] and not any(row[c] for c in rates) for row in self._combinations)

    def _bound(self, descent: Descent) -> float:
        """For a margin whose rate is not known."""
        broken = self._random.observed.broken[:, descent.check]
        plain = clopper_pearson_interval(int(broken.sum()), len(broken))[1]
        # Its few episodes leave the level's own probability uncertain too.
        return min(plain, 10 * max(descent.bound, descent.rate))

    def _why_not(self, descents: list[Descent]) -> str:
        descent = min(descents, key=lambda own: (not own.rate, own.probability))
        is_return = not descent.check and self._has_only_return()
        name = self._names[descent.check]
        margin = (
            "the return"
            if is_return
            else f"the margin of {name if descent.check else 'the crash rule'}"
        )
        if descent.rate:
            return f"the failures that {margin} led to descend from too few random cases"
        if descent.is_stalled and descent.probability == 1:
            return f"{margin} is flat, so nothing leads toward a failure"
        least = descent.states.scores(descent.check).min()
        return f"the levels of {margin} stalled at {least:.3g}, without a failure"
