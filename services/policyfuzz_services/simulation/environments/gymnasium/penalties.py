"""Reads the failure of LunarLander and BipedalWalker from the task itself.

Their reward of -100 marks it too, but a wrapper may scale that or add other steps' rewards to it.
"""

from dataclasses import replace
from typing import Any

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import RawStep, Step
from policyfuzz_services.simulation.environments.gymnasium.time_limits import TimeLimitedEpisodes

_LANDER_WORLD_WIDTH = 20.0


class PenalisedEpisodes(TimeLimitedEpisodes):
    """Marks the episodes that terminate with the task's penalty."""

    def step(self, rows: Array, actions: Array) -> Step:
        step = super().step(rows, actions)
        assert isinstance(step, RawStep)
        if not step.terminated.any():
            return step
        penalised = step.terminated.copy()
        ended = rows[penalised].tolist()
        penalised[penalised] = [_has_failed(self.envs[row].unwrapped) for row in ended]
        return replace(step, penalised=penalised)


def _has_failed(task: Any) -> bool:
    """Whether its body has touched the ground or left the world."""
    if getattr(task, "game_over", False):
        return True
    if lander := getattr(task, "lander", None):
        return not 0 < lander.position.x < _LANDER_WORLD_WIDTH
    hull = getattr(task, "hull", None)
    return bool(hull and hull.position.x < 0)
