"""Finds how to read each signal that a formula names."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import RawStep, Step
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.syntax import SignalPath, show_path
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.selection import as_identifier, selected
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import Context

Reader: TypeAlias = Callable[[Array, Step, Array], Any]
"""From the rows, their step and their actions to one number for each."""

OWN_NAMES = ("observation", "action", "reward", "time", "step", "info")


def needs_physics(path: SignalPath, disturbances: Sequence[str]) -> bool:
    return path[0] not in (*OWN_NAMES, *disturbances)


def find_reader(path: SignalPath, context: Context, other_names: Sequence[str]) -> Reader:
    """The time and whether a disturbance is active are not read, but worked out."""
    first, rest = str(path[0]), path[1:]
    physics = context.physics[0] if context.physics else Physics()
    names = {as_identifier(n): at for n, at in context.observation_groups.items() if len(at) == 1}
    if first == "observation":
        return _observation(rest, context)
    if first == "action":
        spec = context.spaces.action
        index = _index(rest, spec, context.action_groups, "action element")
        return lambda rows, step, actions: actions.reshape(-1, spec.size)[:, index]
    if first == "info" and rest:
        return lambda rows, step, actions: _from_infos(path, step)
    if path == ("reward",):
        return lambda rows, step, actions: step.rewards
    if first in physics.signal_names:
        if read := physics.signal_of_all(path):
            return lambda rows, step, actions: read(rows)
        readers = [each.signal(path) for each in context.physics]
        return lambda rows, step, actions: [readers[row]() for row in rows.tolist()]
    if first in names and not rest:
        return _observation(path, context)
    if first in (*OWN_NAMES, *other_names):
        usage = {"info": "info.KEY"}.get(first, first)
        raise SetupError(f"There is no signal {show_path(path)!r}; write {usage}.")
    known = [*OWN_NAMES, *physics.signal_names, *other_names, *names]
    raise SetupError(f"There is no signal {first!r}; {suggest(first, known)}")


def _observation(keys: SignalPath, context: Context) -> Reader:
    specs = context.spaces.observations
    spec = next((spec for spec in specs if keys[:1] == (spec.name,)), None)
    if spec or (len(specs) == 1 and not (keys and isinstance(keys[0], str))):
        spec, keys = (spec, keys[1:]) if spec else (specs[0], keys)
        index = _index(keys, spec, {}, "observation element")
    else:
        sizes = [each.size for each in specs]
        whole = specs[0].replace(shape=(sum(sizes),))
        index = _index(keys, whole, context.observation_groups, "observation element")
        place = int(np.searchsorted(np.cumsum(sizes), index, "right"))
        spec, index = specs[place], index - sum(sizes[:place])
    name, size = spec.name, spec.size
    return lambda rows, step, actions: step.observations[name].reshape(-1, size)[:, index]


def _index(
    keys: SignalPath, spec: TensorSpec, groups: Mapping[str, Sequence[int]], noun: str
) -> int:
    """Takes a name, one index for each axis, or one into the flattened tensor."""
    indices: Sequence[int] = range(spec.size)
    if keys and isinstance(keys[0], str):
        indices, keys = selected(keys[:1], spec.size, groups, noun), keys[1:]
    elif len(keys) == len(spec.shape) > 1:
        axes = zip(keys, spec.shape, strict=True)
        places = [selected([key], size, {}, noun)[0] for key, size in axes]
        return int(np.ravel_multi_index(places, spec.shape))
    if len(keys) > 1 or not (keys or len(indices) == 1):
        raise SetupError(f"A signal is one number; give one index, from 0 to {len(indices) - 1}.")
    return indices[selected(keys, len(indices), {}, noun)[0]]


def _from_infos(path: SignalPath, step: Step) -> list[float]:
    if not isinstance(step, RawStep):
        raise SetupError("This environment has no info; read the observation instead.")
    return [_from_info(path, returned[4]) for returned in step.returned]


def _from_info(path: SignalPath, value: Any) -> float:
    for key in path[1:]:
        try:
            value = value[key]
        except (LookupError, TypeError):
            has_keys = isinstance(value, Mapping) and value
            advice = suggest(str(key), map(str, value)) if has_keys else "it has no such part."
            raise SetupError(
                f"A requirement reads {show_path(path)} after each step, but a step's info has no "
                f"{key!r}; {advice}"
            ) from None
    if isinstance(value, float):
        return value
    number = np.asarray(value)
    if number.dtype.kind not in "biuf" or math.prod(number.shape) != 1:
        advice = "add an index" if number.ndim else "a signal is a number or a truth value"
        raise SetupError(f"{show_path(path)} is {value!r:.60}; {advice}.")
    return float(number.item())
