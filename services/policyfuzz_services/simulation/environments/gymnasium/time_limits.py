"""Tells an environment's own time limit from any other reason to truncate an episode."""

from dataclasses import replace

import gymnasium

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import RawStep, Step
from policyfuzz_services.simulation.environments.gymnasium.episodes import GymnasiumEpisodes
from policyfuzz_services.simulation.environments.gymnasium.factory import Env


def time_limit(env: Env) -> int | None:
    has_limit = env.has_wrapper_attr("_max_episode_steps")
    return env.get_wrapper_attr("_max_episode_steps") if has_limit else None


class TimeLimitedEpisodes(GymnasiumEpisodes):
    """Marks the episodes that a `TimeLimit` ends.

    That comes before the horizon if a wrapper around it repeats each action.
    """

    def step(self, rows: Array, actions: Array) -> Step:
        step = super().step(rows, actions)
        assert isinstance(step, RawStep)
        if not step.truncated.any():
            return step
        timed_out = step.truncated.copy()
        timed_out[timed_out] = [_has_run_out(self.envs[row]) for row in rows[timed_out].tolist()]
        return replace(step, timed_out=timed_out)


def _has_run_out(env: Env) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        is_limit = isinstance(env, gymnasium.wrappers.TimeLimit)
        if is_limit and vars(env)["_elapsed_steps"] >= vars(env)["_max_episode_steps"]:
            return True
        env = env.env
    return False
