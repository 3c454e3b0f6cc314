"""The inputs as independent standard normal numbers, in which a Markov chain can move."""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spaces import InputSpace

_LEAST_SHARE = 1e-15


class NormalSpace:
    """Seeds have no neighbours, and neither have inputs whose distribution is not declared.

    Those are the *rest* of a case, which can only be kept or drawn anew.
    """

    def __init__(self, space: InputSpace, draw: Callable[[int], Cases], is_declared: bool) -> None:
        """`draw` returns so many independent random cases."""
        self.draw = draw
        self._coordinates = {
            column: c
            for column, c in enumerate(space.coordinates)
            if is_declared and c.kind != "seed" and c.low != c.high
        }
        self.dim = len(self._coordinates)

    def points(self, cases: Cases, rng: np.random.Generator | None = None) -> Array:
        """An integer or a choice stands for a stretch: with `rng` any point, else its middle."""
        shares = np.empty((len(cases), self.dim))
        for own, (column, coordinate) in enumerate(self._coordinates.items()):
            values = cases.inputs[:, column]
            shares[:, own] = below = coordinate.shares_below(values)
            if coordinate.kind != "real":
                width = coordinate.shares_below(values + 1) - below
                shares[:, own] += width * (rng.random(len(cases)) if rng else 0.5)
        return np.asarray(ndtri(np.clip(shares, _LEAST_SHARE, 1 - _LEAST_SHARE)))

    def cases(self, points: Array, rest: Cases) -> Cases:
        inputs, shares = rest.inputs.copy(), ndtr(points)
        for own, (column, coordinate) in enumerate(self._coordinates.items()):
            inputs[:, column] = coordinate.quantiles(shares[:, own])
        return Cases.of(inputs, rest.env_seeds)
