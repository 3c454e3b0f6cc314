"""The ground of one case, with the draws and the float64 arithmetic of Gymnasium's generator."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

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
"""Left, right, bottom and top."""


@dataclass(frozen=True)
class Course:
    heights: list[float]
    """Of the ground line, at the start of each cell."""
    blocks: list[Sides]
    """Stumps, steps and the walls of pits, from left to right."""
    push: float
    """The sideways force on the hull in the first step."""


def make_course(obstacles: Sequence[int], env_seed: int) -> Course:
    """Takes the kinds of obstacle from `obstacles`, over and over, and all else from the seed."""
    rng = np.random.default_rng(env_seed)
    ground = _Ground(rng)
    ground.heights += [LEVEL] * START_CELLS
    build = {STUMP: ground.stump, STAIRS: ground.stairs, PIT: ground.pit}
    # A length is drawn whenever a stretch ends within the course, also before an obstacle, which
    # then ignores it.
    for kind in itertools.cycle(obstacles):
        rng.integers(5, 10)
        if len(ground.heights) == CELLS:
            break
        build[kind]()
        if len(ground.heights) > CELLS:
            break
        ground.grass(int(rng.integers(5, 10)))
        if len(ground.heights) > CELLS:
            break
    rng.random(_CLOUD_DRAWS)
    return Course(ground.heights[:CELLS], ground.blocks, rng.uniform(-5, 5))


def ground_arrays(courses: Sequence[Course]) -> tuple[Array, Array]:
    """Returns the heights, and each block's left, right, bottom and top, padded with infinity."""
    blocks = np.full((len(courses), MOST_BLOCKS, 4), np.inf, dtype=np.float32)
    for own, course in zip(blocks, courses, strict=True):
        own[: len(course.blocks)] = course.blocks
    return np.array([course.heights for course in courses], dtype=np.float32), blocks


class _Ground:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._slope = 0.0
        self.heights: list[float] = []
        self.blocks: list[Sides] = []

    def grass(self, cells: int) -> None:
        """The first cell is level, and the rest wander, drawn back toward the starting height."""
        y = self.heights[-1]
        drawn = max(0, min(cells, CELLS - len(self.heights)) - 1)
        stretch = [y]
        for noise in self._rng.uniform(-1, 1, drawn).tolist():
            self._slope = 0.8 * self._slope + 0.01 * ((y < LEVEL) - (y > LEVEL)) + noise / SCALE
            y += self._slope
            stretch.append(y)
        self.heights += stretch + [y] * (cells - len(stretch))

    def stump(self) -> None:
        x, y = self._end
        cells = int(self._rng.integers(1, 3))
        self._block(x, x + cells * CELL, y, y + cells * CELL)
        self.heights += [y] * cells

    def pit(self) -> None:
        x, y = self._end
        cells = int(self._rng.integers(3, 5))
        floor = y - _PIT_DEPTH_CELLS * CELL
        for shift in (0.0, CELL * cells):
            self._block(x + shift, x + CELL + shift, y, floor)
        self.heights += [y, *[floor] * cells, y]

    def stairs(self) -> None:
        x, y = self._end
        rise = 1 if self._rng.random() > 0.5 else -1
        steps = int(self._rng.integers(3, 5))
        for step in range(steps):
            left, right = (x + edge * _STAIR_CELLS * CELL for edge in (step, step + 1))
            self._block(left, right, y + step * rise * CELL, y + (step * rise - 1) * CELL)
        # The ground line is a ramp under the steps.
        ramp = range(1, steps * _STAIR_CELLS)
        self.heights += [y, *(y + (cell - rise) / _STAIR_CELLS * rise * CELL for cell in ramp)]

    @property
    def _end(self) -> tuple[float, float]:
        return len(self.heights) * CELL, self.heights[-1]

    def _block(self, left: float, right: float, first: float, second: float) -> None:
        self.blocks.append((left, right, min(first, second), max(first, second)))
