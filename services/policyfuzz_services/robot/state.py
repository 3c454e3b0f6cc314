"""The state of a batch of robots at one moment, from which every term computes its values.

No bit of one row's result depends on the other rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.robot.rotations import (
    ReferenceFrames,
    components_along,
    quaternion_product,
    rotate_vectors,
    rotation_matrices,
)
from policyfuzz_services.robot.spec import SPEED_COMMANDS

if TYPE_CHECKING:
    from policyfuzz_services.robot.batch import RobotBatch
    from policyfuzz_services.robot.scene.model import RobotModel

_DOWN = np.array([0.0, 0.0, -1.0])


@dataclass(frozen=True)
class Pose:
    """The position and the orientation of one body or site in each episode."""

    position: Array
    quaternion: Array


@dataclass(frozen=True)
class Velocity:
    """The linear and the angular velocity of one body or site in each episode."""

    linear: Array
    angular: Array


@dataclass(kw_only=True)
class RobotState:
    """The running episodes of a batch, each as one row of every array.

    Most values are computed when they are first read, which must be before the next step.
    """

    batch: "RobotBatch"
    robot: "RobotModel"
    rows: Array
    """The episodes' rows in the batch."""
    steps: Array
    time: Array
    qpos: Array
    qvel: Array
    read_output: Callable[[str], Array]
    """Returns a field of MuJoCo's data that follows from `qpos` and `qvel`, such as `xpos`."""
    last_substep: Arrays
    """The fields that need forces, such as `qfrc_actuator`, from the last physics step."""
    values: Arrays = field(default_factory=dict)
    """What has been computed from this state by name, so that it is computed once."""
    read_stale: Callable[[], "RobotState"] | None = None
    """Returns the state before the last physics step; None if there was no such step."""

    @property
    def stale(self) -> "RobotState":
        """The state one physics step ago, which MuJoCo's sensors show after `mj_step`."""
        return self._before_last_substep or self

    @property
    def true(self) -> "RobotState":
        """The state without the errors of any sensor, which is this one unless it is sensed."""
        return self

    def output(self, name: str) -> Array:
        """Returns a field of MuJoCo's data, such as `xpos`, in MuJoCo's own world frame."""
        if (key := f"mujoco {name}") not in self.values:
            self.values[key] = self.read_output(name)
        return self.values[key]

    def model_field(self, name: str) -> Array:
        """Returns a field of the model in each episode, or as one row if no episode changes it."""
        varied = self.batch.physics.varied_field(name)
        shared = attrgetter(name)(self.robot.model)
        return np.asarray(shared[None] if varied is None else varied[self.rows])

    @cached_property
    def sensordata(self) -> Array:
        """All sensors' values. Forces and accelerations are one physics step old."""
        forces, current = self.last_substep["sensordata"], self.output("sensordata")
        sensors = np.where(self.robot.sensor_needs_forces, forces, current)
        frames = self.batch.level_frames
        return frames.level_sensors(self.rows, sensors) if frames else sensors

    def sensor(self, name: str) -> Array:
        """Returns the values of the scene's sensor with this name."""
        return self.sensordata[:, self.robot.sensor_columns(name)]

    def commands(self, names: Sequence[str] = SPEED_COMMANDS) -> Array:
        """Returns the named commands as columns; by default the three speeds."""
        return self.batch.commands.read(self.rows, names)

    @cached_property
    def command(self) -> Array:
        """The commanded forward, sideways and turning speeds."""
        return self.commands()

    @property
    def last_action(self) -> Array:
        """The policy's previous action, after its clip and before any scale."""
        return np.asarray(self.batch.last_actions[self.rows])

    @property
    def joint_targets(self) -> Array:
        """The newest targets of the policy's joints, which a delay may still hold back."""
        return self.batch.targets.newest(self.rows, self.steps)

    @cached_property
    def target_changes(self) -> Array:
        """How far each target moved in the last step; 0 in the first, which leaves the start."""
        previous = self.batch.targets.newest(self.rows, self.steps - 1)
        return np.asarray((self.joint_targets - previous) * (self.steps > 1)[:, None])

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

    @cached_property
    def joint_torques(self) -> Array:
        """The torques of the motors on the policy's joints, in the last physics step."""
        return self.last_substep["qfrc_actuator"][:, self.robot.velocities]

    @cached_property
    def level(self) -> ReferenceFrames | None:
        """Under a slope, the frame in which gravity is vertical; the robot senses all in it."""
        frames = self.batch.level_frames
        return frames.poses(self.rows) if frames else None

    def body_pose(self, body: int, offset: Pose | None = None) -> Pose:
        """Returns the pose in the world of a body, or of a frame at `offset` within it."""
        position, quaternion = self.output("xpos")[:, body], self.output("xquat")[:, body]
        if offset:
            position = position + rotate_vectors(quaternion, offset.position)
            quaternion = quaternion_product(quaternion, offset.quaternion)
        if self.level:
            return Pose(self.level.points(position), self.level.orientations(quaternion))
        return Pose(position, quaternion)

    def body_velocity(self, body: int, offset: Pose | None = None) -> Velocity:
        """Returns the velocity in the world of a body's origin, or of a point within the body."""
        velocity = self._unlevelled_velocity(body, offset)
        if self.level:
            return Velocity(*map(self.level.vectors, (velocity.linear, velocity.angular)))
        return velocity

    @cached_property
    def base_pose(self) -> Pose:
        """The base's pose in MuJoCo's world frame, which under a slope is the ground's."""
        base = self.robot.base
        if base.free_position is None:
            return Pose(self.output("xpos")[:, base.body], self.output("xquat")[:, base.body])
        pose = self.qpos[:, base.free_position :]
        return Pose(pose[:, :3], pose[:, 3:7])

    @cached_property
    def base_world_velocity(self) -> Array:
        """The base's linear velocity in MuJoCo's world frame."""
        if (first := self.robot.base.free_velocity) is None:
            return self._unlevelled_velocity(self.robot.base.body).linear
        return self.qvel[:, first : first + 3]

    @cached_property
    def angular_velocity(self) -> Array:
        """The base's angular velocity in its own frame."""
        if (first := self.robot.base.free_velocity) is None:
            return self._to_base_frame(self._unlevelled_velocity(self.robot.base.body).angular)
        return self.qvel[:, first + 3 : first + 6]

    @cached_property
    def linear_velocity(self) -> Array:
        """The base's linear velocity in its own frame."""
        return self._to_base_frame(self.base_world_velocity)

    @property
    def quaternion(self) -> Array:
        """The base's orientation, as an IMU gives it."""
        attitude = self.base_pose.quaternion
        return self.level.orientations(attitude) if self.level else attitude

    @cached_property
    def gravity(self) -> Array:
        """The direction of gravity in the base's frame."""
        pull = self.model_field("opt.gravity")
        strength = np.sqrt((pull * pull).sum(axis=1, keepdims=True))
        down = np.where(strength > 0, pull / np.maximum(strength, 1e-300), _DOWN)
        return self._to_base_frame(down)

    @cached_property
    def speeds(self) -> Array:
        """The forward, sideways and turning speeds, in the order in which commands are given."""
        axes = self.robot.axes
        linear = components_along(axes, self.linear_velocity)
        return np.column_stack([linear[:, :2], components_along(axes, self.angular_velocity)[:, 2]])

    @cached_property
    def tilt(self) -> Array:
        """The angle between the robot's own up and the vertical, in rad."""
        down = components_along(self.robot.axes, self.gravity)
        return np.asarray(np.arccos(np.clip(-down[:, 2], -1, 1)))

    @cached_property
    def trunk_position(self) -> Array:
        """The point of the trunk whose height is measured, in MuJoCo's world frame."""
        pose, offset = self.base_pose, self.robot.stance.offset
        if offset is None:
            return pose.position
        return np.asarray(pose.position + rotate_vectors(pose.quaternion, offset))

    @cached_property
    def height(self) -> Array:
        """The height of the trunk above the ground beneath it."""
        return self.batch.heights.measure(self.rows, self.trunk_position)

    @property
    def base_height(self) -> Array:
        """The height of the base's origin, which may lie far from the trunk."""
        if (offset := self.robot.stance.offset) is None:
            return self.height
        return np.asarray(self.height - rotate_vectors(self.base_pose.quaternion, offset)[:, 2])

    def level_coordinates(self) -> tuple[Array, Array]:
        """Returns copies of qpos and qvel, with a free base's as they would be on a real slope."""
        qpos, qvel, base = self.qpos.copy(), self.qvel.copy(), self.robot.base
        if self.level and base.free_position is not None:
            pose, velocity = qpos[:, base.free_position :], qvel[:, base.free_velocity :]
            pose[:, :3], pose[:, 3:7] = self.level.points(pose[:, :3]), self.quaternion
            velocity[:, :3] = self.level.vectors(velocity[:, :3])
        return qpos, qvel

    @cached_property
    def _before_last_substep(self) -> "RobotState | None":
        """The result of `read_stale`, which is computed once."""
        return self.read_stale() if self.read_stale else None

    @cached_property
    def _world_to_base(self) -> Array:
        """The rotation matrices from the world's frame to each base's, as (3, 3, episodes)."""
        return rotation_matrices(self.base_pose.quaternion).T

    def _to_base_frame(self, vectors: Array) -> Array:
        """Converts one vector for each episode from the world's frame to the base's."""
        return np.asarray((self._world_to_base * vectors.T).sum(axis=1).T)

    def _unlevelled_velocity(self, body: int, offset: Pose | None = None) -> Velocity:
        """Returns the velocity of a point of a body in MuJoCo's world frame."""
        point, motion = self.output("xpos")[:, body], self.output("cvel")[:, body]
        if offset:
            point = point + rotate_vectors(self.output("xquat")[:, body], offset.position)
        # MuJoCo gives a body's motion at the centre of mass of its whole tree.
        arm = point - self.output("subtree_com")[:, self.robot.model.body_rootid[body]]
        return Velocity(motion[:, 3:] + np.cross(motion[:, :3], arm), motion[:, :3])
