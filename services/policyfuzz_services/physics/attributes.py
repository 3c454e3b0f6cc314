"""Reads and sets an environment's attributes by a path such as `model.opt.gravity[2]`.

A path holds attribute names, indices and keys. It is parsed, and never evaluated.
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
from policyfuzz_services.physics.saving import SavingPhysics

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
    """One attribute name, index or key of a path."""

    text: str
    indices: tuple[int, ...] = ()
    """The numbers that the text stands for, if it is not quoted."""
    dotted: bool = False
    """Whether the step follows a dot. Only such a step can name an attribute."""


def parse_path(path: str) -> tuple[PathStep, ...]:
    """Splits a path into its steps, or raises `SetupError` if it is malformed."""
    remaining = path.strip() if path.lstrip().startswith("[") else f".{path.strip()}"
    steps: list[PathStep] = []
    while remaining:
        if len(steps) == _MAX_PATH_STEPS or not (match := _STEP.match(remaining)):
            raise SetupError(
                f"{path!r:.80} is no path; write names, indices and keys, such as "
                "model.opt.gravity[2] or config[wind]."
            )
        kind = match.lastgroup or ""
        is_quoted = kind in ("double", "single")
        text = match[kind] if is_quoted else match[kind].strip()
        is_index = not is_quoted and _INDICES.fullmatch(text)
        indices = tuple(map(int, text.split(","))) if is_index else ()
        steps.append(PathStep(text, indices, kind == "name"))
        remaining = remaining[match.end() :]
    return tuple(steps)


PathSteps = tuple[PathStep, ...]


class AttributePath:
    """A parsed path that reads or sets one place within an object.

    It creates nothing: a name, key or index that does not exist is a `SetupError`.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.steps = parse_path(text)

    def get(self, root: Any) -> Any:
        """Returns the value at this path within `root`."""
        with self._as_setup_error("find"):
            return _read_path(root, self.steps)

    def holds(self, root: Any, value: Any) -> bool:
        """Whether this path within `root` already has the value."""
        with self._as_setup_error(f"set {value!r:.40} as"):
            current = _read_path(root, self.steps)
            return values_equal(current, _fit_value(value, current))

    def set(self, root: Any, value: Any, unshare: Callable[[Any], Any] = lambda item: item) -> None:
        """Sets the value at this path within `root`, keeping the old value's type and shape.

        `unshare` is given each object on the way, and returns it or a copy to change instead.
        """
        with self._as_setup_error(f"set {value!r:.40} as"):
            _assign_path(root, self.steps, value, unshare)

    def fit(self, value: Any, current: Any) -> Any:
        """Returns the value in the type and shape of `current`, which it replaces at this path."""
        with self._as_setup_error(f"set {value!r:.40} as"):
            return _fit_value(value, current)

    @contextmanager
    def _as_setup_error(self, action: str) -> Iterator[None]:
        """Turns an error in the block into a `SetupError` that names the action and the path."""
        start = f"Cannot {action} {self.text!r:.80}"
        try:
            yield
        except _MissingError as error:
            raise SetupError(f"{start}: {error}") from error
        except _MisfitError as error:
            raise SetupError(f"{start}, which {error}.") from error
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SetupError(
                f"{start} ({describe(error)}); name something that the environment lets you change."
            ) from error


_cached_path = lru_cache(maxsize=1_024)(AttributePath)


class AttributePhysics(SavingPhysics):
    """Physics that can only read and set attributes, for a simulator of unknown kind."""

    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda item: item) -> None:
        """Wraps `root`, at which all paths start. `unshare` is as for `AttributePath.set`."""
        self.root, self._unshare = root, unshare

    def attribute(self, path: str) -> Any:
        """Returns the value at `path` within the environment object."""
        return _cached_path(path).get(self.root)

    def set_attribute(self, path: str, value: Any) -> None:
        """Sets the value at `path` for this episode alone."""
        original = _to_plain_value(copy.copy(self.attribute(path)))
        self.overwrite(self._write_attribute, path, old=original, new=value)

    def _write_attribute(self, path: str, value: Any) -> None:
        _cached_path(path).set(self.root, value, self._unshare)


def values_equal(first: Any, second: Any) -> bool:
    """Whether two values are equal, comparing mappings, sequences and arrays element by element."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(
            values_equal(first[k], second[k]) for k in first
        )
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(values_equal, first, second))
    return np.array_equal(first, second)


class _MissingError(Exception):
    """A step of a path names an attribute, key or index that does not exist."""


@dataclass(frozen=True)
class _Slot:
    """An attribute or an item of one object."""

    owner: Any
    key: Any
    is_attribute: bool = False

    def get(self) -> Any:
        """Returns the value of the attribute or item."""
        return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]

    def put(self, value: Any) -> Any:
        """Stores the value, and returns the owner, or a changed copy of an immutable owner."""
        owner = self.owner
        if isinstance(owner, tuple):
            items = list(owner)
            items[self.owner._fields.index(self.key) if self.is_attribute else self.key] = value
            return _tuple_like(owner, items)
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
    """Whether the object is an instance of a frozen dataclass."""
    return bool(getattr(getattr(type(owner), "__dataclass_params__", None), "frozen", False))


def _needs_copy(owner: Any) -> bool:
    """Whether the object must be copied and assigned back, rather than changed in place."""
    if isinstance(owner, np.ndarray):
        return not owner.flags.writeable
    # A Box2D vector may point into its body, which learns of a change only through its setter.
    return hasattr(type(owner), "thisown") and hasattr(type(owner), "__copy__")


def _first_slot(owner: Any, steps: PathSteps) -> tuple[_Slot, PathSteps]:
    """Returns the slot of `owner` that the first step names, and the steps that remain."""
    step, remaining = steps[0], steps[1:]
    name, indices = type(owner).__name__, step.indices
    if isinstance(owner, Mapping):
        numbers = [indices[0] if len(indices) == 1 else indices] if indices else []
        for key in (*numbers, step.text):
            if key in owner:
                return _Slot(owner, key), remaining
    if len(indices) > 1:
        return _first_slot(owner, (*(PathStep(str(i), (i,)) for i in indices), *remaining))
    if indices and _is_sequence(owner):
        if not -len(owner) <= indices[0] < len(owner):
            raise _MissingError(
                f"that {name} has no element {indices[0]}; give an index below {len(owner)}."
            )
        return _Slot(owner, indices[0]), remaining
    if step.dotted and hasattr(owner, step.text):
        return _Slot(owner, step.text, is_attribute=True), remaining
    if isinstance(owner, Mapping):
        advice = suggest(step.text, map(str, owner)) if owner else "it is empty."
        raise _MissingError(f"that {name} has no key {step.text!r:.60}; {advice}")
    if _is_sequence(owner):
        raise _MissingError(f"that {name} takes an index, such as [0], not {step.text!r:.60}.")
    if indices or not step.dotted:
        raise _MissingError(f"that {name} has no elements; leave out [{step.text:.60}].")
    public = [key for key in dir(owner) if step.text.startswith("_") or not key.startswith("_")]
    advice = suggest(step.text, public) if public else "it has none."
    raise _MissingError(f"{name} has no attribute {step.text!r:.60}; {advice}")


def _read_path(owner: Any, steps: PathSteps) -> Any:
    """Returns the value that the steps lead to from `owner`."""
    while steps:
        slot, steps = _first_slot(owner, steps)
        owner = slot.get()
    return owner


def _assign_path(owner: Any, steps: PathSteps, value: Any, unshare: Callable[[Any], Any]) -> Any:
    """Sets the place that the steps lead to, and returns `owner` or a copy that must replace it."""
    slot, remaining = _first_slot(owner, steps)
    current = slot.get()
    if not remaining:
        return slot.put(_fit_value(value, current))
    changed = _assign_path(unshare(current), remaining, value, unshare)
    # A property makes a new object each time: a view, which shows the change, or a copy.
    reread = slot.get()
    if reread is changed:
        return owner
    if changed is current and values_equal(
        _read_path(reread, remaining), _read_path(changed, remaining)
    ):
        return owner
    return slot.put(changed)


class _MisfitError(ValueError):
    """A value does not fit the type or shape of its place. The text ends a sentence about it."""


def _is_sequence(value: Any) -> bool:
    """Whether the value is a list, array or vector that takes integer indices."""
    if isinstance(value, str | bytes | Mapping | type) or getattr(value, "shape", None) == ():
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def _tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """Returns the items as a tuple of the same type as `model`, which may be a named tuple."""
    return getattr(type(model), "_make", tuple)(items)


def _to_plain_value(value: Any) -> Any:
    """Converts arrays, enums and collections to the lists and names that a spec would give."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Enum):
        return value.name
    is_collection = _is_sequence(value) or isinstance(value, set | frozenset)
    return list(map(_to_plain_value, value)) if is_collection and type(value) is not list else value


def _fit_value(value: Any, current: Any) -> Any:
    """Converts `value` to the type and shape of `current`, or raises `_MisfitError`.

    A Python `int` takes a real, which loses nothing: `max_speed = 8` does not ask for integers.
    """
    if isinstance(current, np.ndarray | np.generic) and current.dtype.kind in "biufSU":
        return _fit_to_array(value, current)
    if current is None or value is None:
        return copy.deepcopy(value)
    if _is_sequence(current):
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
    raise _MisfitError(f"is of type {type(current).__name__}; declare values of that type")


def _shape_error(shape: tuple[int, ...]) -> _MisfitError:
    """Returns the error for a value that does not have this shape."""
    if not shape:
        return _MisfitError("holds one value; declare a range, or choices of single values")
    return _MisfitError(
        f"holds a vector of shape {shape}; name one element by adding an index such as "
        f"[{', '.join('0' * len(shape))}], or declare choices that are whole vectors"
    )


def _fit_to_array(value: Any, current: Any) -> Any:
    """Converts `value` to the dtype and shape of a NumPy array or scalar, if nothing is lost."""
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
        raise _MisfitError(f"holds {'text' if is_text else 'numbers'}; declare values of that type")
    with np.errstate(invalid="ignore"):
        cast = given.astype(current.dtype)
    if current.dtype.kind != "f" and not np.array_equal(cast.astype(given.dtype), given):
        advice = "shorter text" if is_text else "`integer: true` and a range that fits"
        raise _MisfitError(f"holds {current.dtype}; declare {advice}")
    if isinstance(current, np.ndarray):
        return cast
    return given.item() if current.dtype.kind == "f" else cast[()]


def _fit_to_sequence(value: Any, current: Any) -> Any:
    """Converts a list to the type of the sequence `current`, fitting each of its elements."""
    # A list may be of any length, as one of obstacles is.
    if isinstance(current, list) and isinstance(value, list):
        return copy.deepcopy(value)
    if not isinstance(value, list) or len(current) not in (0, len(value)):
        raise _shape_error((len(current),))
    items = list(map(_fit_value, value, current if len(current) else [None] * len(value)))
    if isinstance(current, tuple):
        return _tuple_like(current, items)
    if not len(current):
        return type(current)(items)
    vector = copy.deepcopy(current) if hasattr(current, "__deepcopy__") else copy.copy(current)
    for index, item in enumerate(items):
        vector[index] = item
    return vector
