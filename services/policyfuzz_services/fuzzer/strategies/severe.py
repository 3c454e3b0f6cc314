"""Severe cases: coordinates at the ends of their ranges, all at once or a few together.

A good policy's margin is often flat until it fails. With disturbances, most tests take those from a
recent case of low margin, and draw their circumstances anew. With sequences, whose timing
decides, most keep the circumstances too, and change a time or an event.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.domain.failures import named_margins
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.strategies.timing import SequenceMoves
from policyfuzz_services.fuzzer.strategy import Context, Notes, Strategy

CORNERS_FIRST = 96
"""The tests at a campaign's start in which every coordinate is at an end."""
_CORNER_SHARE = 0.6
_LEAST_SIDE = 0.15
_REMEMBERED_TESTS, _LEAST_KNOWN = 256, 16
_GUIDED_SHARE, _MEAN_RANK = 0.6, 8
_REGULAR_SHARE, _RETIMED_SHARE = 0.5, 0.6


class Severe(Strategy[Model]):
    """Proposes cases whose coordinates lie at the ends of their ranges."""

    reads_margins = True
    saved = stored_keys(points="_points", margins="_margins")

    def __init__(self, context: Context, settings: Model) -> None:
        super().__init__(context, settings)
        self._cube = UnitCube(self.space)
        self._moves = SequenceMoves(self.space, self._cube)
        self.is_disturbed = bool(self._cube.disturbances.any() or self._moves.has_sequences)
        """Whether the size of a disturbance varies, or a sequence does."""
        self._requirements = list(context.environment.requirements)
        self._points = np.empty((0, self._cube.dim))
        self._margins = np.empty((0, 1 + len(self._requirements)))

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes severe cases, and fills the batch with random ones."""
        severe = self.ask_severe(count)
        fresh = self.case_factory.fresh(count - len(severe), Phase.SEARCH)
        return Proposals.concatenate([severe, fresh]), {}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Remembers recent margins, since corners that fail often lie beside near misses."""
        if self.is_disturbed and (rows := results.complete).any():
            margins = np.column_stack(list(named_margins(self._requirements, results).values()))
            points = self._cube.points(proposals.cases.inputs[rows])
            self._points = np.vstack([self._points, points])[-_REMEMBERED_TESTS:]
            self._margins = np.vstack([self._margins, margins[rows]])[-_REMEMBERED_TESTS:]

    def ask_severe(self, count: int) -> Proposals:
        """Issues up to `count` new severe cases; fewer once the corners repeat."""
        if not count:
            return self.case_factory.nothing()
        random = self.case_factory.examples(count, self.rng)
        points = self._copy_from_near_misses(self._move_to_ends(self._cube.points(random)))
        inputs = self._cube.inputs(points, random)
        inputs = inputs[np.sort(np.unique(inputs, axis=0, return_index=True)[1])]
        return self.case_factory.generated(inputs[self.case_factory.is_new(inputs)], generation=0)

    def _move_to_ends(self, points: Array) -> Array:
        """Returns the points with some or all coordinates moved to an end of their ranges."""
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
        points = np.where(is_moved, ends, points)
        if not self._moves.has_sequences:
            return points
        # Among the corners of many events, those in which all push one way would be rare.
        is_regular = rng.random(is_corner.shape) < _REGULAR_SHARE
        return np.where(is_regular, self._moves.make_regular(points), points)

    def _copy_from_near_misses(self, points: Array) -> Array:
        """Returns the points, some with most disturbances copied from a recent near miss."""
        if len(self._points) < _LEAST_KNOWN:
            return points
        varies = np.ptp(self._margins, axis=0) > 0
        if not varies.any():
            return points
        rng, count, disturbances = self.rng, len(points), self._cube.disturbances
        ranked = np.argsort(self._margins[:, varies], axis=0, kind="stable")
        ranks = np.minimum(rng.geometric(1 / _MEAN_RANK, count), len(ranked)) - 1
        parents = self._points[ranked[ranks, rng.integers(ranked.shape[1], size=count)]]
        # About one coordinate changes sides, as half of those drawn anew do.
        is_kept = disturbances & (rng.random(points.shape) >= 1.5 / max(1, disturbances.sum()))
        guided = np.where(is_kept & (rng.random((count, 1)) < _GUIDED_SHARE), parents, points)
        if not self._moves.has_sequences:
            return guided
        is_retimed = rng.random((count, 1)) < _RETIMED_SHARE
        return np.where(is_retimed, self._moves.vary(parents, points, rng), guided)
