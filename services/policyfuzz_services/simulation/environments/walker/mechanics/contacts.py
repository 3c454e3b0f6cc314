"""Collision detection: the pieces of ground within each body's reach, and where they touch it.

Contacts are solved in the order of their list, so it matters in which step each one is made.

Touching points are found by separating axes, and then clipping. The face along whose normal the
shapes overlap least is the reference. The other shape's most opposed edge is cut to that face's
width, and its ends that lie within the skins are the points.
"""

from typing import TypeAlias

import numpy as np

from policyfuzz_services.simulation.environments.walker.course import CELL, CELL_STARTS, CELLS
from policyfuzz_services.simulation.environments.walker.mechanics import state
from policyfuzz_services.simulation.environments.walker.mechanics.geometry import (
    HALF,
    LARGEST,
    ORIGIN,
    TWO,
    UNTURNED,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    bounding_box,
    boxes_overlap,
    clamp,
    compiled,
    complete_polygon,
    dot,
    farthest_corner,
    inlined,
    lower_left,
    minimum,
    multiply,
    negate,
    next_corner,
    normalise,
    pose_at,
    right_normal,
    to_local,
    to_world,
    upper_right,
    widen_box,
)

REACH = np.float32(0.1)
"""The margin of the loose bounding box around a shape, within which contacts are made."""

# The body's face must be clearly the better one, or the reference would flicker.
_RELATIVE_LEAD, _ABSOLUTE_LEAD = map(np.float32, (0.98, 0.001))
_FACE = 8
"""The number that is added to a feature's index to name a face in place of a corner."""

ClipPoint: TypeAlias = tuple[Vector, int, int]
"""A point, with the features of the reference shape and of the other that meet there."""


@compiled
def renew_reach(body: Record) -> None:
    """Renews a body's loose bounding box, its reach, if the body has moved out of it.

    The new box extends ahead by twice the body's move.
    """
    start = pose_at(body.start_centre, body.start_angle, body.local_centre)
    before = bounding_box(body.shape, start)
    after = bounding_box(body.shape, (body.origin, body.rotation))
    low, high = lower_left(before[0], after[0]), upper_right(before[1], after[1])
    reach = body.reach
    if lower_left(reach.low, low) == reach.low and upper_right(reach.high, high) == reach.high:
        return
    low, high = widen_box(low, high, REACH)
    ahead = multiply(TWO, body.origin - start[0])
    reach.low, reach.high = low + lower_left(ahead, ORIGIN), high + upper_right(ahead, ORIGIN)
    body.has_new_reach = True


@compiled
def add_contacts(walker: Record) -> None:
    """Adds a contact for each piece of ground that has come within a body's renewed reach.

    Contacts are added piece by piece, and for each piece body by body.
    """
    left, right = LARGEST, -LARGEST
    for index in range(state.BODIES):
        body = walker.bodies[index]
        if body.has_new_reach:
            left, right = min(left, body.reach.low.real), max(right, body.reach.high.real)
    if not left < right:
        return
    for piece in range(walker.block_count):
        if walker.blocks[piece, 0] < right + CELL and walker.blocks[piece, 1] > left - CELL:
            _add_piece_contacts(walker, piece)
    first, last = clamp(left / CELL - 2, 0, CELLS), clamp(right / CELL + 2, 0, CELLS - 1)
    for cell in range(int(first), int(last)):
        _add_piece_contacts(walker, walker.block_count + cell)
    for index in range(state.BODIES):
        walker.bodies[index].has_new_reach = False


@inlined
def _piece_diagonal(walker: Record, piece: int) -> tuple[Vector, Vector]:
    """Returns the ends of an edge of the ground, or a block's lower left and upper right."""
    cell = piece - walker.block_count
    if cell >= 0:
        left = complex(CELL_STARTS[cell], walker.heights[cell])
        return left, complex(CELL_STARTS[cell + 1], walker.heights[cell + 1])
    sides = walker.blocks
    return complex(sides[piece, 0], sides[piece, 2]), complex(sides[piece, 1], sides[piece, 3])


@compiled
def _add_piece_contacts(walker: Record, piece: int) -> None:
    """Adds a contact between one piece of ground and each body whose renewed reach overlaps it."""
    first, second = _piece_diagonal(walker, piece)
    low, high = widen_box(lower_left(first, second), upper_right(first, second), state.SKIN)
    low, high = widen_box(low, high, REACH)
    for index in range(state.BODIES):
        body = walker.bodies[index]
        is_in_reach = body.has_new_reach and boxes_overlap(body.reach, low, high)
        if not is_in_reach or _has_contact(walker, index, piece):
            continue
        if walker.contact_count == state.MOST_CONTACTS:
            raise OverflowError("The walker moves too fast for its contacts to be followed.")
        contact = walker.contacts[walker.contact_count]
        walker.contact_count += 1
        contact.body, contact.piece, contact.reach.low, contact.reach.high = index, piece, low, high
        contact.manifold.count = contact.impacts = 0
        contact.is_timed = contact.is_dismissed = False
        _set_piece_shape(contact.shape, first, second, piece < walker.block_count)
        body.is_awake = True


@inlined
def _has_contact(walker: Record, body: int, piece: int) -> bool:
    """Whether the walker already has a contact between this body and this piece of ground."""
    count = 0
    for index in range(walker.contact_count):
        count += walker.contacts[index].piece == piece and walker.contacts[index].body == body
    return count > 0


@compiled
def _set_piece_shape(shape: Record, first: Vector, second: Vector, is_block: bool) -> None:
    """Fills `shape` with the block or the edge of ground that spans from `first` to `second`."""
    if is_block:
        shape.count, shape.corners[1], shape.corners[3] = 4, second, first
        shape.corners[0] = complex(second.real, first.imag)
        shape.corners[2] = complex(first.real, second.imag)
        complete_polygon(shape)
    else:
        shape.count, shape.corners[0], shape.corners[1] = 2, first, second
        shape.normals[0] = right_normal(normalise(second - first))


@compiled
def update_contacts(walker: Record) -> None:
    """Drops the contacts that are out of reach, and finds where the others touch."""
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        body = walker.bodies[contact.body]
        if boxes_overlap(body.reach, contact.reach.low, contact.reach.high):
            update_contact(contact, body)
            continue
        if contact.manifold.count:
            body.is_on_ground = False
        walker.contact_count -= 1
        for later in range(index, walker.contact_count):
            walker.contacts[later] = walker.contacts[later + 1]


@compiled
def update_contact(contact: Record, body: Record) -> None:
    """Recomputes the points at which a contact touches, and whether its body is on the ground.

    A point that persists keeps its impulses.
    """
    manifold = contact.manifold
    count, features = manifold.count, (manifold.features[0], manifold.features[1])
    normal = (manifold.normal_impulses[0], manifold.normal_impulses[1])
    tangent = (manifold.tangent_impulses[0], manifold.tangent_impulses[1])
    _collide(manifold, contact.shape, body.shape, (body.origin, body.rotation))
    contact.is_dismissed = False
    for point in range(manifold.count):
        manifold.normal_impulses[point] = manifold.tangent_impulses[point] = ZERO
        for old in range(count):
            if features[old] == manifold.features[point]:
                manifold.normal_impulses[point] = normal[old]
                manifold.tangent_impulses[point] = tangent[old]
                break
    if (manifold.count > 0) != (count > 0):
        body.is_on_ground = manifold.count > 0
        body.has_touched = True


@compiled
def _collide(manifold: Record, ground: Record, shape: Record, pose: Pose) -> None:
    """Fills the manifold with the points at which a posed shape touches a piece of ground."""
    manifold.count = 0
    if ground.count == 2:
        _collide_with_edge(manifold, ground, shape, pose)
    else:
        _collide_with_block(manifold, ground, shape, pose)


@compiled
def _collide_with_edge(manifold: Record, edge: Record, shape: Record, pose: Pose) -> None:
    """Adds to the manifold the points at which a posed shape touches an edge of the ground line."""
    # An edge has two sides, and faces the body with the one on which its centroid lies.
    is_front = dot(edge.normals[0], to_world(pose, shape.centroid) - edge.corners[0]) >= ZERO
    normal = edge.normals[0] if is_front else negate(edge.normals[0])
    edge_gap, face_gap, face, opposed, least = LARGEST, -LARGEST, 0, 0, LARGEST
    for index in range(shape.count):
        corner, outward = to_world(pose, shape.corners[index]), pose[1] * shape.normals[index]
        edge_gap = minimum(dot(normal, corner - edge.corners[0]), edge_gap)
        inward = negate(outward)
        gap = minimum(dot(inward, corner - edge.corners[0]), dot(inward, corner - edge.corners[1]))
        if gap > face_gap:
            face, face_gap = index, gap
        if dot(normal, outward) < least:
            opposed, least = index, dot(normal, outward)
    if edge_gap > state.BOTH_SKINS or face_gap > state.BOTH_SKINS:
        return
    manifold.is_body_face = face_gap > _RELATIVE_LEAD * edge_gap + _ABSOLUTE_LEAD
    if manifold.is_body_face:
        start, end, normal = face, next_corner(shape, face), pose[1] * shape.normals[face]
        left, right = to_world(pose, shape.corners[start]), to_world(pose, shape.corners[end])
        first, second = (edge.corners[0], 0, _FACE + face), (edge.corners[1], 0, _FACE + face)
        manifold.face_point, manifold.face_normal = shape.corners[face], shape.normals[face]
    else:
        start, end = (0, 1) if is_front else (1, 0)
        left, right = edge.corners[start], edge.corners[end]
        first, second = _edge_ends(shape, pose, opposed, 0)
        manifold.face_point, manifold.face_normal = left, normal
    side = right_normal(normal)
    count, first, second = _clip_segment(first, second, side, dot(side, left), start)
    if count == 2:
        count, first, second = _clip_segment(first, second, negate(side), -dot(side, right), end)
    for point in (first, second):
        if count == 2 and dot(normal, point[0] - left) <= state.BOTH_SKINS:
            _add_manifold_point(manifold, point, pose)


@compiled
def _collide_with_block(manifold: Record, block: Record, shape: Record, pose: Pose) -> None:
    """Adds to the manifold the points at which a posed shape touches a block."""
    still = (ORIGIN, UNTURNED)
    block_face, block_gap = _max_separation(block, still, shape, pose)
    if block_gap > state.BOTH_SKINS:
        return
    body_face, body_gap = _max_separation(shape, pose, block, still)
    if body_gap > state.BOTH_SKINS:
        return
    manifold.is_body_face = body_gap > _RELATIVE_LEAD * block_gap + _ABSOLUTE_LEAD
    if manifold.is_body_face:
        reference, reference_pose, face, other, other_pose = shape, pose, body_face, block, still
    else:
        reference, reference_pose, face, other, other_pose = block, still, block_face, shape, pose
    facing = other_pose[1].conjugate() * (reference_pose[1] * reference.normals[face])
    first, second = _edge_ends(other, other_pose, _most_aligned_face(other, negate(facing)), face)
    left, right = reference.corners[face], reference.corners[next_corner(reference, face)]
    along = normalise(right - left)
    manifold.face_point, manifold.face_normal = multiply(HALF, left + right), right_normal(along)
    along = reference_pose[1] * along
    left, right = to_world(reference_pose, left), to_world(reference_pose, right)
    limit = state.BOTH_SKINS - dot(along, left)
    count, first, second = _clip_segment(first, second, negate(along), limit, face)
    if count == 2:
        limit = dot(along, right) + state.BOTH_SKINS
        end = next_corner(reference, face)
        count, first, second = _clip_segment(first, second, along, limit, end)
    normal = right_normal(along)
    for point in (first, second):
        if count == 2 and dot(normal, point[0]) - dot(normal, left) <= state.BOTH_SKINS:
            _add_manifold_point(manifold, point, pose)


@compiled
def _max_separation(shape: Record, pose: Pose, other: Record, other_pose: Pose) -> tuple[int, Real]:
    """Returns the face of `shape` from which `other` is farthest, and that separation.

    The search climbs from the face that looks toward the other shape.
    """
    toward = to_world(other_pose, other.centroid) - to_world(pose, shape.centroid)
    face = _most_aligned_face(shape, pose[1].conjugate() * toward)
    gap = _face_gap(shape, pose, face, other, other_pose)
    behind = _face_gap(shape, pose, (face + shape.count - 1) % shape.count, other, other_pose)
    ahead = _face_gap(shape, pose, next_corner(shape, face), other, other_pose)
    turn, next_gap = (shape.count - 1, behind) if behind > gap and behind > ahead else (1, ahead)
    while next_gap > gap:
        face, gap = (face + turn) % shape.count, next_gap
        next_gap = _face_gap(shape, pose, (face + turn) % shape.count, other, other_pose)
    return face, gap


@compiled
def _face_gap(shape: Record, pose: Pose, face: int, other: Record, other_pose: Pose) -> Real:
    """Returns the signed distance of the deepest corner of `other` from one face of `shape`."""
    normal = pose[1] * shape.normals[face]
    deepest = other.corners[farthest_corner(other, negate(other_pose[1].conjugate() * normal))]
    return dot(to_world(other_pose, deepest) - to_world(pose, shape.corners[face]), normal)


@compiled
def _most_aligned_face(shape: Record, direction: Vector) -> int:
    """Returns the index of the shape's face whose normal points most nearly along `direction`."""
    best, most = 0, -LARGEST
    for face in range(shape.count):
        alignment = dot(shape.normals[face], direction)
        if alignment > most:
            best, most = face, alignment
    return best


@inlined
def _edge_ends(shape: Record, pose: Pose, edge: int, reference: int) -> tuple[ClipPoint, ClipPoint]:
    """Returns both ends of a posed shape's edge, in the world's frame, for clipping."""
    end = next_corner(shape, edge)
    return (
        (to_world(pose, shape.corners[edge]), _FACE + reference, edge),
        (to_world(pose, shape.corners[end]), _FACE + reference, end),
    )


@compiled
def _clip_segment(
    first: ClipPoint, second: ClipPoint, normal: Vector, limit: Real, corner: int
) -> tuple[int, ClipPoint, ClipPoint]:
    """Cuts off the part of a segment that lies beyond `limit` along `normal`.

    Returns:
        How many ends remain, and the two ends.
    """
    before, after = dot(normal, first[0]) - limit, dot(normal, second[0]) - limit
    if before * after < ZERO:
        cut = first[0] + multiply(before / (before - after), second[0] - first[0])
        return 2, (first if before < ZERO else second), (cut, corner, _FACE | first[2])
    return (before <= ZERO) + (after <= ZERO), first, second


@compiled
def _add_manifold_point(manifold: Record, end: ClipPoint, pose: Pose) -> None:
    """Appends a clipped point to the manifold, with the features that identify it later."""
    point, reference, other = end
    ground, body = (other, reference) if manifold.is_body_face else (reference, other)
    manifold.points[manifold.count] = point if manifold.is_body_face else to_local(pose, point)
    manifold.features[manifold.count] = 2 * _FACE * ground + body
    manifold.count += 1
