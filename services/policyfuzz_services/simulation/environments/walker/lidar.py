"""Casts the lidar rays of a whole batch, in Box2D's own float32 arithmetic.

Box2D reports each hit through a Python callback, which costs more than a physics step.
"""

import math
from collections.abc import Sequence

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.course import CELL, CELLS, SCALE, Course

RAYS = 10
_RANGE = 160 / SCALE
_REACH = np.array(
    [
        [math.sin(1.5 * ray / RAYS) * _RANGE, math.cos(1.5 * ray / RAYS) * _RANGE]
        for ray in range(RAYS)
    ]
)
_XS = (np.arange(CELLS) * CELL).astype(np.float32)
_ZERO, _ONE = np.float32(0), np.float32(1)


class Lidar:
    def __init__(self, courses: Sequence[Course]) -> None:
        self._heights = np.array([course.heights for course in courses], dtype=np.float32)
        # Each block as its left, right, bottom and top; the padding lies beyond every ray.
        most = max(len(course.blocks) for course in courses)
        self._blocks = np.full((len(courses), most, 4), np.inf, dtype=np.float32)
        for blocks, course in zip(self._blocks, courses, strict=True):
            sides = [(a[0], c[0], min(a[1], c[1]), max(a[1], c[1])) for a, _, c, _ in course.blocks]
            blocks[: len(sides)] = sides

    def cast(self, rows: Array, positions: Array, fractions: Array) -> None:
        """Fills `fractions` with how far along each ray from `positions` the ground is."""
        _cast(self._heights, self._blocks, rows, positions, fractions)


@numba.njit(cache=True)
def _cast(heights: Array, blocks: Array, rows: Array, positions: Array, fractions: Array) -> None:
    for index, row in enumerate(rows):
        x, y = np.float32(positions[index, 0]), np.float32(positions[index, 1])
        for ray in range(RAYS):
            dx = np.float32(positions[index, 0] + _REACH[ray, 0]) - x
            dy = np.float32(positions[index, 1] - _REACH[ray, 1]) - y
            nearest = _ONE
            ground = heights[row]
            for cell in range(max(0, int(x / CELL) - 1), min(CELLS - 1, int((x + dx) / CELL) + 2)):
                edge = (_XS[cell], ground[cell], _XS[cell + 1], ground[cell + 1])
                nearest = _hit_edge(x, y, dx, dy, edge, nearest)
            for block in blocks[row]:
                if block[0] > x + dx + CELL:
                    break
                if block[1] > x - CELL:
                    nearest = _hit_block(x, y, dx, dy, block, nearest)
            fractions[index, ray] = nearest


Real = np.float32


@numba.njit(inline="always")
def _hit_edge(
    x: Real, y: Real, dx: Real, dy: Real, edge: tuple[Real, Real, Real, Real], nearest: Real
) -> Real:
    left, left_height, right, right_height = edge
    along_x, along_y = right - left, right_height - left_height
    squared = along_x * along_x + along_y * along_y
    inverse = _ONE / np.sqrt(squared)
    normal_x, normal_y = along_y * inverse, -along_x * inverse
    approach = normal_x * dx + normal_y * dy
    if approach == _ZERO:
        return nearest
    fraction: Real = (normal_x * (left - x) + normal_y * (left_height - y)) / approach
    if fraction < _ZERO or nearest < fraction:
        return nearest
    beyond_x, beyond_y = x + fraction * dx - left, y + fraction * dy - left_height
    share = (beyond_x * along_x + beyond_y * along_y) / squared
    return fraction if _ZERO <= share <= _ONE else nearest


@numba.njit(inline="always")
def _hit_block(x: Real, y: Real, dx: Real, dy: Real, block: Array, nearest: Real) -> Real:
    left, right, bottom, top = block[0], block[1], block[2], block[3]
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
