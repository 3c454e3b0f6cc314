"""What the robots of a batch sense, from which observations and signals are worked out.

Rotations of many rows at once. No bit of a row's result depends on the other rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel

_CONJUGATE = np.array([1.0, -1.0, -1.0, -1.0])


def quaternion_product(first: Array, second: Array) -> Array:
    """Multiplies quaternions, with w first."""
    (a, b, c, d), (w, x, y, z) = first.T, second.T
    return np.array(
        [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    ).T


def rotate_vectors(quaternions: Array, vectors: Array) -> Array:
    axes = quaternions[..., 1:]
    twice = 2 * np.cross(axes, vectors)
    return np.asarray(vectors + quaternions[..., :1] * twice + np.cross(axes, twice))


def components_along(axes: Array | None, vectors: Array) -> Array:
    """Returns the components of vectors along the rows of `axes`. None stands for x, y and z."""
    return vectors if axes is None else np.asarray((vectors[..., None, :] * axes).sum(axis=-1))


@dataclass(frozen=True)
class ReferenceFrames:
    """One frame for each row. Its methods express in it what is given in the world's frame."""

    origins: Array
    quaternions: Array

    def vectors(self, vectors: Array) -> Array:
        return rotate_vectors(self.quaternions * _CONJUGATE, vectors)

    def points(self, points: Array) -> Array:
        return self.vectors(points - self.origins)

    def orientations(self, quaternions: Array) -> Array:
        return quaternion_product(self.quaternions * _CONJUGATE, quaternions)


@dataclass(kw_only=True)
class RobotState:
    """One row for each episode. No bit of a row depends on the others."""

    robot: RobotModel
    time: Array
    qpos: Array
    qvel: Array
    sensordata: Array
    down: Array
    """The direction of gravity in the world."""
    height: Array
    """The height of the trunk above the ground beneath it."""
    level: ReferenceFrames | None
    """Under a slope, the frame in which gravity is vertical."""
    command: Array
    last_action: Array

    @property
    def _attitude(self) -> Array:
        return self.qpos[:, self.robot.base_position + 3 :][:, :4]

    @property
    def quaternion(self) -> Array:
        """The base's orientation, as an IMU gives it."""
        return self.level.orientations(self._attitude) if self.level else self._attitude

    @property
    def base_height(self) -> Array:
        """The height of the base's origin, which may lie far from the trunk."""
        if (offset := self.robot.stance.offset) is None:
            return self.height
        return np.asarray(self.height - rotate_vectors(self._attitude, offset)[:, 2])

    def level_coordinates(self) -> tuple[Array, Array]:
        """Returns copies of qpos and qvel, with the base's as they would be on a real slope."""
        qpos, qvel = self.qpos.copy(), self.qvel.copy()
        if self.level:
            pose, velocity = (
                qpos[:, self.robot.base_position :],
                qvel[:, self.robot.base_velocity :],
            )
            pose[:, :3], pose[:, 3:7] = self.level.points(pose[:, :3]), self.quaternion
            velocity[:, :3] = self.level.vectors(velocity[:, :3])
        return qpos, qvel

    @cached_property
    def _to_base(self) -> Array:
        w, x, y, z = self._attitude.T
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
        axes = self.robot.stance.axes
        linear = components_along(axes, self.linear_velocity)
        return np.column_stack([linear[:, :2], components_along(axes, self.angular_velocity)[:, 2]])

    @cached_property
    def tilt(self) -> Array:
        down = components_along(self.robot.stance.axes, self.gravity)
        return np.asarray(np.arccos(np.clip(-down[:, 2], -1, 1)))

    @property
    def euler_angles(self) -> Array:
        """Roll and pitch against gravity, and yaw."""
        x, y, z = self.gravity.T
        w, i, j, k = self.quaternion.T
        yaw = np.arctan2(2 * (i * j + w * k), 1 - 2 * (j * j + k * k))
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
