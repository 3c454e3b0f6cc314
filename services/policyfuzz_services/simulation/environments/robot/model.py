"""A robot's compiled scene, with servos on the policy's joints and a start on the ground."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.scenes import CONTROL_RATE_GUESSED
from policyfuzz_services.domain.robot import RobotInfo, RobotSpec
from policyfuzz_services.simulation.environments.robot.ground import Ground
from policyfuzz_services.simulation.environments.robot.servos import Servos, per_joint
from policyfuzz_services.simulation.environments.robot.stance import Stance
from policyfuzz_services.simulation.physics import mujoco_parts as parts
from policyfuzz_services.simulation.physics.mujoco_friction import ContactFriction

_USUAL_STEP_SECONDS = 0.02


class RobotModel:
    """Arrays over joints are in the policy's order."""

    def __init__(self, compiled: Any, spec: RobotSpec, added_actuators: int) -> None:
        self.model = model = copy.copy(compiled)
        model.opt.timestep = spec.timestep or model.opt.timestep
        # A batch cannot hold a sleeping state, and a robot that is driven never has one.
        model.opt.enableflags &= ~mujoco.mjtEnableBit.mjENBL_SLEEP.value
        # Otherwise a simulation that blows up would start again, and pass.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
        self.decimation = spec.decimation or max(1, round(_USUAL_STEP_SECONDS / model.opt.timestep))
        self.step_seconds = round(self.decimation * model.opt.timestep, 12)
        self.notices = [] if spec.decimation else [CONTROL_RATE_GUESSED(rate=1 / self.step_seconds)]
        if not model.nu == model.nactuator == model.nout:
            raise SetupError("The scene has actuators with several inputs, which is not supported.")
        self.motors = _motors(model, spec.joints, model.nu - added_actuators)
        self.joints = model.actuator_trnid[self.motors, 0]
        self.names = [model.joint(j).name or f"joint {j}" for j in self.joints]
        self.positions, self.velocities = (
            model.jnt_qposadr[self.joints],
            model.jnt_dofadr[self.joints],
        )
        held = _motors(model, list(spec.held_joints), 0) if spec.held_joints else self.motors[:0]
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
        self.trunk = parts.trunk(model, self.base)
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
        self.torque_limits = self.limits_from(
            model.actuator_forcerange[self.motors], model.jnt_actfrcrange[self.joints]
        )
        self.actuators = parts.actuators(model)

    @cached_property
    def friction(self) -> ContactFriction:
        return ContactFriction(self.model, self.start, self.stance.floor)

    def limits_from(self, of_motors: Array, of_joints: Array) -> Array:
        """Takes ranges of force, and returns each joint's limit; infinite where there is none."""
        model, motors = self.model, self.motors
        by_motor = np.abs(of_motors * model.actuator_gear[motors, :1]).max(axis=-1)
        return np.asarray(
            np.minimum(
                np.where(model.actuator_forcelimited[motors], by_motor, np.inf),
                np.where(
                    model.jnt_actfrclimited[self.joints], np.abs(of_joints).max(axis=-1), np.inf
                ),
            )
        )

    def joints_named(self, names: Sequence[str]) -> Array:
        """Returns the ids of joints that have an actuator, whether or not the policy drives it."""
        return np.asarray(self.model.actuator_trnid[_motors(self.model, names, 0), 0])

    def describe(self, term_sizes: list[int]) -> RobotInfo:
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
        """Finds the default pose, and returns data with the joints as they start."""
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
            data.qpos[places] = [each.angle for each in spec.held_joints.values()]
        return data


def _motors(model: Any, joints: Sequence[str], own_actuators: int) -> Array:
    by_name = parts.actuators(model)
    if unknown := [name for name in joints if name not in by_name]:
        raise SetupError(
            f"The robot has no joint {unknown[0]!r:.60}; {suggest(unknown[0], by_name)}"
        )
    motors = np.array(
        [by_name[name][0] for name in joints] or range(own_actuators or model.nu), int
    )
    driven = parts.joints_of(model, motors)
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
