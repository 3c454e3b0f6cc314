"""Subset simulation on one margin: a rare rate as a product of rates from level to level.

Markov chains sample the cases whose margin is at most each level, by the adaptive conditional
sampling of Papaioannou, Betz, Zwirglmaier and Straub (2015).

A *check* is the crash rule or one requirement. A *descent* is one subset simulation, which lowers
the level of one check's margin step by step.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

_LEVEL_SHARE = 0.1
"""The probability of each level, given the one before."""
_TARGET_ACCEPTANCE = 0.44
_FIRST_SCALE, _MIN_SCALE, _MAX_SCALE = 0.6, 0.05, 4.0
_MIN_SPREAD = 0.05
_MIN_REDRAWN_SHARE, _MAX_REDRAWN_SHARE = 0.1, 0.9
_MAX_TIED_SHARE = 0.5
_MIN_ANCESTORS = 4
_MIN_CHAIN_STEPS = 3
# The levels and the steps' sizes are chosen from the sample, which ties the ancestors a little.
_INTERVAL_WIDENING = 1.1


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainStates(Batch):
    """States of Markov chains: points of the normal space, with their cases and scores."""

    points: Array
    scored: ScoredCases
    ancestors: Array
    """The index of the random case from which each state descends."""

    def margins(self, check: int) -> Array:
        """Returns each state's margin on a check: -inf for a failure, inf for a refused case."""
        # A return that stands in for a margin has no zero to cross, so failures are marked.
        margins = np.nan_to_num(self.scored.margins[:, check], nan=np.inf)
        margins = np.where(self.scored.broken[:, check], -np.inf, margins)
        return np.asarray(np.where(self.scored.complete, margins, np.inf))


class Chains:
    """Markov chains that sample the cases whose margin on one check is at most a level."""

    def __init__(
        self, space: NormalSpace, score: ScoreFunction, check: int, rng: np.random.Generator
    ) -> None:
        self._space, self._score, self._check, self._rng = space, score, check, rng
        self._scale = _FIRST_SCALE
        # Accepted and proposed moves that keep the remainder of a case, and that draw it anew.
        self._moves = np.ones((2, 2))

    def grow(self, seeds: ChainStates, level: float, steps: int) -> ChainStates:
        """Runs a chain from each seed, and returns the seeds and the states after each step."""
        spread = seeds.points.std(axis=0) if len(seeds) > 1 else np.ones(self._space.dim)
        self._moves = 1 + self._moves / 4
        states = [seeds]
        for step in range(1, steps + 1):
            deviations = np.minimum(self._scale * np.maximum(spread, _MIN_SPREAD), 1)
            states.append(self._step(states[-1], level, deviations, gain=step**-0.5))
        return ChainStates.concatenate(states)

    def _step(
        self, current: ChainStates, level: float, deviations: Array, gain: float
    ) -> ChainStates:
        """Proposes a move for each chain, and returns the states after those within the level.

        It also adapts the size of later moves toward the target acceptance, at the rate `gain`.
        """
        rng, count = self._rng, len(current)
        kept_rate, redrawn_rate = self._moves[:, 0] / self._moves[:, 1]
        harmless = min(redrawn_rate / kept_rate, 1)
        share = np.clip(harmless, _MIN_REDRAWN_SHARE, _MAX_REDRAWN_SHARE) if self._space.dim else 1
        is_redrawn = rng.random(count) < share
        remainders = Cases.concatenate([current.scored.cases, self._space.draw(count)])
        # This leaves the normal distribution as it is, so only the level can refuse a move.
        noise = rng.standard_normal(current.points.shape)
        points = np.sqrt(1 - deviations**2) * current.points + deviations * noise
        cases = self._space.to_cases(points, remainders[np.arange(count) + count * is_redrawn])
        proposed = ChainStates(
            points=points, scored=self._score(cases), ancestors=current.ancestors
        )
        accepted = proposed.margins(self._check) <= level
        for row, is_of_kind in enumerate((~is_redrawn, is_redrawn)):
            self._moves[row] += accepted[is_of_kind].sum(), is_of_kind.sum()
        # Moves that a new seed spoils say nothing of the step's size.
        acceptance = min(accepted.mean() / (1 - share + share * harmless), 1)
        scale = self._scale * np.exp(gain * (acceptance - _TARGET_ACCEPTANCE))
        self._scale = float(np.clip(scale, _MIN_SCALE, _MAX_SCALE))
        return ChainStates.concatenate([current, proposed])[np.arange(count) + count * accepted]


@dataclass(frozen=True)
class Descent:
    """The last level of a subset simulation on one check. Every failure lies within it."""

    states: ChainStates
    probability: float
    """The probability that a random case lies within the last level."""
    check: int
    random_cases: int
    """The size of the first level."""
    is_stalled: bool = False
    """Whether the descent ended because no lower level could be told from the last."""

    @property
    def failing(self) -> Array:
        """Marks the states that break the check."""
        return np.asarray(self.states.scored.broken[:, self.check])

    @property
    def rate(self) -> float:
        """The point estimate of the check's failure rate."""
        return float(self.probability * self.failing.mean())

    @property
    def rough_bound(self) -> float:
        """A rough upper bound on the rate, for a descent that has met no failure."""
        return self.probability * min(1, 4 / (_LEVEL_SHARE * len(self.states)))

    def estimate(self, weights: Array | None = None) -> FailureRate:
        """Returns the failure rate with its interval. A failure may count with a weight below 1.

        States of one ancestor are correlated, along chains and across levels, while those of
        different ancestors are nearly independent. So the variance comes from how unevenly the
        ancestors share the failures (Chan and Lai, 2013), and the interval is on the logarithm.
        """
        counts = self.failing * (1.0 if weights is None else weights)
        if not counts.any():
            return FailureRate(rate=0, low=0, high=self.rough_bound, reliable=False)
        rate = self.probability * counts.mean()
        concentration = np.sum((np.bincount(self.states.ancestors, counts) / counts.sum()) ** 2)
        if (ancestors := 1 / concentration) < _MIN_ANCESTORS:
            return FailureRate(rate=rate, low=0, high=1, reliable=False)
        variance = -math.log1p(1 / self.random_cases - concentration)
        quantile = stdtrit(ancestors - 1, 1 - ALPHA / 2)
        half_width = _INTERVAL_WIDENING * quantile * math.sqrt(max(variance, 0))
        # The estimate is skewed: it is more often below the truth than above.
        high = min(rate * math.exp(half_width + variance / 2), 1)
        return FailureRate(rate=rate, low=rate * math.exp(-half_width), high=high)


def descend_levels(
    first_level: ChainStates,
    chains: Chains,
    check: int,
    rng: np.random.Generator,
    *,
    budget: int,
    expected: float,
    floor: float,
) -> Descent:
    """Lowers a check's level until failures are common, or its probability is below `floor`.

    `budget` is shared among the levels that lie before the `expected` rate.
    """
    states, probability, is_stalled = first_level, 1.0, False
    while True:
        margins = states.margins(check)
        failing_share = np.mean(margins == -np.inf)
        if failing_share >= _LEVEL_SHARE or (probability <= floor and not failing_share):
            break
        if (level := _next_level(margins)) is None:
            is_stalled = True
            break
        if failing_share:
            levels = float(_count_levels(probability, probability * failing_share))
        else:
            # A level more than expected must not find the budget spent.
            levels = _count_levels(probability, min(expected, probability * _LEVEL_SHARE**2)) + 0.5
        size = int(budget / levels)
        within = np.flatnonzero(margins <= level)
        # Longer chains from fewer seeds would lose ancestors, and very short ones do not mix.
        count = min(len(within), size // _MIN_CHAIN_STEPS)
        if count < _MIN_ANCESTORS or (failing_share and size < _LEVEL_SHARE * len(states)):
            break
        copies = max(1, round(_LEVEL_SHARE * size / count))
        seeds = states[np.repeat(rng.choice(within, count, replace=False), copies)]
        probability *= len(within) / len(states)
        states = chains.grow(seeds, level, size // len(seeds))
        budget -= len(states) - len(seeds)
    return Descent(states, probability, check, len(first_level), is_stalled)


def _count_levels(probability: float, rate: float) -> int:
    """Returns how many more levels lead from a level's probability down to a failure rate."""
    return max(1, math.ceil(math.log(rate / probability) / math.log(_LEVEL_SHARE) - 0.7))


def _next_level(margins: Array) -> float | None:
    """Returns the margin that the lowest tenth of the states reach; None if ties hide any lower."""
    level = float(np.quantile(margins, _LEVEL_SHARE, method="higher"))
    if np.mean(margins <= level) <= _MAX_TIED_SHARE:
        return level
    below = margins[margins < level]
    return float(below.max()) if len(below) and below.max() > -np.inf else None
