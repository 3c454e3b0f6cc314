"""Gymnasium's own walker on a given case: the reference for tests, and the renderer for video."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.box2d import BipedalWalker


class _Obstacles:
    """Stands in for the generator, and answers the one draw that picks an obstacle's kind."""

    def __init__(self, obstacles: Sequence[int], env_seed: int) -> None:
        self._kinds = itertools.cycle(obstacles)
        self._rng = np.random.default_rng(env_seed)
        self.uniform, self.random = self._rng.uniform, self._rng.random

    def integers(self, low: int, high: int) -> Any:
        return next(self._kinds) if (low, high) == (1, 4) else self._rng.integers(low, high)


def stock_walker(
    obstacles: Sequence[float], env_seed: int, render_mode: str | None = None
) -> BipedalWalker:
    """Returns a new environment; call its `reset` once, with no seed."""
    env = BipedalWalker(render_mode, hardcore=True)
    env.np_random = _Obstacles([int(kind) for kind in obstacles], env_seed)  # type: ignore[assignment]
    return env
