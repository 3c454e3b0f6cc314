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
    """Watches the state that the user's classes and functions can reach, to notice changes.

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
        """Whether there is any user code to watch."""
        return bool(self._roots)

    def mark(self) -> None:
        """Records the current shared state, with which `has_changed` compares."""
        self._generators = _global_generator_states()
        if not self._seems_unchanged():
            values = {id(value): value for _, value in self._reachable_values()}
            self._views = [view for value in values.values() for view in self._make_views(value)]
            self._viewed = [view() for view in self._views]
            self._before = self._fingerprint()

    def has_changed(self, with_generators: bool = True) -> bool:
        """Whether the shared state differs from what `mark` recorded.

        With `with_generators`, the global random generators count as shared state.
        """
        current = _global_generator_states() if with_generators else {}
        if not self._seems_unchanged():
            current |= self._fingerprint()
        before = self._before | self._generators if current else {}
        if changed := [name for name in current if current[name] != before.get(name)]:
            _log.debug("Episodes changed what they share: %s.", ", ".join(changed[:5]))
        return bool(changed)

    def _fingerprint(self) -> Fingerprint:
        """Returns a digest of each reachable value, by name."""
        states = ((name, state_digest(value)) for name, value in self._reachable_values())
        return {name: state for name, state in states if state is not None}

    def _seems_unchanged(self) -> bool:
        """Whether the containers found at the last `mark` still hold the same values.

        This is much quicker than a fingerprint, since it does not search for containers again.
        """
        # Comparing values that have been replaced, such as arrays, can raise anything.
        with suppress(Exception):
            return [view() for view in self._views] == self._viewed
        return False

    def _make_views(self, value: Any) -> Iterator[Callable[[], object]]:
        """Yields functions whose results change if the value or its direct parts do."""
        if isinstance(value, _PLAIN):
            return
        if state_digest(value) is not None:
            yield functools.partial(state_digest, value)
        if isinstance(value, dict | list | deque):
            items = value.items() if isinstance(value, dict) else value
            yield lambda: list(itertools.islice(items, _MAX_ITEMS))
        elif self._is_user_code(value) or any(True for _ in self._parts(value)):
            if isinstance(value, functools.partial):
                yield functools.partial(list, value.keywords.values())
            elif hasattr(value, "__dict__"):
                yield lambda: list(vars(value).values())
            if isinstance(value, FunctionType):
                yield lambda: [part for _, part in _values_used_by(value)]

    def strings(self) -> set[str]:
        """Returns the string constants and the keyword names that occur in the user's code."""
        values = [v for _, v in self._reachable_values() if isinstance(v, FunctionType | str)]
        codes = tuple(v.__code__ if isinstance(v, FunctionType) else v for v in values)
        return {constant for constant in _constants_in_code(codes) if isinstance(constant, str)}

    def _reachable_values(self) -> Iterator[tuple[str, Any]]:
        """Yields the name and the value of everything that the user's code can reach.

        The search is breadth first, so that the limit cuts off only what lies far from the roots.
        """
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
        """Returns the keys and the parts of a value that the search for state follows."""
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
            return _values_used_by(value) if self._is_user_code(value) else ()
        if isinstance(value, ModuleType):
            return _attributes(value) if self._is_user_code(value) else ()
        if isinstance(value, type):
            is_user_class = self._is_user_code(value)
            return [*_attributes(value), *enumerate(value.__bases__)] if is_user_class else ()
        # A space or an environment of Gymnasium's has a generator, which the user's code may share.
        may_be_shared = _package_name(value) == "gymnasium" or type(value) is SimpleNamespace
        if may_be_shared or self._is_user_code(value):
            return [*_attributes(value), ("class", type(value))]
        return ()

    def _is_user_code(self, value: Any) -> bool:
        """Whether a value is defined in one of the user's packages, or in a local file."""
        package = _package_name(value)
        return package in self._packages or (package not in _TRUSTED and _is_local_package(package))


def state_digest(value: Any) -> object:
    """Returns a comparable summary of a value's own state, or None if its type has none.

    A container is summarised by its length, since its parts are visited separately.
    """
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
        return [state_digest(part) for part in (*value.values(), *value["state"].values())]
    return len(value) if isinstance(value, dict | list | set | deque) else None


def _global_generator_states() -> Fingerprint:
    """Returns a digest of the global generators of `random`, NumPy and torch, by name."""
    states: Fingerprint = {
        "the global generator of random": hash(random.getstate()),
        "NumPy's global generator": state_digest(np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        states["torch's global generator"] = state_digest(torch.get_rng_state().numpy())
    return states


def _package_name(value: Any) -> str:
    """Returns the top-level package that defines a module, class, function or object."""
    if isinstance(value, functools.partial):
        return _package_name(value.func)
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    owner = value if isinstance(value, type | FunctionType | MethodType) else type(value)
    return str(owner.__module__).partition(".")[0]


@functools.cache
def _is_local_package(package: str) -> bool:
    """Whether a package is neither a part of Python nor an installed library."""
    file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.stdlib_module_names or file is None:
        return package not in sys.stdlib_module_names
    libraries = (sysconfig.get_path(name) for name in ("purelib", "platlib"))
    return not ("site-packages" in file or any(map(Path(file).is_relative_to, libraries)))


def _attributes(value: Any) -> list[tuple[object, Any]]:
    """Returns the names and values in an object's `__dict__`, without Python's own data."""
    items = list(getattr(value, "__dict__", {}).items())
    return [(n, v) for n, v in items if isinstance(v, FunctionType) or not str(n).startswith("__")]


def _values_used_by(function: FunctionType) -> Iterator[tuple[object, Any]]:
    """Yields the globals, modules, closure variables, defaults and attributes of a function."""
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
    """Returns the global and attribute names that a code object and its inner functions use."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return sorted(set(code.co_names).union(*map(_names_in_code, inner)))


def _constants_in_code(holder: CodeType | tuple[Any, ...]) -> Iterator[Any]:
    """Yields the constants of a code object, including those of nested code and tuples."""
    for constant in holder.co_consts if isinstance(holder, CodeType) else holder:
        is_nested = isinstance(constant, CodeType | tuple)
        yield from _constants_in_code(constant) if is_nested else [constant]
