"""A robot's compiled scene, with servos on the policy's joints and a start on the ground."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.robot.notices import CONTROL_RATE_GUESSED
from policyfuzz_services.robot.scene.base import Base
from policyfuzz_services.robot.scene.ground import Ground, Stance
from policyfuzz_services.robot.scene.servos import LARGEST_TARGET, Servos
from policyfuzz_services.robot.spec import RobotSpec, StartPose
from policyfuzz_services.robot.terms.targets import ActionLayout, joint_order
from policyfuzz_services.robot.values import match_names, per_joint

_DEFAULT_STEP_SECONDS = 0.02
_LEAST_SPARSE_DOFS = 30
_FREE, _SLIDE = mujoco.mjtJoint.mjJNT_FREE.value, mujoco.mjtJoint.mjJNT_SLIDE.value


class RobotModel:
    """A robot's MuJoCo model, set up for its policy, with joints in the policy's order."""

    bypasses_motors = False
    """Whether the joints are driven by applied forces, as some scripts do, and not by actuators."""

    def __init__(self, compiled: Any, spec: RobotSpec, added_actuators: int) -> None:
        """Copies the model, sets its timing and its servos, and finds the robot's parts."""
        self.model = model = copy.copy(compiled)
        model.opt.timestep = spec.timestep or model.opt.timestep
        # A batch cannot hold a sleeping state, and a robot that is driven never has one.
        model.opt.enableflags &= ~mujoco.mjtEnableBit.mjENBL_SLEEP.value
        # Otherwise a simulation that blows up would start again, and pass.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
        _choose_fast_solver_paths(model, spec)
        usual_decimation = max(1, round(_DEFAULT_STEP_SECONDS / model.opt.timestep))
        self.decimation = spec.decimation or usual_decimation
        self.step_seconds = round(self.decimation * model.opt.timestep, 12)
        self.notices = [] if spec.decimation else [CONTROL_RATE_GUESSED(rate=1 / self.step_seconds)]
        if not model.nu == model.nactuator == model.nout:
            raise SetupError("The scene has actuators with several inputs, which is not supported.")
        self.joint_names = [model.joint(j).name or f"joint {j}" for j in range(model.njnt)]
        """The names of all the scene's joints."""
        own_actuators = model.nu - added_actuators
        actuated = mujoco_model.driven_joints(model, np.arange(model.nu))
        order = joint_order(spec, [self.joint_names[joint] for joint in actuated])
        self.motors = _find_motors(model, order, own_actuators)
        self.joints = model.actuator_trnid[self.motors, 0]
        self.names = [self.joint_names[joint] for joint in self.joints]
        """The names of the policy's joints."""
        self.positions = model.jnt_qposadr[self.joints]
        self.velocities = model.jnt_dofadr[self.joints]
        self.actions = ActionLayout(spec, self.names, self.joint_names)
        self._selections: dict[tuple[str, ...], Array] = {}
        self.base = Base(model, self.joints)
        self.trunk = mujoco_model.trunk_body(model, self.base.body)
        self.object = self._find_object(spec)
        """The id of the body that is manipulated, if there is one."""
        self._stance: Stance | None = None
        self._place(spec)
        self.has_stated_gains = bool(spec.kp)
        self.wheels = self._set_up_servos(spec, own_actuators)
        """Marks the joints whose targets are speeds."""
        self.has_angle_target = ~self.wheels & (self.actions.controls == "angle")
        self.torque_limits = self.joint_torque_limits(
            model.actuator_forcerange[self.motors], model.jnt_actfrcrange[self.joints]
        )
        self.actuators = mujoco_model.actuator_ids_by_name(model)
        needs_forces = model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC.value
        self.sensor_needs_forces = np.repeat(needs_forces, model.sensor_dim)

    @property
    def stance(self) -> Stance:
        """How the robot stands. A robot that cannot fall has none, and raises `SetupError`."""
        if self._stance is None:
            raise SetupError(
                f"The robot's base {self.model.body(self.base.body).name!r} has no free joint, so "
                "it does not stand on the ground, and cannot walk or fall; set robot.base to free. "
                "For a hand or an arm set robot.task to manipulation, and use no ground or height."
            )
        return self._stance

    @property
    def ground(self) -> Ground:
        """The ground that the robot stands on."""
        return self.stance.ground

    @property
    def axes(self) -> Array | None:
        """Forward, left and up in the base's frame, as rows; None if they are x, y and z."""
        return self._stance.axes if self._stance else None

    @cached_property
    def target_ranges(self) -> Array:
        """The lowest and the highest angle of each joint's servo, or else of the joint, as rows."""
        model, unbounded = self.model, [-np.inf, np.inf]
        of_servos = model.actuator_ctrlrange[self.motors]
        is_bounded = model.actuator_ctrllimited[self.motors] & (of_servos[:, 1] < LARGEST_TARGET)
        is_limited = model.jnt_limited[self.joints, None]
        of_joints = np.where(is_limited, model.jnt_range[self.joints], unbounded)
        return np.where(is_bounded[:, None], of_servos, of_joints).T

    @cached_property
    def rest_qpos(self) -> Array:
        """The start's `qpos`, with the policy's joints in their default pose."""
        qpos: Array = self.start.qpos.copy()
        qpos[self.positions] = self.default_pose
        return qpos

    def joint_torque_limits(self, of_motors: Array, of_joints: Array) -> Array:
        """Returns each joint's torque limit, given the motors' and the joints' force ranges."""
        model, motors = self.model, self.motors
        by_motor = np.abs(of_motors * model.actuator_gear[motors, :1]).max(axis=-1)
        by_joint = np.abs(of_joints).max(axis=-1)
        by_motor = np.where(model.actuator_forcelimited[motors], by_motor, np.inf)
        by_joint = np.where(model.jnt_actfrclimited[self.joints], by_joint, np.inf)
        return np.asarray(np.minimum(by_motor, by_joint))

    def joints_named(
        self, patterns: Sequence[str] = (), purpose: str = "its observation or its motion"
    ) -> Array:
        """Returns the ids of hinges and slides by name or pattern; by default the policy's."""
        if not patterns:
            return np.asarray(self.joints)
        if (key := tuple(patterns)) not in self._selections:
            model = self.model
            names = [
                n if kind >= _SLIDE else ""
                for n, kind in zip(self.joint_names, model.jnt_type, strict=True)
            ]
            # An actuator's name stands for its joint.
            driven = {
                model.actuator(motor).name: self.joint_names[joint]
                for motor in range(model.nu)
                for joint in mujoco_model.driven_joints(model, np.array([motor]))
            }
            wanted = [name if name in names else driven.get(name, name) for name in patterns]
            matches = match_names(wanted, names, purpose, "joint")
            self._selections[key] = np.array([joint for joint in matches if names[joint]], int)
        return self._selections[key]

    def body_named(self, name: str, key: str) -> int:
        """Returns the id of a body, and refuses an unknown name as a mistake in `key`."""
        if (body := mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_BODY, name)) < 0:
            advice = suggest(name, filter(None, self.body_names))
            raise SetupError(f"The scene has no body {name!r:.60} for {key}; {advice}")
        return int(body)

    def site_named(self, name: str) -> Any:
        """Returns MuJoCo's view of a site of the model, and refuses an unknown name."""
        if mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_SITE, name) < 0:
            names = [n for site in range(self.model.nsite) if (n := self.model.site(site).name)]
            advice = suggest(name, names) if names else "it has none."
            raise SetupError(f"The scene has no site {name!r:.60}; {advice}")
        return self.model.site(name)

    @cached_property
    def body_names(self) -> list[str]:
        """The names of all the scene's bodies."""
        return [self.model.body(body).name for body in range(self.model.nbody)]

    def sensor_columns(self, name: str) -> list[int]:
        """Returns the columns of a named sensor in `sensordata`."""
        if name not in self._sensors:
            advice = suggest(name, self._sensors) if self._sensors else "it has none."
            raise SetupError(f"The scene has no sensor {name!r:.60}; {advice}")
        return self._sensors[name]

    @cached_property
    def _sensors(self) -> dict[str, list[int]]:
        """The columns of each named sensor in `sensordata`."""
        return mujoco_model.sensor_indices_by_name(self.model)

    def joint_depths(self) -> list[int]:
        """Returns how many degrees of freedom lie between each driven joint and the world."""
        depths = []
        for dof in self.velocities:
            depth = 0
            while (dof := self.model.dof_parentid[dof]) >= 0:
                depth += 1
            depths.append(depth)
        return depths

    def trunk_bodies(self) -> list[str]:
        """Returns the names of the base, and of the bodies that carry several driven joints."""
        model = self.model
        carriers = model.body_weldid[model.body_parentid[np.unique(model.jnt_bodyid[self.joints])]]
        bodies = {self.base.body, *np.flatnonzero(np.bincount(carriers) > 1).tolist()}
        return [name for body in sorted(bodies) if body and (name := self.body_names[body])]

    def _find_object(self, spec: RobotSpec) -> int | None:
        """Returns the manipulated body: the stated one, or else the only free object, if any."""
        if spec.object:
            body = self.body_named(spec.object, "robot.object")
            if self.model.body_treeid[body] < 0:
                raise SetupError(
                    f"robot.object is {spec.object!r}, which no joint moves, so it could never be "
                    "dropped; name the body that is held, and not its goal."
                )
            return body
        if spec.task_name != "manipulation":
            return None
        free_bodies = self.model.jnt_bodyid[self.model.jnt_type == _FREE].tolist()
        objects = [body for body in free_bodies if body != self.base.root]
        if len(objects) > 1:
            names = ", ".join(self.body_names[body] for body in objects)
            raise SetupError(
                f"The scene has the free objects {names:.200}; name one as robot.object."
            )
        return objects[0] if objects else None

    def _place(self, spec: RobotSpec) -> None:
        """Sets the default pose, and MuJoCo's data at the start and for the standing robot."""
        start = spec.start
        self.start = self.standing = self._keyframe_data(start.keyframe)
        if start.keyframe is None and not spec.default_pose:
            raise SetupError("Give robot.default_pose, or a keyframe that holds it as robot.start.")
        self.default_pose = self.start.qpos[self.positions]
        if spec.default_pose:
            self.default_pose = per_joint(
                spec.default_pose, self.names, "default_pose", 0, self.joint_names
            )
        if start.keyframe is None:
            self.start.qpos[self.positions] = self.default_pose
        if start.pose:
            angles = self.start.qpos[self.positions]
            self.start.qpos[self.positions] = per_joint(
                start.pose, self.names, "start.pose", angles
            )
        if spec.held_joints:
            held = self.model.actuator_trnid[_find_motors(self.model, list(spec.held_joints), 0), 0]
            angles = [hold.angle for hold in spec.held_joints.values()]
            self.start.qpos[self.model.jnt_qposadr[held]] = angles
        mujoco.mj_kinematics(self.model, self.start)
        if not self.base.can_fall:
            if start.height is not None:
                raise SetupError("The robot's base cannot move up, so it takes no start.height.")
            return
        if spec.task_name == "get_up":
            # The robot starts on the ground, so its height and its up are those of another pose.
            self.standing, start = self._keyframe_data(None), StartPose()
            if spec.default_pose:
                self.standing.qpos[self.positions] = self.default_pose
        ground = Ground(self.model, self.base.root)
        self._stance = Stance(self.model, self.standing, self.base, ground, start)
        self.notices += self._stance.notices

    def _keyframe_data(self, keyframe: str | None) -> Any:
        """Returns MuJoCo's data in a named keyframe, or for None in the scene's own pose."""
        model, data = self.model, mujoco.MjData(self.model)
        if keyframe is not None:
            keys = [model.key(index).name for index in range(model.nkey)]
            if keyframe not in keys:
                advice = suggest(keyframe, keys) if keys else "give start.height instead."
                raise SetupError(f"The scene has no keyframe {keyframe!r:.60}; {advice}")
            mujoco.mj_resetDataKeyframe(model, data, keys.index(keyframe))
        return data

    def _set_up_servos(self, spec: RobotSpec, own_actuators: int) -> Array:
        """Makes servos of all actuators, and returns a mask of the policy's wheels."""
        model, names = self.model, list(spec.held_joints)
        held = _find_motors(model, names, 0) if names else self.motors[:0]
        if np.isin(held, self.motors).any():
            raise SetupError("robot.held_joints names a joint that the policy drives.")
        servos = Servos(model, self.notices)
        wheels = servos.drive(self.motors, spec, self.actions)
        servos.hold(held, list(spec.held_joints.values()))
        others = np.setdiff1d(np.arange(own_actuators), [*self.motors, *held])
        held = np.concatenate([held, servos.hold_others(others, spec.other_joints)])
        self.start.ctrl[held] = self.start.qpos[model.jnt_qposadr[model.actuator_trnid[held, 0]]]
        return wheels


def _choose_fast_solver_paths(model: Any, spec: RobotSpec) -> None:
    """Has MuJoCo solve the same equations in the way that is fastest for this model."""
    if model.opt.solver != mujoco.mjtSolver.mjSOL_NEWTON.value:
        return
    # One tree is always one island, and the search for islands takes 2% of a step.
    if model.ntree == 1:
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_ISLAND.value
    # This saves 15% on a whole humanoid. It changes the rounding, so locomotion goes without, or
    # the failures in stored campaigns would not recur.
    is_open = model.opt.jacobian == mujoco.mjtJacobian.mjJAC_AUTO.value
    if is_open and model.nv >= _LEAST_SPARSE_DOFS and spec.task_name != "locomotion":
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_SPARSE.value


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
