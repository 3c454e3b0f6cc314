"""Statistics of a stream, which free a method from its environment's units."""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories

_LARGEST = 1e15
_MOST_DEVIATIONS = 1e3
_LEAST_DEVIATION = 1e-9
_RECENT = 1_000


def finite(values: Array) -> Array:
    """Returns float64 values that can be squared, although a state may be infinite."""
    return np.asarray(np.fmax(np.fmin(values, _LARGEST, dtype=np.float64), -_LARGEST))


def in_groups(paths: Trajectories, size: int) -> Iterator[Trajectories]:
    return (paths[start : start + size] for start in range(0, len(paths), size))


class Moments:
    """The mean and the deviation of each column. One that has not varied is only centred."""

    def __init__(self) -> None:
        self._count = 0
        self._mean: Array = np.zeros(())
        self._variance: Array = np.zeros(())

    def add(self, rows: Array) -> None:
        # Sums along a contiguous axis are many times faster when there are few columns.
        columns = finite(np.ascontiguousarray(rows.T))
        self._count += len(rows)
        share = len(rows) / self._count
        shift = columns.mean(axis=-1) - self._mean
        self._mean = self._mean + share * shift
        within = (1 - share) * self._variance + share * columns.var(axis=-1)
        self._variance = within + share * (1 - share) * shift**2

    def standardise(self, rows: Array) -> Array:
        """Before the first `add`, it returns the rows as they are."""
        if not self._count:
            return finite(rows)
        deviation = np.sqrt(self._variance)
        scale = np.where(deviation > _LEAST_DEVIATION, deviation, 1.0)
        scores = (finite(rows) - self._mean) / scale
        return np.asarray(np.clip(scores, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))

    def get_state(self) -> tuple[int, Array, Array]:
        return self._count, self._mean, self._variance

    def set_state(self, state: tuple[int, Array, Array]) -> None:
        self._count, self._mean, self._variance = state


class Reservoir:
    """A uniform sample of the rows so far: those with the smallest random keys."""

    saved = ("seen", "rows", "_keys")

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        self._capacity = capacity
        self.seen = 0
        self.rows: Array = np.zeros((0, *shape), dtype=np.float32)
        self._keys: Array = np.zeros(0)

    def add(self, rows: Array, rng: np.random.Generator) -> None:
        self.seen += len(rows)
        keys = np.append(self._keys, rng.random(len(rows)))
        kept = np.argsort(keys, kind="stable")[: self._capacity]
        if (kept >= len(self._keys)).any():
            self.rows, self._keys = np.concatenate([self.rows, rows])[kept], keys[kept]


class Outliers:
    """Marks values above a fixed threshold or, with none, above most of the last 1,000."""

    saved = ("_recent",)

    def __init__(self, threshold: float | None, share: float) -> None:
        self._threshold = threshold
        self._share = share
        self._recent: Array = np.zeros(0)

    def observe(self, values: Array) -> Array:
        if self._threshold is not None:
            return values > self._threshold
        threshold = np.quantile(self._recent, 1 - self._share) if len(self._recent) else np.inf
        self._recent = np.append(self._recent, values)[-_RECENT:]
        return np.asarray(values > threshold)
