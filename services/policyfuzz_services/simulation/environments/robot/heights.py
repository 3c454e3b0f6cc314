"""Measures how high the trunk of each robot of a batch is above the ground."""

import numpy as np
from mujoco.batch import Batch

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot import rotations
from policyfuzz_services.simulation.environments.robot.ground import WITH_TILES
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.physics.mujoco_contacts import UP


class Heights:
    def __init__(self, batch: Batch, robot: RobotModel, has_terrain: bool) -> None:
        self._batch, self._robot = batch, robot
        self._needs_rays = has_terrain or not robot.ground.is_planes
        self._geom_poses: tuple[Array, ...] = ()

    def expect_moved_geoms(self) -> None:
        """From the next step on, heights follow the ground's planes wherever they are."""
        self._geom_poses = (self._batch.geom_xpos, self._batch.geom_xmat)

    def centres(self, qpos: Array) -> Array:
        """Returns the point of each trunk whose height is measured."""
        pose, offset = qpos[:, self._robot.base_position :], self._robot.stance.offset
        if offset is None:
            return pose[:, :3]
        return np.asarray(pose[:, :3] + rotations.rotated(pose[:, 3:7], offset))

    def measure(self, rows: Array, qpos: Array) -> Array:
        ground, points = self._robot.ground, self.centres(qpos)
        if self._geom_poses:
            heights = ground.moved_plane_heights(points, *(each[rows] for each in self._geom_poses))
        else:
            heights = ground.plane_heights(points)
        if self._needs_rays:
            below = self._batch.ray(points[:, None], -UP, WITH_TILES, ids=rows)[0][:, 0]
            heights = np.where(below < 0, heights, np.minimum(heights, below))
            # A robot that has left the ground's edge falls once it is low enough.
            is_off = np.isinf(heights)
            heights[is_off] = points[is_off, 2] - self._robot.stance.origin[2]
        return heights
