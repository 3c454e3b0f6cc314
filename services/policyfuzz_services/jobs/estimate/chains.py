"""Markov chains that sample the cases whose margin is at most some level.

This is the adaptive conditional sampling of Papaioannou, Betz, Zwirglmaier and Straub (2015).

The inputs as independent standard normal numbers, in which a Markov chain can move.

Subset simulation on one margin: a rare rate as a product of rates from level to level.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

_LEAST_SHARE = 1e-15


class NormalSpace:
    """Seeds have no neighbours, and neither have inputs whose distribution is not declared.

    Those are the *rest* of a case, which can only be kept or drawn anew.
    """

    def __init__(self, space: InputSpace, draw: Callable[[int], Cases], is_declared: bool) -> None:
        """`draw` returns so many independent random cases."""
        self.draw = draw
        self._coordinates = {
            column: c
            for column, c in enumerate(space.coordinates)
            if is_declared and c.kind != "seed" and c.low != c.high
        }
        self.dim = len(self._coordinates)

    def points(self, cases: Cases, rng: np.random.Generator | None = None) -> Array:
        """An integer or a choice stands for a stretch: with `rng` any point, else its middle."""
        shares = np.empty((len(cases), self.dim))
        for own, (column, coordinate) in enumerate(self._coordinates.items()):
            values = cases.inputs[:, column]
            shares[:, own] = below = coordinate.shares_below(values)
            if coordinate.kind != "real":
                width = coordinate.shares_below(values + 1) - below
                shares[:, own] += width * (rng.random(len(cases)) if rng else 0.5)
        return np.asarray(ndtri(np.clip(shares, _LEAST_SHARE, 1 - _LEAST_SHARE)))

    def cases(self, points: Array, rest: Cases) -> Cases:
        inputs, shares = rest.inputs.copy(), ndtr(points)
        for own, (column, coordinate) in enumerate(self._coordinates.items()):
            inputs[:, column] = coordinate.quantiles(shares[:, own])
        return Cases.of(inputs, rest.env_seeds)


_TARGET_ACCEPTANCE = 0.44
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 0.6, 0.05, 4.0
_LEAST_SPREAD = 0.05
_LEAST_REDRAWN, _MOST_REDRAWN = 0.1, 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainStates(Batch):
    points: Array
    observed: ScoredCases
    ancestors: Array
    """The random case that each descends from."""

    def scores(self, check: int) -> Array:
        """The margin, but lowest of all for a failure, since a return has no zero to cross."""
        observed = self.observed
        margins = np.nan_to_num(observed.margins[:, check], nan=np.inf)
        scores = np.where(observed.broken[:, check], -np.inf, margins)
        return np.asarray(np.where(observed.complete, scores, np.inf))


class Chains:
    def __init__(
        self, space: NormalSpace, observe: ScoreFunction, check: int, rng: np.random.Generator
    ) -> None:
        self._space, self._observe, self._check, self._rng = space, observe, check, rng
        self._scale = _FIRST_SCALE
        # Accepted and proposed moves that keep the rest of a case, and that draw it anew.
        self._moves = np.ones((2, 2))

    def grow(self, seeds: ChainStates, level: float, steps: int) -> ChainStates:
        """Returns the seeds and the states after each of so many steps."""
        spread = seeds.points.std(axis=0) if len(seeds) > 1 else np.ones(self._space.dim)
        self._moves = 1 + self._moves / 4
        states = [seeds]
        for step in range(1, steps + 1):
            deviations = np.minimum(self._scale * np.maximum(spread, _LEAST_SPREAD), 1)
            states.append(self._moved(states[-1], level, deviations, gain=step**-0.5))
        return ChainStates.concatenate(states)

    def _moved(self, now: ChainStates, level: float, deviations: Array, gain: float) -> ChainStates:
        rng, count = self._rng, len(now)
        kept_rate, redrawn_rate = self._moves[:, 0] / self._moves[:, 1]
        harmless = min(redrawn_rate / kept_rate, 1)
        share = np.clip(harmless, _LEAST_REDRAWN, _MOST_REDRAWN) if self._space.dim else 1
        is_redrawn = rng.random(count) < share
        rest = Cases.concatenate([now.observed.cases, self._space.draw(count)])
        # This leaves the normal distribution as it is, so only the level can refuse a move.
        noise = rng.standard_normal(now.points.shape)
        points = np.sqrt(1 - deviations**2) * now.points + deviations * noise
        cases = self._space.cases(points, rest[np.arange(count) + count * is_redrawn])
        proposed = ChainStates(
            points=points, observed=self._observe(cases), ancestors=now.ancestors
        )
        accepted = proposed.scores(self._check) <= level
        for row, own in enumerate((~is_redrawn, is_redrawn)):
            self._moves[row] += accepted[own].sum(), own.sum()
        # Moves that a new seed spoils say nothing of the step's size.
        acceptance = min(accepted.mean() / (1 - share + share * harmless), 1)
        scale = self._scale * np.exp(gain * (acceptance - _TARGET_ACCEPTANCE))
        self._scale = float(np.clip(scale, _LEAST_SCALE, _MOST_SCALE))
        return ChainStates.concatenate([now, proposed])[np.arange(count) + count * accepted]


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
