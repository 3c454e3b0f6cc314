"""The default crash rules of well-known environments, and the bounds at which they terminate."""

import math
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import CrashRule
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.gymnasium.factory import (
    Env,
    task_name,
    wrapper_layers,
)

_LEGGED = ("Hopper", "Walker2d", "Ant", "Humanoid")
_ENDS_ON_FAILURE = ("CartPole", "InvertedPendulum", "InvertedDoublePendulum", *_LEGGED)
_ENDS_ON_SUCCESS = ("Acrobot", "MountainCar", "MountainCarContinuous")
# These terminate either way, and give -100 for a failure.
_ENDS_WITH_PENALTY = (
    "LunarLander",
    "LunarLanderContinuous",
    "BipedalWalker",
    "BipedalWalkerHardcore",
)

_RULES = {
    **dict.fromkeys(_ENDS_ON_FAILURE, CrashRule(terminated=True)),
    **dict.fromkeys(_ENDS_ON_SUCCESS, CrashRule(truncated=True)),
    **dict.fromkeys(_ENDS_WITH_PENALTY, CrashRule(last_reward_below=-99)),
    # Swinging up from the worst start costs under 400.
    "Pendulum": CrashRule(return_below=-500),
}
_NEVER_TERMINATE = ("Pendulum", "HalfCheetah", "Swimmer", "Reacher", "Pusher", "HumanoidStandup")
_KEEP_OBSERVATIONS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "Monitor")


def default_crash_rule(task: str) -> CrashRule | None:
    """Returns the crash rule of a well-known task such as "CartPole", or None for any other."""
    return _RULES.get(task)


def never_terminates(env: Env) -> bool:
    """Whether the environment is certain never to terminate an episode.

    A wrapper that is not Gymnasium's own could end one, so it makes the answer false.
    """
    layers = wrapper_layers(env)
    if not all(type(layer).__module__.startswith("gymnasium.") for layer in layers):
        return False
    is_lenient = not getattr(layers[-1], "_terminate_when_unhealthy", True)
    return is_lenient or task_name(env) in _NEVER_TERMINATE


def find_reward_wrapper(env: Env) -> str:
    """Returns the name of a wrapper that is known to change the rewards, or "" if there is none."""
    kinds = (gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward)
    return next((type(w).__name__ for w in wrapper_layers(env) if isinstance(w, kinds)), "")


def effective_crash_rule(spec: EnvironmentSpec, known: CrashRule | None) -> CrashRule:
    """Returns the declared crash rule combined with the task's default rule, `known`.

    It raises `SetupError` if no rule and no requirement could ever mark a failure.
    """
    name = spec.name
    rule = known or CrashRule.model_construct()
    if spec.crash:
        rule = spec.crash.merge_with_known(known)
    if not (rule.names_a_failure or spec.requirements):
        raise SetupError(
            f"What counts as a crash in {name!r}? Add one of these lines to a campaign file:\n"
            "  env:\n"
            f"    name: {name}\n"
            "    crash: terminated               # it ends early only on failure\n"
            "    crash: truncated                # it ends early only on success\n"
            "    crash: {return_below: 100}\n"
            "    crash: {info: crashed}          # a key of the step's info\n"
            "    crash: {function: rules:fell}   # fell(observation, reward, terminated, "
            "truncated, info)"
        )
    return rule


class TerminationBounds:
    """The bounds on observations beyond which a well-known task terminates."""

    def __init__(self, env: Env) -> None:
        bounds = _termination_bounds(env) if _has_unchanged_observation(env) else {}
        self._indices = list(bounds)
        self._low, self._high = np.array(list(bounds.values()), float).reshape(-1, 2).T

    def __bool__(self) -> bool:
        """Whether any bounds are known for the task."""
        return bool(self._indices)

    def distances(self, trajectories: Trajectories) -> Array:
        """Returns each episode's smallest distance from the bounds; negative if it crossed one."""
        values = trajectories.states[:, self._indices]
        distances = np.minimum(values - self._low, self._high - values).min(axis=1)
        # No bound applies to the reset.
        distances[trajectories.starts[trajectories.lengths > 1]] = math.inf
        return np.asarray(np.minimum.reduceat(distances, trajectories.starts))


def _termination_bounds(env: Env) -> dict[int, tuple[float, float]]:
    """Returns the healthy range of each observation element that can end a well-known task."""
    core: Any = env.unwrapped
    name = task_name(env) if type(core).__module__.startswith("gymnasium.") else ""
    if name == "CartPole":
        x, angle = core.x_threshold, core.theta_threshold_radians
        return {0: (-x, x), 2: (-angle, angle)}
    if name == "InvertedPendulum":
        return {1: (-0.2, 0.2)}
    if name not in _LEGGED or not core._terminate_when_unhealthy:
        return {}
    shows_position = not core._exclude_current_positions_from_observation
    if name in ("Ant", "Humanoid"):
        return {2 if shows_position else 0: core._healthy_z_range}
    height = 1 if shows_position else 0
    return {height: core._healthy_z_range, height + 1: core._healthy_angle_range}


def _has_unchanged_observation(env: Env) -> bool:
    """Whether all of the environment's wrappers are known to leave observations as they are."""
    return all(type(wrapper).__name__ in _KEEP_OBSERVATIONS for wrapper in wrapper_layers(env)[:-1])
