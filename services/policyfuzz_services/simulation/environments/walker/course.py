"""The ground of the walker's course, and the lidar that senses it.

The ground has the draws and the float64 arithmetic of Gymnasium's generator, and the lidar the
float32 arithmetic of Box2D.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array

STUMP, STAIRS, PIT = 1, 2, 3
SCALE = 30.0
CELL = 14 / SCALE
CELLS = 200
CELL_STARTS = (np.arange(CELLS) * CELL).astype(np.float32)
MOST_BLOCKS = 48
LEVEL = 400 / SCALE / 4
START_CELLS = 20
FINISH = (CELLS - 10) * CELL
_STAIR_CELLS = _PIT_DEPTH_CELLS = 4
_CLOUD_DRAWS = 110

Sides = tuple[float, float, float, float]
"""A block's left, right, bottom and top."""

RAYS = 10
# The rays are padded to whole vectors.
_LANES = 16
_RANGE = 160 / SCALE
_ANGLES = [1.5 * ray / RAYS for ray in range(RAYS)]
_REACH = np.array([[math.sin(angle) * _RANGE, math.cos(angle) * _RANGE] for angle in _ANGLES])
_ZERO, _ONE = np.float32(0), np.float32(1)

Real = np.float32


@dataclass(frozen=True)
class Course:
    """The ground of one case, and the push that starts its walker."""

    heights: list[float]
    """The height of the ground line at the start of each cell."""
    blocks: list[Sides]
    """Stumps, steps and the walls of pits, from left to right."""
    push: float
    """The sideways force on the hull in the first step."""


def make_course(obstacles: Sequence[int], env_seed: int) -> Course:
    """Generates a course with these kinds of obstacle, repeated, and all else from the seed."""
    rng = np.random.default_rng(env_seed)
    ground = _GroundBuilder(rng)
    ground.heights += [LEVEL] * START_CELLS
    build = {STUMP: ground.add_stump, STAIRS: ground.add_stairs, PIT: ground.add_pit}
    # A length is drawn whenever a stretch ends within the course, also before an obstacle, which
    # then ignores it.
    for kind in itertools.cycle(obstacles):
        rng.integers(5, 10)
        if len(ground.heights) == CELLS:
            break
        build[kind]()
        if len(ground.heights) > CELLS:
            break
        ground.add_grass(int(rng.integers(5, 10)))
        if len(ground.heights) > CELLS:
            break
    rng.random(_CLOUD_DRAWS)
    return Course(ground.heights[:CELLS], ground.blocks, rng.uniform(-5, 5))


def ground_arrays(courses: Sequence[Course]) -> tuple[Array, Array]:
    """Returns the courses' heights, and their blocks' sides padded with infinity."""
    blocks = np.full((len(courses), MOST_BLOCKS, 4), np.inf, dtype=np.float32)
    for row, course in zip(blocks, courses, strict=True):
        row[: len(course.blocks)] = course.blocks
    return np.array([course.heights for course in courses], dtype=np.float32), blocks


class _GroundBuilder:
    """Builds a ground line and its blocks from left to right, one stretch at a time."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._slope = 0.0
        self.heights: list[float] = []
        self.blocks: list[Sides] = []

    def add_grass(self, cells: int) -> None:
        """Adds `cells` of open ground, whose height wanders around the starting level."""
        y = self.heights[-1]
        drawn = max(0, min(cells, CELLS - len(self.heights)) - 1)
        stretch = [y]
        for noise in self._rng.uniform(-1, 1, drawn).tolist():
            self._slope = 0.8 * self._slope + 0.01 * ((y < LEVEL) - (y > LEVEL)) + noise / SCALE
            y += self._slope
            stretch.append(y)
        self.heights += stretch + [y] * (cells - len(stretch))

    def add_stump(self) -> None:
        """Adds a square block, one or two cells wide, on level ground."""
        x, y = self._end_point
        cells = int(self._rng.integers(1, 3))
        self._add_block(x, x + cells * CELL, y, y + cells * CELL)
        self.heights += [y] * cells

    def add_pit(self) -> None:
        """Adds a pit, three or four cells wide, with a wall on each side."""
        x, y = self._end_point
        cells = int(self._rng.integers(3, 5))
        floor = y - _PIT_DEPTH_CELLS * CELL
        for shift in (0.0, CELL * cells):
            self._add_block(x + shift, x + CELL + shift, y, floor)
        self.heights += [y, *[floor] * cells, y]

    def add_stairs(self) -> None:
        """Adds three or four steps that lead up or down."""
        x, y = self._end_point
        rise = 1 if self._rng.random() > 0.5 else -1
        steps = int(self._rng.integers(3, 5))
        for step in range(steps):
            left, right = (x + edge * _STAIR_CELLS * CELL for edge in (step, step + 1))
            self._add_block(left, right, y + step * rise * CELL, y + (step * rise - 1) * CELL)
        # The ground line is a ramp under the steps.
        ramp = range(1, steps * _STAIR_CELLS)
        self.heights += [y, *(y + (cell - rise) / _STAIR_CELLS * rise * CELL for cell in ramp)]

    @property
    def _end_point(self) -> tuple[float, float]:
        """The x and y at which the ground built so far ends."""
        return len(self.heights) * CELL, self.heights[-1]

    def _add_block(self, left: float, right: float, first: float, second: float) -> None:
        """Adds a block from `left` to `right`, between two heights in any order."""
        self.blocks.append((left, right, min(first, second), max(first, second)))


class Lidar:
    """Casts the lidar rays of a whole batch of walkers, each against its own course."""

    def __init__(self, courses: Sequence[Course]) -> None:
        self._heights, self._blocks = ground_arrays(courses)

    def cast(self, rows: Array, positions: Array, fractions: Array) -> None:
        """Fills `fractions` with how far along each ray from `positions` the ground is."""
        _cast_rays(self._heights, self._blocks, rows, positions, fractions)


@numba.njit(cache=True, error_model="numpy")
def _cast_rays(
    heights: Array, blocks: Array, rows: Array, positions: Array, fractions: Array
) -> None:
    """Fills `fractions` with the share of each lidar ray's range at which it hits the ground."""
    dx, dy, nearest = np.zeros(_LANES, Real), np.zeros(_LANES, Real), np.ones(_LANES, Real)
    for index, row in enumerate(rows):
        x, y = np.float32(positions[index, 0]), np.float32(positions[index, 1])
        for ray in range(RAYS):
            dx[ray] = np.float32(positions[index, 0] + _REACH[ray, 0]) - x
            dy[ray] = np.float32(positions[index, 1] - _REACH[ray, 1]) - y
            nearest[ray] = _ONE
        for cell in range(max(0, int(x / CELL) - 1), min(CELLS - 1, int((x + _RANGE) / CELL) + 2)):
            left, right = CELL_STARTS[cell], CELL_STARTS[cell + 1]
            edge = (left, heights[row, cell], right, heights[row, cell + 1])
            _intersect_edge(x, y, dx, dy, edge, nearest)
        for i in range(blocks.shape[1]):
            block = (blocks[row, i, 0], blocks[row, i, 1], blocks[row, i, 2], blocks[row, i, 3])
            if block[0] > x + _RANGE + CELL:
                break
            if block[1] <= x - CELL:
                continue
            for ray in range(RAYS):
                if block[0] <= x + dx[ray] + CELL:
                    nearest[ray] = _intersect_block(x, y, dx[ray], dy[ray], block, nearest[ray])
        for ray in range(RAYS):
            fractions[index, ray] = nearest[ray]


@numba.njit(error_model="numpy")
def _intersect_edge(
    x: Real, y: Real, dx: Array, dy: Array, edge: tuple[Real, ...], nearest: Array
) -> None:
    """Shortens `nearest`, in place, for each ray from (x, y) that hits this edge of ground."""
    left, left_height, right, right_height = edge
    along_x, along_y = right - left, right_height - left_height
    squared = along_x * along_x + along_y * along_y
    inverse = _ONE / np.sqrt(squared)
    normal_x, normal_y = along_y * inverse, -along_x * inverse
    height = normal_x * (left - x) + normal_y * (left_height - y)
    for ray in range(len(nearest)):
        # For a parallel ray this is infinite or NaN, and no hit.
        fraction = height / (normal_x * dx[ray] + normal_y * dy[ray])
        beyond_x, beyond_y = x + fraction * dx[ray] - left, y + fraction * dy[ray] - left_height
        share = (beyond_x * along_x + beyond_y * along_y) / squared
        hits = (fraction >= _ZERO) & (fraction <= nearest[ray]) & (share >= _ZERO) & (share <= _ONE)
        nearest[ray] = fraction if hits else nearest[ray]


@numba.njit(inline="always")
def _intersect_block(
    x: Real, y: Real, dx: Real, dy: Real, block: tuple[Real, ...], nearest: Real
) -> Real:
    """Returns the fraction at which a ray from (x, y) enters the block, at most `nearest`."""
    left, right, bottom, top = block
    # Box2D normalises each side by a reciprocal, so a normal can fall a bit short of 1.
    across, up = (top - bottom) * (_ONE / (top - bottom)), (right - left) * (_ONE / (right - left))
    # Counter-clockwise from the right side: the distance inside each, and the speed outward.
    sides = (
        (across * (right - x), across * dx),
        (up * (top - y), up * dy),
        (-across * (left - x), -across * dx),
        (-up * (bottom - y), -up * dy),
    )
    entry, departure, entered = _ZERO, nearest, False
    for inside, outward in sides:
        if outward == _ZERO:
            if inside < _ZERO:
                return nearest
        elif outward < _ZERO and inside < entry * outward:
            entry, entered = inside / outward, True
        elif outward > _ZERO and inside < departure * outward:
            departure = inside / outward
        if departure < entry:
            return nearest
    return entry if entered else nearest
