"""Gymnasium's own walker on a given case: the reference for tests, and the renderer for video.

It also runs the disturbances that may name any attribute of Box2D's objects.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.envs.box2d import BipedalWalker

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.simulation.environments.gymnasium.physics import make_physics


class _ScriptedGenerator:
    """Replaces the environment's random generator, to dictate the kind of each obstacle."""

    def __init__(self, obstacles: Sequence[int], env_seed: int) -> None:
        self._kinds = itertools.cycle(obstacles)
        self._rng = np.random.default_rng(env_seed)
        self.uniform, self.random = self._rng.uniform, self._rng.random

    def integers(self, low: int, high: int) -> Any:
        """Returns the next obstacle's kind if that is the draw, and otherwise a random integer."""
        return next(self._kinds) if (low, high) == (1, 4) else self._rng.integers(low, high)


def make_gymnasium_walker(
    obstacles: Iterable[float], env_seed: int, render_mode: str | None = None
) -> BipedalWalker:
    """Returns Gymnasium's hardcore walker on these obstacles. Reset it once, with no seed."""
    env = BipedalWalker(render_mode, hardcore=True)
    env.np_random = _ScriptedGenerator([int(kind) for kind in obstacles], env_seed)  # type: ignore[assignment]
    return env


class Box2dWorlds:
    """Implements `Worlds` with one of Gymnasium's Box2D walkers for each case."""

    def __init__(self, cases: Cases, prepare: Callable[[Physics], None]) -> None:
        """Makes Gymnasium's own walker for each case, and hands its physics to `prepare`."""
        self._envs = list(map(make_gymnasium_walker, cases.inputs, cases.env_seeds.tolist()))
        for env in self._envs:
            prepare(make_physics(env))

    def step(self, rows: Array, actions: Array) -> Array:
        """Steps the Box2D walkers `rows` one by one, and returns a row of readings for each."""
        return np.array([_step_and_read(self._envs[row], actions[n]) for n, row in enumerate(rows)])


def _step_and_read(env: Any, action: Array) -> list[float]:
    """Steps one of Gymnasium's walkers, and returns its readings as `Worlds.step` does."""
    # The first step, in which no motor acts, is a part of Gymnasium's reset.
    if env.hull:
        env.step(action)
    else:
        env.reset()
    hull, readings = env.hull, []
    for leg in (0, 2):
        hip, knee = env.joints[leg : leg + 2]
        readings += [hip.angle, hip.speed, knee.angle, knee.speed, env.legs[leg + 1].ground_contact]
    motion = [hull.angle, hull.angularVelocity, *hull.linearVelocity]
    return [*motion, *readings, *hull.position, env.game_over]
