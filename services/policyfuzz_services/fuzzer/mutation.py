"""The one mutation that every strategy uses."""

import numpy as np

from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.spaces import InputSpace

_CHANGE_PROBABILITY = 0.1


class Mutation:
    """Adds noise to each real coordinate, and changes each discrete one with probability 0.1."""

    def __init__(self, space: InputSpace) -> None:
        self._cyclic = space.cyclic
        self._low, self._high = space.low, space.high
        self._real = np.flatnonzero(space.mutable & ~space.discrete)
        self._discrete = np.flatnonzero(space.mutable & space.discrete)
        self._steps = np.array([space.coordinates[i].step for i in self._real])
        self._uniform = np.array([space.coordinates[i].uniform_step for i in self._real], bool)

    def __call__(self, parents: Array, rng: np.random.Generator) -> Array:
        children = parents.copy()
        if len(self._real):
            children[:, self._real] += self._noise(len(parents), rng)
        if len(self._discrete):
            children[:, self._discrete] = self._changed(parents[:, self._discrete], rng)
        return np.asarray(np.clip(children, self._low, self._high))

    def _noise(self, count: int, rng: np.random.Generator) -> Array:
        noise = rng.standard_normal((count, len(self._real)))
        noise[:, self._uniform] = rng.uniform(-1, 1, (count, int(self._uniform.sum())))
        return np.asarray(noise * self._steps)

    def _changed(self, values: Array, rng: np.random.Generator) -> Array:
        change = np.asarray(rng.random(values.shape) < _CHANGE_PROBABILITY)
        if not len(self._real):
            unchanged = np.flatnonzero(~change.any(axis=1))
            # The study's walker advances its first obstacle when no other has changed.
            forced = 0 if self._cyclic else rng.integers(values.shape[1], size=len(unchanged))
            change[unchanged, forced] = True
        low = self._low[self._discrete]
        sizes = self._high[self._discrete] - low + 1
        shifts = 1 if self._cyclic else 1 + np.floor(rng.random(values.shape) * (sizes - 1))
        return np.asarray(low + (values - low + change * shifts) % sizes)
