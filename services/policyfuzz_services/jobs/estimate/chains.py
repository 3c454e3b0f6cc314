"""Markov chains that sample the cases whose margin is at most some level.

This is the adaptive conditional sampling of Papaioannou, Betz, Zwirglmaier and Straub (2015).
"""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.observations import Observe, Observed

_TARGET_ACCEPTANCE = 0.44
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 0.6, 0.05, 4.0
_LEAST_SPREAD = 0.05
_LEAST_REDRAWN, _MOST_REDRAWN = 0.1, 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class ChainStates(Batch):
    points: Array
    observed: Observed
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
        self, space: NormalSpace, observe: Observe, check: int, rng: np.random.Generator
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
