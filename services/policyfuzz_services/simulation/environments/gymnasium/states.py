"""Encodes an observation as the float32 state vector that is recorded for it."""

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import Spaces

_POOLED_SIZE = 64


class StateEncoder:
    """Flattens and joins an observation's tensors into a state vector, pooling large ones."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces, self._specs = spaces, spaces.observations
        self._pooled = sum(spec.size for spec in self._specs) > limits.STATE_SIZE
        bounds = {spec.name: np.stack(spec.bounds()) for spec in self._specs}
        with np.errstate(over="ignore", invalid="ignore"):
            self.low, self.high = self._concatenate(bounds).tolist()

    def __call__(self, observations: Arrays) -> Array:
        """Returns the state vector of each observation of a batch."""
        return self._concatenate(observations).astype(np.float32)

    def _concatenate(self, observations: Arrays) -> Array:
        """Returns the flattened tensors side by side, with one row for each episode."""
        return np.hstack([self._flatten(observations[spec.name]) for spec in self._specs])

    def _flatten(self, batch: Array) -> Array:
        """Flattens each row of a tensor, and averages it to 64 values if the state is pooled."""
        flat = batch.reshape(len(batch), -1)
        size = flat.shape[1]
        if not self._pooled or size <= _POOLED_SIZE:
            return flat
        edges = np.arange(_POOLED_SIZE + 1) * size // _POOLED_SIZE
        return np.asarray(np.add.reduceat(flat, edges[:-1], 1, np.float64) / np.diff(edges))
