"""Finds and sets the places that a `state` input names."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath
from policyfuzz_services.simulation.environments.gymnasium.path_syntax import parse_path

STATE_NAMES = ("state", "s")
"""Classic control's name and toy text's."""
_DISCRETE = (gymnasium.spaces.Discrete, gymnasium.spaces.MultiDiscrete)


def state_path(core: Any, place: str) -> AttributePath:
    """`place` is an element of the state, or a path to a part of it such as qpos.2 or player.0."""
    first, place = parse_path(place)[0], place.strip()
    if _is_mujoco(core):
        if first.text not in ("qpos", "qvel"):
            raise SetupError(
                f"The state has no element {place!r}; under MuJoCo write qpos.N or qvel.N."
            )
        return AttributePath(f"data.{place}")
    if name := state_name(core):
        state = getattr(core, name)
        if place in STATE_NAMES or (place == "0" and np.isscalar(state)):
            return AttributePath(name)
        is_key = isinstance(state, Mapping) and first.text in state
        if is_key or hasattr(state, first.text) or not (first.dotted and hasattr(core, first.text)):
            return AttributePath(f"{name}{'.' * first.dotted}{place}")
    elif first.indices:
        raise SetupError(
            f"{type(core).__name__} has no `state` to set; "
            "declare the input as an attribute, an option or an argument."
        )
    return AttributePath(place)


def state_name(core: Any) -> str | None:
    """Some environments have a method or a placeholder of that name."""
    found = ((name, getattr(core, name, None)) for name in STATE_NAMES)
    return next((name for name, value in found if not (value is None or callable(value))), None)


def refuse_fraction(core: Any, path: AttributePath, value: Any) -> None:
    """An environment with discrete observations would cut it off without a word."""
    is_fraction = isinstance(value, float) and not value.is_integer()
    is_discrete = isinstance(getattr(core, "observation_space", None), _DISCRETE)
    if is_fraction and is_discrete and isinstance(path.get(core), int):
        raise SetupError(
            f"Cannot set {value:.6g} as {path.text!r}, a state of whole numbers; "
            "declare the input with `integer: true`."
        )


def detach_state(core: Any) -> None:
    """A reset often makes the state the very array that it starts every episode from."""
    state = vars(core).get("state")
    if isinstance(state, np.ndarray | list):
        core.state = copy.copy(state)


def is_own(core: Any, path: AttributePath) -> bool:
    """Whether the path ends in MuJoCo's data or in the detached state, which no episodes share."""
    is_detached = isinstance(vars(core).get("state"), np.ndarray)
    return _is_mujoco(core) or (is_detached and path.steps[0].text == "state")


def update_derived(core: Any) -> None:
    """Has MuJoCo work out the positions of bodies, which an observation may show."""
    if _is_mujoco(core):
        core.set_state(core.data.qpos.copy(), core.data.qvel.copy())


def _is_mujoco(core: Any) -> bool:
    return hasattr(core, "set_state") and hasattr(getattr(core, "data", None), "qpos")
