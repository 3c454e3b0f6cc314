"""Measures heights above the ground for the robots of a batch."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.physics.mujoco_contacts import UP
from policyfuzz_services.robot.physics.backend import MujocoBackend
from policyfuzz_services.robot.scene.ground import ALL_GROUND_GROUPS, SCENE_GROUND_GROUPS, Stance
from policyfuzz_services.robot.state import RobotState


class HeightMeter:
    """Measures how high a point of each robot of a batch is above the ground."""

    def __init__(self, physics: MujocoBackend, stance: Stance, has_terrain: bool) -> None:
        self._physics, self._stance, self._has_terrain = physics, stance, has_terrain
        self._needs_rays = has_terrain or not stance.ground.is_planes
        self._geom_poses: tuple[Array, ...] = ()

    def expect_moved_geoms(self) -> None:
        """Makes later heights follow the ground's planes wherever a disturbance moves them."""
        self._geom_poses = (self._physics.output("geom_xpos"), self._physics.output("geom_xmat"))

    def measure(self, rows: Array, points: Array) -> Array:
        """Returns the height of one point in each episode above the ground beneath it."""
        ground = self._stance.ground
        if self._geom_poses:
            positions, rotations = self._geom_poses
            heights = ground.moved_plane_heights(points, positions[rows], rotations[rows])
        else:
            heights = ground.plane_heights(points)
        if self._needs_rays:
            below = self._physics.cast_rays(rows, points[:, None], -UP, ALL_GROUND_GROUPS)[:, 0]
            heights = np.where(below < 0, heights, np.minimum(heights, below))
            # A robot that has left the ground's edge falls once it is low enough.
            is_off = np.isinf(heights)
            heights[is_off] = points[is_off, 2] - self._stance.origin[2]
        return heights

    def ray_distances(self, state: RobotState, origins: Array, directions: Array) -> Array:
        """Returns the distance along each ray to any ground; infinite if it meets none.

        `origins` has the axes (3, episodes, rays), and `directions` one unit vector for each
        episode. Planes have no edge, as in collisions, and the terrain has all its tiles.
        """
        ground, rows = self._stance.ground, state.rows
        poses = [field[rows] for field in self._geom_poses]
        distances = ground.plane_distances(origins, directions, poses)
        if not ground.is_planes:
            starts, along = np.moveaxis(origins, 0, -1), np.moveaxis(directions, 0, -1)
            hits = self._physics.cast_rays(rows, starts, along, SCENE_GROUND_GROUPS)
            distances = np.where(hits < 0, distances, np.minimum(distances, hits))
        if self._has_terrain:
            to_tiles = state.batch.terrain.ray_distances(rows, origins, directions)
            distances = np.minimum(distances, to_tiles)
        return distances
