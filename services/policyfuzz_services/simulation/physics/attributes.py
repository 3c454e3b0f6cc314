"""The attributes of an environment, which is all that can be changed in an unknown simulator.

Reads a path such as `model.opt.gravity[2]` or `config["wind"]`. It is never evaluated.

Reads and sets what a path of attributes, indices and keys leads to.

Compares values, and fits a new one to the type and the shape of the one that it replaces.
"""

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from numbers import Number
from typing import Any

import numpy as np

from policyfuzz_services.domain.errors import SetupError, describe, suggest
from policyfuzz_services.domain.physics import Physics, Undo

_STEP = re.compile(
    r"""\.(?P<name>[^.\[\]()"'\s,]+)
    | \[\s*(?: "(?P<double>[^"]*)" | '(?P<single>[^']*)' )\s*\]
    | \[(?P<bare>[^\[\]()"']+)\]""",
    re.VERBOSE,
)
_INDICES = re.compile(r"-?[0-9]{1,18}(\s*,\s*-?[0-9]{1,18})*")
_MAX_PATH_STEPS = 64


@dataclass(frozen=True)
class PathStep:
    text: str
    indices: tuple[int, ...] = ()
    """The numbers that it stands for, if it is not quoted."""
    dotted: bool = False
    """Only such a step can name an attribute."""


def parse_path(path: str) -> tuple[PathStep, ...]:
    rest = path.strip() if path.lstrip().startswith("[") else f".{path.strip()}"
    steps: list[PathStep] = []
    while rest:
        if len(steps) == _MAX_PATH_STEPS or not (found := _STEP.match(rest)):
            raise SetupError(
                f"{path!r:.80} is no path; write names, indices and keys, such as "
                "model.opt.gravity[2] or config[wind]."
            )
        kind = found.lastgroup or ""
        is_quoted = kind in ("double", "single")
        text = found[kind] if is_quoted else found[kind].strip()
        is_index = not is_quoted and _INDICES.fullmatch(text)
        steps.append(
            PathStep(text, tuple(map(int, text.split(","))) if is_index else (), kind == "name")
        )
        rest = rest[found.end() :]
    return tuple(steps)


PathSteps = tuple[PathStep, ...]


class AttributePath:
    """It creates nothing: a name, key or index that is not there is a `SetupError`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.steps = parse_path(text)

    def get(self, root: Any) -> Any:
        with self._explained("find"):
            return _read_path(root, self.steps)

    def holds(self, root: Any, value: Any) -> bool:
        with self._explained(f"set {value!r:.40} as"):
            current = _read_path(root, self.steps)
            return values_equal(current, fit_value(value, current))

    def set(self, root: Any, value: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        """`unshare` is given each object on the way, and returns it or a copy to change instead."""
        with self._explained(f"set {value!r:.40} as"):
            _assign_path(root, self.steps, value, unshare)

    def restore(self, root: Any, value: Any) -> None:
        """Puts back what `get` gave before `set`."""
        self.set(root, to_plain_value(value))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        start = f"Cannot {action} {self.text!r:.80}"
        try:
            yield
        except _MissingError as error:
            raise SetupError(f"{start}: {error}") from error
        except MisfitError as error:
            raise SetupError(f"{start}, which {error}.") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SetupError(
                f"{start} ({describe(error)}); name something that the environment lets you change."
            ) from error


class _MissingError(Exception):
    pass


@dataclass(frozen=True)
class _Slot:
    """An attribute or an item of one object."""

    owner: Any
    key: Any
    is_attribute: bool = False

    def get(self) -> Any:
        return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]

    def put(self, value: Any) -> Any:
        """Returns the owner, or a changed copy that has to take its place."""
        owner = self.owner
        if isinstance(owner, tuple):
            items = list(owner)
            items[self.owner._fields.index(self.key) if self.is_attribute else self.key] = value
            return tuple_like(owner, items)
        if _is_frozen(owner):
            object.__setattr__(owner := copy.copy(owner), self.key, value)
            return owner
        if _needs_copy(owner):
            owner = copy.copy(owner)
        if self.is_attribute:
            setattr(owner, self.key, value)
        else:
            owner[self.key] = value
        return owner


def _is_frozen(owner: Any) -> bool:
    return bool(getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False))


def _needs_copy(owner: Any) -> bool:
    if isinstance(owner, np.ndarray):
        return not owner.flags.writeable
    # A Box2D vector may point into its body, which learns of a change only through its setter.
    return hasattr(type(owner), "thisown") and hasattr(type(owner), "__copy__")


def _first_slot(owner: Any, steps: PathSteps) -> tuple[_Slot, PathSteps]:
    """Returns the slot, and the steps that remain."""
    step, rest = steps[0], steps[1:]
    name, indices = type(owner).__name__, step.indices
    if isinstance(owner, Mapping):
        numbers = [indices[0] if len(indices) == 1 else indices] if indices else []
        for key in (*numbers, step.text):
            if key in owner:
                return _Slot(owner, key), rest
    if len(indices) > 1:
        return _first_slot(owner, (*(PathStep(str(i), (i,)) for i in indices), *rest))
    if indices and is_sequence(owner):
        if not -len(owner) <= indices[0] < len(owner):
            raise _MissingError(
                f"that {name} has no element {indices[0]}; give an index below {len(owner)}."
            )
        return _Slot(owner, indices[0]), rest
    if step.dotted and hasattr(owner, step.text):
        return _Slot(owner, step.text, is_attribute=True), rest
    if isinstance(owner, Mapping):
        advice = suggest(step.text, map(str, owner)) if owner else "it is empty."
        raise _MissingError(f"that {name} has no key {step.text!r:.60}; {advice}")
    if is_sequence(owner):
        raise _MissingError(f"that {name} takes an index, such as [0], not {step.text!r:.60}.")
    if indices or not step.dotted:
        raise _MissingError(f"that {name} has no elements; leave out [{step.text:.60}].")
    public = [own for own in dir(owner) if step.text.startswith("_") or not own.startswith("_")]
    advice = suggest(step.text, public) if public else "it has none."
    raise _MissingError(f"{name} has no attribute {step.text!r:.60}; {advice}")


def _read_path(owner: Any, steps: PathSteps) -> Any:
    while steps:
        slot, steps = _first_slot(owner, steps)
        owner = slot.get()
    return owner


def _assign_path(owner: Any, steps: PathSteps, value: Any, unshare: Callable[[Any], Any]) -> Any:
    slot, rest = _first_slot(owner, steps)
    current = slot.get()
    if not rest:
        return slot.put(fit_value(value, current))
    changed = _assign_path(unshare(current), rest, value, unshare)
    # A property makes a new object each time: a view, which shows the change, or a copy.
    now = slot.get()
    if now is changed or (
        changed is current and values_equal(_read_path(now, rest), _read_path(changed, rest))
    ):
        return owner
    return slot.put(changed)


_cached_path = lru_cache(maxsize=1_024)(AttributePath)


class AttributePhysics(Physics):
    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        """`unshare` is as for `AttributePath.set`."""
        self.root, self._unshare = root, unshare

    def attribute(self, path: str) -> Any:
        return _cached_path(path).get(self.root)

    def set_attribute(self, path: str, value: Any) -> Undo:
        place, own = _cached_path(path), copy.copy(self.attribute(path))
        place.set(self.root, value, self._unshare)
        return lambda: place.restore(self.root, own)


class MisfitError(ValueError):
    """Its text ends a sentence about the place that a value does not fit."""


def values_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            values_equal(first[k], second[k]) for k in first
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(values_equal, first, second))
    return np.array_equal(first, second)


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | type) or getattr(value, "shape", None) == ():
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return getattr(type(model), "_make", tuple)(items)


def to_plain_value(value: Any) -> Any:
    """Returns the value as a spec would give it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Enum):
        return value.name
    is_collection = is_sequence(value) or isinstance(value, set | frozenset)
    return list(map(to_plain_value, value)) if is_collection and type(value) is not list else value


def fit_value(value: Any, current: Any) -> Any:
    """Returns `value` in the form of `current`, or raises `MisfitError`.

    A Python `int` takes a real, which loses nothing: `max_speed = 8` does not ask for integers.
    """
    if isinstance(current, np.ndarray | np.generic) and current.dtype.kind in "biufSU":
        return _fit_to_array(value, current)
    if current is None or value is None:
        return copy.deepcopy(value)
    if is_sequence(current):
        return _fit_to_sequence(value, current)
    if isinstance(current, Enum):
        for member in type(current):
            if value in (member.name, member.value):
                return member
    elif isinstance(current, bool):
        if value in (0, 1):
            return bool(value)
    elif isinstance(current, Number) or getattr(current, "shape", None) == ():
        if isinstance(value, Number):
            return value
    elif isinstance(current, set | frozenset) and isinstance(value, list):
        return type(current)(tuple(item) if isinstance(item, list) else item for item in value)
    elif any(isinstance(current, kind) and isinstance(value, kind) for kind in (str, Mapping)):
        return copy.deepcopy(value)
    raise MisfitError(f"is of type {type(current).__name__}; declare values of that type")


def _shape_error(shape: tuple[int, ...]) -> MisfitError:
    if not shape:
        return MisfitError("holds one value; declare a range, or choices of single values")
    return MisfitError(
        f"holds a vector of shape {shape}; name one element by adding an index such as "
        f"[{', '.join('0' * len(shape))}], or declare choices that are whole vectors"
    )


def _fit_to_array(value: Any, current: Any) -> Any:
    try:
        given = np.array(value)
    except ValueError:
        raise _shape_error(current.shape) from None
    if given.size == current.size == 1:
        given = given.reshape(current.shape)
    # An empty array is a placeholder, and has no shape to keep.
    if given.shape != current.shape and (current.size or not given.ndim):
        raise _shape_error(current.shape)
    is_text = current.dtype.kind in "SU"
    if given.dtype.kind not in ("U" if is_text else "biuf"):
        raise MisfitError(f"holds {'text' if is_text else 'numbers'}; declare values of that type")
    with np.errstate(invalid="ignore"):
        cast = given.astype(current.dtype)
    if current.dtype.kind != "f" and not np.array_equal(cast.astype(given.dtype), given):
        advice = "shorter text" if is_text else "`integer: true` and a range that fits"
        raise MisfitError(f"holds {current.dtype}; declare {advice}")
    if isinstance(current, np.ndarray):
        return cast
    return given.item() if current.dtype.kind == "f" else cast[()]


def _fit_to_sequence(value: Any, current: Any) -> Any:
    # A list may be of any length, as one of obstacles is.
    if isinstance(current, list) and isinstance(value, list):
        return copy.deepcopy(value)
    if not isinstance(value, list) or len(current) not in (0, len(value)):
        raise _shape_error((len(current),))
    items = list(map(fit_value, value, current if len(current) else [None] * len(value)))
    if isinstance(current, tuple):
        return tuple_like(current, items)
    if not len(current):
        return type(current)(items)
    vector = copy.deepcopy(current) if hasattr(current, "__deepcopy__") else copy.copy(current)
    for index, item in enumerate(items):
        vector[index] = item
    return vector
