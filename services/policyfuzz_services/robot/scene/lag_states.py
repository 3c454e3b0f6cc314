"""Gives a scene's actuators the state that a lagging torque needs.

MuJoCo fixes the size of its state when it compiles a model. So each actuator is compiled with a
filter, which is then taken away again, and leaves its place in `act` free.
"""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array


def add_lag_states(spec: Any, plain: Any) -> None:
    """Adds a state to each ordinary actuator of a scene, which compiles to `plain` without."""
    for actuator, is_ordinary in zip(spec.actuators, _is_ordinary(plain), strict=True):
        if is_ordinary:
            actuator.dyntype, actuator.actdim = mujoco.mjtDyn.mjDYN_FILTEREXACT, 1
    for key in spec.keys:
        key.act = []


def free_lag_states(model: Any, plain: Any) -> Array:
    """Makes the actuators stateless again, and returns the free place of each in `act`, or -1."""
    is_ordinary = _is_ordinary(plain)
    slots = np.where(is_ordinary, model.actuator_actadr, -1)
    model.actuator_dyntype[is_ordinary] = mujoco.mjtDyn.mjDYN_NONE.value
    model.actuator_actnum[is_ordinary], model.actuator_actadr[is_ordinary] = 0, -1
    model.key_act[:, np.setdiff1d(np.arange(model.na), slots)] = plain.key_act
    return slots


def _is_ordinary(model: Any) -> Array:
    """Marks the actuators that have a fixed gain and no state."""
    is_fixed = model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED.value
    is_stateless = model.actuator_dyntype == mujoco.mjtDyn.mjDYN_NONE.value
    return np.asarray(is_fixed & is_stateless & (model.actuator_plugin < 0))
