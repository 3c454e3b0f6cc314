"""The Python objects among a script's options, which reach the workers under names."""

import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spec import LIVE_PREFIX
from policyfuzz_services.runtime.user_code import CodeAccess, anchor_code_name

LIVE_OPTIONS = ("env", "agent", "validator", "crash", "descriptor", "wrappers")
_MAIN = "__main__:"
_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)


def take_live_objects(options: dict[str, Any], prefix: str = LIVE_PREFIX) -> dict[str, Any]:
    """Replaces each Python object among the options by a name, and returns the objects by name.

    A name says what the object is for, so passing it again, in any form, gives the same name.
    """
    names = _Names(prefix)
    options.update(names.in_env(options))
    if "env" in options:
        env = options["env"]
        if isinstance(env, Mapping):
            name = {"name": names.of_env(env["name"])} if "name" in env else {}
            options["env"] = {**env, **names.in_env(env), **name}
        else:
            options["env"] = names.of_env(env)
    for role in {"agent", "validator"} & options.keys():
        options[role] = names.of_policy(options[role], role)
    return names.live


def is_model(item: object) -> bool:
    library = sys.modules.get("stable_baselines3.common.base_class")
    return library is not None and isinstance(item, library.BaseAlgorithm)


class _Names:
    """Its methods return copies, so that the caller's dictionaries stay as they are."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.live: dict[str, Any] = {}

    def of(self, value: Any, purpose: str) -> Any:
        value = _from_main(value)
        if not (callable(value) or is_model(value)):
            return value
        self.live[self._prefix + purpose] = value
        return self._prefix + purpose

    def of_env(self, value: Any) -> Any:
        value = _from_main(value)
        if hasattr(value, "observation_space") and not isinstance(value, type):
            raise SetupError(
                "Each episode gets a new environment, so pass a function that makes one, such as "
                "env=lambda: gymnasium.make('CartPole-v1')."
            )
        if isinstance(value, str) and value.startswith(_MAIN) and "-" in value:
            # An id that the script has registered.
            return value.removeprefix(_MAIN)
        return self.of(value, "env")

    def in_env(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of `env` that may hold code, wherever they are given."""
        named = {}
        if "descriptor" in keys:
            named["descriptor"] = self.of(keys["descriptor"], "descriptor")
        if "wrappers" in keys:
            named["wrappers"] = self._of_wrappers(keys["wrappers"], "wrappers")
        crash = _from_main(keys.get("crash"))
        rule = {"function": crash} if callable(crash) else crash
        if isinstance(rule, Mapping) and "function" in rule:
            named["crash"] = {**rule, "function": self.of(rule["function"], "crash")}
        return named

    def of_policy(self, policy: Any, role: str) -> Any:
        if not isinstance(policy, Mapping):
            return self.of(policy, role)
        named = dict(policy)
        if "source" in named:
            named["source"] = self.of(named["source"], role)
        if "wrappers" in named:
            named["wrappers"] = self._of_wrappers(named["wrappers"], f"{role}.wrappers")
        return named

    def _of_wrappers(self, wrappers: Any, purpose: str) -> Any:
        wrappers = [wrappers] if callable(wrappers) else wrappers
        if not isinstance(wrappers, list | tuple):
            return wrappers
        return [self._of_wrapper(each, f"{purpose}.{i}") for i, each in enumerate(wrappers)]

    def _of_wrapper(self, wrapper: Any, purpose: str) -> Any:
        if isinstance(wrapper, tuple) and len(wrapper) == 2:
            wrapper = {"name": wrapper[0], "arguments": wrapper[1]}
        if not (isinstance(wrapper, Mapping) and "name" in wrapper):
            return self.of(wrapper, purpose)
        target, arguments = _from_main(wrapper["name"]), wrapper.get("arguments")
        if isinstance(arguments, Mapping):
            # Functions, arrays and spaces cannot be stored, so they travel with the wrapper.
            if objects := {key: each for key, each in arguments.items() if not _is_json(each)}:
                target = functools.partial(_callable(target), **objects)
            plain = {key: each for key, each in arguments.items() if key not in objects}
            wrapper = {**wrapper, "arguments": plain}
        return {**wrapper, "name": self.of(target, purpose)}


def _from_main(value: Any) -> Any:
    """A worker has a `__main__` of its own, so what the script's holds must be sent there."""
    if not (isinstance(value, str) and value.startswith(_MAIN)):
        return value
    try:
        return functools.reduce(
            getattr, value.removeprefix(_MAIN).split("."), sys.modules["__main__"]
        )
    except AttributeError:
        return value


def _callable(target: Any) -> Callable[..., Any]:
    return (
        target
        if callable(target)
        else functools.partial(_call, anchor_code_name(str(target), Path()))
    )


def _call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return CodeAccess(trusted=True).load(name)(*arguments, **keywords)


def _is_json(value: Any) -> bool:
    try:
        _JSON.validate_python(value)
    except ValidationError:
        return False
    return True
