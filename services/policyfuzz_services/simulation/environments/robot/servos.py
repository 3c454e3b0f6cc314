"""Makes the PD law part of the model, so that no Python runs between physics steps.

Afterwards an actuator's control is its joint's target: an angle, or for a wheel a speed. Gears stay
as they are, since MuJoCo scales an actuator's armature and damping by their square.
"""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices import scenes
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.robot import Hold, RobotSpec
from policyfuzz_services.simulation.physics.mujoco_contacts import can_collide

_AFFINE, _NO_BIAS = mujoco.mjtBias.mjBIAS_AFFINE.value, mujoco.mjtBias.mjBIAS_NONE.value
_FIXED_GAIN = mujoco.mjtGain.mjGAIN_FIXED.value
_NO_DYNAMICS = mujoco.mjtDyn.mjDYN_NONE.value
_FILTERS = (mujoco.mjtDyn.mjDYN_FILTER.value, mujoco.mjtDyn.mjDYN_FILTEREXACT.value)
_LARGEST_TARGET = mujoco.mjMAXVAL / 10


def per_joint(values: Sequence[float], count: int, key: str) -> Array:
    if len(values) not in (1, count):
        raise SetupError(
            f"robot.{key} has {len(values)} numbers, but the policy drives {count} joints; give "
            "one number, or one for each. If it drives only some, list those under robot.joints."
        )
    return np.resize(np.array(values, dtype=np.float64), count)


class Servos:
    """Changes the actuators of `model`, and adds to `notices`."""

    def __init__(self, model: Any, notices: list[Notice]) -> None:
        self._model, self._notices = model, notices
        if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL.value:
            # Otherwise the ranges that MuJoCo ignores would become limits on the forces.
            model.actuator_ctrllimited[:] = False
        bias = model.actuator_biasprm
        self._is_ordinary = (
            np.isin(model.actuator_dyntype, (_NO_DYNAMICS, *_FILTERS))
            & (model.actuator_gaintype == _FIXED_GAIN)
            & (model.actuator_biastype <= _AFFINE)
            & (model.actuator_gear[:, 0] != 0)
        )
        is_affine = self._is_ordinary & (model.actuator_biastype == _AFFINE)
        self._is_position = is_affine & (bias[:, 1] < 0)
        self._is_velocity = is_affine & (bias[:, 1] == 0) & (bias[:, 2] < 0)

    def drive(self, motors: Array, spec: RobotSpec) -> Array:
        """Sets up the policy's actuators, and marks those whose targets are speeds."""
        self._refuse_unusual(motors)
        wheels = self._is_velocity[motors]
        if not (spec.kp or spec.kd) and (wheels | self._is_position[motors]).all():
            if (geared := self._model.actuator_gear[motors, 0] != 1).any():
                self._notices.append(scenes.GEARED_SERVOS(joints=self._names(motors[geared])))
            self._take_joint_targets(motors)
        elif spec.kp and spec.kd:
            kp, kd = per_joint(spec.kp, len(motors), "kp"), per_joint(spec.kd, len(motors), "kd")
            if (conflicting := wheels & (kp > 0)).any():
                raise SetupError(
                    f"{self._names(motors[conflicting])[0]!r} has a velocity actuator, which holds "
                    "no angle; give 0 as its robot.kp."
                )
            wheels |= (kp == 0) & [_is_wheel(self._model, joint) for joint in self._joints(motors)]
            has_scale = per_joint(spec.action_scale, len(motors), "action_scale") != 0
            if (idle := has_scale & (np.where(wheels, kd, kp) == 0)).any():
                self._notices.append(scenes.IDLE_ACTIONS(joints=self._names(motors[idle])))
            self._set_gains(motors, kp, kd, wheels)
        else:
            raise SetupError(
                "Give both robot.kp and robot.kd. Only a scene with position or velocity actuators "
                "on all the policy's joints can do without."
            )
        if wheels.any():
            self._notices.append(scenes.WHEELS(joints=self._names(motors[wheels])))
        return np.asarray(wheels)

    def hold(self, motors: Array, gains: Sequence[Hold]) -> None:
        self._refuse_unusual(motors)
        kp, kd = np.array([(each.kp, each.kd) for each in gains]).reshape(-1, 2).T
        self._set_gains(motors, kp, kd, np.zeros(len(motors), bool))

    def hold_others(self, actuators: Array, gains: Hold | None) -> Array:
        """Sets up the actuators that nothing else drives. Returns those that hold an angle."""
        on_joint = self._model.actuator_trntype[actuators] == mujoco.mjtTrn.mjTRN_JOINT.value
        motors: Array = actuators[on_joint]
        if gains:
            self.hold(motors, [gains] * len(motors))
            return motors
        if (limp := self._model.actuator_biastype[motors] == _NO_BIAS).any():
            self._notices.append(scenes.LIMP_JOINTS(joints=self._names(motors[limp])))
        servos: Array = motors[self._is_position[motors]]
        self._take_joint_targets(servos)
        return servos

    def _take_joint_targets(self, motors: Array) -> None:
        """A servo's own control is its gear times the joint's target."""
        model = self._model
        gears = model.actuator_gear[motors, :1]
        model.actuator_gainprm[motors, :1] *= gears
        for ranges in (model.actuator_ctrlrange, model.actuator_actrange):
            ranges[motors] = np.sort(ranges[motors] / gears)

    def _set_gains(self, motors: Array, kp: Array, kd: Array, wheels: Array) -> None:
        model = self._model
        is_motor = model.actuator_biastype[motors] == _NO_BIAS
        lags = (model.actuator_dyntype[motors] != _NO_DYNAMICS) | (model.actuator_delay[motors] > 0)
        if (lagging := is_motor & lags).any():
            self._notices.append(scenes.TORQUE_LAG(joints=self._names(motors[lagging])))
        is_limited = model.actuator_ctrllimited[motors].astype(bool)
        saturates = is_motor & is_limited
        self._limit_forces(motors[saturates])
        self._take_joint_targets(motors[wheels & ~is_motor])
        # A motor clamps any torque that a script asks for, so no target may be too large either.
        model.actuator_ctrlrange[motors[saturates]] = -_LARGEST_TARGET, _LARGEST_TARGET
        model.actuator_ctrllimited[motors] = is_limited & (is_motor | wheels)
        gears = model.actuator_gear[motors, 0]
        model.actuator_biastype[motors] = _AFFINE
        model.actuator_gainprm[motors] = model.actuator_biasprm[motors] = 0
        model.actuator_gainprm[motors, 0] = np.where(wheels, kd, kp) / gears
        model.actuator_biasprm[motors, 1] = -kp / gears**2
        model.actuator_biasprm[motors, 2] = -kd / gears**2

    def _limit_forces(self, motors: Array) -> None:
        """Moves the limits of plain motors from their controls to their forces."""
        model = self._model
        limits = np.sort(model.actuator_ctrlrange[motors] * model.actuator_gainprm[motors, :1])
        own = model.actuator_forcerange[motors]
        model.actuator_forcerange[motors] = np.where(
            model.actuator_forcelimited[motors, None], limits.clip(own[:, :1], own[:, 1:]), limits
        )
        model.actuator_forcelimited[motors] = True

    def _refuse_unusual(self, motors: Array) -> None:
        if names := self._names(motors[~self._is_ordinary[motors]]):
            raise SetupError(
                f"The actuator of {names[0]!r} is no motor, position or velocity actuator with a "
                "gear other than 0, so it cannot follow a joint's target; replace it in the scene."
            )

    def _joints(self, motors: Array) -> list[int]:
        return list(self._model.actuator_trnid[motors, 0].tolist())

    def _names(self, motors: Array) -> list[str]:
        return [self._model.joint(j).name or f"joint {j}" for j in self._joints(motors)]


def _is_wheel(model: Any, joint: int) -> bool:
    """Whether the joint turns without limit, and what collides on it is centred on its axis."""
    if model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_HINGE.value or model.jnt_limited[joint]:
        return False
    geoms = can_collide(model) & (model.geom_bodyid == model.jnt_bodyid[joint])
    if not geoms.any():
        return False
    arm = model.geom_pos[geoms].mean(axis=0) - model.jnt_pos[joint]
    off_axis = np.linalg.norm(np.cross(arm, model.jnt_axis[joint]))
    return bool(off_axis < 0.25 * model.geom_rbound[geoms].max())
