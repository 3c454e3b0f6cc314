"""Rebuilds what a reset returned, after the state or an attribute has been changed.

Finds the method with which an environment makes its observation; Gymnasium names none.

Runs an environment's reset on a copy that ignores assignments.

The reset then computes its observation and its info from the attributes as they are now.
"""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import has_finaliser
from policyfuzz_services.simulation.physics.attributes import (
    AttributePath,
    values_equal,
)

STATE_NAMES = ("state", "s")
"""Classic control's name and toy text's."""


def state_name(core: Any) -> str | None:
    """Some environments have a method or a placeholder of that name."""
    found = ((name, getattr(core, name, None)) for name in STATE_NAMES)
    return next((name for name, value in found if not (value is None or callable(value))), None)


ResetResult = tuple[Any, dict[str, Any]]

# Names of what moves, in Gymnasium, Box2D and MuJoCo. An observation usually shows these.
_MOVING_ATTRIBUTES = {
    *STATE_NAMES,
    "position",
    "angle",
    "linearVelocity",
    "angularVelocity",
    "qpos",
    "qvel",
}
_MASK_KEY = "action_mask"


@dataclass(frozen=True)
class AttributeChange:
    path: AttributePath
    value: Any
    is_state: bool


class FirstObservation:
    """Is made between the reset and the changes, when each way to rebuild can still be checked."""

    def __init__(
        self,
        core: Any,
        arguments: dict[str, Any],
        reset: ResetResult,
        recorded: dict[str, Any],
        changes: list[AttributeChange],
    ) -> None:
        self._core, self._arguments, self._changes = core, arguments, changes
        self._stale, self._info = copy.deepcopy(reset[0]), reset[1]
        self._old = [flatten_numbers(change.path.get(core)) for change in changes]
        self._observer = find_observer(core, recorded, self._stale)
        self._whole = self._attribute_observed_whole()
        is_stock = type(core).reset.__module__.startswith("gymnasium.envs.")
        # Zeros look alike under any scaling, so they prove nothing about a method.
        is_known = (self._observer and flatten_numbers(self._stale).any()) or (
            is_stock and (self._observer or self._whole)
        )
        lacks_mask = _MASK_KEY in self._info and self._mask() is None
        again = self._reset_again() if lacks_mask or not is_known else None
        self._can_reset = again is not None and has_same_numbers(again[0], self._stale)

    def rebuilt(self) -> ResetResult:
        again = self._reset_again() if self._can_reset else None
        if again and not has_same_numbers(again[0], self._stale):
            return self._checked(again[0]), again[1]
        info = again[1] if again else self._info
        if _MASK_KEY in info and (mask := self._mask()) is not None:
            info = {**info, _MASK_KEY: mask}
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

    def _reset_again(self) -> ResetResult | None:
        return _reset_frozen_copy(self._core, self._arguments, [own.path for own in self._changes])

    def _attribute_observed_whole(self) -> str | None:
        """A parameter that is 0 may equal the observation by chance, so it does not count."""
        for change in self._changes:
            name = change.path.steps[0].text
            value = getattr(self._core, name)
            is_likely = (
                change.is_state
                or name in _MOVING_ATTRIBUTES
                or _looks_random(flatten_numbers(value)).any()
            )
            if is_likely and has_same_numbers(value, self._stale):
                return name
        return None

    def _is_stale(self, change: AttributeChange, old: Any, was_reset: bool) -> bool:
        new = flatten_numbers(change.path.get(self._core))
        if not len(replaced := old[old != new] if old.shape == new.shape else old):
            return False
        shown = np.isin(replaced, flatten_numbers(self._stale))
        if change.is_state or _MOVING_ATTRIBUTES & {step.text for step in change.path.steps}:
            return bool(shown.any()) or not was_reset
        return bool((shown & _looks_random(replaced)).any())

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
            fits = not (flatten_numbers(observation) % 1).any()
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


def _looks_random(numbers: Any) -> Any:
    """Marks numbers with so many digits that an equal one is no coincidence."""
    return np.round(numbers, 3) != numbers


_OBSERVER_NAMES = (
    *("_get_obs", "_get_ob", "_get_observation", "get_obs", "get_observation"),
    *("_obs", "_observe", "_observation", "gen_obs"),
)


@contextmanager
def record_observers(core: Any) -> Iterator[dict[str, Any]]:
    """Yields what each such method last returned in the block. A call of our own could draw noise
    or add to a history."""
    results: dict[str, Any] = {}
    names = [
        n
        for n in _OBSERVER_NAMES
        if inspect.isfunction(inspect.getattr_static(type(core), n, None))
    ]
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
    methods = {name: getattr(core, name, None) for name in _OBSERVER_NAMES}
    # As in highway-env.
    methods["observe"] = getattr(getattr(core, "observation_type", None), "observe", None)
    for name, method in methods.items():
        if callable(method):
            result = recorded[name] if name in recorded else _try_observer(core, method)
            if has_same_numbers(result, observation):
                return method  # type: ignore[no-any-return]
    return None


def flatten_numbers(value: Any) -> Array:
    """Flattens an observation, at the precision of one. Anything else has no numbers."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return np.concatenate([np.zeros(0, np.float32), *map(flatten_numbers, value)])
    flat = np.ravel(value)
    with np.errstate(over="ignore"):
        return flat.astype(np.float32) if flat.dtype.kind in "biuf" else np.zeros(0, np.float32)


def has_same_numbers(value: Any, observation: Any) -> bool:
    numbers = flatten_numbers(value)
    return bool(len(numbers)) and np.array_equal(numbers, flatten_numbers(observation))


def _try_observer(core: Any, method: Callable[[], Any]) -> Any:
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


_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# A loop that draws a start until it is a legal one would otherwise never end.
_MAX_IGNORED_ASSIGNMENTS = 10_000
_FROZEN, _IGNORED = "_policyfuzz_frozen", "_policyfuzz_ignored"


def _reset_frozen_copy(
    core: Any, arguments: dict[str, Any], paths: Sequence[AttributePath]
) -> tuple[Any, dict[str, Any]] | None:
    """Returns None if the reset needs what cannot be copied, or changes a path in place."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        twin = _frozen_copy(core)
        accepted = inspect.signature(twin.reset).parameters
        takes_any = any(own.kind is own.VAR_KEYWORD for own in accepted.values())
        given = {key: value for key, value in arguments.items() if takes_any or key in accepted}
        observation, info = twin.reset(**given)
        held = all(values_equal(path.get(twin), path.get(core)) for path in paths)
        return (observation, info) if held else None
    except Exception:
        # The real reset has just worked, so this says only that the copy is no use.
        return None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _frozen_copy(core: Any) -> Any:
    twin: Any = object.__new__(_subclass_ignoring_assignments(type(core)))  # type: ignore[arg-type]
    copies, memo = vars(twin), {id(core): twin}
    for name, value in vars(core).items():
        if name != "reset" and not has_finaliser(value):
            with suppress(Exception):
                copies[name] = copy.deepcopy(value, memo)
    # The reset seeds its generators anew, and draws the noise of its observation from them.
    frozen = {name for name, value in copies.items() if not isinstance(value, _GENERATORS)}
    copies.update({_FROZEN: frozen, _IGNORED: 0})
    return twin


@functools.cache
def _subclass_ignoring_assignments(kind: Any) -> type:
    def assign(self: Any, name: str, value: Any) -> None:
        if name not in vars(self)[_FROZEN]:
            kind.__setattr__(self, name, value)
            return
        vars(self)[_IGNORED] += 1
        if vars(self)[_IGNORED] > _MAX_IGNORED_ASSIGNMENTS:
            raise RuntimeError("The reset waits for an assignment.")

    return type(kind.__name__, (kind,), {"__setattr__": assign, "__del__": lambda _: None})
