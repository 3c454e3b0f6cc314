"""Merges a command's options into the keys of a campaign file, before either is parsed."""

import copy
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import is_off
from policyfuzz_services.domain.notices.notice import parse_codes
from policyfuzz_services.domain.spec import EnvironmentSpec

# Keys of a campaign file's `env` that may be given on their own as options.
_ENV_KEYS = set(EnvironmentSpec.model_fields) - {"name"}
# An option also overrides the other way of saying the same thing.
_ALTERNATIVE_KEYS = {"tests": "time", "time": "tests", "env_seed": "vary_env_seed"}


def env_as_mapping(env: Any) -> Any:
    """Reads a bare environment name as `{name: NAME}`."""
    return {"name": env} if isinstance(env, str) else env


def nest_suite(document: dict[str, Any], where: str) -> dict[str, Any]:
    """Returns a campaign file's keys with a `suite` at the top level moved under `env`."""
    env = env_as_mapping(document.get("env") or {})
    if "suite" not in document or not isinstance(env, dict):
        return document
    if env.get("suite", document["suite"]) != document["suite"]:
        raise SetupError(f"{where}: 'suite' and 'env.suite' differ; keep one of them.")
    others = {key: value for key, value in document.items() if key != "suite"}
    return others | {"env": env | {"suite": document["suite"]}}


def nest_env_options(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the options shaped like a campaign file, with `horizon` and the like under `env`."""
    nested = {key: value for key, value in options.items() if key not in _ENV_KEYS}
    env = env_as_mapping(options.get("env", {}))
    if not isinstance(env, dict):
        raise SetupError(f"env should be a name, a dictionary or a function, not {env!r:.60}.")
    if env := env | {key: options[key] for key in _ENV_KEYS & options.keys()}:
        nested["env"] = env
    if "out" in nested:
        nested["out"] = str(nested["out"])
    return nested


def apply_options(document: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns a campaign file's keys overridden by the `given` options.

    The keys under `env` are merged one by one, and the lists under `accept` are joined.
    """
    overridden = {_ALTERNATIVE_KEYS[key] for key in given if key in _ALTERNATIVE_KEYS}
    merged = {key: value for key, value in document.items() if key not in overridden} | given
    if "accept" in given and "accept" in document:
        merged["accept"] = [*parse_codes(document["accept"]), *parse_codes(given["accept"])]
    env = env_as_mapping(document.get("env"))
    if "env" in given and isinstance(env := env or {}, dict):
        merged["env"] = env | given["env"]
        if isinstance(changes := given["env"].get("inputs"), dict):
            sections = merged["env"] | {"inputs": env.get("inputs")}
            merged["env"] |= _apply_input_changes(sections, changes)
    return merged


def drop_disturbance_ranges(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the options without ranges such as lag.by, which only their disturbance can read."""
    if not isinstance(inputs := given.get("env", {}).get("inputs"), dict):
        return given
    plain_inputs = {name: change for name, change in inputs.items() if "." not in str(name)}
    return given | {"env": given["env"] | {"inputs": plain_inputs}}


def _apply_input_changes(env: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns copies of `inputs` and `disturbances` with the ranges from the options applied.

    A name such as shove.force_x is that of a disturbance's parameter.
    """
    sections = [key for key in ("inputs", "disturbances") if isinstance(env.get(key), dict)]
    changed = {key: copy.deepcopy(env[key]) for key in sections}
    for name, change in changes.items():
        owner, _, key = str(name).partition(".")
        if key and not is_off(env.get("suite")) and name not in changed.get("inputs", {}):
            # The suite refuses the name if it has no such entry.
            changed.setdefault("disturbances", {}).setdefault(owner, {})
        target = changed.get("disturbances", {}).get(owner)
        if not (key and isinstance(target, dict)):
            target, key = changed.setdefault("inputs", {}), name
        can_merge = isinstance(target.get(key), dict) and isinstance(change, dict)
        target[key] = target[key] | change if can_merge else change
    return {"inputs": {}} | changed
