"""Saves and restores objects as JSON and arrays in one safetensors file, never as a pickle.

An object takes part by naming attributes in a class-level tuple `saved`; those of its base classes
count too. Each holds plain values, arrays, batches, lists, tuples or dictionaries of those, or is
itself such an object, a NumPy generator, or something with `get_state` and `set_state`. The last
three are restored in place, so the constructor must have made them.
"""

import json
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from policyfuzz_services.domain.batches import Arrays, Batch
from policyfuzz_services.domain.errors import SetupError, describe

_TREE = "tree"
# The keys that checkpoints hold for attributes and columns that have been renamed since.
_FORMER_KEYS = {
    ("Bandit", "_reward"): "_pay",
    ("Bandit", "_squared_reward"): "_squared_pay",
    ("Checkpointer", "totals"): "tally",
    ("CrashPortfolio", "_rewarded"): "_paid",
    ("LocalSession", "_case_factory"): "_issuer",
    ("Remembered", "reward"): "pay",
    ("Screening", "_crash_reward"): "_discoveries",
}
# The keys that older checkpoints lack. Their attributes stay as the constructor made them.
_LATER_KEYS = {"_search_totals"}
_CURRENT_NAMES = {(owner, key): name for (owner, name), key in _FORMER_KEYS.items()}


def save(owner: object) -> bytes:
    return dumps(_capture(owner))


def restore(owner: object, data: bytes) -> None:
    _restore(owner, loads(data))


def dumps(value: Any) -> bytes:
    arrays: Arrays = {}
    tree = json.dumps(_encode(value, arrays)).encode()
    return safetensors.numpy.save({**arrays, _TREE: np.frombuffer(tree, dtype=np.uint8)})


def loads(data: bytes) -> Any:
    try:
        arrays = safetensors.numpy.load(data)
        return _decode(json.loads(arrays[_TREE].tobytes()), arrays)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"The saved state is damaged ({describe(error)}).") from error


def _saved_names(owner: object) -> dict[str, str]:
    """Maps each attribute to its key in a checkpoint."""
    return {
        name: _FORMER_KEYS.get((cls.__name__, name), name)
        for cls in type(owner).__mro__
        for name in vars(cls).get("saved", ())
    }


def _capture(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "get_state"):
        return value.get_state()
    if hasattr(value, "saved"):
        return {key: _capture(getattr(value, name)) for name, key in _saved_names(value).items()}
    return value


def _restore(current: Any, state: Any) -> Any:
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = state
    elif hasattr(current, "set_state"):
        current.set_state(state)
    elif hasattr(current, "saved"):
        for name, key in _saved_names(current).items():
            if key in state or key not in _LATER_KEYS:
                setattr(current, name, _restore(getattr(current, name), state[key]))
    else:
        return state
    return current


def _encode(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, bytes):
        return {"bytes": _encode(np.frombuffer(value, dtype=np.uint8), arrays)}
    if isinstance(value, np.ndarray | np.generic):
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, Batch):
        kind = type(value).__name__
        columns = {_FORMER_KEYS.get((kind, n), n): each for n, each in value.columns().items()}
        return {"batch": [kind, _encode(columns, arrays)]}
    if isinstance(value, dict):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    return value


def _decode(tree: Any, arrays: Arrays) -> Any:
    match tree:
        case {"bytes": array}:
            return _decode(array, arrays).tobytes()
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"batch": [kind, columns]}:
            stored = _decode(columns, arrays).items()
            return Batch.kinds[kind](**{_CURRENT_NAMES.get((kind, k), k): v for k, v in stored})
        case {"dict": pairs}:
            return {_decode(k, arrays): _decode(v, arrays) for k, v in pairs}
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case list():
            return [_decode(item, arrays) for item in tree]
    return tree
