"""Builds the PD law of a robot's joints into the actuators of its model."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.physics.mujoco_contacts import can_collide
from policyfuzz_services.robot import notices
from policyfuzz_services.robot.spec import JointGains, RobotSpec
from policyfuzz_services.robot.terms.targets import ActionLayout
from policyfuzz_services.robot.values import Gains, per_joint

_AFFINE, _NO_BIAS = mujoco.mjtBias.mjBIAS_AFFINE.value, mujoco.mjtBias.mjBIAS_NONE.value
_FIXED_GAIN = mujoco.mjtGain.mjGAIN_FIXED.value
_NO_DYNAMICS = mujoco.mjtDyn.mjDYN_NONE.value
_FILTERS = (mujoco.mjtDyn.mjDYN_FILTER.value, mujoco.mjtDyn.mjDYN_FILTEREXACT.value)
LARGEST_TARGET = mujoco.mjMAXVAL / 10


class Servos:
    """Builds the PD law into a model's actuators, so that no Python runs between physics steps.

    Afterwards an actuator's control is its joint's target: an angle, a speed or a torque. Gears
    stay as they are, since MuJoCo scales an actuator's armature and damping by their square. What
    is doubtful is added to `doubts`.
    """

    def __init__(self, model: Any, doubts: list[Notice]) -> None:
        """Finds which of the model's actuators are position or velocity servos already."""
        self._model, self._notices = model, doubts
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

    def drive(self, motors: Array, spec: RobotSpec, actions: ActionLayout) -> Array:
        """Sets up the policy's actuators, and returns a mask of those whose targets are speeds."""
        self._refuse_unusual(motors)
        takes_speed, takes_torque = (actions.controls == kind for kind in ("speed", "torque"))
        # A plain position term serves wheels too, which are then told by their actuator or shape.
        wheels = takes_speed | (actions.is_plain & self._is_velocity[motors])
        takes_angle = ~(wheels | takes_torque)
        has_servo = np.where(wheels, self._is_velocity[motors], self._is_position[motors])
        if not (spec.kp or spec.kd) and (has_servo | takes_torque).all():
            servos, no_gains = motors[~takes_torque], np.zeros(takes_torque.sum())
            if (geared := self._model.actuator_gear[servos, 0] != 1).any():
                self._notices.append(
                    notices.GEARED_SERVOS(joints=self._joint_names(servos[geared]))
                )
            self._use_joint_targets(servos)
            self._set_gains(motors[takes_torque], no_gains, no_gains, no_gains + 1)
        elif spec.kd and (spec.kp or not takes_angle.any()):
            kp = self._stated_gains(motors, spec.kp or [0], "kp", takes_speed | takes_torque)
            kd = self._stated_gains(motors, spec.kd, "kd", takes_torque)
            if (conflicting := ~takes_angle & (kp > 0)).any():
                raise SetupError(
                    f"{self._joint_names(motors[conflicting])[0]!r} has a velocity actuator, or a "
                    "speed or a torque as its target, so it holds no angle; give 0 as its robot.kp."
                )
            are_wheels = [is_wheel(self._model, joint) for joint in self._joint_ids(motors)]
            wheels |= actions.is_plain & (kp == 0) & are_wheels
            target_gains = np.select([takes_torque, wheels], [1, kd], kp)
            if (idle := (actions.scale != 0) & (target_gains == 0)).any():
                self._notices.append(notices.IDLE_ACTIONS(joints=self._joint_names(motors[idle])))
            self._use_joint_targets(motors[wheels & self._is_velocity[motors]])
            self._set_gains(motors, kp, kd, target_gains, wheels & self._is_velocity[motors])
        else:
            raise SetupError(
                "Give both robot.kp and robot.kd. Only a scene with position or velocity actuators "
                "on all the policy's joints can do without."
            )
        if (undeclared := wheels & ~takes_speed).any():
            self._notices.append(notices.WHEELS(joints=self._joint_names(motors[undeclared])))
        return np.asarray(wheels)

    def hold(self, motors: Array, gains: Sequence[JointGains]) -> None:
        """Sets up actuators that hold their joints at a fixed angle, with these gains."""
        self._refuse_unusual(motors)
        kp, kd = np.array([(gain.kp, gain.kd) for gain in gains]).reshape(-1, 2).T
        self._set_gains(motors, kp, kd, kp)

    def hold_others(self, actuators: Array, gains: JointGains | None) -> Array:
        """Sets up the actuators that nothing else drives, and returns those that hold an angle."""
        on_joint = self._model.actuator_trntype[actuators] == mujoco.mjtTrn.mjTRN_JOINT.value
        motors: Array = actuators[on_joint]
        if gains:
            self.hold(motors, [gains] * len(motors))
            return motors
        if (limp := self._model.actuator_biastype[motors] == _NO_BIAS).any():
            self._notices.append(notices.LIMP_JOINTS(joints=self._joint_names(motors[limp])))
        servos: Array = motors[self._is_position[motors]]
        self._use_joint_targets(servos)
        return servos

    def _use_joint_targets(self, motors: Array) -> None:
        """Rescales geared servos so that their control is the joint's own target."""
        model = self._model
        gears = model.actuator_gear[motors, :1]
        model.actuator_gainprm[motors, :1] *= gears
        for ranges in (model.actuator_ctrlrange, model.actuator_actrange):
            ranges[motors] = np.sort(ranges[motors] / gears)

    def _stated_gains(self, motors: Array, stated: Gains, key: str, optional: Array) -> Array:
        """Returns the gain `robot.key` of each motor. One number leaves out the `optional` ones."""
        all_joints = [self._model.joint(joint).name for joint in range(self._model.njnt)]
        default = np.where(optional, 0, np.nan)
        gains = per_joint(stated, self._joint_names(motors), key, default, all_joints)
        is_for_all = isinstance(stated, list) and len(stated) == 1
        return np.where(optional, 0, gains) if is_for_all else gains

    def _set_gains(
        self, motors: Array, kp: Array, kd: Array, target_gains: Array, keeps_range: Any = False
    ) -> None:
        """Gives actuators the torque `target_gains * target - kp * q - kd * dq`, within its limits.

        `keeps_range` marks the servos whose control range still bounds the target.
        """
        model = self._model
        is_motor = model.actuator_biastype[motors] == _NO_BIAS
        lags = (model.actuator_dyntype[motors] != _NO_DYNAMICS) | (model.actuator_delay[motors] > 0)
        if (lagging := is_motor & lags).any():
            self._notices.append(notices.TORQUE_LAG(joints=self._joint_names(motors[lagging])))
        is_limited = model.actuator_ctrllimited[motors].astype(bool)
        saturates = is_motor & is_limited
        limit_forces(model, motors[saturates])
        # A motor clamps any torque that a script asks for, so no target may be too large either.
        model.actuator_ctrlrange[motors[saturates]] = -LARGEST_TARGET, LARGEST_TARGET
        model.actuator_ctrllimited[motors] = is_limited & (is_motor | keeps_range)
        gears = model.actuator_gear[motors, 0]
        model.actuator_biastype[motors] = _AFFINE
        model.actuator_gainprm[motors] = model.actuator_biasprm[motors] = 0
        model.actuator_gainprm[motors, 0] = target_gains / gears
        model.actuator_biasprm[motors, 1] = -kp / gears**2
        model.actuator_biasprm[motors, 2] = -kd / gears**2

    def _refuse_unusual(self, motors: Array) -> None:
        """Raises `SetupError` if one of the actuators cannot follow a joint's target."""
        if names := self._joint_names(motors[~self._is_ordinary[motors]]):
            raise SetupError(
                f"The actuator of {names[0]!r} is no motor, position or velocity actuator with a "
                "gear other than 0, so it cannot follow a joint's target; replace it in the scene."
            )

    def _joint_ids(self, motors: Array) -> list[int]:
        """Returns the ids of the joints that these actuators drive."""
        return list(self._model.actuator_trnid[motors, 0].tolist())

    def _joint_names(self, motors: Array) -> list[str]:
        """Returns the names of the joints that these actuators drive."""
        return [self._model.joint(j).name or f"joint {j}" for j in self._joint_ids(motors)]


def limit_forces(model: Any, motors: Array) -> None:
    """Moves the limits of plain motors from their controls to their forces."""
    limits = np.sort(model.actuator_ctrlrange[motors] * model.actuator_gainprm[motors, :1])
    ranges, is_limited = model.actuator_forcerange[motors], model.actuator_forcelimited[motors]
    clipped = limits.clip(ranges[:, :1], ranges[:, 1:])
    model.actuator_forcerange[motors] = np.where(is_limited[:, None], clipped, limits)
    model.actuator_forcelimited[motors] = True


def is_wheel(model: Any, joint: int) -> bool:
    """Whether the joint turns without limit, and what collides on it is centred on its axis."""
    if model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_HINGE.value or model.jnt_limited[joint]:
        return False
    geoms = can_collide(model) & (model.geom_bodyid == model.jnt_bodyid[joint])
    if not geoms.any():
        return False
    arm = model.geom_pos[geoms].mean(axis=0) - model.jnt_pos[joint]
    off_axis = np.linalg.norm(np.cross(arm, model.jnt_axis[joint]))
    return bool(off_axis < 0.25 * model.geom_rbound[geoms].max())
