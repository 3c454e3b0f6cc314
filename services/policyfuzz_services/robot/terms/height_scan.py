"""The observation term that measures the ground around a robot with vertical rays."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.model import Positive, Real
from policyfuzz_services.robot.rotations import rotate_vectors
from policyfuzz_services.robot.state import Pose, RobotState
from policyfuzz_services.robot.terms.registry import observation_term

_MAX_POINTS, _MAX_METRES = 4_096, 10
_Coordinate = Annotated[Real, Field(ge=-_MAX_METRES, le=_MAX_METRES)]
_Length = Annotated[Real, Field(ge=0, le=2 * _MAX_METRES)]
_Point = Annotated[Sequence[_Coordinate], Field(min_length=2, max_length=2)]
_Size = Annotated[Sequence[_Length], Field(min_length=2, max_length=2)]
_Coordinates = Annotated[Sequence[_Coordinate], Field(max_length=_MAX_POINTS)]
_Points = Annotated[Sequence[_Point], Field(max_length=_MAX_POINTS)]
_Order = Literal["x_fastest", "y_fastest"]
_SIZE, _RESOLUTION = (1.6, 1.0), 0.1


@observation_term()
def height_scan(
    state: RobotState,
    *,
    size: _Size = _SIZE,
    resolution: Annotated[Real, Field(ge=0.001)] = _RESOLUTION,
    x: _Coordinates = (),
    y: _Coordinates = (),
    order: _Order = "x_fastest",
    points: _Points = (),
    centre: _Point = (0.0, 0.0),
    body: str | None = None,
    yaw: Literal["heading", "twist"] = "heading",
    offset: Real = 0.0,
    above: Annotated[Real, Field(ge=0, le=1_000)] = 20.0,
    max_distance: Positive | None = None,
    miss: Real = -1.0,
) -> Array:
    """The height of a `body` above the ground at each point of a grid, minus `offset`.

    The grid has a `size` and a `resolution`, or lists of `x` and `y`, and `points` replaces it. It
    lies around `centre`, and turns with the body's yaw. Rays start `above` the body, and one that
    meets no ground within `max_distance` gives `miss`.
    """
    # A real map is built in the robot's estimated frame, so an error of that frame cancels out.
    state = state.true
    pattern = _pattern(size, resolution, x, y, order, points) + centre
    pose = _sensor_pose(state, body)
    w, i, j, k = pose.quaternion.T
    if yaw == "heading":
        angles = np.arctan2(2 * (i * j + w * k), 1 - 2 * (j * j + k * k))
    else:
        # The rotation about z that is left when x and y of the quaternion are dropped.
        angles = np.arctan2(2 * w * k, w * w - k * k)
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros(len(angles))
    ahead, left = np.column_stack([cos, sin, zero]), np.column_stack([-sin, cos, zero])
    position, up = pose.position, np.column_stack([zero, zero, zero + 1])
    if level := state.level:
        # Rays are cast in MuJoCo's world frame, which on a slope is not level.
        position, ahead, left, up = (
            rotate_vectors(level.quaternions, vectors) for vectors in (position, ahead, left, up)
        )
        position = position + level.origins
    middle = position + above * up
    origins = middle.T[..., None] + ahead.T[..., None] * pattern[:, 0]
    origins += left.T[..., None] * pattern[:, 1]
    distances = state.batch.heights.ray_distances(state, origins, -up.T[..., None])
    return np.where(distances < (max_distance or np.inf), distances - above - offset, miss)


def _sensor_pose(state: RobotState, body: str | None) -> Pose:
    """Returns the pose of the named body, or else of the base, in the level frame."""
    if body is not None:
        return state.body_pose(state.robot.body_named(body, "the term height_scan"))
    position = state.base_pose.position
    return Pose(state.level.points(position) if state.level else position, state.quaternion)


def _pattern(
    size: Sequence[float],
    resolution: float,
    x: Sequence[float],
    y: Sequence[float],
    order: _Order,
    points: Sequence[Sequence[float]],
) -> Array:
    """Returns the scan's points as rows of x and y, and refuses keys that would have no effect."""
    is_sized = (tuple(size), resolution) != (_SIZE, _RESOLUTION)
    if is_sized + bool(x or y) + bool(points) > 1 or bool(x) != bool(y):
        raise SetupError(
            "Give the term height_scan one pattern: `size` and `resolution`, or both `x` and `y`, "
            "or `points`."
        )
    if points:
        if order != "x_fastest":
            raise SetupError("The term height_scan reads its `points` as listed; remove `order`.")
        return np.array(points)
    counts = [len(x), len(y)] if x else np.round(np.divide(size, resolution), 4) + 1
    if counts[0] * counts[1] > _MAX_POINTS:
        raise LimitError(f"The term height_scan may have at most {_MAX_POINTS:,} points.")
    if any(count % 1 for count in counts):
        # Isaac Lab rounds such a grid down, and mjlab to the nearest number of points.
        raise SetupError(
            f"The size of the term height_scan is no multiple of its resolution, {resolution:g} m, "
            "and frameworks round that differently; list the coordinates as `x` and `y`."
        )
    lines = [x, y]
    if not x:
        lines = [
            np.linspace(-s / 2, s / 2, int(n)).tolist() for s, n in zip(size, counts, strict=True)
        ]
    grids = np.meshgrid(*lines, indexing="xy" if order == "x_fastest" else "ij")
    return np.column_stack([grid.ravel() for grid in grids])
