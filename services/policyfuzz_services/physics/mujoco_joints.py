"""Changes the gains of a MuJoCo model's servos, and the armature and friction of their joints.

A field of several episodes has them as its last axis, as in `MujocoPhysics`.
"""

from typing import TYPE_CHECKING, Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Amount, Only, joint_amounts
from policyfuzz_services.physics.mujoco_contacts import FieldReader

if TYPE_CHECKING:
    from policyfuzz_services.physics.mujoco_physics import MujocoPhysics

_AFFINE, _NO_BIAS = mujoco.mjtBias.mjBIAS_AFFINE.value, mujoco.mjtBias.mjBIAS_NONE.value
_ONE_AXIS = (mujoco.mjtJoint.mjJNT_SLIDE.value, mujoco.mjtJoint.mjJNT_HINGE.value)


class DrivenJoints:
    """The hinges and slides that a disturbance selects, each with the actuator that drives it."""

    def __init__(self, physics: "MujocoPhysics", only: Only) -> None:
        """Finds the selected actuators' joints, and refuses a selection that has none."""
        self.physics, self.layout = physics, physics.layout
        layout, motors = self.layout, physics.motors(only)
        on_joint = motors[layout.actuator_trntype[motors] == mujoco.mjtTrn.mjTRN_JOINT.value]
        self.motors = on_joint[
            np.isin(layout.jnt_type[layout.actuator_trnid[on_joint, 0]], _ONE_AXIS)
        ]
        if not len(self.motors) or (only and len(self.motors) < len(motors)):
            raise SetupError("It acts only on hinges and slides that an actuator drives directly.")
        self.joints = layout.actuator_trnid[self.motors, 0]
        """The joint of each actuator."""
        self.dofs = layout.jnt_dofadr[self.joints]

    def amounts(self, amount: Amount) -> Array:
        """Returns the amount for each actuator, which is that of its joint."""
        return joint_amounts(amount, self.joints)

    def refuse(self, is_wrong: Array, problem: str) -> None:
        """Raises `SetupError` for the first marked joint, whose name `problem` follows."""
        if (wrong := np.nonzero(is_wrong)[0]).size:
            joint = self.joints[wrong[0]]
            name = self.layout.joint(joint).name or f"joint {joint}"
            raise SetupError(f"The joint {name!r} {problem}")

    def torque_limits(self) -> Array:
        """Returns each joint's present torque limit, and refuses a joint that has none."""
        limits = torque_limits(self.physics.read, self.layout, self.motors)
        self.refuse(
            np.isinf(limits), "has no torque limit; give it one, or exclude it with `only`."
        )
        return limits

    def gains(self) -> tuple[float, float]:
        """Returns the largest stiffness and the largest damping of the servos."""
        is_servo = self.layout.actuator_biastype[self.motors] == _AFFINE
        kp, kd = np.abs(self.physics.read("actuator_biasprm")[self.motors[is_servo], 1:3]).T
        passive = self.physics.read("dof_damping")[self.dofs[self._is_damped_by_joint()]]
        return float(kp.max(initial=0)), float(max(kd.max(initial=0), passive.max(initial=0)))

    def scale_gains(self, kp: Amount, kd: Amount) -> None:
        """Scales the servos' stiffness and damping. Their torque limits stay as they are."""
        physics, motors, kp, kd = self.physics, self.motors, self.amounts(kp), self.amounts(kd)
        is_servo = self.layout.actuator_biastype[motors] == _AFFINE
        takes_angle = is_servo & (self.layout.actuator_biasprm[motors, 1] != 0)
        takes_speed = is_servo & physics.is_speed_servo[motors]
        physics.multiply("actuator_gainprm", (motors[takes_angle], 0), kp[takes_angle])
        physics.multiply("actuator_gainprm", (motors[takes_speed], 0), kd[takes_speed])
        physics.multiply("actuator_biasprm", (motors[is_servo], 1), kp[is_servo])
        physics.multiply("actuator_biasprm", (motors[is_servo], 2), kd[is_servo])
        if (is_passive := self._is_damped_by_joint()).any():
            physics.multiply("dof_damping", self.dofs[is_passive], kd[is_passive])

    def armature(self) -> float:
        """Returns the largest armature of the joints or their rotors."""
        return max(float(self.physics.read(name)[ids].max()) for name, ids in self._armatures())

    def change_armature(self, scale: Amount, add: Amount) -> None:
        """Scales the armature of the joints and their rotors, and adds to that of the joints."""
        for name, ids in self._armatures():
            self.physics.multiply(name, ids, self.amounts(scale))
        self.physics.change("dof_armature", self.dofs, lambda old: old + self.amounts(add))
        self.physics.refresh_constants()

    def friction(self) -> float:
        """Returns the largest dry friction of the joints."""
        return float(self.physics.read("dof_frictionloss")[self.dofs].max())

    def change_friction(self, scale: Amount, add: Amount, share: Amount | None) -> None:
        """Scales the joints' dry friction, and adds a torque and a share of their limits."""
        if self.layout.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_FRICTIONLOSS.value:
            raise SetupError("The model disables the flag frictionloss, so it would do nothing.")
        scales, added = self.amounts(scale), self.amounts(add)
        if share is not None:
            added = added + self.amounts(share) * self.torque_limits()
        self.physics.change("dof_frictionloss", self.dofs, lambda old: old * scales + added)

    def _is_damped_by_joint(self) -> Array:
        """Marks the scene's position servos that leave their damping to the joint.

        MuJoCo Playground models the PD law so, since Euler integrates that damping implicitly.
        """
        kp, kd = self.layout.actuator_biasprm[self.motors, 1:3].T
        is_servo = self.layout.actuator_biastype[self.motors] == _AFFINE
        return np.asarray(is_servo & (kp != 0) & (kd == 0) & (not self.physics.has_stated_gains))

    def _armatures(self) -> list[tuple[str, Array]]:
        """Returns the fields that hold the joints' armature, with the joints' rows in each."""
        # Older releases of MuJoCo have no rotors.
        has_rotors = np.any(getattr(self.layout, "actuator_armature", 0))
        rotors = [("actuator_armature", self.motors)] if has_rotors else []
        return [("dof_armature", self.dofs), *rotors]


def torque_limits(read: FieldReader, layout: Any, motors: Array) -> Array:
    """Returns the largest torque that each of these actuators can put on its joint, or infinity."""

    def bound(flag: str, ranges: str, ids: Array) -> Array:
        """Returns the larger end of each range that is in force."""
        return np.where(read(flag)[ids], np.abs(read(ranges)[ids]).max(axis=1), np.inf)

    forces = bound("actuator_forcelimited", "actuator_forcerange", motors)
    is_clamped = not layout.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL.value
    is_plain = layout.actuator_biastype[motors] == _NO_BIAS
    # A gain or a gear of 0 times no limit is no number, which fmin passes over.
    with np.errstate(invalid="ignore"):
        if is_clamped and is_plain.any():
            controls = bound("actuator_ctrllimited", "actuator_ctrlrange", motors[is_plain])
            gains = np.abs(read("actuator_gainprm")[motors[is_plain], 0])
            forces[is_plain] = np.fmin(forces[is_plain], controls * gains)
        torques = forces * np.abs(read("actuator_gear")[motors, 0])
    joints = layout.actuator_trnid[motors, 0]
    return np.asarray(np.fmin(torques, bound("jnt_actfrclimited", "jnt_actfrcrange", joints)))
