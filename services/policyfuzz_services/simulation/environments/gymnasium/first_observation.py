"""Rebuilds the first observation of an episode after an input has changed the environment.

Gymnasium has no call that returns the current observation. So it comes from a method such as
`_get_obs`, from an attribute that is the observation, or from a reset of a frozen copy.
"""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.physics.attributes import AttributePath, values_equal
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import has_finaliser

STATE_NAMES = ("state", "s")
"""The attribute that holds the state in Gymnasium's classic control and toy text tasks."""
ResetResult = tuple[Any, dict[str, Any]]
Observer = Callable[[], Any]

# Names of what moves, in Gymnasium, Box2D and MuJoCo. An observation usually shows these.
_BOX2D_MOTION = ("position", "angle", "linearVelocity", "angularVelocity")
_MOVING_ATTRIBUTES = {*STATE_NAMES, *_BOX2D_MOTION, "qpos", "qvel"}
_MASK_KEY = "action_mask"
_OBSERVER_NAMES = (
    *("_get_obs", "_get_ob", "_get_observation", "get_obs", "get_observation"),
    *("_obs", "_observe", "_observation", "gen_obs"),
)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# A loop that draws a start until it is a legal one would otherwise never end.
_MAX_IGNORED_ASSIGNMENTS = 10_000
_FROZEN, _IGNORED = "_policyfuzz_frozen", "_policyfuzz_ignored"


def state_name(core: Any) -> str | None:
    """Returns the name of the attribute that holds the environment's state, or None.

    A method or a placeholder of such a name does not count.
    """
    for name in STATE_NAMES:
        value = getattr(core, name, None)
        if value is not None and not callable(value):
            return name
    return None


@dataclass(frozen=True)
class AttributeChange:
    """A value to set at a path after a reset, and whether it was declared as a `state` input."""

    path: AttributePath
    value: Any
    is_state: bool


class FirstObservation:
    """Rebuilds the result of a reset after inputs have changed the environment.

    It is made between the reset and the changes, when each way to rebuild can still be checked.
    """

    def __init__(
        self,
        core: Any,
        arguments: dict[str, Any],
        reset: ResetResult,
        recorded: dict[str, Any],
        changes: list[AttributeChange],
    ) -> None:
        """Saves the reset's result, and finds out which ways to rebuild it reproduce it."""
        self._core, self._arguments, self._changes = core, arguments, changes
        self._stale, self._info = copy.deepcopy(reset[0]), reset[1]
        self._old = [flatten_numbers(change.path.get(core)) for change in changes]
        self._observer = find_observer(core, recorded, self._stale)
        self._observed_attribute = self._attribute_observed_whole()
        is_stock = type(core).reset.__module__.startswith("gymnasium.envs.")
        # Zeros look alike under any scaling, so they prove nothing about a method.
        is_known = (self._observer and flatten_numbers(self._stale).any()) or (
            is_stock and (self._observer or self._observed_attribute)
        )
        lacks_mask = _MASK_KEY in self._info and self._action_mask() is None
        again = self._reset_again() if lacks_mask or not is_known else None
        self._can_reset = again is not None and has_same_numbers(again[0], self._stale)

    def rebuild(self) -> ResetResult:
        """Returns the observation and info that the reset would have given after the changes.

        It raises `SetupError` if the old observation is out of date and no way to rebuild it works.
        """
        again = self._reset_again() if self._can_reset else None
        if again and not has_same_numbers(again[0], self._stale):
            return self._conform(again[0]), again[1]
        info = again[1] if again else self._info
        if _MASK_KEY in info and (mask := self._action_mask()) is not None:
            info = {**info, _MASK_KEY: mask}
        if self._observer:
            return self._conform(self._observer()), info
        if self._observed_attribute:
            value = getattr(self._core, self._observed_attribute)
            return self._conform(self._as_observation(value)), info
        for change, old in zip(self._changes, self._old, strict=True):
            if self._is_stale(change, old, was_reset=again is not None):
                raise SetupError(
                    f"The first observation of {type(self._core).__name__} cannot be rebuilt after "
                    f"setting {change.path.text!r}; give it a method _get_obs(), or take the value "
                    "as an option of reset."
                )
        return self._stale, info

    def _reset_again(self) -> ResetResult | None:
        """Returns what a reset gives with the attributes held fixed, or None if that fails."""
        return _reset_frozen_copy(self._core, self._arguments, self._changes)

    def _attribute_observed_whole(self) -> str | None:
        """Returns the name of a changed attribute that is itself the whole observation, or None.

        A parameter that is 0 may equal the observation by chance, so it does not count.
        """
        for change in self._changes:
            name = change.path.steps[0].text
            value = getattr(self._core, name)
            is_moving = change.is_state or name in _MOVING_ATTRIBUTES
            is_likely = is_moving or _looks_random(flatten_numbers(value)).any()
            if is_likely and has_same_numbers(value, self._stale):
                return name
        return None

    def _is_stale(self, change: AttributeChange, old: Any, was_reset: bool) -> bool:
        """Whether the reset's observation may still show a value that this change has replaced."""
        new = flatten_numbers(change.path.get(self._core))
        if not len(replaced := old[old != new] if old.shape == new.shape else old):
            return False
        is_observed = np.isin(replaced, flatten_numbers(self._stale))
        if change.is_state or _MOVING_ATTRIBUTES & {step.text for step in change.path.steps}:
            return bool(is_observed.any()) or not was_reset
        return bool((is_observed & _looks_random(replaced)).any())

    def _as_observation(self, value: Any) -> Any:
        """Returns a copy of an attribute's value in the form of the reset's observation."""
        if isinstance(self._stale, np.ndarray):
            return np.array(value).reshape(self._stale.shape)
        if isinstance(self._stale, Mapping) != isinstance(value, Mapping):
            raise SetupError(
                f"The first observation of {type(self._core).__name__} cannot be rebuilt from its "
                "state; give it a method _get_obs()."
            )
        return copy.deepcopy(value)

    def _conform(self, observation: Any) -> Any:
        """Converts an observation to the type of the reset's, and raises if it does not fit."""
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

    def _action_mask(self) -> Any:
        """Returns the environment's current action mask, or None if it has no method for one."""
        for name in ("action_masks", "action_mask", "_action_mask", "_get_action_mask"):
            if callable(method := getattr(self._core, name, None)):
                parameters = inspect.signature(method).parameters.values()
                needed = sum(parameter.default is parameter.empty for parameter in parameters)
                if not needed:
                    return method()
                # As in Taxi.
                if needed == 1 and (state := state_name(self._core)):
                    return method(getattr(self._core, state))
        return None


@contextmanager
def record_observers(core: Any) -> Iterator[dict[str, Any]]:
    """Records what each observation method, such as `_get_obs`, last returns within the block.

    It yields the results by method name. An extra call could draw noise or add to a history.
    """
    results: dict[str, Any] = {}
    names = [name for name in _OBSERVER_NAMES if name not in vars(core)]
    names = [n for n in names if inspect.isfunction(inspect.getattr_static(type(core), n, None))]

    def call_and_record(name: str, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """Calls an observation method, and records its result if it took no arguments."""
        result = method(*arguments, **keywords)
        if not (arguments or keywords):
            results[name] = copy.deepcopy(result)
        return result

    vars(core).update({n: functools.partial(call_and_record, n, getattr(core, n)) for n in names})
    try:
        yield results
    finally:
        for name in names:
            vars(core).pop(name, None)


def intercept_next_call(core: Any, name: str, handler: Callable[..., Any]) -> None:
    """Replaces the environment's next call of a method by `handler(method, *its arguments)`."""
    method, was_hooked = getattr(core, name), name in vars(core)

    # Gymnasium's checker reads the signature.
    @functools.wraps(method)
    def restore_and_handle(*arguments: Any, **keywords: Any) -> Any:
        """Puts the original method back, and returns what the handler makes of the call."""
        if was_hooked:
            vars(core)[name] = method
        else:
            del vars(core)[name]
        return handler(method, *arguments, **keywords)

    vars(core)[name] = restore_and_handle


def find_observer(core: Any, recorded: dict[str, Any], observation: Any) -> Observer | None:
    """Returns the environment's method that reproduces `observation`, or None if there is none.

    Gymnasium names no such method, and a reset may scale what a likely one returns.
    """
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
    """Returns the numbers in a nested value as one float32 vector, skipping anything else."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return np.concatenate([np.zeros(0, np.float32), *map(flatten_numbers, value)])
    flat = np.ravel(value)
    with np.errstate(over="ignore"):
        return flat.astype(np.float32) if flat.dtype.kind in "biuf" else np.zeros(0, np.float32)


def has_same_numbers(value: Any, observation: Any) -> bool:
    """Whether a value holds at least one number, and exactly the numbers of the observation."""
    numbers = flatten_numbers(value)
    return bool(len(numbers)) and np.array_equal(numbers, flatten_numbers(observation))


def _looks_random(numbers: Any) -> Any:
    """Returns a mask of the numbers with so many digits that an equal one is no coincidence."""
    return np.round(numbers, 3) != numbers


def _try_observer(core: Any, method: Observer) -> Any:
    """Returns the result of an observation method, or None if it raises.

    The environment's random generator is left as it was.
    """
    generator = core.np_random.bit_generator if hasattr(core.np_random, "bit_generator") else None
    state = generator.state if generator else None
    try:
        return method()
    except Exception:
        # It needs arguments, or something that only a step provides.
        return None
    finally:
        if generator:
            generator.state = state


def _reset_frozen_copy(
    core: Any, arguments: dict[str, Any], changes: list[AttributeChange]
) -> ResetResult | None:
    """Resets a copy of the environment that ignores assignments, and returns the result.

    The reset thus computes its observation and info from the attributes as they are now. The result
    is None if the reset needs what cannot be copied, or changes one of the paths in place.
    """
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        twin = _frozen_copy(core)
        accepted = inspect.signature(twin.reset).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        given = {key: value for key, value in arguments.items() if takes_any or key in accepted}
        observation, info = twin.reset(**given)
        held = all(values_equal(c.path.get(twin), c.path.get(core)) for c in changes)
        return (observation, info) if held else None
    except Exception:
        # The real reset has just worked, so this says only that the copy is no use.
        return None
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _frozen_copy(core: Any) -> Any:
    """Returns a deep copy of the environment that ignores assignments to its attributes."""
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
def _subclass_ignoring_assignments(env_class: Any) -> type:
    """Returns a subclass whose instances ignore assignments to their frozen attributes."""

    def assign(self: Any, name: str, value: Any) -> None:
        """Sets an attribute unless it is frozen, and raises after too many ignored attempts."""
        if name not in vars(self)[_FROZEN]:
            env_class.__setattr__(self, name, value)
            return
        vars(self)[_IGNORED] += 1
        if vars(self)[_IGNORED] > _MAX_IGNORED_ASSIGNMENTS:
            raise RuntimeError("The reset waits for an assignment.")

    members = {"__setattr__": assign, "__del__": lambda _: None}
    return type(env_class.__name__, (env_class,), members)
