"""Subset simulation on one margin: a rare rate as a product of rates from level to level."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.intervals import ALPHA
from policyfuzz_services.domain.jobs.estimate import FailureRate
from policyfuzz_services.jobs.estimate.chains import Chains, ChainStates

LEVEL_SHARE = 0.1
_MOST_TIED = 0.5
_LEAST_ANCESTORS = 4
_LEAST_STEPS = 3
# The levels and the steps' sizes are chosen from the sample, which ties the ancestors a little.
_WIDENING = 1.1


@dataclass(frozen=True)
class Descent:
    """Where the levels ended. Every failure lies within the last one."""

    states: ChainStates
    probability: float
    """That of the last level."""
    check: int
    random_cases: int
    episodes: int
    is_stalled: bool = False
    """Whether it ended because no lower level could be told from the last."""

    @property
    def failing(self) -> Array:
        return np.asarray(self.states.observed.broken[:, self.check])

    @property
    def rate(self) -> float:
        return float(self.probability * self.failing.mean())

    @property
    def bound(self) -> float:
        """A rough upper bound for a descent that has met no failure."""
        return self.probability * min(1, 4 / (LEVEL_SHARE * len(self.states)))

    def estimate(self, weights: Array | None = None) -> FailureRate:
        """The rate of the failures, each of which may count with a weight below 1.

        States of one ancestor are correlated, along chains and across levels, while those of
        different ancestors are nearly independent. So the variance comes from how unevenly the
        ancestors share the failures (Chan and Lai, 2013), and the interval is on the logarithm.
        """
        counts = self.failing * (1.0 if weights is None else weights)
        if not counts.any():
            return FailureRate(rate=0, low=0, high=self.bound, reliable=False)
        rate = self.probability * counts.mean()
        concentration = np.sum((np.bincount(self.states.ancestors, counts) / counts.sum()) ** 2)
        if (ancestors := 1 / concentration) < _LEAST_ANCESTORS:
            return FailureRate(rate=rate, low=0, high=1, reliable=False)
        variance = -math.log1p(1 / self.random_cases - concentration)
        half = _WIDENING * stdtrit(ancestors - 1, 1 - ALPHA / 2) * math.sqrt(max(variance, 0))
        # The estimate is skewed: it is more often below the truth than above.
        high = min(rate * math.exp(half + variance / 2), 1)
        return FailureRate(rate=rate, low=rate * math.exp(-half), high=high)


def levels_between(probability: float, rate: float) -> int:
    """How many times chains must grow to come from a level's probability down to a rate."""
    return max(1, math.ceil(math.log(rate / probability) / math.log(LEVEL_SHARE) - 0.7))


def descend(
    random: ChainStates,
    chains: Chains,
    check: int,
    rng: np.random.Generator,
    *,
    budget: int,
    expected: float,
    floor: float,
) -> Descent:
    """Lowers the level until failures are common, or its probability is below `floor`.

    `budget` is shared among the levels that lie before the `expected` rate.
    """
    states, probability, spent = random, 1.0, 0

    def ended(is_stalled: bool = False) -> Descent:
        return Descent(states, probability, check, len(random), spent, is_stalled)

    while True:
        scores = states.scores(check)
        failing = np.mean(scores == -np.inf)
        if failing >= LEVEL_SHARE or (probability <= floor and not failing):
            return ended()
        if (level := _next_level(scores)) is None:
            return ended(is_stalled=True)
        rate = probability * failing or min(expected, probability * LEVEL_SHARE**2)
        # A level more than expected must not find the budget spent.
        size = int((budget - spent) / (levels_between(probability, rate) + 0.5 * (not failing)))
        within = np.flatnonzero(scores <= level)
        # Longer chains from fewer seeds would lose ancestors, and very short ones do not mix.
        count = min(len(within), size // _LEAST_STEPS)
        if count < _LEAST_ANCESTORS or (failing and size < LEVEL_SHARE * len(states)):
            return ended()
        copies = max(1, round(LEVEL_SHARE * size / count))
        seeds = states[np.repeat(rng.choice(within, count, replace=False), copies)]
        probability *= len(within) / len(states)
        states = chains.grow(seeds, level, size // len(seeds))
        spent += len(states) - len(seeds)


def _next_level(scores: Array) -> float | None:
    level = float(np.quantile(scores, LEVEL_SHARE, method="higher"))
    if np.mean(scores <= level) <= _MOST_TIED:
        return level
    below = scores[scores < level]
    return float(below.max()) if len(below) and below.max() > -np.inf else None
