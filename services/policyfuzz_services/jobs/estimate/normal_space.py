"""Maps cases to points of a standard normal space, and back."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Cases

_MIN_QUANTILE = 1e-15
# A position within one of more values than these is as good as that value's middle.
_MAX_STEPPED_VALUES = 32


class NormalSpace:
    """The inputs as independent standard normal numbers, in which samplers move and learn.

    Seeds have no neighbours, and neither have inputs whose distribution is not declared. Those are
    the *remainder* of a case, which a sampler can only keep or draw anew.
    """

    def __init__(self, space: InputSpace, draw: Callable[[int], Cases], is_declared: bool) -> None:
        """Makes the normal space of an input space.

        Args:
            draw: Returns so many independent random cases.
            is_declared: Whether those follow the distributions that the space declares.
        """
        self.draw = draw
        self._by_column = {
            column: c
            for column, c in enumerate(space.coordinates)
            if is_declared and c.kind != "seed" and c.low != c.high
        }
        self.coordinates = list(self._by_column.values())
        """The coordinate of each axis."""
        self.columns = np.array(list(self._by_column), dtype=int)
        """The column of an input that belongs to each axis."""
        self.dim, self.contains = len(self._by_column), space.contains
        self._is_normal = np.array([bool(c.normal) for c in self.coordinates], dtype=bool)
        self._edges = {
            axis: c.shares_below(np.arange(c.low, c.high + 2))
            for axis, c in enumerate(self.coordinates)
            if c.kind != "real" and c.low is not None and c.high is not None
            if c.high - c.low < _MAX_STEPPED_VALUES and not c.normal
        }
        """The shares at which each value of a choice or a small integer begins and ends."""

    def to_points(self, cases: Cases, rng: np.random.Generator | None = None) -> Array:
        """Returns each case's point in the normal space.

        An integer or a choice maps to an interval: to a random point of it with `rng`, and else to
        its middle.
        """
        return _to_normal(self._shares(cases, rng))

    def to_positions(self, cases: Cases) -> Array:
        """Returns each case's position, which may lie outside the declared ranges.

        A *position* is like a point, but gives a coordinate that is not normal by the share of
        random values below it, which goes on evenly beyond 0 and 1.
        """
        shares = self._shares(cases)
        shares[:, self._is_normal] = _to_normal(shares[:, self._is_normal])
        return shares.astype(np.float32)

    def positions_of_points(self, points: Array) -> Array:
        """Returns the positions of the cases at points, without making the cases."""
        positions = points.astype(np.float32)
        positions[:, ~self._is_normal] = ndtr(positions[:, ~self._is_normal])
        for axis, edges in self._edges.items():
            values = np.searchsorted(edges[1:-1], positions[:, axis], "right")
            positions[:, axis] = (edges[values] + edges[values + 1]) / 2
        return positions

    def _shares(self, cases: Cases, rng: np.random.Generator | None = None) -> Array:
        """Returns the share of random values below each value; see `to_points` for `rng`."""
        shares = np.empty((len(cases), self.dim))
        for axis, (column, coordinate) in enumerate(self._by_column.items()):
            values = cases.inputs[:, column]
            shares[:, axis] = below = coordinate.shares_below(values)
            if coordinate.kind != "real":
                width = coordinate.shares_below(values + 1) - below
                shares[:, axis] += width * (rng.random(len(cases)) if rng else 0.5)
        return shares

    def to_cases(self, points: Array, remainder: Cases) -> Cases:
        """Returns the cases at points of the normal space, with the seeds of `remainder`."""
        inputs, shares = remainder.inputs.copy(), ndtr(points, dtype=np.float64)
        for axis, (column, coordinate) in enumerate(self._by_column.items()):
            inputs[:, column] = coordinate.quantiles(shares[:, axis])
        return Cases.of(inputs, remainder.env_seeds)


def _to_normal(shares: Array) -> Array:
    """Returns the standard normal numbers below which these shares lie."""
    return np.asarray(ndtri(np.clip(shares, _MIN_QUANTILE, 1 - _MIN_QUANTILE)))
