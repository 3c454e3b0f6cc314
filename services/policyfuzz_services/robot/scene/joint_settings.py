"""Gives motors to a scene's joints, and the armature, limits, damping and friction of the keys."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.robot.scene.notices import (
    ARMATURE_MISSING,
    TORQUE_LIMIT_MISSING,
    first_few,
)
from policyfuzz_services.robot.scene.spec import SceneSpec
from policyfuzz_services.robot.values import EVERY_NAME, Gains, match_names, per_joint

_ONE_AXIS = (mujoco.mjtJoint.mjJNT_SLIDE, mujoco.mjtJoint.mjJNT_HINGE)
_LIMITED, _UNLIMITED = mujoco.mjtLimited.mjLIMITED_TRUE, mujoco.mjtLimited.mjLIMITED_FALSE
_FEWEST_BASE_JOINTS = 3
_UNSTATED = -1.0


def base_joints(body: Any) -> list[Any]:
    """Returns the joints that carry a child of the world: a free joint, or slides and rotations."""
    joints = list(body.joints)
    is_free = any(joint.type == mujoco.mjtJoint.mjJNT_FREE for joint in joints)
    return joints if is_free or len(joints) >= _FEWEST_BASE_JOINTS else []


def moves(body: Any) -> bool:
    """Whether a joint lies between a body and the world."""
    return body is not None and (bool(body.joints) or moves(body.parent))


def joint_actuators(spec: Any) -> list[Any]:
    """Returns the actuators that drive a joint."""
    return [motor for motor in spec.actuators if motor.trntype == mujoco.mjtTrn.mjTRN_JOINT]


def add_motors(spec: Any, wanted: Sequence[str]) -> list[str]:
    """Adds a motor to joints that have no actuator, and returns their names.

    A joint gets one if a name or a pattern in `wanted` selects it. In a scene with no actuators so
    do all others, except those of a base and those that follow another joint. In any other scene
    they are taken to be passive.
    """
    joints = [joint.name for joint in spec.joints if joint.name and joint.type in _ONE_AXIS]
    passive = {joint.name for body in spec.worldbody.bodies for joint in base_joints(body)}
    passive |= {rule.name1 for rule in spec.equalities if rule.type == mujoco.mjtEq.mjEQ_JOINT}
    selected = set() if spec.actuators else set(joints) - passive
    for pattern in set(wanted) - {EVERY_NAME, *(motor.name for motor in spec.actuators)}:
        # The robot's model refuses a wrong name or pattern later, and names its key.
        with suppress(SetupError):
            selected |= {joints[index] for index in match_names([pattern], joints, "", "")}
    selected -= {motor.target for motor in joint_actuators(spec)}
    bare = [joint for joint in joints if joint in selected]
    for joint in bare:
        spec.add_actuator(target=joint, trntype=mujoco.mjtTrn.mjTRN_JOINT)
    return bare


class JointSettings:
    """Applies the keys that give a number for each joint."""

    def __init__(self, spec: Any, policy_joints: Sequence[str]) -> None:
        """`policy_joints` are the joints or actuators to which a list of numbers refers."""
        self._joints = {j.name: j for j in spec.joints if j.name and j.type in _ONE_AXIS}
        self._motors: dict[str, list[Any]] = {}
        joint_of: dict[str, str] = {}
        for motor in joint_actuators(spec):
            if motor.target in self._joints:
                self._motors.setdefault(motor.target, []).append(motor)
                joint_of[motor.name] = motor.target
        self._order = [n if n in self._joints else joint_of.get(n, n) for n in policy_joints]

    def apply(self, keys: SceneSpec, bare: Sequence[str]) -> list[Notice]:
        """Sets the stated numbers, and returns notices about what the `bare` joints still lack."""
        armatures = self._by_joint(keys.armature, "armature")
        for name, armature in armatures.items():
            self._joints[name].armature = armature
            for motor in self._motors.get(name, ()):
                motor.armature = 0
        for name, damping in self._by_joint(keys.joint_damping, "joint_damping").items():
            self._joints[name].damping = [damping, 0, 0]
            for motor in self._motors.get(name, ()):
                motor.damping = [0, 0, 0]
        for name, friction in self._by_joint(keys.joint_friction, "joint_friction").items():
            self._joints[name].frictionloss = friction
        limits = self._by_joint(keys.torque_limit, "torque_limit")
        for name, limit in limits.items():
            self._limit_torque(name, limit)

        notices = []
        if light := [n for n in bare if n not in armatures and not self._joints[n].armature]:
            notices.append(ARMATURE_MISSING(joints=first_few(light)))
        if strong := [n for n in bare if n not in limits and not self._has_limit(n)]:
            notices.append(TORQUE_LIMIT_MISSING(joints=first_few(strong)))
        return notices

    def _by_joint(self, values: Gains, key: str) -> dict[str, float]:
        """Returns the numbers of `robot.key` by joint. One number, or `.*`, skips passive ones."""
        if not values:
            return {}
        if isinstance(values, list) and len(values) > 1:
            values = dict(zip(self._order, per_joint(values, self._order, key), strict=True))
        elif isinstance(values, list):
            values = {EVERY_NAME: values[0]}
        names, for_all = list(self._joints), values.get(EVERY_NAME, _UNSTATED)
        defaults = np.array([for_all if name in self._motors else _UNSTATED for name in names])
        others = {pattern: value for pattern, value in values.items() if pattern != EVERY_NAME}
        numbers = per_joint(others, names, key, defaults).tolist()
        return {name: n for name, n in zip(names, numbers, strict=True) if n != _UNSTATED}

    def _limit_torque(self, name: str, limit: float) -> None:
        """Replaces every limit on a joint's torque, wherever the scene keeps it."""
        joint, motors = self._joints[name], self._motors.get(name, [])
        joint.actfrclimited, joint.actfrcrange = _UNLIMITED, [0, 0]
        for motor in motors:
            if not (gear := abs(motor.gear[0])):
                continue
            motor.forcelimited, motor.forcerange = _LIMITED, [-limit / gear, limit / gear]
            if motor.biastype == mujoco.mjtBias.mjBIAS_NONE and (gain := abs(motor.gainprm[0])):
                motor.ctrllimited, motor.ctrlrange = _LIMITED, motor.forcerange / gain
        if len(motors) > 1:
            joint.actfrclimited, joint.actfrcrange = _LIMITED, [-limit, limit]

    def _has_limit(self, name: str) -> bool:
        """Whether a joint limits its torque, or the scene's default limits its added motor."""
        joint, motor = self._joints[name], self._motors[name][0]
        limits = [(joint.actfrclimited, joint.actfrcrange), (motor.forcelimited, motor.forcerange)]
        if motor.biastype == mujoco.mjtBias.mjBIAS_NONE:
            limits.append((motor.ctrllimited, motor.ctrlrange))
        return any(limited != _UNLIMITED and bounds.any() for limited, bounds in limits)
