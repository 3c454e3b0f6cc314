"""Compares values, and fits a new one to the type and the shape of the one that it replaces."""

import copy
from collections.abc import Mapping
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np


class MisfitError(ValueError):
    """Its text ends a sentence about the place that a value does not fit."""


def same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return np.array_equal(first, second)


def is_sequence(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | type) or getattr(value, "shape", None) == ():
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__")


def tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return getattr(type(model), "_make", tuple)(items)


def as_declared(value: Any) -> Any:
    """Returns the value as a spec would give it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Enum):
        return value.name
    is_collection = is_sequence(value) or isinstance(value, set | frozenset)
    return list(map(as_declared, value)) if is_collection and type(value) is not list else value


def fitted(value: Any, current: Any) -> Any:
    """Returns `value` in the form of `current`, or raises `MisfitError`.

    A Python `int` takes a real, which loses nothing: `max_speed = 8` does not ask for integers.
    """
    if isinstance(current, np.ndarray | np.generic) and current.dtype.kind in "biufSU":
        return _fitted_to_array(value, current)
    if current is None or value is None:
        return copy.deepcopy(value)
    if is_sequence(current):
        return _fitted_to_sequence(value, current)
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


def _wrong_shape(shape: tuple[int, ...]) -> MisfitError:
    if not shape:
        return MisfitError("holds one value; declare a range, or choices of single values")
    return MisfitError(
        f"holds a vector of shape {shape}; name one element by adding an index such as "
        f"[{', '.join('0' * len(shape))}], or declare choices that are whole vectors"
    )


def _fitted_to_array(value: Any, current: Any) -> Any:
    try:
        given = np.array(value)
    except ValueError:
        raise _wrong_shape(current.shape) from None
    if given.size == current.size == 1:
        given = given.reshape(current.shape)
    # An empty array is a placeholder, and has no shape to keep.
    if given.shape != current.shape and (current.size or not given.ndim):
        raise _wrong_shape(current.shape)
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


def _fitted_to_sequence(value: Any, current: Any) -> Any:
    # A list may be of any length, as one of obstacles is.
    if isinstance(current, list) and isinstance(value, list):
        return copy.deepcopy(value)
    if not isinstance(value, list) or len(current) not in (0, len(value)):
        raise _wrong_shape((len(current),))
    items = list(map(fitted, value, current if len(current) else [None] * len(value)))
    if isinstance(current, tuple):
        return tuple_like(current, items)
    if not len(current):
        return type(current)(items)
    vector = copy.deepcopy(current) if hasattr(current, "__deepcopy__") else copy.copy(current)
    for index, item in enumerate(items):
        vector[index] = item
    return vector
