"""Finds what makes a Gymnasium environment: an id, or a function named in the spec."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import parse_env_id

from policyfuzz_services.domain.code_names import LIVE
from policyfuzz_services.domain.errors import SetupError, missing_extra, suggest
from policyfuzz_services.domain.gym_ids import successors
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.code import CodeAccess, import_module
from policyfuzz_services.simulation.environments.gymnasium import operator_environments
from policyfuzz_services.simulation.environments.gymnasium.compiled_models import reusing_models
from policyfuzz_services.simulation.workers import registrations

Env: TypeAlias = gymnasium.Env[Any, Any]


def find_factory(
    spec: EnvironmentSpec, code: CodeAccess, other_names: Sequence[str]
) -> Callable[..., Env]:
    """Returns a function from constructor arguments to a new environment."""
    registrations.install()
    offered = operator_environments.load(code.environments).factories
    if spec.name in offered:
        return offered[spec.name]
    module, _, name = spec.name.rpartition(":")
    if module and not spec.name.startswith(LIVE):
        code.require_trust(spec.name)
        import_module(module)
    is_function = name not in gymnasium.registry and all(map(str.isidentifier, name.split(".")))
    if module and (spec.name.startswith(LIVE) or is_function):
        factory: Callable[..., Env] = code.load(spec.name)
        return factory
    if later := successors(name):
        newest = f", and the newest is {later[-1]}" * (len(later) > 1)
        raise SetupError(
            f"{name} is retired. Its successor is {later[0]}{newest}; name one with --env. "
            "They may differ from what the agent was trained on."
        )
    if name not in gymnasium.registry:
        known = [*other_names, *offered, *gymnasium.registry]
        advice = (
            "The server's operator can add one with --load-env."
            if code.on_server
            else "For an id that a module of yours registers, write module:id."
        )
        raise SetupError(f"There is no environment {spec.name!r}; {suggest(name, known)} {advice}")
    return functools.partial(_make, name, max_episode_steps=spec.horizon)


def family(env: Env) -> str:
    """Returns the id without its version, such as "CartPole"; empty if there is no id."""
    registration = env.unwrapped.spec
    return parse_env_id(registration.id)[1] if registration else ""


def _make(env_id: str, **arguments: Any) -> Env:
    try:
        return gymnasium.make(reusing_models(env_id), **{"disable_env_checker": True} | arguments)
    except gymnasium.error.DependencyNotInstalled as error:
        # Gymnasium's own advice leads to a build that needs SWIG and a compiler.
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                raise missing_extra(env_id, extra) from error
        raise
