"""Finds the method with which an environment makes its observation; Gymnasium names none."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array

_NAMES = (
    *("_get_obs", "_get_ob", "_get_observation", "get_obs", "get_observation"),
    *("_obs", "_observe", "_observation", "gen_obs"),
)


@contextmanager
def recording(core: Any) -> Iterator[dict[str, Any]]:
    """Yields what each such method last returned in the block. A call of our own could draw noise
    or add to a history."""
    results: dict[str, Any] = {}
    names = [n for n in _NAMES if inspect.isfunction(inspect.getattr_static(type(core), n, None))]
    names = [name for name in names if name not in vars(core)]

    def call(name: str, method: Callable[..., Any], *given: Any, **named: Any) -> Any:
        result = method(*given, **named)
        if not (given or named):
            results[name] = copy.deepcopy(result)
        return result

    vars(core).update({n: functools.partial(call, n, getattr(core, n)) for n in names})
    try:
        yield results
    finally:
        for name in names:
            vars(core).pop(name, None)


def find_observer(
    core: Any, recorded: dict[str, Any], observation: Any
) -> Callable[[], Any] | None:
    """Returns the first that gives `observation`; a reset may scale what such a method returns."""
    methods = {name: getattr(core, name, None) for name in _NAMES}
    # As in highway-env.
    methods["observe"] = getattr(getattr(core, "observation_type", None), "observe", None)
    for name, method in methods.items():
        if callable(method):
            result = recorded[name] if name in recorded else _tried(core, method)
            if looks_like(result, observation):
                return method  # type: ignore[no-any-return]
    return None


def numbers_of(value: Any) -> Array:
    """Flattens an observation, at the precision of one. Anything else has no numbers."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return np.concatenate([np.zeros(0, np.float32), *map(numbers_of, value)])
    flat = np.ravel(value)
    with np.errstate(over="ignore"):
        return flat.astype(np.float32) if flat.dtype.kind in "biuf" else np.zeros(0, np.float32)


def looks_like(value: Any, observation: Any) -> bool:
    numbers = numbers_of(value)
    return bool(len(numbers)) and np.array_equal(numbers, numbers_of(observation))


def _tried(core: Any, method: Callable[[], Any]) -> Any:
    generator = core.np_random.bit_generator if hasattr(core.np_random, "bit_generator") else None
    state = generator and generator.state
    try:
        return method()
    except Exception:
        # It needs arguments, or something that only a step provides.
        return None
    finally:
        if generator:
            generator.state = state
