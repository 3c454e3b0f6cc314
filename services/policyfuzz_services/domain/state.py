"""Saves and restores objects as JSON and arrays in one safetensors file, never as a pickle.

A class declares what it stores as `saved = stored_keys(key="_attribute")`. The keys are part of the
file format, and the attributes are free to be renamed. A plug-in may give a tuple of names, which
stores each attribute under its own name. The keys of base classes count too.

An attribute holds plain values, arrays, batches, or lists, tuples and dictionaries of those. It may
also hold an object with `saved`, a NumPy generator, or an object with `get_state` and `set_state`.
These three are restored in place, so the constructor must have made them. A batch is stored under
the names of its class and its columns.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from policyfuzz_services.domain.batches import Arrays, Batch
from policyfuzz_services.domain.errors import SetupError, describe

VERSION = 2
"""The version of the stored keys. A change to a built-in class's keys needs the next number."""

StoredKeys: TypeAlias = Mapping[str, str] | tuple[str, ...]
"""The type of `saved`: the attribute for each stored key, or attributes that are their own keys."""


@dataclass(frozen=True)
class StoredBatch:
    """A batch as a file holds it: the name of its class, and its columns."""

    kind: str
    columns: dict[str, Any]


def stored_keys(**attributes: str) -> StoredKeys:
    """Declares a class's `saved`: each keyword is a stored key, and its value an attribute."""
    return attributes


def save(owner: object) -> bytes:
    """Returns the state that `owner` declares in `saved`, as the bytes of a file."""
    return dumps(_capture(owner))


def restore(owner: object, data: bytes) -> None:
    """Puts the state that `save` returned into a newly constructed `owner`."""
    version, state = read(data, _build_batch)
    if version != VERSION:
        raise SetupError(
            f"The saved state has version {version}, but this release reads version {VERSION}."
        )
    _restore(owner, state)


def dumps(value: Any) -> bytes:
    """Serialises plain values, arrays and batches, and containers of those."""
    arrays: Arrays = {}
    tree = json.dumps(_encode(value, arrays)).encode()
    header = {"version": np.array([VERSION]), "tree": np.frombuffer(tree, dtype=np.uint8)}
    return safetensors.numpy.save(arrays | header)


def loads(data: bytes) -> Any:
    """Returns the value that `dumps` serialised."""
    return read(data, _build_batch)[1]


def read(data: bytes, build_batch: Callable[[StoredBatch], Any]) -> tuple[int, Any]:
    """Returns the version and the value of serialised data, with batches made by `build_batch`.

    Raises:
        SetupError: The data is damaged.
    """
    try:
        arrays = safetensors.numpy.load(data)
        version = int(arrays["version"][0]) if "version" in arrays else 1
        return version, _decode(json.loads(arrays["tree"].tobytes()), arrays, build_batch)
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"The saved state is damaged ({describe(error)}).") from error


def _declared_keys(kind: type) -> dict[str, str]:
    """Maps each key that a class or one of its bases stores to the name of its attribute."""
    keys: dict[str, str] = {}
    for base in kind.__mro__:
        declared = vars(base).get("saved", ())
        keys |= declared if isinstance(declared, Mapping) else {name: name for name in declared}
    return keys


def _capture(value: Any) -> Any:
    """Returns the state of a stateful object as plain data, and any other value as it is."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "get_state"):
        return value.get_state()
    if hasattr(value, "saved"):
        keys = _declared_keys(type(value))
        return {key: _capture(getattr(value, attribute)) for key, attribute in keys.items()}
    return value


def _restore(current: Any, state: Any) -> Any:
    """Returns an attribute's restored value: `current` updated in place, or else `state`."""
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = state
    elif hasattr(current, "set_state"):
        current.set_state(state)
    elif not hasattr(current, "saved"):
        return state
    # None stands for an object that stays as its constructor made it.
    elif state is not None:
        for key, attribute in _declared_keys(type(current)).items():
            if key not in state:
                raise SetupError(f"The saved state of {type(current).__name__} lacks {key!r}.")
            setattr(current, attribute, _restore(getattr(current, attribute), state[key]))
    return current


def _build_batch(stored: StoredBatch) -> Batch:
    """Builds the batch of the class that a stored batch names."""
    return Batch.kinds[stored.kind](**stored.columns)


def _encode(value: Any, arrays: Arrays) -> Any:
    """Returns `value` as a tree for JSON, in which its arrays are names of entries in `arrays`."""
    if isinstance(value, bytes):
        return {"bytes": _encode(np.frombuffer(value, dtype=np.uint8), arrays)}
    if isinstance(value, np.ndarray | np.generic):
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, Batch):
        value = StoredBatch(type(value).__name__, value.columns())
    if isinstance(value, StoredBatch):
        return {"batch": [value.kind, _encode(value.columns, arrays)]}
    if isinstance(value, dict):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    return value


def _decode(tree: Any, arrays: Arrays, build_batch: Callable[[StoredBatch], Any]) -> Any:
    """Returns the value that `_encode` turned into `tree` and `arrays`."""
    match tree:
        case {"bytes": {"array": name}}:
            return arrays[name].tobytes()
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"batch": [kind, columns]}:
            return build_batch(StoredBatch(kind, _decode(columns, arrays, build_batch)))
        case {"dict": pairs}:
            return dict(_decode(pairs, arrays, build_batch))
        case {"tuple": items}:
            return tuple(_decode(items, arrays, build_batch))
        case list():
            return [_decode(item, arrays, build_batch) for item in tree]
    return tree
