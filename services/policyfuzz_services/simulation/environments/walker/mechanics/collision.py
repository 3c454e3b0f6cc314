"""Where a body touches a piece of the ground: separating axes, and then clipping.

The face along whose normal the shapes overlap least is the reference. The other shape's most
opposed edge is cut to that face's width, and its ends that lie within the skins are the points.
"""

from typing import TypeAlias

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    LARGEST,
    ORIGIN,
    UNTURNED,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    compiled,
    dot,
    inlined,
    lesser,
    negated,
    right_of,
    scaled,
    to_local,
    to_world,
    unit,
)
from policyfuzz_services.simulation.environments.walker.mechanics.shapes import (
    farthest_corner,
    following,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import BOTH_SKINS

# The body's face must be clearly the better one, or the reference would flicker.
_RELATIVE_LEAD, _ABSOLUTE_LEAD = map(np.float32, (0.98, 0.001))
_FACE = 8
"""Added to an index, it names a face in place of a corner."""

End: TypeAlias = tuple[Vector, int, int]
"""A point, with the features of the reference shape and of the other that meet there."""


@compiled
def collide(manifold: Record, ground: Record, shape: Record, pose: Pose) -> None:
    """Fills in the manifold's geometry."""
    manifold.count = 0
    if ground.count == 2:
        _with_edge(manifold, ground, shape, pose)
    else:
        _with_block(manifold, ground, shape, pose)


@compiled
def _with_edge(manifold: Record, edge: Record, shape: Record, pose: Pose) -> None:
    # An edge has two sides, and faces the body with the one on which its centroid lies.
    is_front = dot(edge.normals[0], to_world(pose, shape.centroid) - edge.corners[0]) >= ZERO
    normal = edge.normals[0] if is_front else negated(edge.normals[0])
    edge_gap, face_gap, face, opposed, least = LARGEST, -LARGEST, 0, 0, LARGEST
    for index in range(shape.count):
        corner, outward = to_world(pose, shape.corners[index]), pose[1] * shape.normals[index]
        edge_gap = lesser(dot(normal, corner - edge.corners[0]), edge_gap)
        inward = negated(outward)
        gap = lesser(dot(inward, corner - edge.corners[0]), dot(inward, corner - edge.corners[1]))
        if gap > face_gap:
            face, face_gap = index, gap
        if dot(normal, outward) < least:
            opposed, least = index, dot(normal, outward)
    if edge_gap > BOTH_SKINS or face_gap > BOTH_SKINS:
        return
    manifold.is_body_face = face_gap > _RELATIVE_LEAD * edge_gap + _ABSOLUTE_LEAD
    if manifold.is_body_face:
        start, end, normal = face, following(shape, face), pose[1] * shape.normals[face]
        left, right = to_world(pose, shape.corners[start]), to_world(pose, shape.corners[end])
        first, second = (edge.corners[0], 0, _FACE + face), (edge.corners[1], 0, _FACE + face)
        manifold.face_point, manifold.face_normal = shape.corners[face], shape.normals[face]
    else:
        start, end = (0, 1) if is_front else (1, 0)
        left, right = edge.corners[start], edge.corners[end]
        first, second = _edge_ends(shape, pose, opposed, 0)
        manifold.face_point, manifold.face_normal = left, normal
    side = right_of(normal)
    count, first, second = _clipped(first, second, side, dot(side, left), start)
    if count == 2:
        count, first, second = _clipped(first, second, negated(side), -dot(side, right), end)
    for point in (first, second):
        if count == 2 and dot(normal, point[0] - left) <= BOTH_SKINS:
            _add(manifold, point, pose)


@compiled
def _with_block(manifold: Record, block: Record, shape: Record, pose: Pose) -> None:
    still = (ORIGIN, UNTURNED)
    block_face, block_gap = _widest_gap(block, still, shape, pose)
    if block_gap > BOTH_SKINS:
        return
    body_face, body_gap = _widest_gap(shape, pose, block, still)
    if body_gap > BOTH_SKINS:
        return
    manifold.is_body_face = body_gap > _RELATIVE_LEAD * block_gap + _ABSOLUTE_LEAD
    if manifold.is_body_face:
        own, own_pose, face, other, other_pose = shape, pose, body_face, block, still
    else:
        own, own_pose, face, other, other_pose = block, still, block_face, shape, pose
    facing = other_pose[1].conjugate() * (own_pose[1] * own.normals[face])
    first, second = _edge_ends(other, other_pose, _most_aligned(other, negated(facing)), face)
    left, right = own.corners[face], own.corners[following(own, face)]
    along = unit(right - left)
    manifold.face_point, manifold.face_normal = scaled(HALF, left + right), right_of(along)
    along, left, right = own_pose[1] * along, to_world(own_pose, left), to_world(own_pose, right)
    count, first, second = _clipped(
        first, second, negated(along), BOTH_SKINS - dot(along, left), face
    )
    if count == 2:
        limit = dot(along, right) + BOTH_SKINS
        count, first, second = _clipped(first, second, along, limit, following(own, face))
    normal = right_of(along)
    for point in (first, second):
        if count == 2 and dot(normal, point[0]) - dot(normal, left) <= BOTH_SKINS:
            _add(manifold, point, pose)


@compiled
def _widest_gap(own: Record, pose: Pose, other: Record, other_pose: Pose) -> tuple[int, Real]:
    """Climbs from the face that looks toward the other shape to a best one."""
    toward = to_world(other_pose, other.centroid) - to_world(pose, own.centroid)
    face = _most_aligned(own, pose[1].conjugate() * toward)
    gap = _gap(own, pose, face, other, other_pose)
    behind = _gap(own, pose, (face + own.count - 1) % own.count, other, other_pose)
    ahead = _gap(own, pose, following(own, face), other, other_pose)
    turn, next_gap = (own.count - 1, behind) if behind > gap and behind > ahead else (1, ahead)
    while next_gap > gap:
        face, gap = (face + turn) % own.count, next_gap
        next_gap = _gap(own, pose, (face + turn) % own.count, other, other_pose)
    return face, gap


@compiled
def _gap(own: Record, pose: Pose, face: int, other: Record, other_pose: Pose) -> Real:
    normal = pose[1] * own.normals[face]
    deepest = other.corners[farthest_corner(other, negated(other_pose[1].conjugate() * normal))]
    return dot(to_world(other_pose, deepest) - to_world(pose, own.corners[face]), normal)


@compiled
def _most_aligned(shape: Record, direction: Vector) -> int:
    best, most = 0, -LARGEST
    for face in range(shape.count):
        alignment = dot(shape.normals[face], direction)
        if alignment > most:
            best, most = face, alignment
    return best


@inlined
def _edge_ends(shape: Record, pose: Pose, edge: int, reference: int) -> tuple[End, End]:
    end = following(shape, edge)
    return (
        (to_world(pose, shape.corners[edge]), _FACE + reference, edge),
        (to_world(pose, shape.corners[end]), _FACE + reference, end),
    )


@compiled
def _clipped(
    first: End, second: End, normal: Vector, limit: Real, corner: int
) -> tuple[int, End, End]:
    """Cuts off what lies beyond the limit along the normal. Returns how many ends remain."""
    before, after = dot(normal, first[0]) - limit, dot(normal, second[0]) - limit
    if before * after < ZERO:
        cut = first[0] + scaled(before / (before - after), second[0] - first[0])
        return 2, (first if before < ZERO else second), (cut, corner, _FACE | first[2])
    return (before <= ZERO) + (after <= ZERO), first, second


@compiled
def _add(manifold: Record, end: End, pose: Pose) -> None:
    point, own, other = end
    ground, body = (other, own) if manifold.is_body_face else (own, other)
    manifold.points[manifold.count] = point if manifold.is_body_face else to_local(pose, point)
    manifold.features[manifold.count] = 2 * _FACE * ground + body
    manifold.count += 1
