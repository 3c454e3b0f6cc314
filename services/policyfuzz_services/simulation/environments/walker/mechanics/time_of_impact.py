"""When a moving body first comes close to a piece of the ground, by conservative advancement.

The nearest features give an axis that separates the shapes. A root search finds when the gap along
it closes; the body advances to that time, and the axis is chosen again.
"""

from typing import TypeAlias

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.distance import distance
from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    LARGEST,
    ONE,
    ORIGIN,
    TWO,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    compiled,
    dot,
    greater,
    inlined,
    lesser,
    negated,
    pose_at,
    right_of,
    scaled,
    to_world,
    unit,
)
from policyfuzz_services.simulation.environments.walker.mechanics.shapes import farthest_corner
from policyfuzz_services.simulation.environments.walker.mechanics.state import BOTH_SKINS, SLOP

_TARGET = max(SLOP, BOTH_SKINS - np.float32(3) * SLOP)
_TOLERANCE = np.float32(0.25) * SLOP
_FULL_TURN = TWO * np.float32(np.pi)
_MOST_AXES, _MOST_CORNERS, _MOST_ROOT_STEPS = 20, 16, 50
# Well beyond the target, its tolerance and the rounding of an axis.
_CLEARANCE = 0.01
# From a body's origin; a disturbance may move its centre away from that.
_FARTHEST_CORNER = 1.25
NO_IMPACT = -ONE
_CORNERS, _GROUND_FACE, _BODY_FACE = range(3)

Axis: TypeAlias = tuple[int, Vector, Vector]
"""What gives it, a point of that face, and its direction; for the body's face, in its frame."""


@compiled
def time_of_impact(body: Record, ground: Record, simplex: Record) -> Real:
    """Returns the share of the body's remaining move, or `NO_IMPACT`."""
    if _stays_clear(body, ground):
        return NO_IMPACT
    time, simplex.count = ZERO, 0
    for _ in range(_MOST_AXES):
        pose = _pose(body, time)
        # A body that overlaps already is left to the contact's own correction.
        gap = distance(simplex, ground, body.shape, pose)
        if gap < _TARGET + _TOLERANCE:
            return time if gap > ZERO else NO_IMPACT
        axis, end = _axis(simplex, ground, body.shape, pose), ONE
        for _ in range(_MOST_CORNERS):
            pose = _pose(body, end)
            on_ground, on_body = _deepest(axis, ground, body.shape, pose)
            last = _gap(axis, on_ground, on_body, pose)
            if last > _TARGET + _TOLERANCE:
                return NO_IMPACT
            if last > _TARGET - _TOLERANCE:
                time = end
                break
            first = _gap(axis, on_ground, on_body, _pose(body, time))
            if first <= _TARGET + _TOLERANCE:
                return NO_IMPACT if first < _TARGET - _TOLERANCE else time
            end = _root(body, axis, (on_ground, on_body), (time, first), (end, last))
    return NO_IMPACT


@compiled
def _stays_clear(body: Record, ground: Record) -> bool:
    """A cheap proof for most contacts: the whole move stays beyond one side of the piece."""
    arm = _FARTHEST_CORNER + abs(body.local_centre.real) + abs(body.local_centre.imag)
    # A turning corner leaves the straight line between its ends by at most this much.
    needed = _CLEARANCE + arm * (body.angle - body.start_angle) ** 2 / 8
    start = pose_at(body.start_centre, body.start_angle, body.local_centre)
    left, right, bottom, top, above = LARGEST, -LARGEST, LARGEST, -LARGEST, LARGEST
    for pose in (start, (body.origin, body.rotation)):
        for corner in range(body.shape.count):
            point = to_world(pose, body.shape.corners[corner])
            left, right = lesser(left, point.real), greater(right, point.real)
            bottom, top = lesser(bottom, point.imag), greater(top, point.imag)
            above = lesser(above, dot(ground.corners[0] - point, ground.normals[0]))
    if ground.count == 2:
        gap = max(above, left - ground.corners[1].real, ground.corners[0].real - right)
    else:
        low, high = ground.corners[3], ground.corners[1]
        gap = max(bottom - high.imag, left - high.real, low.real - right, low.imag - top)
    return bool(gap > needed)


@compiled
def _pose(body: Record, time: Real) -> Pose:
    turns = _FULL_TURN * np.floor(body.start_angle / _FULL_TURN)
    angle = (ONE - time) * (body.start_angle - turns) + time * (body.angle - turns)
    centre = scaled(ONE - time, body.start_centre) + scaled(time, body.centre)
    return pose_at(centre, angle, body.local_centre)


@compiled
def _axis(simplex: Record, ground: Record, shape: Record, pose: Pose) -> Axis:
    first, second = simplex.vertices[0], simplex.vertices[1]
    on_ground, on_body = ground.corners[first.ground], shape.corners[first.body]
    if simplex.count == 1:
        return _CORNERS, ORIGIN, unit(to_world(pose, on_body) - on_ground)
    if first.ground == second.ground:
        kind, start, end = _BODY_FACE, on_body, shape.corners[second.body]
    else:
        kind, start, end = _GROUND_FACE, on_ground, ground.corners[second.ground]
    middle, normal = scaled(HALF, start + end), unit(right_of(end - start))
    is_reversed = _gap((kind, middle, normal), on_ground, on_body, pose) < ZERO
    return kind, middle, negated(normal) if is_reversed else normal


@inlined
def _deepest(axis: Axis, ground: Record, shape: Record, pose: Pose) -> tuple[Vector, Vector]:
    kind, _, normal = axis
    if kind == _BODY_FACE:
        return ground.corners[farthest_corner(ground, negated(pose[1] * normal))], ORIGIN
    on_body = shape.corners[farthest_corner(shape, pose[1].conjugate() * negated(normal))]
    return ground.corners[farthest_corner(ground, normal)], on_body


@compiled
def _gap(axis: Axis, on_ground: Vector, on_body: Vector, pose: Pose) -> Real:
    kind, middle, normal = axis
    if kind == _BODY_FACE:
        return dot(on_ground - to_world(pose, middle), pose[1] * normal)
    return dot(to_world(pose, on_body) - (middle if kind == _GROUND_FACE else on_ground), normal)


@compiled
def _root(
    body: Record,
    axis: Axis,
    corners: tuple[Vector, Vector],
    early: tuple[Real, Real],
    late: tuple[Real, Real],
) -> Real:
    """Bisection and the secant rule take turns, between two times with their gaps."""
    latest = late[0]
    for step in range(_MOST_ROOT_STEPS):
        time = HALF * (early[0] + late[0])
        if step % 2:
            time = early[0] + (_TARGET - early[1]) * (late[0] - early[0]) / (late[1] - early[1])
        gap = _gap(axis, corners[0], corners[1], _pose(body, time))
        if abs(gap - _TARGET) < _TOLERANCE:
            return time
        early, late = ((time, gap), late) if gap > _TARGET else (early, (time, gap))
    return latest
