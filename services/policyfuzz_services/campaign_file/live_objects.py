"""Replaces Python objects among the options by names, under which they reach the workers."""

import functools
import operator
import sys
from collections.abc import Mapping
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
    names = _ObjectNamer(prefix)
    options.update(names.name_env_code(options))
    if "env" in options:
        env = options["env"]
        if isinstance(env, Mapping):
            name = {"name": names.name_env_factory(env["name"])} if "name" in env else {}
            options["env"] = {**env, **names.name_env_code(env), **name}
        else:
            options["env"] = names.name_env_factory(env)
    for role in {"agent", "validator"} & options.keys():
        options[role] = names.name_policy(options[role], role)
    return names.live


def is_sb3_model(item: object) -> bool:
    """Whether an object is a Stable-Baselines3 model. The library is not imported to find out."""
    library = sys.modules.get("stable_baselines3.common.base_class")
    return library is not None and isinstance(item, library.BaseAlgorithm)


class _ObjectNamer:
    """Replaces live objects by names, and collects the objects in `live`.

    The methods return copies, so that the caller's dictionaries stay as they are.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.live: dict[str, Any] = {}

    def name_object(self, value: Any, purpose: str) -> Any:
        """Registers a function or model and returns its name. Other values are unchanged."""
        value = _resolve_in_main(value)
        if not (callable(value) or is_sb3_model(value)):
            return value
        self.live[self._prefix + purpose] = value
        return self._prefix + purpose

    def name_env_factory(self, value: Any) -> Any:
        """Registers an environment's factory and returns its name, and refuses an instance."""
        value = _resolve_in_main(value)
        if hasattr(value, "observation_space") and not isinstance(value, type):
            raise SetupError(
                "Each episode gets a new environment, so pass a function that makes one, such as "
                "env=lambda: gymnasium.make('CartPole-v1')."
            )
        if isinstance(value, str) and value.startswith(_MAIN) and "-" in value:
            # An id that the script has registered.
            return value.removeprefix(_MAIN)
        return self.name_object(value, "env")

    def name_env_code(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the `descriptor`, `wrappers` and `crash` keys with names in place of objects."""
        named = {}
        if "descriptor" in keys:
            named["descriptor"] = self.name_object(keys["descriptor"], "descriptor")
        if "wrappers" in keys:
            named["wrappers"] = self._name_wrappers(keys["wrappers"], "wrappers")
        crash = _resolve_in_main(keys.get("crash"))
        rule = {"function": crash} if callable(crash) else crash
        if isinstance(rule, Mapping) and "function" in rule:
            named["crash"] = {**rule, "function": self.name_object(rule["function"], "crash")}
        return named

    def name_policy(self, policy: Any, role: str) -> Any:
        """Returns a policy's source or keys with names in place of its live objects."""
        if not isinstance(policy, Mapping):
            return self.name_object(policy, role)
        named = dict(policy)
        if "source" in named:
            named["source"] = self.name_object(named["source"], role)
        if "wrappers" in named:
            named["wrappers"] = self._name_wrappers(named["wrappers"], f"{role}.wrappers")
        return named

    def _name_wrappers(self, wrappers: Any, purpose: str) -> Any:
        """Returns one wrapper or a sequence of them as a list, with live ones replaced by names."""
        wrappers = [wrappers] if callable(wrappers) else wrappers
        if not isinstance(wrappers, list | tuple):
            return wrappers
        return [
            self._name_wrapper(item, f"{purpose}.{index}") for index, item in enumerate(wrappers)
        ]

    def _name_wrapper(self, wrapper: Any, purpose: str) -> Any:
        """Returns a wrapper with its class replaced by a name.

        Arguments that are not JSON are bound to the class.
        """
        if isinstance(wrapper, tuple) and len(wrapper) == 2:
            wrapper = {"name": wrapper[0], "arguments": wrapper[1]}
        if not (isinstance(wrapper, Mapping) and "name" in wrapper):
            return self.name_object(wrapper, purpose)
        target, arguments = _resolve_in_main(wrapper["name"]), wrapper.get("arguments")
        if isinstance(arguments, Mapping):
            # Functions, arrays and spaces cannot be stored, so they travel with the wrapper.
            if objects := {key: value for key, value in arguments.items() if not _is_json(value)}:
                if not callable(target):
                    name = anchor_code_name(str(target), Path())
                    target = functools.partial(_load_and_call, name)
                target = functools.partial(target, **objects)
            plain = {key: value for key, value in arguments.items() if key not in objects}
            wrapper = {**wrapper, "arguments": plain}
        return {**wrapper, "name": self.name_object(target, purpose)}


def _resolve_in_main(value: Any) -> Any:
    """Returns the object that a name such as "__main__:f" stands for, and any other value as it is.

    A worker has a `__main__` of its own, so what the script's holds must be sent there.
    """
    if not (isinstance(value, str) and value.startswith(_MAIN)):
        return value
    try:
        return operator.attrgetter(value.removeprefix(_MAIN))(sys.modules["__main__"])
    except AttributeError:
        return value


def _load_and_call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Loads the code that the user has named as module:name, and calls it."""
    return CodeAccess(trusted=True).load(name)(*arguments, **keywords)


def _is_json(value: Any) -> bool:
    """Whether a value can be stored as JSON."""
    try:
        _JSON.validate_python(value)
    except ValidationError:
        return False
    return True
