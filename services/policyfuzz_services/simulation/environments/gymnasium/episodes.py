"""Resets and steps several Gymnasium environments as one batch.

An environment may bend Gymnasium's API as far as Stable-Baselines3 allows. Any other breach is an
error that names it.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import Episodes, RawStep, Step
from policyfuzz_services.domain.errors import RestartError, SetupError
from policyfuzz_services.domain.records import Flag, Outcome
from policyfuzz_services.domain.spaces import ACTION_MASK, TensorSpec
from policyfuzz_services.simulation.environments.gymnasium.factory import Env, wrapper_layers
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder

_OLD_API_ADVICE = (
    "as in the old Gym API; port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0"
)
_LANDER_WORLD_WIDTH = 20.0


def as_gymnasium(instance: Any, name: str) -> Env:
    """Returns a factory's product as a Gymnasium environment, adapting one of the old Gym."""
    if isinstance(instance, gymnasium.Env):
        return instance
    if not any(kind.__module__ == "gym.core" for kind in type(instance).__mro__):
        raise SetupError(
            f"{name!r} should make one Gymnasium environment, not a {type(instance).__name__}."
        )
    try:
        shimmy = importlib.import_module("shimmy")
    except ImportError as error:
        raise SetupError(
            f"{name!r} makes an environment of the old Gym library; install shimmy to run it."
        ) from error
    takes_seed = "seed" in inspect.signature(instance.unwrapped.reset).parameters
    adapter = shimmy.GymV26CompatibilityV0 if takes_seed else shimmy.GymV21CompatibilityV0
    adapted: Env = adapter(env=instance)
    return adapted


def reset_env(env: Env, seed: int, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Resets one environment and returns (observation, info), or names how it breaks the API."""
    try:
        result = env.reset(seed=seed, options=options) if options else env.reset(seed=seed)
    except TypeError as error:
        lacking = re.search(r"reset\(\) got an unexpected \D*'(seed|options)'", str(error))
        if not lacking:
            raise
        if lacking[1] == "seed":
            raise SetupError(
                f"The environment's reset() takes no seed, {_OLD_API_ADVICE}."
            ) from error
        need = "an input is declared as an option" if options else "Gymnasium's wrappers pass them"
        raise SetupError(
            f"The environment's reset() takes no options, but {need}; "
            "define it as reset(self, *, seed=None, options=None)."
        ) from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
        raise SetupError(
            "The environment's reset() should return (observation, info), but returns a bare "
            f"observation, {_OLD_API_ADVICE}."
        )
    return result[0], result[1] or {}


@dataclass
class Stepper:
    """Steps each environment with its action, in the type that the environment needs.

    A discrete action goes as a plain integer, until an environment treats one as NumPy's, which is
    what Stable-Baselines3 would have given it.
    """

    wants_numpy: bool = False

    def __call__(self, envs: Sequence[Env], actions: Array) -> list[Any]:
        """Steps each environment once, and returns what each `step` returned."""
        is_plain = actions.ndim == 1 and actions.dtype.kind == "i" and not self.wants_numpy
        # A copy, since some environments write into their action.
        env_actions = actions.tolist() if is_plain else actions.copy()
        try:
            return [env.step(action) for env, action in zip(envs, env_actions, strict=True)]
        except AttributeError as error:
            if not (is_plain and type(error.obj) is int and hasattr(np.int64, error.name or "")):
                raise
            self.wants_numpy = True
            raise RestartError("The environment needs NumPy's integers; reset it.") from error


class GymnasiumEpisodes(Episodes):
    """A batch of episodes, each in its own instance of a Gymnasium environment."""

    shares_state = False
    """Whether a reset has changed what the other episodes can see."""
    has_penalty = False
    """Whether the task is LunarLander or BipedalWalker, whose failures `_has_failed` reads."""

    def __init__(
        self, envs: list[Env], resets: list[Any], states: StateEncoder, stepper: Stepper
    ) -> None:
        """Takes environments that have been reset, and each reset's (observation, info)."""
        self.envs, self._states, self._stepper = envs, states, stepper
        self._spaces, self._is_dict = states.spaces, states.spaces.is_dict
        self._warnings = _mujoco_warning_counters(envs)
        observations, infos = zip(*resets, strict=True)
        refused = np.array([bool(info.get("invalid")) for info in infos])
        self.first = Step(
            outcomes=np.where(refused, Outcome.INVALID, Outcome.RUNNING).astype(np.int8),
            rewards=np.zeros(len(envs)),
            **self._observations_and_states(envs, observations),
        )

    def step(self, rows: Array, actions: Array) -> Step:
        """Steps the episodes `rows`, and returns a `RawStep` whose outcomes are not yet decided."""
        envs = [self.envs[row] for row in rows.tolist()]
        returned = self._stepper(envs, actions)
        if self._warnings:
            self._refuse_warnings(rows)
        observations, rewards, terminations, truncations, _ = _split_steps(returned)
        terminated = _stack_scalars(terminations, bool, "terminated")
        truncated = _stack_scalars(truncations, bool, "truncated")
        return RawStep(
            outcomes=np.zeros(len(envs), dtype=np.int8),
            rewards=_stack_scalars(rewards, np.float64, "the reward"),
            terminated=terminated,
            truncated=truncated,
            returned=returned,
            timed_out=_test_ended(_has_reached_time_limit, envs, truncated),
            penalised=_test_ended(_has_failed, envs, terminated) if self.has_penalty else None,
            **self._observations_and_states(envs, observations),
        )

    def flags(self) -> Array | None:
        """Returns `RAN_ALONE` for every episode if instances share state, and else None."""
        return np.full(len(self.envs), Flag.RAN_ALONE, np.uint8) if self.shares_state else None

    def picture(self) -> Array:
        """Returns the first instance's rendering as an RGB array."""
        return np.asarray(self.envs[0].render())

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _refuse_warnings(self, rows: Array) -> None:
        """Raises `UnstableError` if MuJoCo has warned in one of these episodes."""
        counts = np.array([self._warnings[row] for row in rows.tolist()])
        if counts.any():
            from policyfuzz_services.physics.mujoco_warnings import refuse_warnings

            refuse_warnings(rows, counts)

    def _observations_and_states(self, envs: list[Env], seen: Sequence[Any]) -> dict[str, Any]:
        """Returns the `observations` and `states` of a `Step`, from the raw observations `seen`."""
        observations = {
            spec.name: _stack_tensors(_select_key(spec.name, seen) if self._is_dict else seen, spec)
            for spec in self._spaces.observations
        }
        states = self._states(observations)
        if self._spaces.action_mask:
            masks = [np.ravel(env.get_wrapper_attr("action_masks")()) for env in envs]
            observations[ACTION_MASK] = np.array(masks, dtype=bool)
        return {"observations": observations, "states": states}


def _is_info(value: Any) -> bool:
    """Whether a value can serve as the info of a reset: a mapping, or None."""
    return value is None or hasattr(value, "keys")


def _split_steps(steps: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    """Returns the observations, rewards, terminations, truncations and infos of several steps."""
    try:
        if len(columns := tuple(zip(*steps, strict=True))) == 5:
            return columns
    except (TypeError, ValueError):
        pass
    malformed = next(s for s in steps if not (isinstance(s, tuple | list) and len(s) == 5))
    count = len(malformed) if isinstance(malformed, tuple | list) else None
    given = f"{count} values" if count else f"{malformed!r:.40}"
    if count == 4:
        given += f", {_OLD_API_ADVICE}"
    raise SetupError(
        "The environment's step() should return (observation, reward, terminated, truncated, "
        f"info), but returns {given}."
    )


def _stack_scalars(values: Sequence[Any], dtype: type, name: str) -> Array:
    """Returns an array of one number for each episode. A number may come as an array of one."""
    try:
        return np.array(values, dtype=dtype).reshape(len(values))
    except (TypeError, ValueError):
        return np.array([_as_array(value, (), dtype, name) for value in values])


def _stack_tensors(values: Sequence[Any], spec: TensorSpec) -> Array:
    """Returns the episodes' values as one array, with the dtype and row shape of `spec`."""
    try:
        batch = np.array(values, dtype=spec.dtype)
        if batch.shape[1:] == spec.shape:
            return batch
    except (TypeError, ValueError):
        pass
    return np.array([_as_array(value, spec.shape, spec.dtype, repr(spec.name)) for value in values])


def _as_array(value: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Array:
    """Returns one episode's value as an array of this shape, or raises `SetupError`.

    Axes of length one may be added or left out, since that cannot reorder anything.
    """
    try:
        array = np.asarray(value, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"The environment should give numbers as {name}, not {value!r:.60}."
        ) from error
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        expected = f"with shape {shape}" if shape else "as one number"
        raise SetupError(f"The environment should give {name} {expected}, but gives {array.shape}.")
    return array.reshape(shape)


def _mujoco_warning_counters(envs: list[Env]) -> list[Array]:
    """Returns a live view of each environment's counters of warnings, if they all use MuJoCo."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return []
    counters = []
    for env in envs:
        attributes = vars(env.unwrapped).values()
        data = next((value for value in attributes if isinstance(value, mujoco.MjData)), None)
        if data is None:
            return []
        counters.append(data.warning.number)
    from policyfuzz_services.physics.mujoco_warnings import log_warnings

    log_warnings()
    return counters


def _select_key(key: str, observations: Sequence[Any]) -> list[Any]:
    """Returns the value under `key` of each dictionary observation."""
    try:
        return [observation[key] for observation in observations]
    except (KeyError, IndexError, TypeError) as error:
        raise SetupError(
            f"The environment declares the observation {key!r}, but does not give it."
        ) from error


def _test_ended(test: Callable[[Env], bool], envs: list[Env], ended: Array) -> Array | None:
    """Returns a mask of the episodes that have ended and pass `test`; None if none has ended."""
    if not ended.any():
        return None
    return np.array([has_ended and test(env) for env, has_ended in zip(envs, ended, strict=True)])


def _has_reached_time_limit(env: Env) -> bool:
    """Whether a `TimeLimit` wrapper of the environment has used up its steps.

    That comes before the horizon if a wrapper around it repeats each action.
    """
    limits = [vars(w) for w in wrapper_layers(env) if isinstance(w, gymnasium.wrappers.TimeLimit)]
    return any(limit["_elapsed_steps"] >= limit["_max_episode_steps"] for limit in limits)


def _has_failed(env: Env) -> bool:
    """Whether the lander's or the walker's body has touched the ground or left the world.

    The reward of -100 marks that too, but a wrapper may scale it or add other steps' rewards to it.
    """
    task = env.unwrapped
    if getattr(task, "game_over", False):
        return True
    if lander := getattr(task, "lander", None):
        return not 0 < lander.position.x < _LANDER_WORLD_WIDTH
    hull = getattr(task, "hull", None)
    return bool(hull and hull.position.x < 0)
