"""Casts the lidar rays of a whole batch, with the float32 arithmetic that Box2D has."""

import math
from collections.abc import Sequence

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.course import (
    CELL,
    CELL_STARTS,
    CELLS,
    SCALE,
    Course,
    ground_arrays,
)

RAYS = 10
# The rays are padded to whole vectors.
_LANES = 16
_RANGE = 160 / SCALE
_REACH = np.array(
    [
        [math.sin(1.5 * ray / RAYS) * _RANGE, math.cos(1.5 * ray / RAYS) * _RANGE]
        for ray in range(RAYS)
    ]
)
_ZERO, _ONE = np.float32(0), np.float32(1)


class Lidar:
    def __init__(self, courses: Sequence[Course]) -> None:
        self._heights, self._blocks = ground_arrays(courses)

    def cast(self, rows: Array, positions: Array, fractions: Array) -> None:
        """Fills `fractions` with how far along each ray from `positions` the ground is."""
        _cast(self._heights, self._blocks, rows, positions, fractions)


Real = np.float32


@numba.njit(cache=True, error_model="numpy")
def _cast(heights: Array, blocks: Array, rows: Array, positions: Array, fractions: Array) -> None:
    dx, dy, nearest = np.zeros(_LANES, Real), np.zeros(_LANES, Real), np.ones(_LANES, Real)
    for index, row in enumerate(rows):
        x, y = np.float32(positions[index, 0]), np.float32(positions[index, 1])
        for ray in range(RAYS):
            dx[ray] = np.float32(positions[index, 0] + _REACH[ray, 0]) - x
            dy[ray] = np.float32(positions[index, 1] - _REACH[ray, 1]) - y
            nearest[ray] = _ONE
        for cell in range(max(0, int(x / CELL) - 1), min(CELLS - 1, int((x + _RANGE) / CELL) + 2)):
            left, right = CELL_STARTS[cell], CELL_STARTS[cell + 1]
            _hit_edge(
                x, y, dx, dy, (left, heights[row, cell], right, heights[row, cell + 1]), nearest
            )
        for own in range(blocks.shape[1]):
            block = (
                blocks[row, own, 0],
                blocks[row, own, 1],
                blocks[row, own, 2],
                blocks[row, own, 3],
            )
            if block[0] > x + _RANGE + CELL:
                break
            for ray in range(RAYS if block[1] > x - CELL else 0):
                if block[0] <= x + dx[ray] + CELL:
                    nearest[ray] = _hit_block(x, y, dx[ray], dy[ray], block, nearest[ray])
        for ray in range(RAYS):
            fractions[index, ray] = nearest[ray]


@numba.njit(error_model="numpy")
def _hit_edge(
    x: Real, y: Real, dx: Array, dy: Array, edge: tuple[Real, ...], nearest: Array
) -> None:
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
def _hit_block(
    x: Real, y: Real, dx: Real, dy: Real, block: tuple[Real, ...], nearest: Real
) -> Real:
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
