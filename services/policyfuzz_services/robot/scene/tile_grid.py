"""The terrain's grid: how many tiles a robot needs, and which cells a ray crosses."""

import math
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError
from policyfuzz_services.physics.mujoco_model import trunk_body

_GRID_SIDE = 6
"""The least number of tiles along each side of the grid."""
_TRAVEL_IN_A_STEP, _UNLIMITED_SLIDE, _MAX_REACH = 0.05, 1.0, 4.0


def robot_reach(model: Any, base: int, geoms: Array) -> float:
    """Returns a bound on how far these geoms can be from the robot's base or trunk, in any pose."""
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    centres = np.array([data.xpos[base], data.xipos[trunk_body(model, base)]])
    reach = 0.0
    for geom in geoms:
        point, length = data.geom_xpos[geom], model.geom_rbound[geom]
        body = model.geom_bodyid[geom]
        while body > base:
            for joint in np.flatnonzero(model.jnt_bodyid == body)[::-1]:
                if model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_SLIDE.value:
                    length += math.dist(point, data.xanchor[joint])
                    point = data.xanchor[joint]
                elif model.jnt_limited[joint]:
                    start = model.qpos0[model.jnt_qposadr[joint]]
                    length += np.abs(model.jnt_range[joint] - start).max()
                else:
                    length += _UNLIMITED_SLIDE
            body = model.body_parentid[body]
        reach = max(reach, length + np.linalg.norm(centres - point, axis=1).max())
    return reach


def grid_shape(reach: float, cell: tuple[float, float]) -> list[int]:
    """Returns how many cells of this length and width cover all within `reach` of a point."""
    if reach > _MAX_REACH:
        raise LimitError(
            f"The robot reaches {reach:.1f} m from its trunk; steps and rough ground are limited "
            f"to robots that reach {_MAX_REACH:g} m."
        )
    # The grid is laid once in each step, and its middle is up to half a cell from the point.
    halves = [(reach + _TRAVEL_IN_A_STEP) / side + 0.5 for side in cell]
    return [max(_GRID_SIDE, 2 * math.ceil(half)) for half in halves]


def cells_between(
    start: Array, end: Array, before: Array | float, after: Array | float
) -> tuple[Array, Array]:
    """Returns the first and the last cell of a stretch that is extended `before` and `after`."""
    low, high = np.minimum(start, end) - before, np.maximum(start, end) + after
    return np.floor(low).astype(np.int64), np.floor(high).astype(np.int64)


def crossing_times(low: Array, high: Array, speed: Array) -> tuple[Array, Array]:
    """Returns when a point that starts at 0 enters and leaves the interval [low, high)."""
    slowness = 1 / np.where(np.abs(speed) < 1e-100, 1e-100, speed)
    at_low, at_high = low * slowness, high * slowness
    return np.minimum(at_low, at_high), np.maximum(at_low, at_high)


def cell_window(cells: Array, side: int) -> Array:
    """Returns the `side` grid indices around each position.

    The innermost come first, each in a fixed slot. The order of a robot's contacts, and with it
    MuJoCo's rounding, then does not depend on the size of the grid.
    """
    first = np.floor(cells + 0.5) - _GRID_SIDE // 2
    inner = (np.arange(_GRID_SIDE) - first) % _GRID_SIDE
    rings = np.arange((side - _GRID_SIDE) // 2)
    return np.hstack([first + inner, first - 1 - rings, first + _GRID_SIDE + rings])
