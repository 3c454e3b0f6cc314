"""Rough ground and steps, as a grid of tiles of which only those around the robot exist.

A batch cannot give each episode a height field of its own, but it can move mocap bodies.
"""

from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.hashing import mix
from policyfuzz_services.simulation.environments.robot.model import is_ground

SIDE = 6
TILES = SIDE * SIDE
SIZE = np.array([0.2, 0.2, 2.0])
"""Half the length, the width and the height of a tile."""
COLOUR = (0.55, 0.5, 0.42, 1)
_FLAT_RADIUS = 0.65
_PARKED = -10.0
_CONTACT = (
    "contype",
    "conaffinity",
    "condim",
    "priority",
    "friction",
    "solref",
    "solimp",
)
_PAIR = ("condim", "friction", "solref", "solimp", "margin", "gap")


def add_tiles(spec: Any, model: Any, geoms: dict[int, Any]) -> None:
    """They take the last mocap bodies, and make contact as the floor does."""
    ground = np.flatnonzero(is_ground(model))
    if not len(ground):
        return
    first = ground[np.argmin(model.geom_type[ground] != mujoco.mjtGeom.mjGEOM_PLANE.value)]
    floor = geoms[int(first)]
    pairs = [pair for pair in spec.pairs if floor.name in (pair.geomname1, pair.geomname2)]
    for tile in range(TILES):
        body = spec.worldbody.add_body(mocap=True, pos=[tile, 0, _PARKED])
        geom = body.add_geom(
            name=f"policyfuzz tile {tile}",
            type=mujoco.mjtGeom.mjGEOM_BOX,
            size=SIZE,
            rgba=COLOUR,
            group=5,
            **{key: getattr(floor, key) for key in _CONTACT},
        )
        for pair in pairs:
            other = pair.geomname2 if pair.geomname1 == floor.name else pair.geomname1
            settings = {key: getattr(pair, key) for key in _PAIR}
            spec.add_pair(geomname1=other, geomname2=geom.name, **settings)


class Terrain:
    """The ground of each episode of a batch. With all heights zero, it is the scene's own."""

    def __init__(self, count: int, floor: float) -> None:
        self._floor = floor
        self.roughness, self.seeds = np.zeros(count), np.zeros(count, np.uint64)
        self.rise, self.count = np.zeros(count), np.zeros(count)
        self.edge, self.depth = np.full(count, SIZE[0]), np.full(count, 2 * SIZE[0])

    def tiles(self, rows: Array, places: Array, side: int = SIDE) -> Array:
        """Returns the centres of the tiles around `places`, as (rows, tiles, 3).

        A tile keeps its index while it exists, so that none moves under a foot.
        """
        edge, depth = self.edge[rows, None], self.depth[rows, None]
        along = _window((places[:, :1] - edge) / depth, side)[:, :, None]
        across = _window(places[:, 1:2] / (2 * SIZE[1]) + 0.5, side)[:, None, :]
        rise, edge, depth = self.rise[rows, None, None], edge[..., None], depth[..., None]
        # On short steps the tiles overlap, and the lower one goes under the higher.
        x = edge + along * depth + np.where(rise < 0, depth - SIZE[0], SIZE[0])
        y = across * 2 * SIZE[1]
        cells = (along.astype(np.int64) * 1_000_003 + across.astype(np.int64)).astype(np.uint64)
        shares = mix(mix(cells) ^ self.seeds[rows, None, None]) / 2.0**64
        bumps = self.roughness[rows, None, None] * shares * (np.hypot(x, y) > _FLAT_RADIUS)
        heights = bumps + self._of_steps(rows, along)
        z = np.where(heights > 0, self._floor + heights - SIZE[2], _PARKED)
        return np.stack(np.broadcast_arrays(x, y, z), axis=-1).reshape(len(rows), -1, 3)

    def start_heights(self) -> Array:
        """Steps that lead down start from a platform."""
        return np.asarray(np.maximum(-self.rise, 0) * self.count)

    def _of_steps(self, rows: Array, along: Array) -> Array:
        rise, count = self.rise[rows, None, None], self.count[rows, None, None]
        taken = np.clip(along + 1, 0, count)
        return np.asarray(np.abs(rise) * np.where(rise < 0, count - taken, taken))


def _window(cells: Array, side: int) -> Array:
    first = np.floor(cells + 0.5) - side // 2
    return np.asarray(first + (np.arange(side) - first) % side)
