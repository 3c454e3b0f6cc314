"""Sorts behaviour descriptors into a two-dimensional grid."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.statistics import RunningMoments, clip_to_finite
from policyfuzz_services.fuzzer.models.grid import Grid

AXES = 2
_PERCENTILES = (1, 99)


class BehaviourMap:
    """A longer descriptor is standardised and projected on its first two principal components."""

    saved = ("_grid", "_moments", "_projection")

    def __init__(self, bins: int, bounds: list[list[float]] | None) -> None:
        self._bins = bins
        self._bounds = bounds
        self._grid = Grid(bins)
        self._moments = RunningMoments()
        self._projection: Array | None = None

    def fit(self, descriptors: Array) -> None:
        """Settles the projection, and the bounds if none were given."""
        if descriptors.shape[1] > AXES:
            self._moments.add(descriptors)
            scores = self._moments.standardise(descriptors)
            _, components = np.linalg.eigh(scores.T @ scores)
            self._projection = components[:, ::-1][:, :AXES].copy()
        estimated = np.percentile(self._points(descriptors), _PERCENTILES, axis=0)
        self._grid.place(*(np.transpose(self._bounds) if self._bounds else estimated))

    def cells(self, descriptors: Array) -> Array:
        """Returns the number of each descriptor's cell."""
        rows, columns = self._grid.cells(self._points(descriptors)).T
        return np.asarray(rows * self._bins + columns)

    def _points(self, descriptors: Array) -> Array:
        if self._projection is None:
            return np.broadcast_to(clip_to_finite(descriptors), (len(descriptors), AXES))
        return np.asarray(self._moments.standardise(descriptors) @ self._projection)
