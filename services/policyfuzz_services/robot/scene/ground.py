"""The ground of a scene, and how a robot stands on it at the start.

The ground may be planes at any tilt, boxes, meshes and height fields. A robot's root link may lie
at its feet, weigh next to nothing, or have any axis upward.
"""

import math
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.physics import mujoco_contacts as contacts
from policyfuzz_services.physics.mujoco_model import trunk_body
from policyfuzz_services.robot import notices
from policyfuzz_services.robot.scene.base import Base
from policyfuzz_services.robot.spec import StartPose
from policyfuzz_services.robot.terms.endings import FALLEN_TILT

TILE_PREFIX = "policyfuzz tile"
"""The start of the names of the geoms that terrain disturbances move."""
_SCENE_GROUP, _TILE_GROUP = 5, 4
SCENE_GROUND_GROUPS = (np.arange(mujoco.mjNGROUP) == _SCENE_GROUP).astype(np.uint8)
"""The groups of geoms for a ray that sees the ground without the tiles."""
ALL_GROUND_GROUPS = np.isin(np.arange(mujoco.mjNGROUP), (_SCENE_GROUP, _TILE_GROUP))
"""The groups of geoms for a ray that sees all the ground."""
MIN_UPWARD = 0.2
"""A plane whose normal has a smaller vertical component is a wall."""
_SKY = 1_000.0
_SCAN_STEP, _MAX_SCAN_STEPS, _BISECTIONS = 0.02, 2_000, 20
_MAX_LEAN = math.radians(30)
"""An axis of the base that is so near to the vertical is the robot's own up."""
# As shares of the height of the trunk above the feet:
_NEAR_TRUNK, _SUNK, _BURIED = 0.35, 0.25, 0.5


class Ground:
    """The geoms that nothing moves and that the robot collides with.

    Making one changes the groups and colours of the model's geoms, so that rays see only the
    ground.
    """

    def __init__(self, model: Any, base: int) -> None:
        """Finds the ground's geoms, and refuses a scene in which the robot touches none."""
        self.model, self._data = model, mujoco.MjData(model)
        mujoco.mj_kinematics(model, self._data)
        static, (moving, other) = contacts.is_ground(model), contacts.all_pairs(model)
        if not static.any():
            raise SetupError("The scene has no ground; set robot.floor to true.")
        on_ground = static[other] & (model.body_rootid[model.geom_bodyid[moving]] == base)
        if not on_ground.any():
            raise SetupError("No geom of the robot collides with the ground.")
        self.robot_geoms = np.unique(moving[on_ground])
        """The robot's geoms that can touch the ground."""
        names = [model.geom(geom).name for geom in range(model.ngeom)]
        self.tiles = np.flatnonzero([name.startswith(TILE_PREFIX) for name in names])
        self.geoms = np.setdiff1d(other[on_ground], self.tiles)
        model.geom_group[:] = 0
        model.geom_group[self.geoms], model.geom_group[self.tiles] = _SCENE_GROUP, _TILE_GROUP
        # A ray passes through what is invisible.
        model.geom_rgba[static, 3], model.geom_matid[static] = 1, -1
        planar = contacts.is_plane(model)[self.geoms]
        self.is_planes = bool(planar.all())
        """Whether `plane_heights` says all, apart from the tiles."""
        self._planes = [
            (int(geom), normal, float(sum(normal * self._data.geom_xpos[geom])))
            for geom in self.geoms[planar]
            if (normal := self._data.geom_xmat[geom, 2::3].copy())[2] > MIN_UPWARD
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

    def plane_distances(self, origins: Array, directions: Array, poses: Sequence[Array]) -> Array:
        """Returns the distance along each ray to a plane; infinite if it meets none.

        The rays' axes are (3, episodes, rays). If a disturbance may have moved the planes, `poses`
        has each episode's `geom_xpos` and `geom_xmat`.
        """
        distances = np.full(origins.shape[1:], np.inf)
        positions, rotations = poses or (self._data.geom_xpos[None], self._data.geom_xmat[None])
        for geom, _, _ in self._planes:
            point, normal = positions[:, geom].T[..., None], rotations[:, geom, 2::3].T[..., None]
            heights, descents = sum((origins - point) * normal), -sum(directions * normal)
            hits = heights / np.maximum(descents, 1e-12)
            distances = np.where(
                (hits >= 0) & (descents > 0), np.minimum(distances, hits), distances
            )
        return distances

    def beneath(self, point: Array) -> tuple[float, int] | None:
        """Returns the height and geom of the surface under a point, or else above it, or None."""
        surfaces = [
            ((offset - normal[:2] @ point[:2]) / normal[2], geom)
            for geom, normal, offset in self._planes
        ]
        for origin in (point, np.array([*point[:2], _SKY])):
            hit = np.zeros(1, np.int32)
            distance = mujoco.mj_ray(
                self.model, self._data, origin, -contacts.UP, SCENE_GROUND_GROUPS, True, -1, hit
            )
            if distance >= 0 and not contacts.is_plane(self.model)[hit[0]]:
                surfaces.append((origin[2] - distance, int(hit[0])))
            if surfaces:
                level, geom = max(surfaces)
                return float(level), geom
        return None

    def normal(self, geom: int) -> Array:
        """Returns the upward normal of a plane or a box's top, and the vertical for others."""
        axes = self._data.geom_xmat[geom].reshape(3, 3).T
        if self.model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_BOX.value:
            top = axes[np.abs(axes[:, 2]).argmax()]
            return np.asarray(top * np.sign(top[2]))
        return np.array(axes[2] if contacts.is_plane(self.model)[geom] else contacts.UP)

    def resting_height(self, data: Any, base: Base, centre: Array) -> float | None:
        """Returns the base's height at which the robot just touches the ground, if any.

        `data` has the robot's pose with its kinematics, and `centre` is a point of its trunk.
        """
        model, base_height = self.model, base.height(data.qpos)
        if (surface := self.beneath(centre)) is None:
            return None
        candidates = []
        for _, normal, offset in self._planes:
            lowest = contacts.geom_bottoms(model, data, self.robot_geoms, normal).min()
            candidates.append((offset + (base_height * normal[2] - lowest)) / normal[2])
        if not contacts.is_plane(model)[surface[1]]:
            lowest = contacts.geom_bottoms(model, data, self.robot_geoms).min()
            candidates.append(surface[0] + base_height - lowest)
        height = float(max(candidates))
        if self.is_planes:
            return height
        pose = data.qpos.copy()

        def penetrates_at(z: float) -> bool:
            """Whether the robot reaches into the ground with its base at the height `z`."""
            base.set_height(pose, z)
            return self._penetrates(pose)

        is_inside = penetrates_at(height)
        if not is_inside and penetrates_at(height - 1e-6):
            return height
        step = _SCAN_STEP if is_inside else -_SCAN_STEP
        for _ in range(_MAX_SCAN_STEPS):
            if penetrates_at(height + step) != is_inside:
                break
            height += step
        else:
            return None
        low, high = sorted((height, height + step))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if penetrates_at(middle) else (low, middle)
        return high

    def _penetrates(self, qpos: Array) -> bool:
        """Whether the robot in this pose reaches into the ground."""
        model, data = self.model, self._data
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        geoms = data.contact.geom[data.contact.dist < -1e-9]
        of_robot, of_ground = np.isin(geoms, self.robot_geoms), np.isin(geoms, self.geoms)
        return bool((of_robot.any(axis=1) & of_ground.any(axis=1)).any())


class Stance:
    """How the robot stands at the start: its height, its heading, its own axes and its floor.

    Making one moves the base in `data` up or down.
    """

    def __init__(self, model: Any, data: Any, base: Base, ground: Ground, start: StartPose) -> None:
        """Places the robot on the ground, and measures its height, heading and axes there."""
        self._model, self._data, self._base, self.ground = model, data, base, ground
        self.notices: list[Notice] = []
        self._set_base_height(base.height(data.qpos) if start.height is None else start.height)
        rotation = data.xmat[base.body].reshape(3, 3).copy()
        trunk = data.xipos[trunk_body(model, base.body)]
        arm, feet = trunk - data.xpos[base.body], self._lowest_point()
        is_near = np.linalg.norm(arm) < _NEAR_TRUNK * (trunk[2] - feet)
        self.offset: Array | None = None if is_near else rotation.T @ arm
        """The trunk's centre in the base's frame. None if the base's origin can stand for it."""
        leg_length = float(self._trunk_centre()[2] - feet)
        if leg_length <= 0:
            raise SetupError("The robot's trunk is below all its geoms that can touch the ground.")
        self._place_on_ground(start, leg_length)
        surface = ground.beneath(centre := self._trunk_centre())
        if surface is None:
            raise SetupError("There is no ground beneath the robot's start; move one of them.")
        level, self.floor = surface
        """The geom that the robot starts on."""
        self.origin = np.array([*centre[:2], level])
        """The point of the ground beneath the start."""
        self.height = min(leg_length, float(centre[2]) - level)
        normal = ground.normal(self.floor)
        self.axes = self._body_axes(rotation, normal)
        """The rows are forward, left and up in the base's frame. None if those are x, y and z."""
        ahead = rotation[:, 0] if self.axes is None else rotation @ self.axes[0]
        self.heading = math.atan2(ahead[1], ahead[0])
        self.ground_axes = _right_handed_axes(ahead - ahead[2] * contacts.UP, normal)
        """The rows are ahead of the robot, to its left and up, along the ground at the start."""

    def _place_on_ground(self, start: StartPose, leg_length: float) -> None:
        """Moves the base onto the ground if no height is stated, or out of raised ground."""
        data, ground = self._data, self.ground
        stated, lowest = self._base.height(data.qpos), self._lowest_point()
        resting = ground.resting_height(data, self._base, self._trunk_centre())
        if start.height is None and start.keyframe is None:
            if resting is None:
                raise SetupError(
                    "There is no ground that the robot can be put on; give robot.start.height."
                )
            self._set_base_height(resting)
            return
        if resting is None or not (
            surface := ground.beneath(self._trunk_centre() + (resting - stated) * contacts.UP)
        ):
            return
        # Both, since a wall beside the robot raises the one, and a bump beneath it the other.
        depth, level = min(resting - stated, surface[0] - lowest), surface[0]
        if depth > _SUNK * leg_length and level > 0 and depth - level < _SUNK * leg_length:
            self.notices.append(notices.START_RAISED(stated=stated, level=level))
            self._set_base_height(max(stated + level, resting))
        elif depth > _BURIED * leg_length:
            raise SetupError(
                f"The robot would start {depth:.2g} m inside the ground; give {resting:.3g} as "
                "robot.start.height."
            )

    def _body_axes(self, rotation: Array, normal: Array) -> Array | None:
        """Returns forward, left and up in the base's frame as rows; None if they are x, y, z."""
        up = _upward_axis(self._base.rotation_in_file, normal)
        if (rotation @ up)[2] < math.cos(FALLEN_TILT):
            self.notices.append(
                notices.UPRIGHT_GUESSED(base=self._model.body(self._base.body).name)
            )
            up = _upward_axis(rotation, normal)
        if (up == contacts.UP).all():
            return None
        axes = _right_handed_axes(rotation[0], up)
        forward, _, up = axes.round(2) + 0.0
        self.notices.append(notices.ROTATED_BASE(up=up, forward=forward))
        return axes

    def _trunk_centre(self) -> Array:
        """Returns the position of the trunk in the world."""
        body = self._base.body
        origin, rotation = self._data.xpos[body], self._data.xmat[body].reshape(3, 3)
        return np.array(origin if self.offset is None else origin + rotation @ self.offset)

    def _lowest_point(self) -> float:
        """Returns the height of the lowest point with which the robot can touch the ground."""
        return float(contacts.geom_bottoms(self._model, self._data, self.ground.robot_geoms).min())

    def _set_base_height(self, height: float) -> None:
        """Moves the base to this height, and recomputes the positions of all bodies."""
        self._base.set_height(self._data.qpos, height)
        mujoco.mj_kinematics(self._model, self._data)


def _upward_axis(rotation: Array, normal: Array) -> Array:
    """Returns up in the base's frame: one of its axes if that is near, or else the vertical."""
    for up in (rotation.T @ normal, rotation[2]):
        axis = np.abs(up).argmax()
        if abs(up[axis]) > math.cos(_MAX_LEAN):
            return np.asarray(np.eye(3)[axis] * np.sign(up[axis]))
    return np.array(rotation[2])


def _right_handed_axes(ahead: Array, up: Array) -> Array:
    """Returns a right-handed frame as rows, with the first as near to `ahead` as it can be."""
    left = np.cross(up, ahead)
    left /= np.linalg.norm(left)
    return np.array([np.cross(left, up), left, up])
