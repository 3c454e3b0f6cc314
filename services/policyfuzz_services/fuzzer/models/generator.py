"""Learns a distribution of inputs, and draws new ones that lie in the input space."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.fuzzer.models.diffusion import Diffusion

_TRIES = 10


class InputGenerator:
    """Models each coordinate that can mutate on [-1, 1], where k values are k equal bins."""

    saved = ("_diffusion", "_examples")

    def __init__(self, space: InputSpace, learning_rate: float, rng: np.random.Generator) -> None:
        self._space = space
        self._rng = rng
        self._free = space.mutable
        self._discrete = space.discrete[self._free]
        self._diffusion = Diffusion(int(self._free.sum()), learning_rate, rng)
        self._examples: Array = np.zeros((0, space.dim))

    def start(self, examples: Array) -> None:
        """Takes random inputs, which supply missing bounds and the coordinates that are frozen."""
        self._examples = examples

    def train(self, inputs: Array, weights: Array, steps: int, batch: int) -> None:
        low, high = self._bounds()
        widths = np.where(high > low, high - low, 0) + self._discrete
        shares = (inputs[:, self._free] - low + self._discrete / 2) / np.where(widths, widths, 1)
        self._diffusion.train(2 * shares - 1, weights, steps, batch)

    def sample(self, count: int) -> Array:
        points = np.empty((count, len(self._discrete)))
        outside = np.arange(count)
        for _ in range(_TRIES):
            if len(outside):
                points[outside] = self._diffusion.sample(len(outside))
                outside = np.flatnonzero((np.abs(points[:, ~self._discrete]) > 1).any(axis=1))
        low, high = self._bounds()
        offsets = (np.nan_to_num(points) + 1) / 2 * (high - low + self._discrete)
        values = low + np.where(self._discrete, np.floor(offsets), offsets)
        inputs = self._examples[self._rng.integers(len(self._examples), size=count)]
        inputs[:, self._free] = np.clip(values, low, high)
        return np.asarray(inputs)

    def _bounds(self) -> tuple[Array, Array]:
        low, high = self._space.low, self._space.high
        low = np.where(np.isfinite(low), low, self._examples.min(axis=0))
        high = np.where(np.isfinite(high), high, self._examples.max(axis=0))
        return low[self._free], high[self._free]
