"""The float32 vector that is recorded for an observation."""

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import Spaces

_POOLED_SIZE = 64


class StateEncoder:
    """Flattens and joins an observation's tensors; one too large, such as an image, is pooled."""

    def __init__(self, spaces: Spaces) -> None:
        self._specs = spaces.observations
        self._pooled = sum(spec.size for spec in self._specs) > limits.STATE_SIZE
        bounds = {spec.name: np.stack(spec.bounds()) for spec in self._specs}
        with np.errstate(over="ignore", invalid="ignore"):
            self.low, self.high = self._join(bounds).tolist()

    def __call__(self, observations: Arrays) -> Array:
        return self._join(observations).astype(np.float32)

    def _join(self, observations: Arrays) -> Array:
        return np.concatenate([self._flat(observations[spec.name]) for spec in self._specs], axis=1)

    def _flat(self, batch: Array) -> Array:
        flat = batch.reshape(len(batch), -1)
        size = flat.shape[1]
        if not self._pooled or size <= _POOLED_SIZE:
            return flat
        edges = np.arange(_POOLED_SIZE + 1) * size // _POOLED_SIZE
        return np.asarray(np.add.reduceat(flat, edges[:-1], 1, np.float64) / np.diff(edges))
