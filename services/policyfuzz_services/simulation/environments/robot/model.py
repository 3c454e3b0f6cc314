"""Compiles a robot's scene, with servos on the policy's joints, and finds its parts."""

import copy
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.scenes import CONTROL_RATE_GUESSED
from policyfuzz_services.domain.robot import RobotInfo, RobotSpec
from policyfuzz_services.simulation.environments.robot.servos import Servos, per_joint
from policyfuzz_services.simulation.physics import mujoco_parts as parts

_PLANE = mujoco.mjtGeom.mjGEOM_PLANE.value
_USUAL_STEP_SECONDS = 0.02


class RobotModel:
    """Arrays over joints are in the policy's order."""

    def __init__(self, compiled: Any, spec: RobotSpec, added_actuators: int) -> None:
        self.model = model = copy.copy(compiled)
        self.notices: list[Notice] = []
        model.opt.timestep = spec.timestep or model.opt.timestep
        # A batch cannot hold a sleeping state, and a robot that is driven never has one.
        model.opt.enableflags &= ~mujoco.mjtEnableBit.mjENBL_SLEEP.value
        # Otherwise a simulation that blows up would start again, and pass.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
        self.decimation = spec.decimation or max(1, round(_USUAL_STEP_SECONDS / model.opt.timestep))
        self.step_seconds = round(self.decimation * model.opt.timestep, 12)
        if not spec.decimation:
            self.notices.append(CONTROL_RATE_GUESSED(rate=1 / self.step_seconds))
        if not model.nu == model.nactuator == model.nout:
            raise SetupError("The scene has actuators with several inputs, which is not supported.")
        self.motors = _motors(model, spec.joints, model.nu - added_actuators)
        self.joints = model.actuator_trnid[self.motors, 0]
        self.names = [model.joint(j).name or f"joint {j}" for j in self.joints]
        self.positions, self.velocities = (
            model.jnt_qposadr[self.joints],
            model.jnt_dofadr[self.joints],
        )
        self._held = _motors(model, list(spec.held_joints), 0) if spec.held_joints else None
        if self._held is not None and np.isin(self._held, self.motors).any():
            raise SetupError("robot.held_joints names a joint that the policy drives.")
        self.base = int(model.body_rootid[model.jnt_bodyid[self.joints[0]]])
        free = model.body_jntadr[self.base]
        if free < 0 or model.jnt_type[free] != mujoco.mjtJoint.mjJNT_FREE.value:
            raise SetupError(
                f"The robot's base {model.body(self.base).name!r} has no free joint, so it cannot "
                "walk or fall; add <freejoint/> to it."
            )
        self.base_position, self.base_velocity = model.jnt_qposadr[free], model.jnt_dofadr[free]
        self._find_start(spec)
        servos = Servos(model, self.notices)
        self.wheels = servos.drive(self.motors, spec)
        """Marks the joints whose targets are speeds."""
        if self._held is not None:
            servos.hold(self._held, list(spec.held_joints.values()))
        others = np.setdiff1d(np.arange(model.nu - added_actuators), self.motors)
        if self._held is not None:
            others = np.setdiff1d(others, self._held)
        held = [
            *servos.hold_others(others, spec.other_joints),
            *(() if self._held is None else self._held),
        ]
        self.start_ctrl[held] = self.start_qpos[model.jnt_qposadr[model.actuator_trnid[held, 0]]]
        self.torque_limits = self.limits_from(
            model.actuator_forcerange[self.motors], model.jnt_actfrcrange[self.joints]
        )
        self.actuators = parts.actuators(model)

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
            is_flat=are_planes(model, _own_ground(model)),
        )

    def _find_start(self, spec: RobotSpec) -> None:
        model, start, count = self.model, spec.start, len(self.joints)
        data = mujoco.MjData(model)
        if start.keyframe is not None:
            keys = [model.key(index).name for index in range(model.nkey)]
            if start.keyframe not in keys:
                advice = suggest(start.keyframe, keys) if keys else "give start.height instead."
                raise SetupError(f"The scene has no keyframe {start.keyframe!r:.60}; {advice}")
            mujoco.mj_resetDataKeyframe(model, data, keys.index(start.keyframe))
        elif not spec.default_pose:
            raise SetupError("Give robot.default_pose, or a keyframe that holds it as robot.start.")
        self.default_pose = data.qpos[self.positions]
        if spec.default_pose:
            self.default_pose = per_joint(spec.default_pose, count, "default_pose")
        if start.keyframe is None:
            data.qpos[self.positions] = self.default_pose
        if spec.held_joints:
            places = model.jnt_qposadr[self.joints_named(list(spec.held_joints))]
            data.qpos[places] = [each.angle for each in spec.held_joints.values()]
        mujoco.mj_kinematics(model, data)
        bottoms, height = _bottoms(model, data, self.base), self.base_position + 2
        self.floor = _floor_height(model, data)
        legs = float(data.qpos[height] - bottoms.min())
        if start.height or start.keyframe is None:
            data.qpos[height] = start.height or self.floor + legs
        self.standing_height = min(legs, float(data.qpos[height]) - self.floor)
        self.fallen_height = self.standing_height / 2
        self.start_qpos, self.start_qvel, self.start_ctrl = (
            np.array(each) for each in (data.qpos, data.qvel, data.ctrl)
        )


def _motors(model: Any, joints: Sequence[str], own_actuators: int) -> Array:
    by_name = parts.actuators(model)
    for name in (name for name in joints if name not in by_name):
        raise SetupError(f"The robot has no joint {name!r:.60}; {suggest(name, by_name)}")
    motors = np.array(
        [by_name[name][0] for name in joints] or range(own_actuators or model.nu), int
    )
    driven = parts.joints_of(model, motors)
    if not len(motors) or len(driven) < len(motors) or (model.jnt_type[driven] < 2).any():
        raise SetupError(
            "Each action should drive one hinge or slide joint; list those under robot.joints."
        )
    for joint in (j for j, count in enumerate(np.bincount(driven)) if count > 1):
        raise SetupError(
            f"The joint {model.joint(joint).name!r} would be driven twice; list each joint, or one "
            "of its actuators, once under robot.joints."
        )
    return motors


def can_collide(model: Any) -> Array:
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return np.asarray(paired | ((model.geom_contype | model.geom_conaffinity) > 0))


def is_ground(model: Any) -> Array:
    """Marks the geoms that collide and that no joint moves."""
    return np.asarray(can_collide(model) & (model.body_treeid[model.geom_bodyid] < 0))


def are_planes(model: Any, geoms: Array) -> bool:
    return bool((model.geom_type[geoms] == _PLANE).all())


def _bottoms(model: Any, data: Any, base: int) -> Array:
    """Returns the height of the lowest point of each of the robot's geoms that collide."""
    geoms = np.flatnonzero(can_collide(model) & (model.body_rootid[model.geom_bodyid] == base))
    if not len(geoms):
        raise SetupError("No geom of the robot collides with anything.")
    bottoms = []
    for geom in geoms:
        up, size, kind = data.geom_xmat[geom, 6:], model.geom_size[geom], model.geom_type[geom]
        if kind == mujoco.mjtGeom.mjGEOM_MESH.value:
            mesh = model.mesh(model.geom_dataid[geom])
            reach = -(model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]] @ up).min()
        elif kind == mujoco.mjtGeom.mjGEOM_BOX.value:
            reach = np.abs(up) @ size
        elif kind == mujoco.mjtGeom.mjGEOM_ELLIPSOID.value:
            reach = np.linalg.norm(up * size)
        elif kind == mujoco.mjtGeom.mjGEOM_CYLINDER.value:
            reach = size[0] * np.hypot(*up[:2]) + size[1] * abs(up[2])
        else:
            reach = size[0] + size[1] * abs(up[2]) * (kind == mujoco.mjtGeom.mjGEOM_CAPSULE.value)
        bottoms.append(data.geom_xpos[geom, 2] - reach)
    return np.array(bottoms)


def _own_ground(model: Any) -> Array:
    """Leaves out the tiles that a terrain disturbance moves."""
    return np.asarray(is_ground(model) & (model.body_mocapid[model.geom_bodyid] < 0))


def _floor_height(model: Any, data: Any) -> float:
    ground = _own_ground(model)
    if not ground.any():
        raise SetupError(
            "The scene has no ground; name the file that includes the robot and adds a floor, "
            "often scene.xml."
        )
    planes = ground & (model.geom_type == _PLANE)
    return float(data.geom_xpos[planes, 2].max()) if planes.any() else 0.0
