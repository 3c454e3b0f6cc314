"""Gives an environment the constructor arguments that RL Zoo recorded for a policy."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from policyfuzz_services.agent.conversion.zoo import Companions
from policyfuzz_services.domain.code_names import looks_like_code
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.policies import ENV_KWARGS_MISSING, ENV_KWARGS_OVERRIDDEN
from policyfuzz_services.domain.spec import EnvironmentSpec

# `gymnasium.make` takes it for itself.
_TIME_LIMIT = "max_episode_steps"
_VERSION = r"-v\d+$"


def with_recorded(
    env: EnvironmentSpec, recorded: Companions, live: Mapping[str, Any]
) -> EnvironmentSpec:
    """What the campaign states wins. `live` holds the environment's factory, if it is an object."""
    arguments = {k: v for k, v in (recorded.env_kwargs or {}).items() if k not in env.arguments}
    if isinstance(limit := arguments.get(_TIME_LIMIT), int) and limit > 0:
        del arguments[_TIME_LIMIT]
        env = EnvironmentSpec.parse(dict(env) | {"horizon": env.horizon or limit}, "env_kwargs")
    if not arguments or not _takes(env.name, recorded.env_id, arguments, live):
        return env
    for key, value in arguments.items():
        try:
            arguments[key] = _plain(value)
        except TypeError:
            raise SetupError(
                f"The agent was trained with {key}={value!r:.80} in its env_kwargs, which is no "
                f"plain value; state {key!r} under env.arguments, or name a function that makes "
                "the environment."
            ) from None
    return env.replace(arguments=arguments | env.arguments)


def differences(env: EnvironmentSpec, recorded: Companions, role: str) -> list[Notice]:
    """Returns the notices about recorded arguments that `env` does not have."""
    varied = {coordinate.argument for coordinate in env.inputs.values()}
    given = {_TIME_LIMIT: env.horizon} | env.arguments
    notices, absent = [], []
    for key, value in (recorded.env_kwargs or {}).items():
        trained = f"{value!r:.60}"
        if key not in varied and key not in given:
            absent.append(f"{key}={trained}")
        elif key in varied or not _is_same(value, given[key]):
            change = f"varies {key}" if key in varied else f"has {given[key]!r:.60}"
            notices.append(
                ENV_KWARGS_OVERRIDDEN(role=role, key=key, trained=trained, change=change)
            )
    if absent:
        step = "State them under env.arguments if it takes them."
        if re.fullmatch(r"[a-z-]+", env.name):
            step = f"A benchmark takes none, so use {recorded.env_id or 'the Gymnasium id'}."
        notices.append(ENV_KWARGS_MISSING(role=role, arguments=absent, env=env.name, step=step))
    return notices


def _takes(
    name: str, env_id: str | None, arguments: dict[str, Any], live: Mapping[str, Any]
) -> bool:
    """Whether they are meant for this environment: the one of training, in any version."""
    if name in live:
        try:
            return arguments.keys() <= inspect.signature(live[name]).parameters.keys()
        except ValueError:
            return False
    if env_id is None:
        return bool(re.search(_VERSION, name)) and not looks_like_code(name)
    # The Zoo's folders have a dash for the slash of a namespace.
    own, other = (
        re.sub(_VERSION, "", n.rpartition(":")[2]).replace("/", "-") for n in (name, env_id)
    )
    return own == other


def _is_same(recorded: Any, stated: Any) -> bool:
    try:
        return bool(_plain(recorded) == stated)
    except TypeError:
        return False


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if not isinstance(value, str | int | float | None):
        raise TypeError(type(value))
    return value
