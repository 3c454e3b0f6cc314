"""Rebuilds what a reset returned, after the state or an attribute has been changed."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath
from policyfuzz_services.simulation.environments.gymnasium.frozen_reset import frozen_reset
from policyfuzz_services.simulation.environments.gymnasium.initial_state import (
    STATE_NAMES,
    state_name,
)
from policyfuzz_services.simulation.environments.gymnasium.observers import (
    find_observer,
    looks_like,
    numbers_of,
)

Reset = tuple[Any, dict[str, Any]]

# Names of what moves, in Gymnasium, Box2D and MuJoCo. An observation usually shows these.
_MOVING = {*STATE_NAMES, "position", "angle", "linearVelocity", "angularVelocity", "qpos", "qvel"}
_MASK = "action_mask"


@dataclass(frozen=True)
class Change:
    path: AttributePath
    value: Any
    is_state: bool


class FirstObservation:
    """Is made between the reset and the changes, when each way to rebuild can still be checked."""

    def __init__(
        self,
        core: Any,
        arguments: dict[str, Any],
        reset: Reset,
        recorded: dict[str, Any],
        changes: list[Change],
    ) -> None:
        self._core, self._arguments, self._changes = core, arguments, changes
        self._stale, self._info = copy.deepcopy(reset[0]), reset[1]
        self._old = [numbers_of(change.path.get(core)) for change in changes]
        self._observer = find_observer(core, recorded, self._stale)
        self._whole = self._attribute_observed_whole()
        is_stock = type(core).reset.__module__.startswith("gymnasium.envs.")
        # Zeros look alike under any scaling, so they prove nothing about a method.
        is_known = (self._observer and numbers_of(self._stale).any()) or (
            is_stock and (self._observer or self._whole)
        )
        lacks_mask = _MASK in self._info and self._mask() is None
        again = self._reset_again() if lacks_mask or not is_known else None
        self._can_reset = again is not None and looks_like(again[0], self._stale)

    def rebuilt(self) -> Reset:
        again = self._reset_again() if self._can_reset else None
        if again and not looks_like(again[0], self._stale):
            return self._checked(again[0]), again[1]
        info = again[1] if again else self._info
        if _MASK in info and (mask := self._mask()) is not None:
            info = {**info, _MASK: mask}
        if self._observer:
            return self._checked(self._observer()), info
        if self._whole:
            return self._checked(self._as_observation(getattr(self._core, self._whole))), info
        for change, old in zip(self._changes, self._old, strict=True):
            if self._is_stale(change, old, was_reset=again is not None):
                raise SetupError(
                    f"The first observation of {type(self._core).__name__} cannot be rebuilt after "
                    f"setting {change.path.text!r}; give it a method _get_obs(), or take the value "
                    "as an option of reset."
                )
        return self._stale, info

    def _reset_again(self) -> Reset | None:
        return frozen_reset(self._core, self._arguments, [own.path for own in self._changes])

    def _attribute_observed_whole(self) -> str | None:
        """A parameter that is 0 may equal the observation by chance, so it does not count."""
        for change in self._changes:
            name = change.path.steps[0].text
            value = getattr(self._core, name)
            is_likely = change.is_state or name in _MOVING or _is_drawn(numbers_of(value)).any()
            if is_likely and looks_like(value, self._stale):
                return name
        return None

    def _is_stale(self, change: Change, old: Any, was_reset: bool) -> bool:
        new = numbers_of(change.path.get(self._core))
        if not len(replaced := old[old != new] if old.shape == new.shape else old):
            return False
        shown = np.isin(replaced, numbers_of(self._stale))
        if change.is_state or _MOVING & {step.text for step in change.path.steps}:
            return bool(shown.any()) or not was_reset
        return bool((shown & _is_drawn(replaced)).any())

    def _as_observation(self, value: Any) -> Any:
        if isinstance(self._stale, np.ndarray):
            return np.array(value).reshape(self._stale.shape)
        if isinstance(self._stale, Mapping) != isinstance(value, Mapping):
            raise SetupError(
                f"The first observation of {type(self._core).__name__} cannot be rebuilt from its "
                "state; give it a method _get_obs()."
            )
        return copy.deepcopy(value)

    def _checked(self, observation: Any) -> Any:
        """Gives it the type of the reset's own, unless that would change it."""
        space, stale = getattr(self._core, "observation_space", None), self._stale
        fits = True
        if isinstance(space, gymnasium.spaces.Discrete):
            number = np.ravel(observation)[0]
            fits = number % 1 == 0 and space.contains(int(number))
            observation = int(number) if fits else number
        elif np.issubdtype(getattr(space, "dtype", None) or float, np.integer):
            fits = not (numbers_of(observation) % 1).any()
        if not fits:
            names = ", ".join(repr(change.path.text) for change in self._changes)
            raise SetupError(
                f"Setting {names:.80} gives the observation {observation!s:.60}, which is not in "
                f"{space!s:.60}; declare `integer: true` and a range that fits."
            )
        if isinstance(stale, np.ndarray):
            return np.array(observation, dtype=stale.dtype).reshape(stale.shape)
        return observation

    def _mask(self) -> Any:
        for name in ("action_masks", "action_mask", "_action_mask", "_get_action_mask"):
            if callable(method := getattr(self._core, name, None)):
                parameters = inspect.signature(method).parameters.values()
                needed = sum(own.default is own.empty for own in parameters)
                if not needed:
                    return method()
                # As in Taxi.
                if needed == 1 and (state := state_name(self._core)):
                    return method(getattr(self._core, state))
        return None


def _is_drawn(numbers: Any) -> Any:
    """Marks numbers with so many digits that an equal one is no coincidence."""
    return np.round(numbers, 3) != numbers
