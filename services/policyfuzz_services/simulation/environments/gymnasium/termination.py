"""How far the episodes of a standard task stayed from the bounds at which it terminates."""

import math
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.simulation.environments.gymnasium.factory import Env, family

_KEEP_OBSERVATIONS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor")


class TerminationBounds:
    """It is false if none are known."""

    def __init__(self, env: Env) -> None:
        bounds = _bounds(env) if _shows_own_observation(env) else {}
        self._indices = list(bounds)
        self._low, self._high = np.array(list(bounds.values()), float).reshape(-1, 2).T

    def __bool__(self) -> bool:
        return bool(self._indices)

    def distances(self, trajectories: Trajectories) -> Array:
        values = trajectories.states[:, self._indices]
        distances = np.minimum(values - self._low, self._high - values).min(axis=1)
        # No bound applies to the reset.
        distances[trajectories.starts[trajectories.lengths > 1]] = math.inf
        return np.asarray(np.minimum.reduceat(distances, trajectories.starts))


def _bounds(env: Env) -> dict[int, tuple[float, float]]:
    core: Any = env.unwrapped
    name = family(env) if type(core).__module__.startswith("gymnasium.") else ""
    if name == "CartPole":
        x, angle = core.x_threshold, core.theta_threshold_radians
        return {0: (-x, x), 2: (-angle, angle)}
    if name == "InvertedPendulum":
        return {1: (-0.2, 0.2)}
    if name not in ("Hopper", "Walker2d", "Ant", "Humanoid") or not core._terminate_when_unhealthy:
        return {}
    shows_position = not core._exclude_current_positions_from_observation
    if name in ("Ant", "Humanoid"):
        return {2 * shows_position: core._healthy_z_range}
    height = int(shows_position)
    return {height: core._healthy_z_range, height + 1: core._healthy_angle_range}


def _shows_own_observation(env: Env) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if type(env).__name__ not in _KEEP_OBSERVATIONS:
            return False
        env = env.env
    return True
