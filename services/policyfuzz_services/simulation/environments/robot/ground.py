"""The ground of a scene: planes at any tilt, boxes, meshes and height fields."""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.simulation.physics import mujoco_contacts as contacts
from policyfuzz_services.simulation.physics.mujoco_contacts import UP

TILE = "policyfuzz tile"
"""The start of the names of the geoms that terrain disturbances move."""
_OWN_GROUP, _TILE_GROUP = 5, 4
_OWN = (np.arange(mujoco.mjNGROUP) == _OWN_GROUP).astype(np.uint8)
WITH_TILES = np.isin(np.arange(mujoco.mjNGROUP), (_OWN_GROUP, _TILE_GROUP))
"""The groups of geoms for a ray that sees all the ground."""
_LEAST_UPWARD = 0.2
"""A plane with less of an upward normal is a wall."""
_SKY = 1_000.0
_SCAN_STEP, _MOST_SCAN_STEPS, _BISECTIONS = 0.02, 2_000, 20


class Ground:
    """The geoms that nothing moves and that the robot collides with.

    It changes the groups and colours of the model's geoms, so that rays see only the ground.
    """

    def __init__(self, model: Any, base: int) -> None:
        self._model, self._data = model, mujoco.MjData(model)
        mujoco.mj_kinematics(model, self._data)
        static, (moving, other) = contacts.is_ground(model), contacts.all_pairs(model)
        if not static.any():
            raise SetupError(
                "The scene has no ground; name the file that includes the robot and adds a floor, "
                "often scene.xml."
            )
        on_ground = static[other] & (model.body_rootid[model.geom_bodyid[moving]] == base)
        if not on_ground.any():
            raise SetupError("No geom of the robot collides with the ground.")
        self.robot_geoms = np.unique(moving[on_ground])
        """The robot's geoms that can touch the ground."""
        self.tiles = np.flatnonzero(
            [model.geom(g).name.startswith(TILE) for g in range(model.ngeom)]
        )
        self.geoms = np.setdiff1d(other[on_ground], self.tiles)
        model.geom_group[:] = 0
        model.geom_group[self.geoms], model.geom_group[self.tiles] = _OWN_GROUP, _TILE_GROUP
        # A ray passes through what is invisible.
        model.geom_rgba[static, 3], model.geom_matid[static] = 1, -1
        is_plane = contacts.is_plane(model)[self.geoms]
        self.is_planes = bool(is_plane.all())
        """Whether `plane_heights` says all, apart from the tiles."""
        self._planes = [
            (int(geom), normal, float(sum(normal * self._data.geom_xpos[geom])))
            for geom in self.geoms[is_plane]
            if (normal := self._data.geom_xmat[geom, 2::3].copy())[2] > _LEAST_UPWARD
        ]

    def plane_heights(self, points: Array) -> Array:
        """Returns how far each point is above the highest plane; infinite if there is none."""
        heights = np.full(len(points), np.inf)
        for _, (x, y, z), offset in self._planes:
            level = (offset - x * points[:, 0] - y * points[:, 1]) / z if x or y else offset
            heights = np.minimum(heights, points[:, 2] - level)
        return heights

    def moved_plane_heights(self, points: Array, positions: Array, rotations: Array) -> Array:
        """Returns `plane_heights` under the `geom_xpos` and `geom_xmat` of each point's episode."""
        heights = np.full(len(points), np.inf)
        for geom, _, _ in self._planes:
            (x, y, z), (a, b, c) = rotations[:, geom, 2::3].T, positions[:, geom].T
            level = (x * a + y * b + z * c - x * points[:, 0] - y * points[:, 1]) / z
            heights = np.minimum(heights, points[:, 2] - level)
        return heights

    def beneath(self, point: Array) -> tuple[float, int] | None:
        """Returns the z and the geom of the surface under a point, or else of one above it."""
        found = [
            ((offset - normal[:2] @ point[:2]) / normal[2], geom)
            for geom, normal, offset in self._planes
        ]
        for origin in (point, np.array([*point[:2], _SKY])):
            hit = np.zeros(1, np.int32)
            distance = mujoco.mj_ray(self._model, self._data, origin, -UP, _OWN, True, -1, hit)
            if distance >= 0 and not contacts.is_plane(self._model)[hit[0]]:
                found.append((origin[2] - distance, int(hit[0])))
            if found:
                level, geom = max(found)
                return float(level), geom
        return None

    def normal(self, geom: int) -> Array:
        """Returns that of the top of a plane or a box. For other geoms it is the vertical."""
        axes = self._data.geom_xmat[geom].reshape(3, 3).T
        if self._model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_BOX.value:
            top = axes[np.abs(axes[:, 2]).argmax()]
            return np.asarray(top * np.sign(top[2]))
        return np.array(axes[2] if contacts.is_plane(self._model)[geom] else UP)

    def resting_height(self, data: Any, coordinate: int, centre: Array) -> float | None:
        """Returns the `qpos[coordinate]` at which the robot just touches the ground, if any.

        `data` has the robot's pose with its kinematics, and `centre` is a point of its trunk.
        """
        model, own = self._model, data.qpos[coordinate]
        if (surface := self.beneath(centre)) is None:
            return None
        candidates = [
            (offset + (own * n[2] - contacts.bottoms(model, data, self.robot_geoms, n).min()))
            / n[2]
            for _, n, offset in self._planes
        ]
        if not contacts.is_plane(model)[surface[1]]:
            lowest = contacts.bottoms(model, data, self.robot_geoms).min()
            candidates.append(surface[0] + own - lowest)
        height = float(max(candidates))
        if self.is_planes:
            return height
        pose = data.qpos.copy()

        def penetrates(z: float) -> bool:
            pose[coordinate] = z
            return self._penetrates(pose)

        is_inside = penetrates(height)
        if not is_inside and penetrates(height - 1e-6):
            return height
        step = _SCAN_STEP if is_inside else -_SCAN_STEP
        for _ in range(_MOST_SCAN_STEPS):
            if penetrates(height + step) != is_inside:
                break
            height += step
        else:
            return None
        low, high = sorted((height, height + step))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if penetrates(middle) else (low, middle)
        return high

    def _penetrates(self, qpos: Array) -> bool:
        model, data = self._model, self._data
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        geoms = data.contact.geom[data.contact.dist < -1e-9]
        of_robot, of_ground = (np.isin(geoms, each) for each in (self.robot_geoms, self.geoms))
        return bool((of_robot.any(axis=1) & of_ground.any(axis=1)).any())
