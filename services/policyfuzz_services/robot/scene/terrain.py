"""Rough ground, steps and slopes under the robots of a batch.

A batch cannot give each episode a height field of its own, but it can move mocap bodies. So rough
ground and steps are a grid of tiles, of which only those around the robot exist.

A slope tilts gravity and leaves the ground where it is, so MuJoCo's world frame tilts with the
ground. A mocap body stays level, and stands for the world in all that the robot senses.
"""

import copy
import math
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.physics.mujoco_contacts import geom_bottoms
from policyfuzz_services.physics.mujoco_model import base_body
from policyfuzz_services.robot.notices import TERRAIN_BURIED
from policyfuzz_services.robot.physics.backend import MujocoBackend
from policyfuzz_services.robot.rotations import (
    ReferenceFrames,
    components_along,
    quaternion_product,
    rotate_vectors,
)
from policyfuzz_services.robot.scene.ground import MIN_UPWARD, TILE_PREFIX, Ground, Stance
from policyfuzz_services.robot.scene.tile_grid import (
    cell_window,
    cells_between,
    crossing_times,
    grid_shape,
    robot_reach,
)

TILE_SIZE = np.array([0.2, 0.2, 2.0])
"""Half the length, the width and the height of a tile."""
_TILE_WIDTH, _SHORTEST_STEP = 2 * TILE_SIZE[1], 0.25
_GRID_SHAPE = "policyfuzz tile grid"
TILE_COLOUR = (0.55, 0.5, 0.42, 1)
_FLAT_RADIUS = 0.65
_PARKED_HEIGHT = -10.0
_SHARED_FIELDS = ("condim", "friction", "solref", "solimp", "margin", "gap", "adhesion")
CONTACT_FIELDS = (*_SHARED_FIELDS, "contype", "conaffinity", "priority", "solmix")
"""The geom fields that a tile takes from the floor. Some are not in every release of MuJoCo."""
_PAIR_FIELDS = (*_SHARED_FIELDS, "solreffriction")
_SURVEY_RADIUS, _BURIED_DEPTH, _MAX_BURIED_SHARE = 3.0, 0.01, 0.1
_LEVEL_BODY = "policyfuzz level"
_BODY, _BODY_FRAME = mujoco.mjtObj.mjOBJ_BODY.value, mujoco.mjtObj.mjOBJ_XBODY.value
_SITE = mujoco.mjtObj.mjOBJ_SITE.value


def add_tiles(spec: Any, model: Any, geoms: dict[int, Any]) -> None:
    """Adds the terrain's tiles as a scene's last mocap bodies, which collide as the floor does."""
    base = base_body(model)
    ground = Ground(copy.copy(model), model.body_rootid[base])
    beneath = ground.beneath(model.body_pos[base] + model.body_ipos[base])
    floor = geoms[beneath[1] if beneath else int(ground.geoms[0])]
    pairs = [pair for pair in spec.pairs if floor.name in (pair.geomname1, pair.geomname2)]
    shape = grid_shape(robot_reach(model, base, ground.robot_geoms), (_SHORTEST_STEP, _TILE_WIDTH))
    spec.add_numeric(name=_GRID_SHAPE, data=shape, size=len(shape))
    for tile in range(math.prod(shape)):
        body = spec.worldbody.add_body(mocap=True, pos=[tile, 0, _PARKED_HEIGHT])
        geom = body.add_geom(
            name=f"{TILE_PREFIX} {tile}",
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=TILE_SIZE,
            rgba=TILE_COLOUR,
            group=5,
            **_existing_attributes(floor, CONTACT_FIELDS),
        )
        for pair in pairs:
            other = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
            settings = _existing_attributes(pair, _PAIR_FIELDS)
            spec.add_pair(geomname1=other, geomname2=geom.name, **settings)


def buried_tile_notices(ground: Ground, stance: Stance) -> list[Notice]:
    """Returns a notice if much of the scene's own ground is above the level of the tiles."""
    grid = np.linspace(-_SURVEY_RADIUS, _SURVEY_RADIUS, 13)
    places = stance.origin + np.array([(x, y, 0) for x in grid for y in grid]) @ stance.ground_axes
    surfaces = [ground.beneath(place + np.array([0, 0, _SURVEY_RADIUS])) for place in places]
    levels = np.array([surface[0] if surface else -np.inf for surface in surfaces])
    share = np.mean(levels > places[:, 2] + _BURIED_DEPTH)
    return [TERRAIN_BURIED(share=share, reach=_SURVEY_RADIUS)] if share > _MAX_BURIED_SHARE else []


class Terrain:
    """The rough ground and the stairs of each episode of a batch, on top of the scene's ground.

    The grid lies along the ground at the start, and its x is the way in which the robot faces.
    """

    def __init__(self, count: int, stance: Stance) -> None:
        """Starts `count` episodes on flat ground, in axes aligned with the robot's start."""
        self._ground, self._origin, axes = stance.ground, stance.origin, stance.ground_axes
        self.normal, self.rotation, self.quaternion = axes[2], axes.T.ravel(), np.empty(4)
        mujoco.mju_mat2Quat(self.quaternion, self.rotation)
        is_turned = (axes != np.eye(3)).any()
        self._to_grid: Array | None = axes if is_turned else None
        self._to_world: Array | None = axes.T if is_turned else None
        self._shape = stance.ground.model.numeric(_GRID_SHAPE).data.astype(int).tolist()
        self.tile_count = len(stance.ground.tiles)
        """The number of tiles, which are the scene's last mocap bodies."""
        self.roughness, self.seeds = np.zeros(count), np.zeros(count, np.uint64)
        self.has_flat_start = np.ones(count, bool)
        """Marks the episodes whose rough ground is flat around the start."""
        self.rise, self.count = np.zeros(count), np.zeros(count)
        self.edge, self.depth = np.full(count, TILE_SIZE[0]), np.full(count, 2 * TILE_SIZE[0])

    def tiles(self, rows: Array, places: Array, side: int = 0) -> Array:
        """Returns the centres of the tiles around `places`, as (rows, tiles, 3).

        They cover all that the robot can reach, and at least `side` cells each way.
        """
        edge, depth = self.edge[rows, None], self.depth[rows, None]
        places = components_along(self._to_grid, places - self._origin)
        length, width = (max(side, cells) for cells in self._shape)
        ahead = cell_window((places[:, :1] - edge) / depth, length)[:, :, None]
        across = cell_window(places[:, 1:2] / _TILE_WIDTH + 0.5, width)[:, None, :]
        x, y, heights = self._tile_tops(rows, ahead, across)
        z = np.where(heights > 0, heights - TILE_SIZE[2], _PARKED_HEIGHT)
        centres = np.stack(np.broadcast_arrays(x, y, z), axis=-1).reshape(len(rows), -1, 3)
        return np.asarray(components_along(self._to_world, centres) + self._origin)

    def ray_distances(self, rows: Array, origins: Array, directions: Array) -> Array:
        """Returns the distance along each ray to a tile, laid or not; infinite if it meets none.

        `origins` has the axes (3, episodes, rays), and `directions` (3, episodes, 1).
        """
        origins = origins - self._origin[:, None, None]
        if self._to_grid is not None:
            origins, directions = (
                np.array([sum(vectors * axis[:, None, None]) for axis in self._to_grid])
                for vectors in (origins, directions)
            )
        # From here on, x and y count cells, so that neighbours share their edges without rounding.
        edge, depth, rise = (values[rows, None] for values in (self.edge, self.depth, self.rise))
        x, y, z = (origins[0] - edge) / depth, origins[1] / _TILE_WIDTH + 0.5, origins[2]
        dx, dy, dz = directions[0] / depth, directions[1] / _TILE_WIDTH, directions[2]
        # A tile that is longer than its step reaches under the next higher one.
        overlap = 2 * TILE_SIZE[0] / depth - 1
        behind, beyond = overlap * (rise < 0), overlap * (rise >= 0)
        # The search ends at the ground, and a ray that runs nearly along it is not followed.
        descent = np.where(-dz > MIN_UPWARD, -dz, np.inf)
        tallest = self.roughness[rows, None] + np.abs(rise) * self.count[rows, None]
        near, far = (z - tallest) / descent, z / descent
        first_x, last_x = cells_between(x + near * dx, x + far * dx, beyond, behind)
        first_y, last_y = cells_between(y + near * dy, y + far * dy, 0, 0)
        least_x, least_y = first_x.min(1, keepdims=True), first_y.min(1, keepdims=True)
        ahead = least_x + np.arange((last_x - least_x).max() + 1)
        across = least_y + np.arange((last_y - least_y).max() + 1)
        tops = self._tile_tops(rows, ahead[:, :, None], across[:, None, :])[2]
        episodes = np.arange(len(rows))[:, None]
        distances = np.full(z.shape, np.inf)
        for shift_x in range((last_x - first_x).max() + 1):
            i = np.minimum(first_x + shift_x, last_x)
            enters_x, leaves_x = crossing_times(i - behind - x, i + 1 + beyond - x, dx)
            for shift_y in range((last_y - first_y).max() + 1):
                j = np.minimum(first_y + shift_y, last_y)
                enters_y, leaves_y = crossing_times(j - y, j + 1 - y, dy)
                top = tops[episodes, i - least_x, j - least_y]
                enters_z, leaves_z = crossing_times(top - 2 * TILE_SIZE[2] - z, top - z, dz)
                enters = np.maximum(np.maximum(enters_x, enters_y), enters_z)
                leaves = np.minimum(np.minimum(leaves_x, leaves_y), leaves_z)
                # As in MuJoCo, a ray that starts inside a box meets its far side.
                hits = np.where(enters >= 0, enters, leaves)
                is_hit = (top > 0) & (enters < leaves) & (hits >= 0)
                distances = np.where(is_hit, np.minimum(distances, hits), distances)
        return distances

    def top(self, centre: Array) -> float:
        """Returns the height of a tile's top above the ground at the start."""
        return float((centre - self._origin) @ self.normal + TILE_SIZE[2])

    def start_heights(self) -> Array:
        """Returns the height at which each robot starts: on a platform if its steps lead down."""
        return np.asarray(np.maximum(-self.rise, 0) * self.count)

    def clearing_lifts(self, qpos: Array, mocap_pos: Array) -> Array:
        """Returns how far to raise each robot, so that no part of it starts inside a laid tile."""
        model, tiles, normal = self._ground.model, self._ground.tiles, self.normal
        data, lifts = mujoco.MjData(model), np.zeros(len(qpos))
        data.mocap_quat[-self.tile_count :] = self.quaternion
        for row, start in enumerate(self.start_heights()):
            data.qpos[:], data.mocap_pos[:] = qpos[row], mocap_pos[row]
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
            # The tiles are the last geoms.
            for geom, tile in np.sort(data.contact.geom[data.contact.dist < 0]):
                if tile in tiles and geom in self._ground.robot_geoms:
                    bottom = geom_bottoms(model, data, np.array([geom]), normal)[0]
                    # A start that is sunk into level ground is as the user stated it.
                    level = max(bottom - self._origin @ normal, start)
                    lifts[row] = max(lifts[row], self.top(data.geom_xpos[tile]) - level)
        return np.where(lifts > 1e-9, lifts, 0)

    def _tile_tops(self, rows: Array, ahead: Array, across: Array) -> tuple[Array, Array, Array]:
        """Returns x, y and the height of the tiles in cells of the grid, given with three axes."""
        rise, edge, depth = (v[rows, None, None] for v in (self.rise, self.edge, self.depth))
        # On short steps the tiles overlap, and the lower one goes under the higher.
        x = edge + ahead * depth + np.where(rise < 0, depth - TILE_SIZE[0], TILE_SIZE[0])
        y = across * _TILE_WIDTH
        cells = (ahead.astype(np.int64) * 1_000_003 + across.astype(np.int64)).astype(np.uint64)
        shares = splitmix64(splitmix64(cells) ^ self.seeds[rows, None, None]) / 2.0**64
        is_rough = (np.hypot(x, y) > _FLAT_RADIUS) | ~self.has_flat_start[rows, None, None]
        bumps = self.roughness[rows, None, None] * shares * is_rough
        return x, y, bumps + self._step_heights(rows, ahead)

    def _step_heights(self, rows: Array, ahead: Array) -> Array:
        """Returns the height of the stairs at each index of the grid ahead of the robot."""
        rise, count = self.rise[rows, None, None], self.count[rows, None, None]
        taken = np.clip(ahead + 1, 0, count)
        return np.asarray(np.abs(rise) * np.where(rise < 0, count - taken, taken))


def _sensor_types(*names: str) -> list[int]:
    """Returns MuJoCo's numbers for the sensor types of these names."""
    return [getattr(mujoco.mjtSensor, f"mjSENS_{name}").value for name in names]


_WITH_REFERENCE = _sensor_types(
    *("FRAMEPOS", "FRAMEQUAT", "FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS"),
    *("FRAMELINVEL", "FRAMEANGVEL"),
)
_WORLD_POINTS = _sensor_types("SUBTREECOM", "GEOMFROMTO")
_WORLD_VECTORS = _sensor_types(
    "FRAMELINACC", "FRAMEANGACC", "SUBTREELINVEL", "SUBTREEANGMOM", "GEOMNORMAL"
)


def add_level_body(spec: Any, model: Any) -> None:
    """Adds the mocap body that stays level on a slope, with a copy of each of the world's sites."""
    body = spec.worldbody.add_body(name=_LEVEL_BODY, mocap=True)
    for site in np.flatnonzero(model.site_bodyid == 0):
        body.add_site(pos=model.site_pos[site], quat=model.site_quat[site], group=5)


def refer_to_level_body(model: Any) -> None:
    """Makes the frame sensors that name the world, or no reference at all, name the mocap body."""
    level = model.body(_LEVEL_BODY).id
    sites, copies = (np.flatnonzero(model.site_bodyid == body).tolist() for body in (0, level))
    copy_of = dict(zip(sites, copies, strict=True))
    ends = ((model.sensor_objtype, model.sensor_objid), (model.sensor_reftype, model.sensor_refid))
    for sensor in np.flatnonzero(np.isin(model.sensor_type, _WITH_REFERENCE)):
        for types, ids in ends:
            if ids[sensor] < 0 or (ids[sensor] == 0 and types[sensor] in (_BODY, _BODY_FRAME)):
                types[sensor], ids[sensor] = _BODY_FRAME, level
            elif types[sensor] == _SITE:
                ids[sensor] = copy_of.get(ids[sensor], ids[sensor])


class LevelFrames:
    """The level frame of each episode of a batch. A slope turns it about the point `pivot`."""

    def __init__(self, physics: MujocoBackend, pivot: Array) -> None:
        model = physics.model
        self.mocap = mocap = model.body_mocapid[model.body(_LEVEL_BODY).id]
        """The index of the level body among the mocap bodies."""
        self._pivot = pivot
        self._origins = physics.state("mocap_pos")[:, mocap]
        self._quaternions = physics.state("mocap_quat")[:, mocap]
        types = np.repeat(model.sensor_type, model.sensor_dim)
        self._points = np.flatnonzero(np.isin(types, _WORLD_POINTS)).reshape(-1, 3)
        self._vectors = np.flatnonzero(np.isin(types, _WORLD_VECTORS)).reshape(-1, 3)

    def turned(self, quaternion: Array, axis: Array, angle: float) -> tuple[Array, Array]:
        """Returns the origin and the orientation of a level frame after a turn about an axis."""
        turn = np.empty(4)
        mujoco.mju_axisAngle2Quat(turn, axis, angle)
        turned = quaternion_product(turn, quaternion)
        return self._pivot - rotate_vectors(turned, self._pivot), turned

    def poses(self, rows: Array) -> ReferenceFrames:
        """Returns the origins and orientations of these episodes' level frames."""
        return ReferenceFrames(self._origins[rows], self._quaternions[rows])

    def level_sensors(self, rows: Array, sensors: Array) -> Array:
        """Returns sensor data with the world's coordinates converted to the level frame."""
        if not (len(self._points) or len(self._vectors)):
            return sensors
        frames, sensors = self.poses(rows), sensors.copy()
        for columns in self._points:
            sensors[:, columns] = frames.points(sensors[:, columns])
        for columns in self._vectors:
            sensors[:, columns] = frames.vectors(sensors[:, columns])
        return sensors


def _existing_attributes(element: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the values of the named attributes that the element has."""
    return {name: getattr(element, name) for name in names if hasattr(element, name)}
