"""What the robots of a batch sense, and the rotations by which it is computed.

No bit of one row's result depends on the other rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel

_CONJUGATE = np.array([1.0, -1.0, -1.0, -1.0])


def quaternion_product(first: Array, second: Array) -> Array:
    """Returns the products of two arrays of quaternions, with w first."""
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
    """Returns the vectors rotated by the unit quaternions."""
    axes = quaternions[..., 1:]
    twice = 2 * np.cross(axes, vectors)
    return np.asarray(vectors + quaternions[..., :1] * twice + np.cross(axes, twice))


def components_along(axes: Array | None, vectors: Array) -> Array:
    """Returns the components of vectors along the rows of `axes`. None stands for x, y and z."""
    return vectors if axes is None else np.asarray((vectors[..., None, :] * axes).sum(axis=-1))


@dataclass(frozen=True)
class ReferenceFrames:
    """One coordinate frame for each episode, into which world coordinates can be converted."""

    origins: Array
    quaternions: Array

    def vectors(self, vectors: Array) -> Array:
        """Converts directions or velocities from the world's frame to these frames."""
        return rotate_vectors(self.quaternions * _CONJUGATE, vectors)

    def points(self, points: Array) -> Array:
        """Converts positions from the world's frame to these frames."""
        return self.vectors(points - self.origins)

    def orientations(self, quaternions: Array) -> Array:
        """Converts orientations, as quaternions, from the world's frame to these frames."""
        return quaternion_product(self.quaternions * _CONJUGATE, quaternions)


@dataclass(kw_only=True)
class RobotState:
    """The state of a batch of robots, from which observations and signals are computed."""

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
        """The base's orientation in MuJoCo's world frame, as a quaternion."""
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
            pose = qpos[:, self.robot.base_position :]
            velocity = qvel[:, self.robot.base_velocity :]
            pose[:, :3], pose[:, 3:7] = self.level.points(pose[:, :3]), self.quaternion
            velocity[:, :3] = self.level.vectors(velocity[:, :3])
        return qpos, qvel

    @cached_property
    def _world_to_base(self) -> Array:
        """The rotation matrices from the world's frame to each base's, as (3, 3, episodes)."""
        w, x, y, z = self._attitude.T
        return np.array(
            [
                [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)],
                [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)],
                [2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)],
            ]
        )

    def _to_base_frame(self, vectors: Array) -> Array:
        """Converts one vector for each episode from the world's frame to the base's."""
        return np.asarray((self._world_to_base * vectors.T).sum(axis=1).T)

    @cached_property
    def gravity(self) -> Array:
        """The direction of gravity in the base's frame."""
        return self._to_base_frame(self.down)

    @cached_property
    def linear_velocity(self) -> Array:
        """The base's linear velocity in its own frame."""
        return self._to_base_frame(self.qvel[:, self.robot.base_velocity :][:, :3])

    @property
    def angular_velocity(self) -> Array:
        """The base's angular velocity in its own frame."""
        return self.qvel[:, self.robot.base_velocity + 3 :][:, :3]

    @cached_property
    def speeds(self) -> Array:
        """The forward, sideways and turning speeds, in the order in which commands are given."""
        axes = self.robot.stance.axes
        linear = components_along(axes, self.linear_velocity)
        return np.column_stack([linear[:, :2], components_along(axes, self.angular_velocity)[:, 2]])

    @cached_property
    def tilt(self) -> Array:
        """The angle between the robot's own up and the vertical, in rad."""
        down = components_along(self.robot.stance.axes, self.gravity)
        return np.asarray(np.arccos(np.clip(-down[:, 2], -1, 1)))

    @property
    def euler_angles(self) -> Array:
        """The base's roll and pitch against gravity, and its yaw."""
        x, y, z = self.gravity.T
        w, i, j, k = self.quaternion.T
        yaw = np.arctan2(2 * (i * j + w * k), 1 - 2 * (j * j + k * k))
        return np.column_stack([np.arctan2(-y, -z), np.arcsin(np.clip(x, -1, 1)), yaw])

    @property
    def joint_angles(self) -> Array:
        """The angles of the policy's joints."""
        return self.qpos[:, self.robot.positions]

    @property
    def joint_positions(self) -> Array:
        """The angles of the policy's joints, relative to the default pose."""
        return np.asarray(self.joint_angles - self.robot.default_pose)

    @property
    def joint_velocities(self) -> Array:
        """The velocities of the policy's joints."""
        return self.qvel[:, self.robot.velocities]
