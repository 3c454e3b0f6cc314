"""Turns a spec's declared inputs into an input space, and one input into an episode's start."""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import SEED, InputSpace
from policyfuzz_services.domain.spec import INPUT_TARGETS, InputSpec
from policyfuzz_services.physics.attributes import AttributePath, parse_path
from policyfuzz_services.simulation.environments.gymnasium import first_observation
from policyfuzz_services.simulation.environments.gymnasium.factory import Env
from policyfuzz_services.simulation.environments.gymnasium.physics import uses_mujoco
from policyfuzz_services.simulation.environments.gymnasium.shared_objects import SharedObjects

_DISCRETE = (gymnasium.spaces.Discrete, gymnasium.spaces.MultiDiscrete)


@dataclass(frozen=True)
class EpisodeStart:
    """Everything that one case sets: seed, constructor arguments, options, attributes, state."""

    seed: int
    arguments: dict[str, Any]
    options: dict[str, Any]
    attributes: dict[str, Any]
    state: dict[str, Any]
    shared_before: SharedObjects = field(default_factory=SharedObjects)
    """The shared objects as they are before any reset."""
    shared_after: SharedObjects = field(default_factory=SharedObjects)
    """The shared objects after the first reset, which may load what later episodes share."""

    def install(self, env: Env) -> None:
        """Makes the next reset apply the attributes and the state.

        It hooks the innermost reset: on a wrapper, setting them would do nothing, and frame stacks
        must fill from the changed start.
        """
        if self.attributes or self.state:
            core = env.unwrapped
            first_observation.intercept_next_call(
                core, "reset", functools.partial(self._reset, core)
            )

    def _reset(
        self, core: Env, original_reset: Any, **arguments: Any
    ) -> first_observation.ResetResult:
        """Resets the environment with the inputs applied, and returns its (observation, info)."""
        # Before, for attributes that the reset reads; after, for those that it overwrites.
        self._set_before_reset(core)
        with first_observation.record_observers(core) as recorded:
            first: first_observation.ResetResult = original_reset(**arguments)
        if not (changes := self._pending_changes(core)):
            return first
        observation = first_observation.FirstObservation(core, arguments, first, recorded, changes)
        self._set_after_reset(core, changes)
        return observation.rebuild()

    def _set_before_reset(self, core: Env) -> None:
        """Sets the attributes that already exist, so that the reset can read them."""
        for text, value in self.attributes.items():
            if not hasattr(core, text) and _is_optional_attribute(type(core), text):
                setattr(core, text, copy.deepcopy(value))
            # The reset may yet create it. If it does not, the error comes afterwards.
            with suppress(SetupError):
                unshare = functools.partial(self.shared_before.unshare, core)
                AttributePath(text).set(core, value, unshare)
        _update_mujoco_constants(core, self.attributes)

    def _pending_changes(self, core: Env) -> list[first_observation.AttributeChange]:
        """Returns the state inputs, and the attributes that the reset has overwritten."""
        changes = [
            first_observation.AttributeChange(AttributePath(k), v, False)
            for k, v in self.attributes.items()
        ]
        state = [
            first_observation.AttributeChange(_state_path(core, k), v, True)
            for k, v in self.state.items()
        ]
        return [change for change in changes if not change.path.holds(core, change.value)] + state

    def _set_after_reset(self, core: Env, changes: list[first_observation.AttributeChange]) -> None:
        """Applies the changes to the environment, and updates what MuJoCo derives from them."""
        if self.state:
            _detach_state(core)
        for change in changes:
            path = change.path
            if change.is_state or path.steps[0].text in first_observation.STATE_NAMES:
                _refuse_fraction(core, path, change.value)
            if change.is_state and _is_unshared(core, path):
                path.set(core, change.value)
            else:
                path.set(core, change.value, functools.partial(self.shared_after.unshare, core))
        is_reshaped = _update_mujoco_constants(core, [change.path.text for change in changes])
        if is_reshaped or any(change.path.steps[0].text == "data" for change in changes):
            _update_mujoco_kinematics(core)


MakeEnv = Callable[[EpisodeStart], Env]
"""A function that returns a new instance of an environment, set up for a start."""


class DeclaredInputs:
    """The inputs that a spec declares for a Gymnasium environment; with none, the seed."""

    def __init__(self, declared: dict[str, InputSpec]) -> None:
        """Checks that each input has a target, and builds the space; by default a seed."""
        self._declared = declared
        for name, spec in declared.items():
            if not spec.targets:
                raise SetupError(
                    f"The input {name!r} should say where it takes effect, with one of "
                    f"{', '.join(INPUT_TARGETS)}, such as `attribute: {name}`."
                )
            if path := spec.attribute or spec.state:
                parse_path(path)
        self._shared = SharedObjects(), SharedObjects()
        coordinates = [spec.coordinate(name) for name, spec in declared.items()]
        self.space = InputSpace(coordinates=coordinates or [SEED])

    def start(self, values: Array, env_seed: int) -> EpisodeStart:
        """Returns what to set in an environment to start the episode of this input and seed."""
        if not self._declared:
            return EpisodeStart(int(values[0]), {}, {}, {}, {})
        by_target: dict[str, dict[str, Any]] = defaultdict(dict)
        for spec, value in zip(self._declared.values(), values.tolist(), strict=True):
            ((target, place),) = spec.targets.items()
            by_target[target][place] = copy.deepcopy(spec.value(value))
        arguments, options = by_target["argument"], by_target["option"]
        attributes, state = by_target["attribute"], by_target["state"]
        return EpisodeStart(env_seed, arguments, options, attributes, state, *self._shared)


def _update_mujoco_constants(core: Any, paths: Iterable[str]) -> bool:
    """Recomputes MuJoCo's derived constants if a path affects them, and returns whether so."""
    if not uses_mujoco(core):
        return False
    from policyfuzz_services.physics.mujoco_model import affects_constants, update_constants

    if is_needed := any(map(affects_constants, paths)):
        update_constants(core.model)
    return is_needed


def _is_optional_attribute(env_class: type, name: str) -> bool:
    """Whether a method of the class looks the attribute up, as in `getattr(self, "wind", 0)`."""
    members = (member for cls in env_class.__mro__ for member in vars(cls).values())
    codes = filter(None, (getattr(member, "__code__", None) for member in members))
    return any(name in c.co_consts and {"getattr", "hasattr"} & set(c.co_names) for c in codes)


def _state_path(core: Any, place: str) -> AttributePath:
    """Returns the attribute path that a `state` input names in this environment.

    `place` is an element of the state, or a path to a part of it such as qpos.2 or player.0.
    """
    first, place = parse_path(place)[0], place.strip()
    if _has_mujoco_state(core):
        if first.text not in ("qpos", "qvel"):
            raise SetupError(
                f"The state has no element {place!r}; under MuJoCo write qpos.N or qvel.N."
            )
        return AttributePath(f"data.{place}")
    if name := first_observation.state_name(core):
        state = getattr(core, name)
        if place in first_observation.STATE_NAMES or (place == "0" and np.isscalar(state)):
            return AttributePath(name)
        is_key = isinstance(state, Mapping) and first.text in state
        if is_key or hasattr(state, first.text) or not (first.dotted and hasattr(core, first.text)):
            return AttributePath(f"{name}.{place}" if first.dotted else f"{name}{place}")
    elif first.indices:
        raise SetupError(
            f"{type(core).__name__} has no `state` to set; "
            "declare the input as an attribute, an option or an argument."
        )
    return AttributePath(place)


def _refuse_fraction(core: Any, path: AttributePath, value: Any) -> None:
    """Raises `SetupError` if a fraction is set as an integer state of a discrete environment.

    The environment would silently truncate it.
    """
    is_fraction = isinstance(value, float) and not value.is_integer()
    is_discrete = isinstance(getattr(core, "observation_space", None), _DISCRETE)
    if is_fraction and is_discrete and isinstance(path.get(core), int):
        raise SetupError(
            f"Cannot set {value:.6g} as {path.text!r}, a state of whole numbers; "
            "declare the input with `integer: true`."
        )


def _detach_state(core: Any) -> None:
    """Replaces the environment's state array by a copy, so that changing it affects one episode.

    A reset often makes the state the very array that it starts every episode from.
    """
    state = vars(core).get("state")
    if isinstance(state, np.ndarray | list):
        core.state = copy.copy(state)


def _is_unshared(core: Any, path: AttributePath) -> bool:
    """Whether the path ends in MuJoCo's data or in the detached state, which no episodes share."""
    is_detached = isinstance(vars(core).get("state"), np.ndarray)
    return _has_mujoco_state(core) or (is_detached and path.steps[0].text == "state")


def _update_mujoco_kinematics(core: Any) -> None:
    """Has MuJoCo recompute the positions of bodies, which an observation may show."""
    if _has_mujoco_state(core):
        core.set_state(core.data.qpos.copy(), core.data.qvel.copy())


def _has_mujoco_state(core: Any) -> bool:
    """Whether the environment has `data.qpos` and `set_state`, as Gymnasium's MuJoCo tasks do."""
    return hasattr(core, "set_state") and hasattr(getattr(core, "data", None), "qpos")
