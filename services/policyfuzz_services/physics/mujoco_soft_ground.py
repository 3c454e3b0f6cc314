"""Softens the contacts of a MuJoCo model with its ground, so that a robot sinks to a given depth.

A contact of MuJoCo's acts as a spring, a damper and a small mass. Along its normal all three are
divided by one factor, as for the same material with a lower modulus. The stiffness also depends on
the feet's inertia and shape, so MuJoCo's inverse dynamics measure which factor gives the depth.

Along the ground a contact has no spring, so there it must stay hard, or feet would creep as on oil.
Only MuJoCo's elliptic friction cones keep the two directions apart.
"""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.physics import mujoco_contacts as contacts
from policyfuzz_services.physics.mujoco_model import base_slide_axes, spare_data

ELLIPTIC = mujoco.mjtCone.mjCONE_ELLIPTIC.value
PYRAMID_GRIP = math.sqrt(2 / math.pi)
"""The factor on friction that gives an elliptic cone the cross-section area of a pyramidal one.

A pyramid has its full friction along only two axes, so without this factor the softest mat would
hide most falls on a slippery floor.
"""
_SEARCH_STEP, _SEARCH_STEPS, _BISECTIONS = 0.01, 300, 27
_TOLERANCE, _MOST_TRIALS = 1e-6, 20


class SoftGround:
    """Finds how much softer the contacts must be for one robot to sink deeper by some metres."""

    def __init__(self, model: Any, qpos: Array, base: int) -> None:
        """Finds the height at which the ground carries the robot, held rigid in the pose `qpos`."""
        self._layout, self._qpos = model, qpos.copy()
        axes = base_slide_axes(model, base)
        self._up = np.zeros(model.nv)
        self._up[list(axes)] = [axis @ contacts.UP for axis in axes.values()]
        root = model.body_rootid[base]
        self._weight = model.body_subtreemass[root] * np.linalg.norm(model.opt.gravity)
        moving, other = contacts.all_pairs(model)
        self._ground = contacts.is_ground(model)
        self._touching = np.isin(np.arange(model.ngeom), moving[self._ground[other]])
        if not (self._up.any() and self._touching.any() and self._weight):
            raise SetupError("Nothing stands on a ground here, so it would do nothing.")
        self._resting_depth = self._find_resting_depth(model)

    def softening(self, model: Any, sink: float) -> float:
        """Returns the factor that gives a sink in a scratch model, whose contacts it changes."""
        factor, model.opt.cone = 1.0, ELLIPTIC
        for _ in range(_MOST_TRIALS):
            # The force at a depth falls nearly in proportion, so a few corrections are enough.
            support = self._support(model, self._resting_depth + sink)
            excess = max(support / self._weight, 1 / factor)
            if abs(excess - 1) < _TOLERANCE:
                break
            factor *= excess
            for solref, solimp, index in self.places():
                reference, impedance = attrgetter(solref, solimp)(model)
                reference[index], impedance[index] = soften(
                    model, reference[index], impedance[index], excess
                )
        return factor

    def places(self) -> Iterator[tuple[str, str, Any]]:
        """Yields the fields of solref and solimp that decide the ground's contacts, and an index.

        The index gives rows. The robot's own geoms are among them, since a contact mixes both
        sides, or takes that of the higher priority.
        """
        model, ground = self._layout, self._ground
        if contacts.overrides_friction(model):
            yield "opt.o_solref", "opt.o_solimp", None
            return
        yield "geom_solref", "geom_solimp", ground | self._touching
        if (pairs := ground[model.pair_geom1] | ground[model.pair_geom2]).any():
            yield "pair_solref", "pair_solimp", pairs

    def _support(self, model: Any, depth: float) -> float:
        """Returns the upward force on the robot at rest, when it is so far below its start."""
        data = spare_data(model)
        mujoco.mj_resetData(model, data)
        data.qpos[:] = self._qpos
        mujoco.mj_integratePos(model, data.qpos, self._up, -depth)
        mujoco.mj_inverse(model, data)
        return float(data.qfrc_constraint @ self._up)

    def _find_resting_depth(self, model: Any) -> float:
        """Returns how far below its start the robot rests on the undisturbed ground."""

        def is_carried(depth: float) -> bool:
            """Whether the ground's force at a depth exceeds the weight."""
            return bool(self._support(model, depth) > self._weight)

        is_buried = is_carried(0)
        step = -_SEARCH_STEP if is_buried else _SEARCH_STEP
        for count in range(1, _SEARCH_STEPS):
            if is_carried(count * step) != is_buried:
                low, high = sorted([(count - 1) * step, count * step])
                for _ in range(_BISECTIONS):
                    middle = (low + high) / 2
                    low, high = (low, middle) if is_carried(middle) else (middle, high)
                return high
        raise SetupError("No ground beneath the start carries the robot, so it would do nothing.")


def soften(model: Any, solref: Array, solimp: Array, factor: Any) -> tuple[Array, Array]:
    """Returns rows of solref and solimp whose stiffness, damping and mass are `factor` times less.

    With the impedance d, a contact's mass is proportional to d / (1 - d). Its stiffness and its
    damping are that mass times the rates that `solref` gives, divided by d.
    """
    impedances = solimp[:, :2].clip(mujoco.mjMINIMP, mujoco.mjMAXIMP)
    lower = impedances / (impedances + factor * (1 - impedances))
    ratio = lower[:, 1] / impedances[:, 1]
    time_constant, damping_ratio = solref[:, 0], solref[:, 1]
    if not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_REFSAFE.value:
        time_constant = np.maximum(time_constant, 2 * model.opt.timestep)
    standard = np.stack([time_constant / ratio, damping_ratio * np.sqrt(ratio)], axis=1)
    softer = np.where(solref[:, :1] > 0, standard, solref * ratio[:, None])
    return softer, np.concatenate([lower, solimp[:, 2:]], axis=1)
