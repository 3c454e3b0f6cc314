"""Notices when episodes change state that they share: a global generator, module or class data."""

import functools
import itertools
import logging
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

_TRUSTED = {"gymnasium", "policyfuzz", "policyfuzz_services"}
_MAX_VALUES = 20_000
_MAX_ITEMS = 200
_MAX_ELEMENTS = 65_536
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)
_log = logging.getLogger(__name__)

Fingerprint = dict[str, object]


class UserCode:
    """The user's classes and functions, and all of theirs that these can reach.

    State inside a native library is out of sight; the preflight tests for that by its effects.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        roots = list(roots)
        packages = {_package_name(root) for root in roots}
        self._packages = packages - _TRUSTED - set(sys.stdlib_module_names)
        self._roots = [root for root in roots if _package_name(root) in self._packages]
        self._views: list[Callable[[], object]] = []
        self._viewed: list[object] | None = None
        self._before: Fingerprint = {}
        self._generators: Fingerprint = {}

    def __bool__(self) -> bool:
        return bool(self._roots)

    def mark(self) -> None:
        """Notes the shared state, for `has_changed`."""
        self._generators = _global_generator_states()
        if not self._looks_the_same():
            values = {id(value): value for _, value in self._reachable()}
            self._views = [view for value in values.values() for view in self._views_of(value)]
            self._viewed = [view() for view in self._views]
            self._before = self._fingerprint()

    def has_changed(self, with_generators: bool = True) -> bool:
        now = _global_generator_states() if with_generators else {}
        if not self._looks_the_same():
            now |= self._fingerprint()
        before = self._before | self._generators if now else {}
        if changed := [name for name in now if now[name] != before.get(name)]:
            _log.debug("Episodes changed what they share: %s.", ", ".join(changed[:5]))
        return bool(changed)

    def _fingerprint(self) -> Fingerprint:
        """The shared data by name. It is the same until an episode changes that data."""
        states = ((name, state_digest(value)) for name, value in self._reachable())
        return {name: state for name, state in states if state is not None}

    def _looks_the_same(self) -> bool:
        """Much quicker than a fingerprint, since it looks only into the containers found before."""
        # Comparing values that have been replaced, such as arrays, can raise anything.
        with suppress(Exception):
            return [view() for view in self._views] == self._viewed
        return False

    def _views_of(self, value: Any) -> Iterator[Callable[[], object]]:
        """Yields functions whose results change if the value or its direct parts do."""
        if isinstance(value, _PLAIN):
            return
        if state_digest(value) is not None:
            yield functools.partial(state_digest, value)
        if isinstance(value, dict | list | deque):
            items = value.items() if isinstance(value, dict) else value
            yield lambda: list(itertools.islice(items, _MAX_ITEMS))
        elif self._is_users(value) or any(True for _ in self._parts(value)):
            if isinstance(value, functools.partial):
                yield functools.partial(list, value.keywords.values())
            elif hasattr(value, "__dict__"):
                yield lambda: list(vars(value).values())
            if isinstance(value, FunctionType):
                yield lambda: [part for _, part in _values_used_by(value)]

    def strings(self) -> set[str]:
        """The strings and the names of keywords that stand in the code."""
        values = (value for _, value in self._reachable())
        held = (
            _constants_in_code(v.__code__) if isinstance(v, FunctionType) else [v] for v in values
        )
        return {each for each in itertools.chain.from_iterable(held) if isinstance(each, str)}

    def _reachable(self) -> Iterator[tuple[str, Any]]:
        """Breadth first, so that the limit cuts off only what lies far from the roots."""
        waiting = deque((getattr(r, "__name__", f"root {i}"), r) for i, r in enumerate(self._roots))
        seen: dict[int, Any] = {}
        for _ in range(_MAX_VALUES):
            if not waiting:
                return
            name, value = waiting.popleft()
            yield name, value
            if not isinstance(value, _PLAIN) and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend((f"{name}.{key}", part) for key, part in self._parts(value))

    def _parts(self, value: Any) -> Iterable[tuple[object, Any]]:
        if isinstance(value, dict):
            return list(itertools.islice(value.items(), _MAX_ITEMS))
        if isinstance(value, list | tuple | deque):
            return list(enumerate(itertools.islice(value, _MAX_ITEMS)))
        if isinstance(value, staticmethod | classmethod | MethodType):
            return [("function", value.__func__), ("self", getattr(value, "__self__", None))]
        if isinstance(value, property):
            return [("get", value.fget), ("set", value.fset)]
        if isinstance(value, functools.partial):
            return [("function", value.func), *enumerate(value.args), *value.keywords.items()]
        if isinstance(value, FunctionType):
            return _values_used_by(value) if self._is_users(value) else ()
        if isinstance(value, ModuleType):
            return _attributes(value) if self._is_users(value) else ()
        if isinstance(value, type):
            own = self._is_users(value)
            return [*_attributes(value), *enumerate(value.__bases__)] if own else ()
        # A space or an environment of Gymnasium's has a generator, which the user's code may share.
        if (
            self._is_users(value)
            or _package_name(value) == "gymnasium"
            or type(value) is SimpleNamespace
        ):
            return [*_attributes(value), ("class", type(value))]
        return ()

    def _is_users(self, value: Any) -> bool:
        package = _package_name(value)
        return package in self._packages or (package not in _TRUSTED and _is_local_package(package))


def _global_generator_states() -> Fingerprint:
    found: Fingerprint = {
        "the global generator of random": hash(random.getstate()),
        "NumPy's global generator": state_digest(np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        found["torch's global generator"] = state_digest(torch.get_rng_state().numpy())
    return found


def _package_name(value: Any) -> str:
    if isinstance(value, functools.partial):
        return _package_name(value.func)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, type | FunctionType | MethodType) else type(value)
    return str(owner.__module__).partition(".")[0]


@functools.cache
def _is_local_package(package: str) -> bool:
    """Whether it is neither a part of Python nor an installed library."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names or file is None:
        return package not in sys.stdlib_module_names
    libraries = (sysconfig.get_path(name) for name in ("purelib", "platlib"))
    return not ("site-packages" in file or any(map(Path(file).is_relative_to, libraries)))


def _attributes(value: Any) -> list[tuple[object, Any]]:
    own = list(getattr(value, "__dict__", {}).items())
    return [(n, v) for n, v in own if isinstance(v, FunctionType) or not str(n).startswith("__")]


def _values_used_by(function: FunctionType) -> Iterator[tuple[object, Any]]:
    for name in _names_in_code(function.__code__):
        if name in function.__globals__:
            yield name, function.__globals__[name]
        elif name in sys.modules:
            # It may be imported inside the function.
            yield name, sys.modules[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    yield "defaults", (function.__defaults__, function.__kwdefaults__)
    yield from _attributes(function)


@functools.lru_cache(maxsize=4_096)
def _names_in_code(code: CodeType) -> list[str]:
    inner = (
        name
        for each in code.co_consts
        if isinstance(each, CodeType)
        for name in _names_in_code(each)
    )
    return sorted({*code.co_names, *inner})


def _constants_in_code(holder: CodeType | tuple[Any, ...]) -> Iterator[Any]:
    for each in holder.co_consts if isinstance(holder, CodeType) else holder:
        yield from _constants_in_code(each) if isinstance(each, CodeType | tuple) else [each]


def state_digest(value: Any) -> object:
    """Stands for the value itself, without the parts that are visited on their own."""
    if isinstance(value, _PLAIN):
        # As text, since NaN differs from itself.
        return value if isinstance(value, str | bytes | int) else repr(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        sample = value.flat[:: 1 + value.size // _MAX_ELEMENTS]
        return xxhash.xxh3_64_intdigest(sample.tobytes())
    if isinstance(value, np.random.RandomState):
        return state_digest(value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return state_digest(value.bit_generator.state)
    if type(value) is random.Random:
        return hash(value.getstate())
    if isinstance(value, dict) and "bit_generator" in value:
        return [state_digest(each) for each in (*value.values(), *value["state"].values())]
    return len(value) if isinstance(value, dict | list | set | deque) else None
