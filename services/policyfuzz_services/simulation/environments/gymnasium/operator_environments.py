"""The environments that a server's operator offers: modules that register ids, and factories."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.runtime.code import CodeAccess, import_module
from policyfuzz_services.simulation.environments.registry import is_registered


@dataclass(frozen=True)
class Loaded:
    ids: list[str]
    factories: dict[str, Callable[..., Any]]


@functools.cache
def load(entries: tuple[str, ...]) -> Loaded:
    """Each entry is MODULE, MODULE:FACTORY or NAME=MODULE:FACTORY."""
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
    return Loaded(ids, factories)
