"""Equal bins over a box, and how often each cell of them has been visited."""

from collections import Counter

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import hash_rows
from policyfuzz_services.domain.statistics import clip_to_finite


class Grid:
    saved = ("_low", "_high")

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._low = self._high = np.zeros(0)

    @property
    def placed(self) -> bool:
        return len(self._low) > 0

    def place(self, low: Array, high: Array) -> None:
        """Equal bounds are moved half a unit apart each way."""
        margin = np.where(high > low, 0, np.maximum(0.5, np.spacing(np.abs(low))))
        self._low, self._high = low - margin, high + margin

    def cells(self, points: Array) -> Array:
        """Returns each point's bin along each axis; outliers go to the edge bins."""
        shares = (clip_to_finite(points) - self._low) / (self._high - self._low)
        return np.asarray(np.clip(shares * self._bins, 0, self._bins - 1).astype(np.int64))


class Visits:
    """Cells are known by their hashes, since there are too many to number."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def visit(self, cells: Array) -> Array:
        """Counts the visits in order, and returns how many to its cell came before each."""
        earlier = []
        for key in hash_rows(cells, np.zeros(len(cells))).tolist():
            earlier.append(self._counts[key])
            self._counts[key] += 1
        return np.array(earlier, dtype=np.int64)

    def get_state(self) -> Array:
        return np.array(list(self._counts.items()), dtype=np.uint64).reshape(-1, 2)

    def set_state(self, state: Array) -> None:
        self._counts = Counter(dict(state.tolist()))
