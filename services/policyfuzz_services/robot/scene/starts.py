"""Moves the base, free objects and mocap bodies to where each episode has them start."""

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.physics.backend import MujocoBackend
from policyfuzz_services.robot.rotations import euler_quaternions, quaternion_product
from policyfuzz_services.robot.scene.model import RobotModel
from policyfuzz_services.robot.spec import BodyOffset, StartPose
from policyfuzz_services.robot.values import Amount

_FREE = mujoco.mjtJoint.mjJNT_FREE.value


class StartOffsets:
    """The offsets of bodies at the start, as `robot.start.bodies` declares them."""

    def __init__(self, robot: RobotModel, start: StartPose) -> None:
        """Looks up the bodies, and refuses one that nothing can move."""
        self._robot, self._start, model = robot, start, robot.model
        self._bodies = {name: robot.body_named(name, "robot.start.bodies") for name in start.bodies}
        for name, body in self._bodies.items():
            is_free = model.body_jntnum[body] and model.jnt_type[model.body_jntadr[body]] == _FREE
            is_base = body == robot.base.body and robot.base.can_fall
            if not (is_free or is_base or model.body_mocapid[body] >= 0):
                raise SetupError(
                    f"robot.start.bodies cannot move {name!r}, which is neither a base that can "
                    "fall, nor a free object, nor a mocap body."
                )
        self.amounts: dict[str, Amount] = {
            f"start.{name}.{key}": amount
            for name, offset in sorted(start.bodies.items())
            for key, amount in offset
        }

    def apply(self, physics: MujocoBackend, amounts: Arrays) -> None:
        """Moves the bodies from the scene's start by each episode's amounts."""
        robot, model, qpos = self._robot, self._robot.model, physics.state("qpos")
        base_shifts, is_turned = np.zeros((len(qpos), 3)), False
        for name, body in self._bodies.items():
            *place, roll, pitch, yaw = (
                amounts[f"start.{name}.{key}"] for key in BodyOffset.model_fields
            )
            shifts, turns = np.column_stack(place), euler_quaternions(roll, pitch, yaw)
            positions = robot.start.xpos[body] + shifts
            quaternions = quaternion_product(turns, robot.start.xquat[body])
            if body == robot.base.body:
                base_shifts, is_turned = shifts, True
                robot.base.set_pose(qpos, positions, quaternions)
            elif (mocap := model.body_mocapid[body]) >= 0:
                physics.state("mocap_pos")[:, mocap] = positions
                physics.state("mocap_quat")[:, mocap] = quaternions
            else:
                first = model.jnt_qposadr[model.body_jntadr[body]]
                qpos[:, first : first + 7] = np.hstack([positions, quaternions])
        # The model has put the start on the ground only if that is its standing pose.
        if is_turned or robot.start is not robot.standing:
            self._set_heights(qpos, base_shifts[:, 2], is_turned)

    def _set_heights(self, qpos: Array, lifts: Array, is_turned: bool) -> None:
        """Puts each base `lifts` above the stated height, or else above where it rests."""
        robot, base = self._robot, self._robot.base
        if self._start.height is None and self._start.keyframe and not is_turned:
            return
        data = mujoco.MjData(robot.model)
        for pose, lift in zip(qpos, lifts.tolist(), strict=True):
            height = self._start.height
            if height is None:
                data.qpos[:] = pose
                mujoco.mj_kinematics(robot.model, data)
                height = robot.ground.resting_height(data, base, data.xpos[base.body])
            if height is None:
                raise SetupError("There is no ground beneath the robot's start; move one of them.")
            base.set_height(pose, height + lift)
