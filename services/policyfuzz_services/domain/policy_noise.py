"""Noise for stochastic policies, fixed by each episode's seed and step and by nothing else."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.hashing import mix


class Noise:
    def __init__(self, seeds: Array) -> None:
        self._streams = seeds.astype(np.uint64)

    def uniform(self, rows: Array, size: int) -> Array:
        """Draws `size` numbers strictly between 0 and 1 for each row."""
        self._streams[rows] = streams = mix(self._streams[rows])
        bits = mix(streams[:, None] ^ mix(np.arange(size, dtype=np.uint64)))
        return np.asarray(((bits >> np.uint64(12)) + 0.5) / 2**52)

    def normal(self, rows: Array, size: int) -> Array:
        radius = np.sqrt(-2 * np.log(self.uniform(rows, size)))
        return np.asarray(radius * np.cos(2 * np.pi * self.uniform(rows, size)))

    def gumbel(self, rows: Array, size: int) -> Array:
        """Added to logits, this makes their argmax a sample."""
        return np.asarray(-np.log(-np.log(self.uniform(rows, size))))
