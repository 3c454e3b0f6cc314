"""Rough ground and steps, as a grid of tiles of which only those around the robot exist.

A batch cannot give each episode a height field of its own, but it can move mocap bodies.
"""

import copy
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.hashing import mix
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.notices.scenes import TERRAIN_BURIED
from policyfuzz_services.simulation.environments.robot.ground import TILE, Ground
from policyfuzz_services.simulation.environments.robot.rotations import along
from policyfuzz_services.simulation.environments.robot.stance import Stance
from policyfuzz_services.simulation.physics import mujoco_parts as parts

SIDE = 6
TILES = SIDE * SIDE
SIZE = np.array([0.2, 0.2, 2.0])
"""Half the length, the width and the height of a tile."""
COLOUR = (0.55, 0.5, 0.42, 1)
_FLAT_RADIUS = 0.65
_PARKED = -10.0
CONTACT_FIELDS = (
    *("contype", "conaffinity", "condim", "priority", "friction"),
    *("solref", "solimp", "solmix", "margin", "gap", "adhesion"),
)
"""What a tile takes from the floor. Some are not in every release of MuJoCo."""
_PAIR = ("condim", "friction", "solref", "solreffriction", "solimp", "margin", "gap", "adhesion")
_REACH, _UNEVEN, _MOST_BURIED = 3.0, 0.01, 0.1


def add_tiles(spec: Any, model: Any, geoms: dict[int, Any]) -> None:
    """Adds the tiles as the last mocap bodies. They make contact as the floor under the robot."""
    base = parts.base_body(model)
    ground = Ground(copy.copy(model), model.body_rootid[base])
    beneath = ground.beneath(model.body_pos[base] + model.body_ipos[base])
    floor = geoms[beneath[1] if beneath else int(ground.geoms[0])]
    pairs = [pair for pair in spec.pairs if floor.name in (pair.geomname1, pair.geomname2)]
    for tile in range(TILES):
        body = spec.worldbody.add_body(mocap=True, pos=[tile, 0, _PARKED])
        geom = body.add_geom(
            name=f"{TILE} {tile}",
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=SIZE,
            rgba=COLOUR,
            group=5,
            **_settings(floor, CONTACT_FIELDS),
        )
        for pair in pairs:
            other = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
            spec.add_pair(geomname1=other, geomname2=geom.name, **_settings(pair, _PAIR))


def buried_tiles(ground: Ground, stance: Stance) -> list[Notice]:
    """Returns a notice if much of the scene's own ground is above the level of the tiles."""
    grid = np.linspace(-_REACH, _REACH, 13)
    places = stance.origin + np.array([(x, y, 0) for x in grid for y in grid]) @ stance.ground_axes
    surfaces = [ground.beneath(place + np.array([0, 0, _REACH])) for place in places]
    levels = np.array([surface[0] if surface else -np.inf for surface in surfaces])
    share = np.mean(levels > places[:, 2] + _UNEVEN)
    return [TERRAIN_BURIED(share=share, reach=_REACH)] if share > _MOST_BURIED else []


def _settings(element: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(element, name) for name in names if hasattr(element, name)}


class Terrain:
    """The ground of each episode of a batch. With all heights zero, it is the scene's own.

    The grid lies along the ground at the start, and its x is the way in which the robot faces.
    """

    def __init__(self, count: int, stance: Stance) -> None:
        self._origin, axes = stance.origin, stance.ground_axes
        self.normal, self.rotation, self.quaternion = axes[2], axes.T.ravel(), np.empty(4)
        mujoco.mju_mat2Quat(self.quaternion, self.rotation)
        is_turned = (axes != np.eye(3)).any()
        self._to_grid: Array | None = axes if is_turned else None
        self._to_world: Array | None = axes.T if is_turned else None
        self.roughness, self.seeds = np.zeros(count), np.zeros(count, np.uint64)
        self.rise, self.count = np.zeros(count), np.zeros(count)
        self.edge, self.depth = np.full(count, SIZE[0]), np.full(count, 2 * SIZE[0])

    def tiles(self, rows: Array, places: Array, side: int = SIDE) -> Array:
        """Returns the centres of the tiles around `places`, as (rows, tiles, 3).

        A tile keeps its index while it exists, so that none moves under a foot.
        """
        edge, depth = self.edge[rows, None], self.depth[rows, None]
        places = along(self._to_grid, places - self._origin)
        ahead = _window((places[:, :1] - edge) / depth, side)[:, :, None]
        across = _window(places[:, 1:2] / (2 * SIZE[1]) + 0.5, side)[:, None, :]
        rise, edge, depth = self.rise[rows, None, None], edge[..., None], depth[..., None]
        # On short steps the tiles overlap, and the lower one goes under the higher.
        x = edge + ahead * depth + np.where(rise < 0, depth - SIZE[0], SIZE[0])
        y = across * 2 * SIZE[1]
        cells = (ahead.astype(np.int64) * 1_000_003 + across.astype(np.int64)).astype(np.uint64)
        shares = mix(mix(cells) ^ self.seeds[rows, None, None]) / 2.0**64
        bumps = self.roughness[rows, None, None] * shares * (np.hypot(x, y) > _FLAT_RADIUS)
        heights = bumps + self._of_steps(rows, ahead)
        z = np.where(heights > 0, heights - SIZE[2], _PARKED)
        centres = np.stack(np.broadcast_arrays(x, y, z), axis=-1).reshape(len(rows), -1, 3)
        return np.asarray(along(self._to_world, centres) + self._origin)

    def top(self, centre: Array) -> float:
        """Returns the height of a tile's top above the ground at the start."""
        return float((centre - self._origin) @ self.normal + SIZE[2])

    def start_heights(self) -> Array:
        """Steps that lead down start from a platform."""
        return np.asarray(np.maximum(-self.rise, 0) * self.count)

    def _of_steps(self, rows: Array, ahead: Array) -> Array:
        rise, count = self.rise[rows, None, None], self.count[rows, None, None]
        taken = np.clip(ahead + 1, 0, count)
        return np.asarray(np.abs(rise) * np.where(rise < 0, count - taken, taken))


def _window(cells: Array, side: int) -> Array:
    first = np.floor(cells + 0.5) - side // 2
    return np.asarray(first + (np.arange(side) - first) % side)
