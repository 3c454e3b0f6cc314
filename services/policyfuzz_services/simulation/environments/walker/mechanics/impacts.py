"""Continuous collision detection, which keeps fast bodies from passing into the ground in a step.

The earliest impact is taken first: its body goes back to that time, is stopped by the ground alone,
and moves on for the rest of the step. Impacts are rare and full of branches, so this uses one lane.

The time of an impact comes from conservative advancement. The nearest features give an axis that
separates the shapes. A root search finds when the gap along it closes; the body advances to that
time, and the axis is chosen again.

The nearest features come from Gilbert, Johnson and Keerthi's method (GJK). It looks for the point
nearest to the origin among the differences of the two shapes' points. A *simplex* of up to three
differences of corners moves toward it.
"""

from typing import TypeAlias

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.mechanics import contacts, solver, state
from policyfuzz_services.simulation.environments.walker.mechanics.geometry import (
    EPSILON,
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
    cross,
    dot,
    farthest_corner,
    inlined,
    length,
    maximum,
    minimum,
    multiply,
    negate,
    normalise,
    pose_at,
    right_normal,
    to_world,
)

_MOST_REPEATS, _MOST_CONSTRAINTS, _POSITION_ITERATIONS = 8, 32, 20
_CORRECTED_SHARE, _TOLERATED_OVERLAP = np.float32(0.75), np.float32(1.5) * state.SLOP
_LATEST = ONE - np.float32(10) * EPSILON

_TARGET = max(state.SLOP, state.BOTH_SKINS - np.float32(3) * state.SLOP)
_TOLERANCE = np.float32(0.25) * state.SLOP
_FULL_TURN = TWO * np.float32(np.pi)
_MOST_AXES, _MOST_CORNERS, _MOST_ROOT_STEPS = 20, 16, 50
# Well beyond the target, its tolerance and the rounding of an axis.
_CLEARANCE = 0.01
# From a body's origin; a disturbance may move its centre away from that.
_FARTHEST_CORNER = 1.25
_NO_IMPACT = -ONE
_CORNERS, _GROUND_FACE, _BODY_FACE = range(3)

TimedGap: TypeAlias = tuple[Real, Real]
Axis: TypeAlias = tuple[int, Vector, Vector]
"""A separating axis: its kind, a point of its face, and its direction, in the frame of that face.
"""

_MOST_GJK_ITERATIONS = 20

_VERTEX = state.record(
    ground=state.INDEX,
    body=state.INDEX,
    on_body=state.VECTOR,
    difference=state.VECTOR,
    weight=state.REAL,
)
SIMPLEX = state.record(count=state.INDEX, size=state.REAL, vertices=(_VERTEX, 3))


@compiled
def resolve_impacts(walker: Record, lanes: Record, scratch: Array, simplex: Record) -> None:
    """Handles, in order of time, each impact of a walker's bodies on the ground in this step."""
    while True:
        first, time = _earliest_impact(walker, simplex)
        if time > _LATEST:
            break
        contact = walker.contacts[first]
        body = walker.bodies[contact.body]
        before = body.start_time, body.start_centre, body.start_angle, body.centre, body.angle
        _advance_start(body, time)
        solver.set_pose(body, body.start_centre, body.start_angle)
        contacts.update_contact(contact, body)
        contact.is_timed, contact.impacts = False, contact.impacts + 1
        if contact.manifold.count:
            _solve_impact(walker, first, time, lanes, scratch)
        else:
            contact.is_dismissed = True
            body.start_time, body.start_centre, body.start_angle = before[:3]
            solver.set_pose(body, before[3], before[4])
    for index in range(state.BODIES):
        walker.bodies[index].start_time = ZERO
    for index in range(walker.contact_count):
        contact = walker.contacts[index]
        contact.is_timed, contact.impacts, walker.piece_times[contact.piece] = False, 0, ZERO


@compiled
def _earliest_impact(walker: Record, simplex: Record) -> tuple[int, Real]:
    """Returns the index of the contact with the earliest impact, and its time within the step."""
    first, earliest = 0, ONE
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        body = walker.bodies[contact.body]
        if contact.is_dismissed or contact.impacts > _MOST_REPEATS or not body.is_awake:
            continue
        if not contact.is_timed:
            # Both count from the later one's last impact, even if that was with another body.
            if body.start_time < walker.piece_times[contact.piece]:
                _advance_start(body, walker.piece_times[contact.piece])
            walker.piece_times[contact.piece] = start = body.start_time
            share = _time_of_impact(body, contact.shape, simplex)
            time = ONE if share == _NO_IMPACT else minimum(start + (ONE - start) * share, ONE)
            contact.impact_time, contact.is_timed = time, True
        if contact.impact_time < earliest:
            first, earliest = index, contact.impact_time
    return first, earliest


@compiled
def _advance_start(body: Record, time: Real) -> None:
    """Moves the start of a body's sweep forward to `time`, a share of the step."""
    share = (time - body.start_time) / (ONE - body.start_time)
    body.start_centre = multiply(ONE - share, body.start_centre) + multiply(share, body.centre)
    body.start_angle, body.start_time = (ONE - share) * body.start_angle + share * body.angle, time


@compiled
def _solve_impact(walker: Record, first: int, time: Real, lanes: Record, scratch: Array) -> None:
    """Stops the body of contact `first` against the ground at `time`, and ends its move."""
    body_index = walker.contacts[first].body
    body, count, scratch[0].contact = walker.bodies[body_index], 1, first
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        if contact.body == body_index and index != first and count < _MOST_CONSTRAINTS:
            contacts.update_contact(contact, body)
            if contact.manifold.count:
                scratch[count].contact, count = index, count + 1
        contact.is_timed &= contact.body != body_index

    solver.load_body(lanes, 0, body)
    for _ in range(_POSITION_ITERATIONS):
        least = ZERO
        for index in range(count):
            manifold = walker.contacts[scratch[index].contact].manifold
            separation = solver.solve_contact_position(manifold, body, lanes, 0, _CORRECTED_SHARE)
            least = minimum(least, separation)
        if least >= -_TOLERATED_OVERLAP:
            break
    solver.store_body(lanes, 0, body)
    body.start_centre, body.start_angle = body.centre, body.angle

    for index in range(count):
        solver.set_up_constraint(scratch[index], 0, walker, scratch[index].contact)
        walker.piece_times[walker.contacts[scratch[index].contact].piece] = time
    _solve_impact_velocity(lanes, scratch, count)
    solver.integrate_position(lanes, 0, (ONE - time) * state.STEP)
    solver.store_body(lanes, 0, body)
    contacts.renew_reach(body)
    contacts.add_contacts(walker)


@compiled
def _solve_impact_velocity(lanes: Record, scratch: Array, count: int) -> None:
    """Iterates the velocity constraints of an impact's contacts until no impulse changes."""
    for _ in range(state.VELOCITY_ITERATIONS):
        has_changed = False
        for index in range(count):
            constraint = scratch[index]
            before = _constraint_impulses(constraint)
            solver.solve_contact_velocity(constraint, lanes)
            has_changed |= _constraint_impulses(constraint) != before
        # An iteration that changes no impulse would only be repeated.
        if not has_changed:
            return


@compiled
def _constraint_impulses(constraint: Record) -> tuple[Real, ...]:
    """Returns the normal and the tangent impulses of a contact's two points."""
    normal, tangent = constraint.normal_impulses, constraint.tangent_impulses
    return normal[0], normal[1], tangent[0], tangent[1]


@compiled
def _time_of_impact(body: Record, ground: Record, simplex: Record) -> Real:
    """Returns the share of its remaining move at which a body hits the ground, or `_NO_IMPACT`."""
    if _stays_clear(body, ground):
        return _NO_IMPACT
    time, simplex.count = ZERO, 0
    for _ in range(_MOST_AXES):
        pose = _pose_at_time(body, time)
        # A body that overlaps already is left to the contact's own correction.
        gap = _gjk_distance(simplex, ground, body.shape, pose)
        if gap < _TARGET + _TOLERANCE:
            return time if gap > ZERO else _NO_IMPACT
        axis, end = _separating_axis(simplex, ground, body.shape, pose), ONE
        for _ in range(_MOST_CORNERS):
            pose = _pose_at_time(body, end)
            on_ground, on_body = _support_points(axis, ground, body.shape, pose)
            last = _gap_along_axis(axis, on_ground, on_body, pose)
            if last > _TARGET + _TOLERANCE:
                return _NO_IMPACT
            if last > _TARGET - _TOLERANCE:
                time = end
                break
            first = _gap_along_axis(axis, on_ground, on_body, _pose_at_time(body, time))
            if first <= _TARGET + _TOLERANCE:
                return _NO_IMPACT if first < _TARGET - _TOLERANCE else time
            end = _find_contact_time(body, axis, (on_ground, on_body), (time, first), (end, last))
    return _NO_IMPACT


@compiled
def _stays_clear(body: Record, ground: Record) -> bool:
    """Whether a body's whole move stays beyond one side of a piece of ground, and cannot hit it."""
    arm = _FARTHEST_CORNER + abs(body.local_centre.real) + abs(body.local_centre.imag)
    # A turning corner leaves the straight line between its ends by at most this much.
    needed = _CLEARANCE + arm * (body.angle - body.start_angle) ** 2 / 8
    start = pose_at(body.start_centre, body.start_angle, body.local_centre)
    left, right, bottom, top, above = LARGEST, -LARGEST, LARGEST, -LARGEST, LARGEST
    for pose in (start, (body.origin, body.rotation)):
        for corner in range(body.shape.count):
            point = to_world(pose, body.shape.corners[corner])
            left, right = minimum(left, point.real), maximum(right, point.real)
            bottom, top = minimum(bottom, point.imag), maximum(top, point.imag)
            above = minimum(above, dot(ground.corners[0] - point, ground.normals[0]))
    if ground.count == 2:
        gap = max(above, left - ground.corners[1].real, ground.corners[0].real - right)
    else:
        low, high = ground.corners[3], ground.corners[1]
        gap = max(bottom - high.imag, left - high.real, low.real - right, low.imag - top)
    return bool(gap > needed)


@compiled
def _pose_at_time(body: Record, time: Real) -> Pose:
    """Returns a body's pose after the share `time` of its remaining move."""
    turns = _FULL_TURN * np.floor(body.start_angle / _FULL_TURN)
    angle = (ONE - time) * (body.start_angle - turns) + time * (body.angle - turns)
    centre = multiply(ONE - time, body.start_centre) + multiply(time, body.centre)
    return pose_at(centre, angle, body.local_centre)


@compiled
def _separating_axis(simplex: Record, ground: Record, shape: Record, pose: Pose) -> Axis:
    """Returns the axis that separates a shape from the ground, by the simplex's features."""
    first, second = simplex.vertices[0], simplex.vertices[1]
    on_ground, on_body = ground.corners[first.ground], shape.corners[first.body]
    if simplex.count == 1:
        return _CORNERS, ORIGIN, normalise(to_world(pose, on_body) - on_ground)
    if first.ground == second.ground:
        kind, start, end = _BODY_FACE, on_body, shape.corners[second.body]
    else:
        kind, start, end = _GROUND_FACE, on_ground, ground.corners[second.ground]
    middle, normal = multiply(HALF, start + end), normalise(right_normal(end - start))
    is_reversed = _gap_along_axis((kind, middle, normal), on_ground, on_body, pose) < ZERO
    return kind, middle, negate(normal) if is_reversed else normal


@inlined
def _support_points(axis: Axis, ground: Record, shape: Record, pose: Pose) -> tuple[Vector, Vector]:
    """Returns the corners of the ground and of the shape that lie deepest along an axis."""
    kind, _, normal = axis
    if kind == _BODY_FACE:
        return ground.corners[farthest_corner(ground, negate(pose[1] * normal))], ORIGIN
    on_body = shape.corners[farthest_corner(shape, pose[1].conjugate() * negate(normal))]
    return ground.corners[farthest_corner(ground, normal)], on_body


@compiled
def _gap_along_axis(axis: Axis, on_ground: Vector, on_body: Vector, pose: Pose) -> Real:
    """Returns the gap along an axis between a corner of the ground and one of the body."""
    kind, middle, normal = axis
    if kind == _BODY_FACE:
        return dot(on_ground - to_world(pose, middle), pose[1] * normal)
    return dot(to_world(pose, on_body) - (middle if kind == _GROUND_FACE else on_ground), normal)


@compiled
def _find_contact_time(
    body: Record, axis: Axis, corners: tuple[Vector, Vector], early: TimedGap, late: TimedGap
) -> Real:
    """Returns the time at which the gap between two corners along an axis closes to the target.

    Bisection and the secant rule take turns. `early` and `late` are each a time with its gap.
    """
    latest = late[0]
    for step in range(_MOST_ROOT_STEPS):
        time = HALF * (early[0] + late[0])
        if step % 2:
            time = early[0] + (_TARGET - early[1]) * (late[0] - early[0]) / (late[1] - early[1])
        gap = _gap_along_axis(axis, corners[0], corners[1], _pose_at_time(body, time))
        if abs(gap - _TARGET) < _TOLERANCE:
            return time
        early, late = ((time, gap), late) if gap > _TARGET else (early, (time, gap))
    return latest


@compiled
def _gjk_distance(simplex: Record, ground: Record, shape: Record, pose: Pose) -> Real:
    """Returns the distance between a posed shape and a piece of ground, by GJK.

    The search starts from the simplex of the last call, if that has a vertex, and leaves the
    nearest.
    """
    vertices = simplex.vertices
    for index in range(simplex.count):
        _locate_vertex(vertices[index], ground, shape, pose)
    size = _simplex_size(simplex)
    has_changed = size < HALF * simplex.size or TWO * simplex.size < size or size < EPSILON
    if not simplex.count or (simplex.count > 1 and has_changed):
        simplex.count, vertices[0].ground, vertices[0].body = 1, 0, 0
        _locate_vertex(vertices[0], ground, shape, pose)
    for _ in range(_MOST_GJK_ITERATIONS):
        tried = 0
        for index in range(simplex.count):
            tried |= _vertex_bit(vertices[index])
        if simplex.count == 2:
            _nearest_on_segment(simplex)
        elif simplex.count == 3:
            _nearest_on_triangle(simplex)
        if simplex.count == 3:
            return ZERO
        direction = negate(vertices[0].difference)
        if simplex.count == 2:
            along = vertices[1].difference - vertices[0].difference
            is_left = cross(along, direction) > ZERO
            direction = negate(right_normal(along)) if is_left else right_normal(along)
        if dot(direction, direction) < EPSILON * EPSILON:
            break
        added = vertices[simplex.count]
        added.ground = farthest_corner(ground, negate(direction))
        added.body = farthest_corner(shape, pose[1].conjugate() * direction)
        if tried & _vertex_bit(added):
            break
        _locate_vertex(added, ground, shape, pose)
        simplex.count += 1
    simplex.size, first, second = _simplex_size(simplex), vertices[0], vertices[1]
    if simplex.count == 1:
        return length(first.difference)
    on_ground = multiply(first.weight, ground.corners[first.ground])
    on_ground += multiply(second.weight, ground.corners[second.ground])
    on_body = multiply(first.weight, first.on_body) + multiply(second.weight, second.on_body)
    return length(on_ground - on_body)


@inlined
def _vertex_bit(vertex: Record) -> int:
    """Returns a bit that identifies the pair of corners of a simplex's vertex."""
    return 1 << int(8 * vertex.ground + vertex.body)


@compiled
def _locate_vertex(vertex: Record, ground: Record, shape: Record, pose: Pose) -> None:
    """Sets a simplex vertex's point on the body, and its offset from the ground's corner."""
    vertex.on_body = to_world(pose, shape.corners[vertex.body])
    vertex.difference = vertex.on_body - ground.corners[vertex.ground]


@inlined
def _simplex_size(simplex: Record) -> Real:
    """Returns the length of a simplex that is a segment, and otherwise 0."""
    vertices = simplex.vertices
    return length(vertices[0].difference - vertices[1].difference) if simplex.count == 2 else ZERO


@inlined
def _line_weights(simplex: Record, first: int, second: int) -> tuple[Real, Real]:
    """Returns two vertices' unnormalised weights for their line's point nearest the origin."""
    a, b = simplex.vertices[first].difference, simplex.vertices[second].difference
    return dot(b, b - a), -dot(a, b - a)


@inlined
def _reduce_to_vertex(simplex: Record, vertex: int) -> None:
    """Reduces a simplex to one of its vertices."""
    simplex.count, simplex.vertices[0] = 1, simplex.vertices[vertex]


@inlined
def _reduce_to_segment(simplex: Record, first: Real, second: Real) -> None:
    """Reduces a simplex to its first two vertices, with these weights normalised."""
    scale = ONE / (first + second)
    simplex.count = 2
    simplex.vertices[0].weight, simplex.vertices[1].weight = first * scale, second * scale


@compiled
def _nearest_on_segment(simplex: Record) -> None:
    """Reduces a simplex of two vertices to the feature that is nearest to the origin."""
    first, second = _line_weights(simplex, 0, 1)
    if second <= ZERO or first <= ZERO:
        _reduce_to_vertex(simplex, 0 if second <= ZERO else 1)
    else:
        _reduce_to_segment(simplex, first, second)


@compiled
def _nearest_on_triangle(simplex: Record) -> None:
    """Reduces a simplex of three vertices to the corner or the side that is nearest to the origin.

    The simplex stays whole if the origin lies within it.
    """
    vertices = simplex.vertices
    a, b, c = vertices[0].difference, vertices[1].difference, vertices[2].difference
    ab, ac = _line_weights(simplex, 0, 1), _line_weights(simplex, 0, 2)
    bc = _line_weights(simplex, 1, 2)
    area = cross(b - a, c - a)
    if ab[1] <= ZERO and ac[1] <= ZERO:
        simplex.count = 1
    elif ab[0] > ZERO and ab[1] > ZERO and area * cross(a, b) <= ZERO:
        _reduce_to_segment(simplex, ab[0], ab[1])
    elif ac[0] > ZERO and ac[1] > ZERO and area * cross(c, a) <= ZERO:
        vertices[1] = vertices[2]
        _reduce_to_segment(simplex, ac[0], ac[1])
    elif ab[0] <= ZERO and bc[1] <= ZERO:
        _reduce_to_vertex(simplex, 1)
    elif ac[0] <= ZERO and bc[0] <= ZERO:
        _reduce_to_vertex(simplex, 2)
    elif bc[0] > ZERO and bc[1] > ZERO and area * cross(b, c) <= ZERO:
        vertices[0] = vertices[2]
        _reduce_to_segment(simplex, bc[1], bc[0])
