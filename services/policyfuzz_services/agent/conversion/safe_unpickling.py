"""Reads a pickle as data: it imports nothing and calls nothing that the file names."""

import io
import pickle
from collections import OrderedDict
from typing import Any, ClassVar

import numpy as np


class Inert:
    """Stands in for every class and function in a pickle, and records what was done with it."""

    reference: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (Inert,), {"reference": f"{module}.{name}"})


def read(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def reference(value: Any) -> str | None:
    """Returns the dotted name of the class or function that `value` stands for or came from."""
    return getattr(value, "reference", None)


def numbers(value: Any) -> Any:
    """Rebuilds a pickled NumPy array or scalar from its bytes; returns plain values as they are."""
    match (reference(value) or "").rpartition(".")[2]:
        case "_reconstruct":
            _, shape, kind, is_fortran, data = value.state
            return _from_buffer(data, kind, shape, "F" if is_fortran else "C")
        case "_frombuffer":
            return _from_buffer(*value.arguments[:4])
        case "scalar":
            kind, data = value.arguments
            return _from_buffer(data, kind, (), "C").item()
    return value


def dtype(value: Inert) -> np.dtype[Any]:
    rebuilt: np.dtype[Any] = np.dtype(str(value.arguments[0])).newbyteorder(value.state[1])
    return rebuilt


def _from_buffer(data: Any, kind: Inert, shape: Any, order: Any) -> Any:
    # Protocol 2 spells bytes as a call that encodes text.
    raw = data.arguments[0].encode("latin-1") if isinstance(data, Inert) else data
    return np.frombuffer(raw, dtype(kind)).reshape(shape, order=order).copy()
