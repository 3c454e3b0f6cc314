"""Finds what makes a Gymnasium environment: an id, a named function, or an operator's offer."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from policyfuzz_services.domain.errors import SetupError, describe, missing_extra_error, suggest
from policyfuzz_services.domain.gym_compat import successor_ids
from policyfuzz_services.domain.spec import LIVE_PREFIX, EnvironmentSpec
from policyfuzz_services.runtime.user_code import CodeAccess, import_module
from policyfuzz_services.simulation.environments.registry import is_registered
from policyfuzz_services.simulation.workers import registrations

Env: TypeAlias = gymnasium.Env[Any, Any]
_MUJOCO_PACKAGE = "gymnasium.envs.mujoco"
_MUJOCO_ASSETS = Path(gymnasium.__file__).parent / "envs" / "mujoco" / "assets"
_compiled_models: dict[tuple[str, int, int], Any] = {}


def find_factory(
    spec: EnvironmentSpec, code: CodeAccess, other_names: Sequence[str]
) -> Callable[..., Env]:
    """Returns the function that makes the spec's environment from constructor arguments.

    `other_names` are suggested, along with Gymnasium's ids, if the name is unknown.
    """
    registrations.install()
    offered = load_operator_environments(code.environments).factories
    if spec.name in offered:
        return offered[spec.name]
    module, _, name = spec.name.rpartition(":")
    if module and not spec.name.startswith(LIVE_PREFIX):
        code.require_trust(spec.name)
        import_module(module)
    is_function = name not in gymnasium.registry and all(map(str.isidentifier, name.split(".")))
    if module and (spec.name.startswith(LIVE_PREFIX) or is_function):
        factory: Callable[..., Env] = code.load(spec.name)
        return factory
    if later := successor_ids(name):
        newest = f", and the newest is {later[-1]}" if len(later) > 1 else ""
        raise SetupError(
            f"{name} is retired. Its successor is {later[0]}{newest}; name one with --env. "
            "They may differ from what the agent was trained on."
        )
    if name not in gymnasium.registry:
        known = [*other_names, *offered, *gymnasium.registry]
        advice = "For an id that a module of yours registers, write module:id."
        if code.on_server:
            advice = "The server's operator can add one with --load-env."
        raise SetupError(f"There is no environment {spec.name!r}; {suggest(name, known)} {advice}")
    return functools.partial(_make_registered, name, max_episode_steps=spec.horizon)


def wrapper_layers(env: Env) -> list[Env]:
    """Returns the environment and all that it wraps, from the outermost wrapper to the core."""
    return [env, *wrapper_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def task_name(env: Env) -> str:
    """Returns the environment's id without its version, such as "CartPole"; empty if none."""
    registration = env.unwrapped.spec
    return parse_env_id(registration.id)[1] if registration else ""


@dataclass(frozen=True)
class OperatorEnvironments:
    """The ids and the named factories that a server's operator offers with --load-env."""

    ids: list[str]
    factories: dict[str, Callable[..., Any]]


@functools.cache
def load_operator_environments(entries: tuple[str, ...]) -> OperatorEnvironments:
    """Imports the operator's --load-env entries, and returns the ids and factories they add.

    Each entry is MODULE, MODULE:FACTORY or NAME=MODULE:FACTORY.
    """
    before = dict(gymnasium.registry)
    factories: dict[str, Callable[..., Any]] = {}
    modules = [entry for entry in entries if not {":", "="} & set(entry)]
    for entry in dict.fromkeys(entries):
        if entry in modules:
            try:
                import_module(entry)
            except (Exception, SystemExit) as error:
                raise SetupError(f"Cannot load {entry!r}: {describe(error)}.") from error
            continue
        name, _, target = entry.rpartition("=")
        name = name or target.rpartition(":")[2]
        if name in factories or is_registered(name) or ":" in name:
            raise SetupError(f"{target!r} cannot be offered as {name!r}; write NAME={target}.")
        if not callable(factory := CodeAccess(trusted=True).load(target)):
            raise SetupError(
                f"{target!r} should be a class or a function that makes an environment."
            )
        factories[name] = factory
    ids = [name for name, spec in gymnasium.registry.items() if before.get(name) is not spec]
    if modules and not ids:
        raise SetupError(
            f"Importing {', '.join(modules)} registered no Gymnasium id; "
            "name a class or a function in it as MODULE:FACTORY."
        )
    return OperatorEnvironments(ids, factories)


def _make_registered(env_id: str, **arguments: Any) -> Env:
    """Makes the environment with this Gymnasium id, or names the extra that it lacks."""
    arguments.setdefault("disable_env_checker", True)
    try:
        return gymnasium.make(_spec_with_cached_model(env_id), **arguments)
    except gymnasium.error.DependencyNotInstalled as error:
        # Gymnasium's own advice leads to a build that needs SWIG and a compiler.
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                raise missing_extra_error(env_id, extra) from error
        raise


def _spec_with_cached_model(env_id: str) -> EnvSpec | str:
    """Returns what to give `gymnasium.make` so that a stock MuJoCo task compiles only once.

    An episode still gets a model and data of its own, so nothing carries over. Any other id is
    returned as it is, since a constructor may write a new XML file each time.
    """
    spec = gymnasium.registry[env_id]
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith(f"{_MUJOCO_PACKAGE}."):
        return replace(spec, entry_point=_task_class_with_cached_model(spec.entry_point))
    return env_id


@functools.cache
def _task_class_with_cached_model(entry_point: str) -> Any:
    """Returns a subclass of one of Gymnasium's MuJoCo tasks that copies a cached compiled model."""
    task: Any = load_env_creator(entry_point)
    import mujoco

    def initialize(env: Any) -> Any:
        """Returns a copy of the task's compiled model, and new data for it."""
        if Path(env.fullpath).parent != _MUJOCO_ASSETS:
            return task._initialize_simulation(env)
        if (key := (env.fullpath, env.width, env.height)) not in _compiled_models:
            _compiled_models[key] = task._initialize_simulation(env)[0]
        model = copy.copy(_compiled_models[key])
        return model, mujoco.MjData(model)

    members = {"__module__": task.__module__, "_initialize_simulation": initialize}
    return type(task.__name__, (task,), members)
