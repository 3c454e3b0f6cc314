"""Severe cases: coordinates at the ends of their ranges, all at once or a few together."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Phase, Proposals, Results
from policyfuzz_services.domain.unit_cube import UnitCube
from policyfuzz_services.fuzzer.strategy import Context, Notes, Strategy

CORNERS_FIRST = 96
"""The tests at a campaign's start in which every coordinate is at an end."""
_CORNER_SHARE = 0.6
_LEAST_SIDE = 0.15


class Severe(Strategy[Model]):
    reads_margins = True

    def __init__(self, context: Context, settings: Model) -> None:
        super().__init__(context, settings)
        self._cube = UnitCube(self.space)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        severe = self.ask_severe(count)
        fresh = self.case_factory.fresh(count - len(severe), Phase.SEARCH)
        return Proposals.concatenate([severe, fresh]), {}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        pass

    def ask_severe(self, count: int) -> Proposals:
        """Returns fewer than `count` once the corners repeat."""
        if not count:
            return self.case_factory.nothing()
        random = self.case_factory.examples(count, self.rng)
        inputs = self._cube.inputs(self._moved(self._cube.points(random)), random)
        inputs = inputs[np.sort(np.unique(inputs, axis=0, return_index=True)[1])]
        return self.case_factory.generated(inputs[self.case_factory.is_new(inputs)], generation=0)

    def _moved(self, points: Array) -> Array:
        cube, rng = self._cube, self.rng
        # The end that is farther from nominal is the likelier, and one at nominal is never taken.
        upward = np.nan_to_num(1 - cube.nominal, nan=0.5)
        upward = np.where(upward % 1 == 0, upward, np.clip(upward, _LEAST_SIDE, 1 - _LEAST_SIDE))
        ends = np.where(rng.random(points.shape) < upward, cube.high, cube.low)
        corner_share = 1 if self.case_factory.issued < CORNERS_FIRST else _CORNER_SHARE
        is_corner = rng.random((len(points), 1)) < corner_share
        shares = np.where(is_corner, 1, rng.uniform(0.2, 1, is_corner.shape))
        # A time or a command is no more severe at an end, though it may be.
        is_moved = rng.random(points.shape) < shares * np.where(cube.circumstances, 0.5, 1)
        is_moved &= np.isfinite(ends) & (cube.disturbances | ~cube.categorical)
        return np.where(is_moved, ends, points)
