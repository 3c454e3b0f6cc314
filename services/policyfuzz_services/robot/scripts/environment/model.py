"""A copy of a script's model, on which its robot is measured. Nothing is simulated on it."""

import copy

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scene.ground import Ground, Stance
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.scene.servos import is_wheel, limit_forces
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.spec import RobotSpec, StartPose
from policyfuzz_services.robot.values import per_joint

_NO_BIAS, _AFFINE = mujoco.mjtBias.mjBIAS_NONE.value, mujoco.mjtBias.mjBIAS_AFFINE.value


class ScriptRobot(RobotModel):
    """The robot in a script's model, which starts as the script has it at its first policy step."""

    def __init__(self, trace: Trace, spec: RobotSpec) -> None:
        """Finds the robot's parts, and takes its timing from the trace."""
        if not trace.model.nu:
            raise SetupError(
                "The script's model has no actuators, which tell the robot's joints from the rest "
                "of the scene; add a motor to each joint that the policy drives."
            )
        self._start_fields = {
            name: trace.at_calls[name][0] for name in ("qpos", "qvel", "mocap_pos", "mocap_quat")
        }
        substeps = float(np.diff(trace.substep_of_call).mean())
        super().__init__(trace.model, spec.replace(decimation=max(1, round(substeps))), 0)
        self.step_seconds = round(substeps * self.model.opt.timestep, 12)
        used = trace.before_substeps
        is_pushed = used["qfrc_applied"][:, self.velocities].any()
        self.bypasses_motors = bool(is_pushed and not used["ctrl"][:, self.motors].any())

    def _place(self, spec: RobotSpec) -> None:
        """Sets the start, and stands the robot on the ground in its default pose to measure it."""
        model = self.model
        self.start = mujoco.MjData(model)
        for name, values in self._start_fields.items():
            getattr(self.start, name)[:] = values
        mujoco.mj_kinematics(model, self.start)
        self.standing = (
            mujoco.MjData(model) if spec.task_name == "get_up" else copy.copy(self.start)
        )
        self.default_pose = self.standing.qpos[self.positions]
        if spec.default_pose:
            self.default_pose = per_joint(
                spec.default_pose, self.names, "default_pose", 0, self.joint_names
            )
        if self.base.can_fall:
            self.standing.qpos[self.positions] = self.default_pose
            ground = Ground(model, self.base.root)
            self._stance = Stance(model, self.standing, self.base, ground, StartPose())
            self.notices += self._stance.notices

    def _set_up_servos(self, spec: RobotSpec, own_actuators: int) -> Array:
        """Gathers the torque limits in the motors' force ranges, and returns a mask of the wheels.

        `torque_share` reads them there. A motor that is marked as a servo is weakened through its
        gain and that range, which has the same effect in the script as through its gear.
        """
        model, motors = self.model, self.motors
        plain = np.flatnonzero(model.actuator_biastype == _NO_BIAS)
        if not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL.value:
            limit_forces(model, plain[model.actuator_ctrllimited[plain].astype(bool)])
        model.actuator_biastype[plain], model.actuator_biasprm[plain] = _AFFINE, 0
        if spec.torque_limit:
            stated = per_joint(
                spec.torque_limit, self.names, "torque_limit", np.inf, self.joint_names
            )
            limits = (stated / np.abs(model.actuator_gear[motors, 0]))[:, None]
            is_limited = model.actuator_forcelimited[motors, None]
            ranges = np.where(is_limited, model.actuator_forcerange[motors], [-np.inf, np.inf])
            model.actuator_forcerange[motors] = ranges.clip(-limits, limits)
            model.actuator_forcelimited[motors] |= np.isfinite(stated)
        is_round = np.array([is_wheel(model, joint) for joint in self.joints])
        return np.asarray((self.actions.controls == "speed") | (self.actions.is_plain & is_round))
