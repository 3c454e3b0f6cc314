"""Reads a pickle as data: it imports nothing and calls nothing that the file names."""

import io
import pickle
from collections import OrderedDict
from typing import Any, ClassVar

import numpy as np


class Placeholder:
    """Stands in for every class and function in a pickle, and records what was done with it."""

    reference: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        """Records the arguments with which the pickle creates an object."""
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def __setstate__(self, state: Any) -> None:
        """Records the state that the pickle gives the object."""
        self.state = state

    def __call__(self, *arguments: Any) -> "Placeholder":
        """Returns a placeholder for the result of the call, with its arguments recorded."""
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Ignores the items that a pickle stores in a mapping."""

    def extend(self, items: Any) -> None:
        """Ignores the items that a pickle appends to a sequence."""


class _PlaceholderUnpickler(pickle.Unpickler):
    """An unpickler that replaces every class and function but OrderedDict by a placeholder."""

    def find_class(self, module: str, name: str) -> Any:
        """Returns an inert placeholder for any class but `OrderedDict`, importing nothing."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Placeholder", (Placeholder,), {"reference": f"{module}.{name}"})


def loads(data: bytes) -> Any:
    """Unpickles `data` into plain values and placeholders, without running any code."""
    return _PlaceholderUnpickler(io.BytesIO(data)).load()


def qualified_name(value: Any) -> str | None:
    """Returns the dotted name of the class or function behind a placeholder, or else None."""
    return getattr(value, "reference", None)


def restore_numpy(value: Any) -> Any:
    """Rebuilds a NumPy array or scalar from its placeholder. Other values are unchanged."""
    match (qualified_name(value) or "").rpartition(".")[2]:
        case "_reconstruct":
            _, shape, kind, is_fortran, data = value.state
            return _array_from_bytes(data, kind, shape, "F" if is_fortran else "C")
        case "_frombuffer":
            return _array_from_bytes(*value.arguments[:4])
        case "scalar":
            kind, data = value.arguments
            return _array_from_bytes(data, kind, (), "C").item()
    return value


def restore_dtype(value: Placeholder) -> np.dtype[Any]:
    """Rebuilds a NumPy dtype from its placeholder."""
    rebuilt: np.dtype[Any] = np.dtype(str(value.arguments[0])).newbyteorder(value.state[1])
    return rebuilt


def _array_from_bytes(data: Any, kind: Placeholder, shape: Any, order: Any) -> Any:
    """Builds an array from the raw bytes, dtype placeholder, shape and memory order in a pickle."""
    # Protocol 2 spells bytes as a call that encodes text.
    raw = data.arguments[0].encode("latin-1") if isinstance(data, Placeholder) else data
    return np.frombuffer(raw, restore_dtype(kind)).reshape(shape, order=order).copy()
