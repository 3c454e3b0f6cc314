"""Keeps a body out of the ground, with friction.

Few contacts touch at any time, so these run one by one, on a single lane of a body.
"""

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    clamped,
    compiled,
    cross,
    dot,
    greater,
    inlined,
    lesser,
    negated,
    pose_at,
    reciprocal,
    right_of,
    scaled,
    swung,
    to_world,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    INDEX,
    REAL,
    SKIN,
    SLOP,
    VECTOR,
    record,
)

_MOST_CORRECTION, _WORST_CONDITION = map(np.float32, (0.2, 1_000))

CONSTRAINT = record(
    # Unsigned, so that indexing with them needs no test for a negative value.
    lane=np.uint32,
    body=np.uint32,
    contact=INDEX,
    count=INDEX,
    friction=REAL,
    normal=VECTOR,
    arms=(VECTOR, 2),
    normal_masses=(REAL, 2),
    tangent_masses=(REAL, 2),
    normal_impulses=(REAL, 2),
    tangent_impulses=(REAL, 2),
    # For two points, the entries 11, 12 and 22 of the matrix from impulses to velocities.
    coupling=(REAL, 3),
    inverse_coupling=(REAL, 3),
)


@inlined
def _against_face(manifold: Record, point: int, pose: Pose) -> tuple[Vector, Vector, Real]:
    """Returns the point, the face's normal, and the point's height above the face."""
    if manifold.is_body_face:
        place, normal = manifold.points[point], pose[1] * manifold.face_normal
        return place, normal, dot(place - to_world(pose, manifold.face_point), normal)
    place = to_world(pose, manifold.points[point])
    return place, manifold.face_normal, dot(place - manifold.face_point, manifold.face_normal)


@compiled
def set_up(own: Record, lane: int, walker: Record, contact: int) -> None:
    """Its impulses start at zero."""
    manifold, index = walker.contacts[contact].manifold, walker.contacts[contact].body
    body = walker.bodies[index]
    own.lane, own.body, own.contact, own.count = lane, index, contact, manifold.count
    own.friction = np.sqrt(walker.ground_friction * body.friction)
    pose = pose_at(body.centre, body.angle, body.local_centre)
    for point in range(manifold.count):
        place, normal, height = _against_face(manifold, point, pose)
        # The force acts midway between the two skins.
        middle = scaled(
            HALF, place + scaled(SKIN - height, normal) + (place - scaled(SKIN, normal))
        )
        own.arms[point] = arm = middle - body.centre
        own.normal = normal = negated(normal) if manifold.is_body_face else normal
        along, across = cross(arm, normal), cross(arm, right_of(normal))
        own.normal_masses[point] = reciprocal(_response(body, along, along))
        own.tangent_masses[point] = reciprocal(_response(body, across, across))
        own.normal_impulses[point] = own.tangent_impulses[point] = ZERO
    if own.count == 2:
        first, second = cross(own.arms[0], own.normal), cross(own.arms[1], own.normal)
        own.coupling[0] = k11 = _response(body, first, first)
        own.coupling[1] = k12 = _response(body, first, second)
        own.coupling[2] = k22 = _response(body, second, second)
        determinant = k11 * k22 - k12 * k12
        scale = reciprocal(determinant)
        own.inverse_coupling[0], own.inverse_coupling[2] = scale * k22, scale * k11
        own.inverse_coupling[1] = -scale * k12
        # Points that nearly coincide act as one.
        own.count = 2 if k11 * k11 < _WORST_CONDITION * determinant else 1


@inlined
def _response(body: Record, lever: Real, other_lever: Real) -> Real:
    return body.inverse_mass + body.inverse_inertia * lever * other_lever


@compiled
def apply_last_impulses(own: Record, manifold: Record, lanes: Record) -> None:
    for point in range(own.count):
        own.normal_impulses[point] = normal = manifold.normal_impulses[point]
        own.tangent_impulses[point] = tangent = manifold.tangent_impulses[point]
        push = scaled(normal, own.normal) + scaled(tangent, right_of(own.normal))
        _apply(lanes, own.lane, push, cross(own.arms[point], push))


@compiled
def store_impulses(own: Record, manifold: Record) -> None:
    for point in range(own.count):
        manifold.normal_impulses[point] = own.normal_impulses[point]
        manifold.tangent_impulses[point] = own.tangent_impulses[point]


@inlined
def _apply(lanes: Record, lane: int, push: Vector, twist: Real) -> None:
    lanes.vx[lane] += lanes.inverse_mass[lane] * push.real
    lanes.vy[lane] += lanes.inverse_mass[lane] * push.imag
    lanes.spin[lane] += lanes.inverse_inertia[lane] * twist


@inlined
def _speed(lanes: Record, lane: int, arm: Vector, direction: Vector) -> Real:
    return dot(complex(lanes.vx[lane], lanes.vy[lane]) + swung(lanes.spin[lane], arm), direction)


@inlined
def correct_velocity(own: Record, lanes: Record) -> None:
    """Friction comes first, since not sinking in matters more."""
    _rub(own, lanes, 0)
    if own.count == 2:
        _rub(own, lanes, 1)
        _support_both(own, lanes)
        return
    arm, before = own.arms[0], own.normal_impulses[0]
    wanted = before - own.normal_masses[0] * _speed(lanes, own.lane, arm, own.normal)
    own.normal_impulses[0] = impulse = greater(wanted, ZERO)
    push = scaled(impulse - before, own.normal)
    _apply(lanes, own.lane, push, cross(arm, push))


@inlined
def _rub(own: Record, lanes: Record, point: int) -> None:
    arm, tangent, before = own.arms[point], right_of(own.normal), own.tangent_impulses[point]
    wanted = before - own.tangent_masses[point] * _speed(lanes, own.lane, arm, tangent)
    limit = own.friction * own.normal_impulses[point]
    own.tangent_impulses[point] = impulse = clamped(wanted, -limit, limit)
    push = scaled(impulse - before, tangent)
    _apply(lanes, own.lane, push, cross(arm, push))


@compiled
def _support_both(own: Record, lanes: Record) -> None:
    """Tries both points, the first, the second and neither, until none pulls or sinks in."""
    k, inverse = own.coupling, own.inverse_coupling
    a1, a2 = own.normal_impulses[0], own.normal_impulses[1]
    b1 = _speed(lanes, own.lane, own.arms[0], own.normal) - (k[0] * a1 + k[1] * a2)
    b2 = _speed(lanes, own.lane, own.arms[1], own.normal) - (k[1] * a1 + k[2] * a2)
    x1, x2 = -(inverse[0] * b1 + inverse[1] * b2), -(inverse[1] * b1 + inverse[2] * b2)
    if not (x1 >= ZERO and x2 >= ZERO):
        x1, x2 = -own.normal_masses[0] * b1, -own.normal_masses[1] * b2
        if x1 >= ZERO and k[1] * x1 + b2 >= ZERO:
            x2 = ZERO
        elif x2 >= ZERO and k[1] * x2 + b1 >= ZERO:
            x1 = ZERO
        elif b1 >= ZERO and b2 >= ZERO:
            x1 = x2 = ZERO
        else:
            return
    own.normal_impulses[0], own.normal_impulses[1] = x1, x2
    first, second = scaled(x1 - a1, own.normal), scaled(x2 - a2, own.normal)
    _apply(lanes, own.lane, first + second, cross(own.arms[0], first) + cross(own.arms[1], second))


@compiled
def correct_position(manifold: Record, body: Record, lanes: Record, lane: int, share: Real) -> Real:
    """Removes that share of the overlap. Returns the least separation that it met."""
    centre, angle, least = complex(lanes.x[lane], lanes.y[lane]), lanes.angle[lane], ZERO
    for point in range(manifold.count):
        pose = pose_at(centre, angle, body.local_centre)
        place, normal, height = _against_face(manifold, point, pose)
        normal = negated(normal) if manifold.is_body_face else normal
        separation, arm = height - SKIN - SKIN, place - centre
        least, lever = lesser(least, separation), cross(arm, normal)
        overlap = clamped(share * (separation + SLOP), -_MOST_CORRECTION, ZERO)
        push = scaled(-overlap / _response(body, lever, lever), normal)
        centre += scaled(body.inverse_mass, push)
        angle += body.inverse_inertia * cross(arm, push)
    lanes.x[lane], lanes.y[lane], lanes.angle[lane] = centre.real, centre.imag, angle
    return least
