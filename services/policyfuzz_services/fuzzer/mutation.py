"""The one mutation that every strategy uses.

A number gets Gaussian noise of its step, and is clipped. A category changes with probability 0.1.
No mutant equals its parent. An integer whose step is 0 counts as a category.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import InputSpace

_CHANGE_PROBABILITY = 0.1


class Mutation:
    """Adds noise to each number, and changes each category with probability 0.1."""

    def __init__(self, space: InputSpace) -> None:
        self._cyclic = space.cyclic
        self._low, self._high = space.low, space.high
        # The first release stored integers with no step, and its campaigns go on as they began.
        stepped = np.array([c.kind == "integer" and c.step > 0 for c in space.coordinates])
        self._real = np.flatnonzero(space.mutable & ~space.discrete)
        self._integer = np.flatnonzero(space.mutable & stepped)
        self._categorical = np.flatnonzero(space.mutable & space.discrete & ~stepped)
        self._steps = np.array([c.step for c in space.coordinates])
        self._log = np.array([c.log for c in space.coordinates])
        self._uniform = np.array([c.uniform_step for c in space.coordinates])

    def __call__(self, parents: Array, rng: np.random.Generator) -> Array:
        children = parents.copy()
        if len(self._real):
            children[:, self._real] += self._moves(self._real, parents, rng)
        if len(self._integer):
            children[:, self._integer] += np.rint(self._moves(self._integer, parents, rng))
        if len(self._categorical):
            children[:, self._categorical] = self._changed(parents[:, self._categorical], rng)
        children = np.clip(children, self._low, self._high)
        if len(self._integer):
            self._move_by_one(children, np.flatnonzero((children == parents).all(axis=1)), rng)
        return np.asarray(children)

    def _moves(self, columns: Array, parents: Array, rng: np.random.Generator) -> Array:
        """On a logarithmic coordinate, a step is the same share of the range's logarithm."""
        moves, is_log = self._noise(columns, len(parents), rng), self._log[columns]
        low, high = self._low[columns[is_log]], self._high[columns[is_log]]
        shares = np.clip(moves[:, is_log] / (high - low), -1, 1)
        moves[:, is_log] = parents[:, columns[is_log]] * ((high / low) ** shares - 1)
        return moves

    def _noise(self, columns: Array, count: int, rng: np.random.Generator) -> Array:
        noise, uniform = rng.standard_normal((count, len(columns))), self._uniform[columns]
        noise[:, uniform] = rng.uniform(-1, 1, (count, int(uniform.sum())))
        return np.asarray(noise * self._steps[columns])

    def _move_by_one(self, children: Array, rows: Array, rng: np.random.Generator) -> None:
        """For the children that rounding or clipping has left equal to their parents."""
        columns = rng.choice(self._integer, len(rows))
        values, moves = children[rows, columns], rng.choice([-1, 1], len(rows))
        outside = (values + moves < self._low[columns]) | (values + moves > self._high[columns])
        children[rows, columns] += np.where(outside, -moves, moves)

    def _changed(self, values: Array, rng: np.random.Generator) -> Array:
        change = np.asarray(rng.random(values.shape) < _CHANGE_PROBABILITY)
        if not len(self._real) + len(self._integer):
            unchanged = np.flatnonzero(~change.any(axis=1))
            # The study's walker advances its first obstacle when no other has changed.
            forced = 0 if self._cyclic else rng.integers(values.shape[1], size=len(unchanged))
            change[unchanged, forced] = True
        low = self._low[self._categorical]
        sizes = self._high[self._categorical] - low + 1
        shifts = 1 if self._cyclic else 1 + np.floor(rng.random(values.shape) * (sizes - 1))
        return np.asarray(low + (values - low + change * shifts) % sizes)
