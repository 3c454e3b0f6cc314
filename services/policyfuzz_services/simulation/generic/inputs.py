"""Turns the coordinates that a spec declares into an input space, and an input into a start."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.errors import SetupError, suggest
from policyfuzz_services.core.spaces import Coordinate, InputSpace
from policyfuzz_services.core.spec import INPUT_TARGETS, InputSpec
from policyfuzz_services.simulation.generic.factory import Env

_SEED = Coordinate(name="seed", kind="seed", low=0, high=2**31 - 1)
_OBSERVERS = ("_get_obs", "_get_ob", "_get_observation")


@dataclass(frozen=True)
class Start:
    """Everything that one case sets."""

    seed: int
    arguments: dict[str, Any]
    options: dict[str, Any]
    attributes: dict[str, Any]
    state: dict[str, Any]

    def install(self, env: Env) -> None:
        """Makes the next reset apply the attributes and the state.

        It hooks the innermost reset: on a wrapper, setting them would do nothing, and frame stacks
        must fill from the changed start.
        """
        if not (self.attributes or self.state):
            return
        core = env.unwrapped
        own_reset = core.reset

        # Gymnasium's checker reads the signature.
        @functools.wraps(own_reset)
        def reset(**arguments: Any) -> tuple[Any, dict[str, Any]]:
            del core.reset
            # Before, for attributes that the reset reads; after, for those that it overwrites.
            self._set_attributes(core)
            observation, info = own_reset(**arguments)
            overwritten = self._set_attributes(core)
            if self.state:
                _set_state(core, self.state)
            if self.state or overwritten:
                observation = _observe(core, observation, must=bool(self.state))
            return observation, info

        core.reset = reset  # type: ignore[method-assign]

    def _set_attributes(self, core: Env) -> bool:
        changed = False
        for path, value in self.attributes.items():
            *parents, name = path.split(".")
            owner = functools.reduce(getattr, parents, core)
            changed |= not np.array_equal(getattr(owner, name, ()), value)
            setattr(owner, name, value)
        return changed


class Inputs:
    def __init__(self, declared: dict[str, InputSpec]) -> None:
        self._declared = declared
        for name, spec in declared.items():
            if not spec.targets:
                raise SetupError(
                    f"The input {name!r} should say where it takes effect, with one of "
                    f"{', '.join(INPUT_TARGETS)}, such as `attribute: {name}`."
                )
        coordinates = [_coordinate(name, spec) for name, spec in declared.items()]
        self.space = InputSpace(coordinates=coordinates or [_SEED])

    def start(self, values: Array, env_seed: int) -> Start:
        if not self._declared:
            return Start(int(values[0]), {}, {}, {}, {})
        by_target: dict[str, dict[str, Any]] = defaultdict(dict)
        for spec, value in zip(self._declared.values(), values.tolist(), strict=True):
            ((target, place),) = spec.targets.items()
            if spec.choices:
                value = spec.choices[int(value)]
            by_target[target][place] = int(value) if spec.integer and spec.range else value
        return Start(
            seed=env_seed,
            arguments=by_target["argument"],
            options=by_target["option"],
            attributes=by_target["attribute"],
            state=by_target["state"],
        )


def _coordinate(name: str, spec: InputSpec) -> Coordinate:
    if spec.choices:
        labels = [c if isinstance(c, str) else json.dumps(c) for c in spec.choices]
        last = len(labels) - 1
        return Coordinate(
            name=name, kind="categorical", low=0, high=last, labels=labels, frozen=not last
        )
    low, high = spec.range
    if spec.integer:
        return Coordinate(name=name, kind="integer", low=low, high=high, frozen=low == high)
    return Coordinate.real(name, low, high, spec.step)


def _set_state(core: Any, values: dict[str, Any]) -> None:
    is_mujoco = hasattr(core, "set_state") and hasattr(getattr(core, "data", None), "qpos")
    if is_mujoco:
        vectors = {"qpos.": core.data.qpos.copy(), "qvel.": core.data.qvel.copy()}
    elif isinstance(getattr(core, "state", None), np.ndarray | tuple | list):
        vectors = {"": np.array(core.state)}
    else:
        raise SetupError(
            f"{type(core).__name__} has no vector `state` to set; "
            "declare the input as an attribute, an option or an argument."
        )
    places = {
        f"{key}{i}": (vector, i) for key, vector in vectors.items() for i in range(len(vector))
    }
    for place, value in values.items():
        if place not in places:
            raise SetupError(f"The state has no element {place!r}; {suggest(place, places)}")
        vector, index = places[place]
        vector[index] = value
    if is_mujoco:
        core.set_state(*vectors.values())
    else:
        core.state = vectors[""]


def _observe(core: Any, stale: Any, must: bool) -> Any:
    """Rebuilds the first observation; Gymnasium has no standard way to ask for it."""
    for name in _OBSERVERS:
        if hasattr(core, name):
            return getattr(core, name)()
    if not must:
        return stale
    if np.shape(core.state) != np.shape(stale):
        raise SetupError(
            f"The first observation of {type(core).__name__} cannot be rebuilt from a new state; "
            "give it a method _get_obs(), or take the state as an option of reset."
        )
    return np.array(core.state, dtype=np.asarray(stale).dtype)
