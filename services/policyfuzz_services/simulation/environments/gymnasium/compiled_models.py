"""Compiles the model of each of Gymnasium's MuJoCo tasks once, and not for every episode.

An episode still gets a model and data of its own, so nothing carries over. Other environments are
left alone, since a constructor may write a new XML file each time.
"""

import copy
import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

_PACKAGE = "gymnasium.envs.mujoco"
_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
_models: dict[tuple[str, int, int], Any] = {}


def reusing_models(env_id: str) -> EnvSpec | str:
    """Returns what to give to `gymnasium.make`."""
    spec = gymnasium.registry[env_id]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith(f"{_PACKAGE}."):
        return replace(spec, entry_point=_reusing(spec.entry_point))
    return env_id


@functools.cache
def _reusing(entry_point: str) -> Any:
    task: Any = load_env_creator(entry_point)
    import mujoco

    def initialize(env: Any) -> Any:
        if Path(env.fullpath).parent != _ASSETS:
            return task._initialize_simulation(env)
        if (key := (env.fullpath, env.width, env.height)) not in _models:
            _models[key] = task._initialize_simulation(env)[0]
        model = copy.copy(_models[key])
        return model, mujoco.MjData(model)

    members = {"__module__": task.__module__, "_initialize_simulation": initialize}
    return type(task.__name__, (task,), members)
