"""A robot's compiled scene, with servos on the policy's joints and a start on the ground."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices import robots
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.robots import CONTROL_RATE_GUESSED
from policyfuzz_services.domain.robot import JointGains, RobotInfo, RobotSpec
from policyfuzz_services.simulation.environments.robot.ground import Ground, Stance
from policyfuzz_services.simulation.physics import mujoco_model
from policyfuzz_services.simulation.physics.mujoco_contacts import ContactFriction, can_collide

_DEFAULT_STEP_SECONDS = 0.02
_AFFINE, _NO_BIAS = mujoco.mjtBias.mjBIAS_AFFINE.value, mujoco.mjtBias.mjBIAS_NONE.value
_FIXED_GAIN = mujoco.mjtGain.mjGAIN_FIXED.value
_NO_DYNAMICS = mujoco.mjtDyn.mjDYN_NONE.value
_FILTERS = (mujoco.mjtDyn.mjDYN_FILTER.value, mujoco.mjtDyn.mjDYN_FILTEREXACT.value)
_LARGEST_TARGET = mujoco.mjMAXVAL / 10


class RobotModel:
    """A robot's MuJoCo model, set up for its policy, with joints in the policy's order."""

    def __init__(self, compiled: Any, spec: RobotSpec, added_actuators: int) -> None:
        """Copies the model, sets its timing and its servos, and finds the robot's parts."""
        self.model = model = copy.copy(compiled)
        model.opt.timestep = spec.timestep or model.opt.timestep
        # A batch cannot hold a sleeping state, and a robot that is driven never has one.
        model.opt.enableflags &= ~mujoco.mjtEnableBit.mjENBL_SLEEP.value
        # Otherwise a simulation that blows up would start again, and pass.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
        usual_decimation = max(1, round(_DEFAULT_STEP_SECONDS / model.opt.timestep))
        self.decimation = spec.decimation or usual_decimation
        self.step_seconds = round(self.decimation * model.opt.timestep, 12)
        self.notices = [] if spec.decimation else [CONTROL_RATE_GUESSED(rate=1 / self.step_seconds)]
        if not model.nu == model.nactuator == model.nout:
            raise SetupError("The scene has actuators with several inputs, which is not supported.")
        self.motors = _find_motors(model, spec.joints, model.nu - added_actuators)
        self.joints = model.actuator_trnid[self.motors, 0]
        self.names = [model.joint(j).name or f"joint {j}" for j in self.joints]
        self.positions = model.jnt_qposadr[self.joints]
        self.velocities = model.jnt_dofadr[self.joints]
        held_names = list(spec.held_joints)
        held = _find_motors(model, held_names, 0) if held_names else self.motors[:0]
        if np.isin(held, self.motors).any():
            raise SetupError("robot.held_joints names a joint that the policy drives.")
        self.base = int(model.body_rootid[model.jnt_bodyid[self.joints[0]]])
        free = model.body_jntadr[self.base]
        if free < 0 or model.jnt_type[free] != mujoco.mjtJoint.mjJNT_FREE.value:
            raise SetupError(
                f"The robot's base {model.body(self.base).name!r} has no free joint, so it cannot "
                "walk or fall; add <freejoint/> to it."
            )
        self.base_position, self.base_velocity = model.jnt_qposadr[free], model.jnt_dofadr[free]
        self.trunk = mujoco_model.trunk_body(model, self.base)
        self.start = data = self._start_pose(spec)
        """MuJoCo's data at the start."""
        self.ground = Ground(model, self.base)
        self.stance = Stance(model, data, self.base, self.ground, spec.start)
        self.notices += self.stance.notices
        self.standing_height, self.fallen_height = self.stance.height, self.stance.height / 2
        self.start_qpos = data.qpos.copy()
        self.has_stated_gains = bool(spec.kp)
        servos = Servos(model, self.notices)
        self.wheels = servos.drive(self.motors, spec)
        """Marks the joints whose targets are speeds."""
        servos.hold(held, list(spec.held_joints.values()))
        others = np.setdiff1d(np.arange(model.nu - added_actuators), [*self.motors, *held])
        held = np.concatenate([held, servos.hold_others(others, spec.other_joints)])
        data.ctrl[held] = data.qpos[model.jnt_qposadr[model.actuator_trnid[held, 0]]]
        self.torque_limits = self.joint_torque_limits(
            model.actuator_forcerange[self.motors], model.jnt_actfrcrange[self.joints]
        )
        self.actuators = mujoco_model.actuator_ids_by_name(model)

    @cached_property
    def friction(self) -> ContactFriction:
        """The object that reads and changes the friction of the robot's contacts."""
        return ContactFriction(self.model, self.start, self.stance.floor)

    def joint_torque_limits(self, of_motors: Array, of_joints: Array) -> Array:
        """Returns each joint's torque limit, given the motors' and the joints' force ranges."""
        model, motors = self.model, self.motors
        by_motor = np.abs(of_motors * model.actuator_gear[motors, :1]).max(axis=-1)
        by_joint = np.abs(of_joints).max(axis=-1)
        by_motor = np.where(model.actuator_forcelimited[motors], by_motor, np.inf)
        by_joint = np.where(model.jnt_actfrclimited[self.joints], by_joint, np.inf)
        return np.asarray(np.minimum(by_motor, by_joint))

    def joints_named(self, names: Sequence[str]) -> Array:
        """Returns the ids of joints that have an actuator, whether or not the policy drives it."""
        return np.asarray(self.model.actuator_trnid[_find_motors(self.model, names, 0), 0])

    def describe(self, term_sizes: list[int]) -> RobotInfo:
        """Returns the facts about the robot that are stored with a campaign."""
        model, depths = self.model, []
        for joint in self.joints:
            dof, depth = model.jnt_dofadr[joint], 0
            while (dof := model.dof_parentid[dof]) >= 0:
                depth += 1
            depths.append(depth)
        return RobotInfo(
            joints=self.names,
            joint_ids=self.joints.tolist(),
            actuator_ids=self.motors.tolist(),
            depths=depths,
            term_sizes=term_sizes,
            decimation=self.decimation,
            timestep=model.opt.timestep,
            fallen_height=self.fallen_height,
            is_flat=self.ground.is_planes,
        )

    def _start_pose(self, spec: RobotSpec) -> Any:
        """Sets `default_pose`, and returns MuJoCo data with the joints as they start."""
        model, keyframe = self.model, spec.start.keyframe
        data = mujoco.MjData(model)
        if keyframe is not None:
            keys = [model.key(index).name for index in range(model.nkey)]
            if keyframe not in keys:
                advice = suggest(keyframe, keys) if keys else "give start.height instead."
                raise SetupError(f"The scene has no keyframe {keyframe!r:.60}; {advice}")
            mujoco.mj_resetDataKeyframe(model, data, keys.index(keyframe))
        elif not spec.default_pose:
            raise SetupError("Give robot.default_pose, or a keyframe that holds it as robot.start.")
        self.default_pose = data.qpos[self.positions]
        if spec.default_pose:
            self.default_pose = per_joint(spec.default_pose, len(self.joints), "default_pose")
        if keyframe is None:
            data.qpos[self.positions] = self.default_pose
        if spec.held_joints:
            places = model.jnt_qposadr[self.joints_named(list(spec.held_joints))]
            data.qpos[places] = [hold.angle for hold in spec.held_joints.values()]
        return data


def per_joint(values: Sequence[float], count: int, key: str) -> Array:
    """Returns the setting `robot.key` with one number for each joint, repeating a single number."""
    if len(values) not in (1, count):
        raise SetupError(
            f"robot.{key} has {len(values)} numbers, but the policy drives {count} joints; give "
            "one number, or one for each. If it drives only some, list those under robot.joints."
        )
    return np.resize(np.array(values, dtype=np.float64), count)


class Servos:
    """Builds the PD law into a model's actuators, so that no Python runs between physics steps.

    Afterwards an actuator's control is its joint's target: an angle, or for a wheel a speed. Gears
    stay as they are, since MuJoCo scales an actuator's armature and damping by their square. What
    is doubtful is added to `notices`.
    """

    def __init__(self, model: Any, notices: list[Notice]) -> None:
        """Finds which of the model's actuators are position or velocity servos already."""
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
        """Sets up the policy's actuators, and returns a mask of those that drive wheels."""
        self._refuse_unusual(motors)
        wheels = self._is_velocity[motors]
        if not (spec.kp or spec.kd) and (wheels | self._is_position[motors]).all():
            if (geared := self._model.actuator_gear[motors, 0] != 1).any():
                self._notices.append(robots.GEARED_SERVOS(joints=self._joint_names(motors[geared])))
            self._use_joint_targets(motors)
        elif spec.kp and spec.kd:
            kp, kd = per_joint(spec.kp, len(motors), "kp"), per_joint(spec.kd, len(motors), "kd")
            if (conflicting := wheels & (kp > 0)).any():
                raise SetupError(
                    f"{self._joint_names(motors[conflicting])[0]!r} has a velocity actuator, which "
                    "holds no angle; give 0 as its robot.kp."
                )
            wheels |= (kp == 0) & [
                _is_wheel(self._model, joint) for joint in self._joint_ids(motors)
            ]
            has_scale = per_joint(spec.action_scale, len(motors), "action_scale") != 0
            if (idle := has_scale & (np.where(wheels, kd, kp) == 0)).any():
                self._notices.append(robots.IDLE_ACTIONS(joints=self._joint_names(motors[idle])))
            self._set_gains(motors, kp, kd, wheels)
        else:
            raise SetupError(
                "Give both robot.kp and robot.kd. Only a scene with position or velocity actuators "
                "on all the policy's joints can do without."
            )
        if wheels.any():
            self._notices.append(robots.WHEELS(joints=self._joint_names(motors[wheels])))
        return np.asarray(wheels)

    def hold(self, motors: Array, gains: Sequence[JointGains]) -> None:
        """Sets up actuators that hold their joints at a fixed angle, with these gains."""
        self._refuse_unusual(motors)
        kp, kd = np.array([(gain.kp, gain.kd) for gain in gains]).reshape(-1, 2).T
        self._set_gains(motors, kp, kd, np.zeros(len(motors), bool))

    def hold_others(self, actuators: Array, gains: JointGains | None) -> Array:
        """Sets up the actuators that nothing else drives, and returns those that hold an angle."""
        on_joint = self._model.actuator_trntype[actuators] == mujoco.mjtTrn.mjTRN_JOINT.value
        motors: Array = actuators[on_joint]
        if gains:
            self.hold(motors, [gains] * len(motors))
            return motors
        if (limp := self._model.actuator_biastype[motors] == _NO_BIAS).any():
            self._notices.append(robots.LIMP_JOINTS(joints=self._joint_names(motors[limp])))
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

    def _set_gains(self, motors: Array, kp: Array, kd: Array, wheels: Array) -> None:
        """Turns the actuators into PD servos with these gains, keeping their torque limits."""
        model = self._model
        is_motor = model.actuator_biastype[motors] == _NO_BIAS
        lags = (model.actuator_dyntype[motors] != _NO_DYNAMICS) | (model.actuator_delay[motors] > 0)
        if (lagging := is_motor & lags).any():
            self._notices.append(robots.TORQUE_LAG(joints=self._joint_names(motors[lagging])))
        is_limited = model.actuator_ctrllimited[motors].astype(bool)
        saturates = is_motor & is_limited
        self._limit_forces(motors[saturates])
        self._use_joint_targets(motors[wheels & ~is_motor])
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
        ranges, is_limited = model.actuator_forcerange[motors], model.actuator_forcelimited[motors]
        clipped = limits.clip(ranges[:, :1], ranges[:, 1:])
        model.actuator_forcerange[motors] = np.where(is_limited[:, None], clipped, limits)
        model.actuator_forcelimited[motors] = True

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


def _find_motors(model: Any, joints: Sequence[str], own_actuators: int) -> Array:
    """Returns the ids of the named joints' actuators, or of all if no joint is named.

    It raises `SetupError` unless each of them drives a different hinge or slide joint.
    """
    by_name = mujoco_model.actuator_ids_by_name(model)
    if unknown := [name for name in joints if name not in by_name]:
        raise SetupError(
            f"The robot has no joint {unknown[0]!r:.60}; {suggest(unknown[0], by_name)}"
        )
    motors = np.array(
        [by_name[name][0] for name in joints] or range(own_actuators or model.nu), int
    )
    driven = mujoco_model.driven_joints(model, motors)
    if not len(motors) or len(driven) < len(motors) or (model.jnt_type[driven] < 2).any():
        raise SetupError(
            "Each action should drive one hinge or slide joint; list those under robot.joints."
        )
    if (counts := np.bincount(driven)).max() > 1:
        raise SetupError(
            f"The joint {model.joint(counts.argmax()).name!r} would be driven twice; list each "
            "joint, or one of its actuators, once under robot.joints."
        )
    return motors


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
