"""What the robots of a batch sense, from which observations and signals are worked out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel


@dataclass(kw_only=True)
class State:
    """One row for each episode. No bit of a row depends on the others."""

    robot: RobotModel
    time: Array
    qpos: Array
    qvel: Array
    sensordata: Array
    down: Array
    """The direction of gravity in the world."""
    height: Array
    """Of the base, above the ground beneath it."""
    command: Array
    last_action: Array

    @property
    def quaternion(self) -> Array:
        return self.qpos[:, self.robot.base_position + 3 :][:, :4]

    @cached_property
    def _to_base(self) -> Array:
        w, x, y, z = self.quaternion.T
        return np.array(
            [
                [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)],
                [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)],
                [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)],
            ]
        )

    def _in_base(self, vectors: Array) -> Array:
        return np.asarray((self._to_base * vectors.T).sum(axis=1).T)

    @cached_property
    def gravity(self) -> Array:
        return self._in_base(self.down)

    @cached_property
    def linear_velocity(self) -> Array:
        return self._in_base(self.qvel[:, self.robot.base_velocity :][:, :3])

    @property
    def angular_velocity(self) -> Array:
        return self.qvel[:, self.robot.base_velocity + 3 :][:, :3]

    @cached_property
    def speeds(self) -> Array:
        """Forward, sideways and turning, as commands are given."""
        return np.column_stack([self.linear_velocity[:, :2], self.angular_velocity[:, 2]])

    @cached_property
    def tilt(self) -> Array:
        return np.asarray(np.arccos(np.clip(-self.gravity[:, 2], -1, 1)))

    @property
    def euler_angles(self) -> Array:
        """Roll and pitch against gravity, and yaw."""
        x, y, z = self.gravity.T
        yaw = np.arctan2(self._to_base[0, 1], self._to_base[0, 0])
        return np.column_stack([np.arctan2(-y, -z), np.arcsin(np.clip(x, -1, 1)), yaw])

    @property
    def joint_angles(self) -> Array:
        return self.qpos[:, self.robot.positions]

    @property
    def joint_positions(self) -> Array:
        return np.asarray(self.joint_angles - self.robot.default_pose)

    @property
    def joint_velocities(self) -> Array:
        return self.qvel[:, self.robot.velocities]
