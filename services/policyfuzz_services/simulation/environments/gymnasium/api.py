"""Calls an environment as leniently as Stable-Baselines3 does, and names other breaches."""

import importlib
import inspect
import re
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.simulation.environments.gymnasium.factory import Env

_OLD = "as in the old Gym API; port it to Gymnasium, or wrap it in shimmy's GymV21CompatibilityV0"


def as_gymnasium(made: Any, name: str) -> Env:
    if isinstance(made, gymnasium.Env):
        return made
    if not any(kind.__module__ == "gym.core" for kind in type(made).__mro__):
        raise SetupError(
            f"{name!r} should make one Gymnasium environment, not a {type(made).__name__}."
        )
    try:
        shimmy = importlib.import_module("shimmy")
    except ImportError as error:
        raise SetupError(
            f"{name!r} makes an environment of the old Gym library; install shimmy to run it."
        ) from error
    takes_seed = "seed" in inspect.signature(made.unwrapped.reset).parameters
    adapter = shimmy.GymV26CompatibilityV0 if takes_seed else shimmy.GymV21CompatibilityV0
    adapted: Env = adapter(env=made)
    return adapted


def reset(env: Env, seed: int, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed, options=options) if options else env.reset(seed=seed)
    except TypeError as error:
        if not (
            lacking := re.search(r"reset\(\) got an unexpected \D*'(seed|options)'", f"{error}")
        ):
            raise
        if lacking[1] == "seed":
            raise SetupError(f"The environment's reset() takes no seed, {_OLD}.") from error
        need = "an input is declared as an option" if options else "Gymnasium's wrappers pass them"
        raise SetupError(
            f"The environment's reset() takes no options, but {need}; "
            "define it as reset(self, *, seed=None, options=None)."
        ) from error
    if not (isinstance(result, tuple | list) and len(result) == 2 and _is_info(result[1])):
        raise SetupError(
            "The environment's reset() should return (observation, info), but returns a bare "
            f"observation, {_OLD}."
        )
    return result[0], result[1] or {}


def _is_info(value: Any) -> bool:
    return value is None or hasattr(value, "keys")


def columns(steps: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
    """The observations, rewards, terminations, truncations and infos of some steps."""
    try:
        if len(found := tuple(zip(*steps, strict=True))) == 5:
            return found
    except (TypeError, ValueError):
        pass
    odd = next(s for s in steps if not (isinstance(s, tuple | list) and len(s) == 5))
    count = len(odd) if isinstance(odd, tuple | list) else None
    given = f"{count} values" if count else f"{odd!r:.40}"
    raise SetupError(
        "The environment's step() should return (observation, reward, terminated, truncated, "
        f"info), but returns {given}{f', {_OLD}' * (count == 4)}."
    )


def scalars(values: Sequence[Any], dtype: type, name: str) -> Array:
    """One number for each episode, each of which may come as an array of one."""
    try:
        return np.array(values, dtype=dtype).reshape(len(values))
    except (TypeError, ValueError):
        return np.array([_one(value, (), dtype, name) for value in values])


def tensors(values: Sequence[Any], spec: TensorSpec) -> Array:
    try:
        batch = np.array(values, dtype=spec.dtype)
        if batch.shape[1:] == spec.shape:
            return batch
    except (TypeError, ValueError):
        pass
    return np.array([_one(value, spec.shape, spec.dtype, repr(spec.name)) for value in values])


def _one(value: Any, shape: tuple[int, ...], dtype: Any, name: str) -> Array:
    """Axes of length one may be added or left out, since that cannot reorder anything."""
    try:
        array = np.asarray(value, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"The environment should give numbers as {name}, not {value!r:.60}."
        ) from error
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        due = f"with shape {shape}" if shape else "as one number"
        raise SetupError(f"The environment should give {name} {due}, but gives {array.shape}.")
    return array.reshape(shape)
