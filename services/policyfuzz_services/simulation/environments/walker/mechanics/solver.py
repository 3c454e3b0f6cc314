"""The constraint solver: one step of several walkers under gravity, joints and contacts.

The iterations of one walker are a long chain of dependent operations, so the processor would mostly
wait. The solver therefore works on a copy of up to `LANES` walkers, one in each vector lane, and
its loops over lanes compile to vector instructions. Few contacts touch at any time, so those are
solved one by one, each on a single lane.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.mechanics import joints
from policyfuzz_services.simulation.environments.walker.mechanics.geometry import (
    HALF,
    LARGEST,
    ORIGIN,
    TWO,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    arm_velocity,
    clamp,
    compiled,
    cross,
    dot,
    inlined,
    length,
    maximum,
    minimum,
    multiply,
    negate,
    pose_at,
    reciprocal,
    right_normal,
    to_world,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    INDEX,
    JOINTS,
    REAL,
    SKIN,
    SLOP,
    STEP,
    VECTOR,
    VELOCITY_ITERATIONS,
    record,
)

LANES, _VECTOR = 32, 8
_MOST_TURN = HALF * np.float32(np.pi)
PROGRESS = record(is_settled=(INDEX, LANES), is_within_slop=(INDEX, LANES))

_POSITION_ITERATIONS = 60
_CORRECTED_SHARE, _TOLERATED_OVERLAP = np.float32(0.2), np.float32(3) * SLOP
_RESTING_SPEED, _SECONDS_TO_SLEEP = np.float32(0.01), HALF
# From the second foot up to the hull, and down to the first.
_JOINT_ORDER = (3, 2, 0, 1)
UPPER_BODIES = (0, 1, 0, 3)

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


def _lane_record(names: str) -> np.dtype[np.void]:
    """Returns a structured dtype with one float32 in every lane for each word of `names`."""
    return record(**dict.fromkeys(names.split(), (REAL, LANES)))


BODY_LANES = _lane_record("vx vy spin x y angle inverse_mass inverse_inertia")
JOINT_LANES = _lane_record(
    # The anchors from each body's centre: turned as at the start of the step, and unturned.
    "upper_x upper_y lower_x lower_y upper_local_x upper_local_y lower_local_x lower_local_y "
    # The symmetric matrix from impulses to velocities, its first cofactors, and two reciprocals of
    # determinants: of the whole, and of the part without the stop.
    "kxx kxy kxz kyy kyz kzz cofactor_x cofactor_y cofactor_z whole_scale point_scale "
    "motor_mass motor_speed motor_limit stop stop_angle rest_angle "
    "impulse_x impulse_y stop_impulse motor_impulse"
)
BLOCK = record(bodies=(BODY_LANES, BODIES), joints=(JOINT_LANES, JOINTS), progress=PROGRESS)


@inlined
def _round_up_to_vectors(count: int) -> int:
    """Rounds a number of lanes up to whole SIMD vectors.

    Solving a few idle lanes too is faster than solving a remainder one by one.
    """
    return (count + _VECTOR - 1) // _VECTOR * _VECTOR


@compiled
def load_body(lanes: Record, lane: int, body: Record) -> None:
    """Copies a body's position, velocity and inverse masses into one lane of the solver."""
    lanes.vx[lane], lanes.vy[lane] = body.velocity.real, body.velocity.imag
    lanes.x[lane], lanes.y[lane] = body.centre.real, body.centre.imag
    lanes.spin[lane], lanes.angle[lane] = body.spin, body.angle
    lanes.inverse_mass[lane], lanes.inverse_inertia[lane] = body.inverse_mass, body.inverse_inertia


@compiled
def store_body(lanes: Record, lane: int, body: Record) -> None:
    """Copies a body's position and velocity back from one lane of the solver."""
    body.velocity, body.spin = complex(lanes.vx[lane], lanes.vy[lane]), lanes.spin[lane]
    set_pose(body, complex(lanes.x[lane], lanes.y[lane]), lanes.angle[lane])


@inlined
def set_pose(body: Record, centre: Real, angle: Real) -> None:
    """Puts a body at this centre of mass and angle, and updates its origin and rotation."""
    body.centre, body.angle = centre, angle
    body.origin, body.rotation = pose_at(centre, angle, body.local_centre)


@compiled
def integrate_position(lanes: Record, lane: int, seconds: Real) -> None:
    """Moves the body in one lane by its velocity for `seconds`.

    The body is slowed so that it moves at most two metres and a quarter turn.
    """
    velocity, spin = complex(lanes.vx[lane], lanes.vy[lane]), lanes.spin[lane]
    shift, turn = multiply(seconds, velocity), seconds * spin
    if dot(shift, shift) > TWO * TWO:
        velocity = multiply(TWO / length(shift), velocity)
    if turn * turn > _MOST_TURN * _MOST_TURN:
        spin *= _MOST_TURN / abs(turn)
    lanes.vx[lane], lanes.vy[lane], lanes.spin[lane] = velocity.real, velocity.imag, spin
    lanes.x[lane] += seconds * velocity.real
    lanes.y[lane] += seconds * velocity.imag
    lanes.angle[lane] += seconds * spin


@compiled
def solve_step(walkers: Array, rows: Array, block: Record, scratch: Array) -> None:
    """Advances the walkers in `rows`, at most `LANES`, by one time step.

    `scratch` has room for a constraint for each contact.
    """
    count = 0
    for lane in range(len(rows)):
        count = _load_walker(walkers[rows[lane]], block, lane, scratch, count)
    _solve_velocities(block, _round_up_to_vectors(len(rows)), scratch, count)
    for index in range(count):
        constraint = scratch[index]
        contact = walkers[rows[constraint.lane]].contacts[constraint.contact]
        _store_contact_impulses(constraint, contact.manifold)
    for lane in range(len(rows)):
        for index in range(BODIES):
            integrate_position(block.bodies[index], lane, STEP)
    _solve_positions(walkers, rows, block, scratch, count)
    for lane in range(len(rows)):
        walker = walkers[rows[lane]]
        for index in range(BODIES):
            store_body(block.bodies[index], lane, walker.bodies[index])
        for index in range(JOINTS):
            joints.store_joint(block.joints[index], lane, walker.joints[index])
        _sleep_if_at_rest(walker, block.progress.is_settled[lane])


@compiled
def _load_walker(walker: Record, block: Record, lane: int, scratch: Array, count: int) -> int:
    """Applies gravity and forces to a walker, and loads its parts and contacts into a lane.

    Returns:
        The number of constraints in `scratch`, with this walker's added.
    """
    for index in range(BODIES):
        body = walker.bodies[index]
        body.start_centre, body.start_angle, body.is_awake = body.centre, body.angle, True
        body.velocity += multiply(STEP, walker.gravity + multiply(body.inverse_mass, body.force))
        body.force = ORIGIN
        load_body(block.bodies[index], lane, body)
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        if contact.manifold.count:
            constraint, count = scratch[count], count + 1
            set_up_constraint(constraint, lane, walker, index)
            _warm_start_contact(constraint, contact.manifold, block.bodies[contact.body])
    for index in _JOINT_ORDER:
        joints.load_joint(block, lane, walker, index)
    return count


@compiled
def _solve_velocities(block: Record, width: int, scratch: Array, count: int) -> None:
    """Runs all velocity iterations over the joints of `width` lanes and `count` contacts."""
    bodies = block.bodies
    for _ in range(VELOCITY_ITERATIONS):
        for index in _JOINT_ORDER:
            upper, lower = bodies[UPPER_BODIES[index]], bodies[index + 1]
            joints.solve_joint_velocities(block.joints[index], upper, lower, width)
        for index in range(count):
            constraint = scratch[index]
            solve_contact_velocity(constraint, bodies[constraint.body])


@compiled
def _solve_positions(
    walkers: Array, rows: Array, block: Record, scratch: Array, count: int
) -> None:
    """Iteratively removes the overlaps with the ground and the gaps in the joints of all walkers.

    A walker stops after the first iteration that finds all its errors within the slop.
    """
    bodies, progress, width = block.bodies, block.progress, _round_up_to_vectors(len(rows))
    for lane in range(LANES):
        progress.is_settled[lane] = lane >= len(rows)
    for _ in range(_POSITION_ITERATIONS):
        for lane in range(LANES):
            progress.is_within_slop[lane] = True
        for index in range(count):
            constraint = scratch[index]
            if not progress.is_settled[constraint.lane]:
                walker = walkers[rows[constraint.lane]]
                manifold = walker.contacts[constraint.contact].manifold
                body = walker.bodies[constraint.body]
                separation = solve_contact_position(
                    manifold, body, bodies[constraint.body], constraint.lane, _CORRECTED_SHARE
                )
                progress.is_within_slop[constraint.lane] &= separation >= -_TOLERATED_OVERLAP
        for index in _JOINT_ORDER:
            upper, lower = bodies[UPPER_BODIES[index]], bodies[index + 1]
            joints.solve_joint_positions(block.joints[index], upper, lower, progress, width)
        settled = 0
        for lane in range(LANES):
            progress.is_settled[lane] |= progress.is_within_slop[lane]
            settled += progress.is_settled[lane]
        if settled == LANES:
            return


@compiled
def _sleep_if_at_rest(walker: Record, is_settled: int) -> None:
    """Zeroes the velocities of a walker that has rested for half a second."""
    least = LARGEST
    for index in range(BODIES):
        body = walker.bodies[index]
        is_turning = body.spin * body.spin > joints.ANGLE_SLOP * joints.ANGLE_SLOP
        is_moving = dot(body.velocity, body.velocity) > _RESTING_SPEED * _RESTING_SPEED
        body.rest_seconds = ZERO if is_turning or is_moving else body.rest_seconds + STEP
        least = min(least, body.rest_seconds)
    if not (is_settled and least >= _SECONDS_TO_SLEEP):
        return
    for index in range(BODIES):
        body = walker.bodies[index]
        body.is_awake, body.rest_seconds, body.velocity, body.spin = False, ZERO, ORIGIN, ZERO


@inlined
def _point_against_face(manifold: Record, point: int, pose: Pose) -> tuple[Vector, Vector, Real]:
    """Returns a contact point in the world, its face's normal, and its height above that face."""
    if manifold.is_body_face:
        place, normal = manifold.points[point], pose[1] * manifold.face_normal
        return place, normal, dot(place - to_world(pose, manifold.face_point), normal)
    place = to_world(pose, manifold.points[point])
    return place, manifold.face_normal, dot(place - manifold.face_point, manifold.face_normal)


@compiled
def set_up_constraint(constraint: Record, lane: int, walker: Record, contact: int) -> None:
    """Fills a constraint with the arms and effective masses of one contact, and zero impulses."""
    manifold, index = walker.contacts[contact].manifold, walker.contacts[contact].body
    body = walker.bodies[index]
    constraint.lane, constraint.body = lane, index
    constraint.contact, constraint.count = contact, manifold.count
    constraint.friction = np.sqrt(walker.ground_friction * body.friction)
    pose = pose_at(body.centre, body.angle, body.local_centre)
    for point in range(manifold.count):
        place, normal, height = _point_against_face(manifold, point, pose)
        # The force acts midway between the two skins.
        on_face_skin = place + multiply(SKIN - height, normal)
        middle = multiply(HALF, on_face_skin + (place - multiply(SKIN, normal)))
        constraint.arms[point] = arm = middle - body.centre
        constraint.normal = normal = negate(normal) if manifold.is_body_face else normal
        along, across = cross(arm, normal), cross(arm, right_normal(normal))
        constraint.normal_masses[point] = reciprocal(_inverse_effective_mass(body, along, along))
        constraint.tangent_masses[point] = reciprocal(_inverse_effective_mass(body, across, across))
        constraint.normal_impulses[point] = constraint.tangent_impulses[point] = ZERO
    if constraint.count == 2:
        first = cross(constraint.arms[0], constraint.normal)
        second = cross(constraint.arms[1], constraint.normal)
        constraint.coupling[0] = k11 = _inverse_effective_mass(body, first, first)
        constraint.coupling[1] = k12 = _inverse_effective_mass(body, first, second)
        constraint.coupling[2] = k22 = _inverse_effective_mass(body, second, second)
        determinant = k11 * k22 - k12 * k12
        scale = reciprocal(determinant)
        constraint.inverse_coupling[0], constraint.inverse_coupling[2] = scale * k22, scale * k11
        constraint.inverse_coupling[1] = -scale * k12
        # Points that nearly coincide act as one.
        constraint.count = 2 if k11 * k11 < _WORST_CONDITION * determinant else 1


@inlined
def _inverse_effective_mass(body: Record, lever: Real, other_lever: Real) -> Real:
    """Returns a body's change of speed at one lever arm for a unit impulse at another."""
    return body.inverse_mass + body.inverse_inertia * lever * other_lever


@compiled
def _warm_start_contact(constraint: Record, manifold: Record, lanes: Record) -> None:
    """Applies to a contact's body the impulses that the contact had in the last step."""
    for point in range(constraint.count):
        constraint.normal_impulses[point] = normal = manifold.normal_impulses[point]
        constraint.tangent_impulses[point] = tangent = manifold.tangent_impulses[point]
        friction = multiply(tangent, right_normal(constraint.normal))
        push = multiply(normal, constraint.normal) + friction
        _apply_impulse(lanes, constraint.lane, push, cross(constraint.arms[point], push))


@compiled
def _store_contact_impulses(constraint: Record, manifold: Record) -> None:
    """Copies a constraint's impulses to its manifold, for the next step to start from."""
    for point in range(constraint.count):
        manifold.normal_impulses[point] = constraint.normal_impulses[point]
        manifold.tangent_impulses[point] = constraint.tangent_impulses[point]


@inlined
def _apply_impulse(lanes: Record, lane: int, push: Vector, twist: Real) -> None:
    """Changes the velocity of the body in one lane by a linear and an angular impulse."""
    lanes.vx[lane] += lanes.inverse_mass[lane] * push.real
    lanes.vy[lane] += lanes.inverse_mass[lane] * push.imag
    lanes.spin[lane] += lanes.inverse_inertia[lane] * twist


@inlined
def _point_speed(lanes: Record, lane: int, arm: Vector, direction: Vector) -> Real:
    """Returns the speed along `direction` of the point at `arm` from a lane's body's centre."""
    velocity = complex(lanes.vx[lane], lanes.vy[lane]) + arm_velocity(lanes.spin[lane], arm)
    return dot(velocity, direction)


@inlined
def solve_contact_velocity(constraint: Record, lanes: Record) -> None:
    """Runs one velocity iteration of a contact: friction, and then the normal impulses.

    Friction comes first, since not sinking in matters more.
    """
    _solve_friction(constraint, lanes, 0)
    if constraint.count == 2:
        _solve_friction(constraint, lanes, 1)
        _solve_two_normal_impulses(constraint, lanes)
        return
    arm, before = constraint.arms[0], constraint.normal_impulses[0]
    speed = _point_speed(lanes, constraint.lane, arm, constraint.normal)
    wanted = before - constraint.normal_masses[0] * speed
    constraint.normal_impulses[0] = impulse = maximum(wanted, ZERO)
    push = multiply(impulse - before, constraint.normal)
    _apply_impulse(lanes, constraint.lane, push, cross(arm, push))


@inlined
def _solve_friction(constraint: Record, lanes: Record, point: int) -> None:
    """Applies the friction impulse at one contact point, within the limit of its normal impulse."""
    arm, tangent = constraint.arms[point], right_normal(constraint.normal)
    before = constraint.tangent_impulses[point]
    speed = _point_speed(lanes, constraint.lane, arm, tangent)
    wanted = before - constraint.tangent_masses[point] * speed
    limit = constraint.friction * constraint.normal_impulses[point]
    constraint.tangent_impulses[point] = impulse = clamp(wanted, -limit, limit)
    push = multiply(impulse - before, tangent)
    _apply_impulse(lanes, constraint.lane, push, cross(arm, push))


@compiled
def _solve_two_normal_impulses(constraint: Record, lanes: Record) -> None:
    """Solves and applies the normal impulses of a contact's two points together.

    It tries both points, the first, the second and neither, until none pulls or sinks in.
    """
    k, inverse = constraint.coupling, constraint.inverse_coupling
    a1, a2 = constraint.normal_impulses[0], constraint.normal_impulses[1]
    lane, arms, normal = constraint.lane, constraint.arms, constraint.normal
    b1 = _point_speed(lanes, lane, arms[0], normal) - (k[0] * a1 + k[1] * a2)
    b2 = _point_speed(lanes, lane, arms[1], normal) - (k[1] * a1 + k[2] * a2)
    x1, x2 = -(inverse[0] * b1 + inverse[1] * b2), -(inverse[1] * b1 + inverse[2] * b2)
    if not (x1 >= ZERO and x2 >= ZERO):
        x1, x2 = -constraint.normal_masses[0] * b1, -constraint.normal_masses[1] * b2
        if x1 >= ZERO and k[1] * x1 + b2 >= ZERO:
            x2 = ZERO
        elif x2 >= ZERO and k[1] * x2 + b1 >= ZERO:
            x1 = ZERO
        elif b1 >= ZERO and b2 >= ZERO:
            x1 = x2 = ZERO
        else:
            return
    constraint.normal_impulses[0], constraint.normal_impulses[1] = x1, x2
    first, second = multiply(x1 - a1, constraint.normal), multiply(x2 - a2, constraint.normal)
    _apply_impulse(lanes, lane, first + second, cross(arms[0], first) + cross(arms[1], second))


@compiled
def solve_contact_position(
    manifold: Record, body: Record, lanes: Record, lane: int, share: Real
) -> Real:
    """Removes `share` of a body's overlap with the ground, and returns the least separation."""
    centre, angle, least = complex(lanes.x[lane], lanes.y[lane]), lanes.angle[lane], ZERO
    for point in range(manifold.count):
        pose = pose_at(centre, angle, body.local_centre)
        place, normal, height = _point_against_face(manifold, point, pose)
        normal = negate(normal) if manifold.is_body_face else normal
        separation, arm = height - SKIN - SKIN, place - centre
        least, lever = minimum(least, separation), cross(arm, normal)
        overlap = clamp(share * (separation + SLOP), -_MOST_CORRECTION, ZERO)
        push = multiply(-overlap / _inverse_effective_mass(body, lever, lever), normal)
        centre += multiply(body.inverse_mass, push)
        angle += body.inverse_inertia * cross(arm, push)
    lanes.x[lane], lanes.y[lane], lanes.angle[lane] = centre.real, centre.imag, angle
    return least
