"""One step of up to `LANES` walkers under gravity, their joints and their contacts."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.mechanics import contact_forces, joints
from policyfuzz_services.simulation.environments.walker.mechanics.lanes import (
    LANES,
    load_body,
    move,
    store_body,
    whole_vectors,
)
from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    LARGEST,
    ORIGIN,
    ZERO,
    Record,
    compiled,
    dot,
    scaled,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    JOINTS,
    SLOP,
    STEP,
    VELOCITY_ITERATIONS,
)

_POSITION_ITERATIONS = 60
_CORRECTED_SHARE, _TOLERATED_OVERLAP = np.float32(0.2), np.float32(3) * SLOP
_RESTING_SPEED, _SECONDS_TO_SLEEP = np.float32(0.01), HALF
# From the second foot up to the hull, and down to the first.
_JOINT_ORDER = (3, 2, 0, 1)
UPPER_BODIES = (0, 1, 0, 3)


@compiled
def solve(walkers: Array, rows: Array, block: Record, scratch: Array) -> None:
    """`scratch` has room for a constraint for each contact."""
    count = 0
    for lane in range(len(rows)):
        count = _load(walkers[rows[lane]], block, lane, scratch, count)
    _correct_velocities(block, whole_vectors(len(rows)), scratch, count)
    for index in range(count):
        own = scratch[index]
        contact_forces.store_impulses(own, walkers[rows[own.lane]].contacts[own.contact].manifold)
    for lane in range(len(rows)):
        for index in range(BODIES):
            move(block.bodies[index], lane, STEP)
    _correct_positions(walkers, rows, block, scratch, count)
    for lane in range(len(rows)):
        walker = walkers[rows[lane]]
        for index in range(BODIES):
            store_body(block.bodies[index], lane, walker.bodies[index])
        for index in range(JOINTS):
            joints.store_joint(block.joints[index], lane, walker.joints[index])
        _sleep_if_at_rest(walker, block.progress.is_settled[lane])


@compiled
def _load(walker: Record, block: Record, lane: int, scratch: Array, count: int) -> int:
    """Returns the number of constraints, with this walker's added."""
    for index in range(BODIES):
        body = walker.bodies[index]
        body.start_centre, body.start_angle, body.is_awake = body.centre, body.angle, True
        body.velocity += scaled(STEP, walker.gravity + scaled(body.inverse_mass, body.force))
        body.force = ORIGIN
        load_body(block.bodies[index], lane, body)
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        if contact.manifold.count:
            own, count = scratch[count], count + 1
            contact_forces.set_up(own, lane, walker, index)
            contact_forces.apply_last_impulses(own, contact.manifold, block.bodies[contact.body])
    for index in _JOINT_ORDER:
        joints.load_joint(block, lane, walker, index)
    return count


@compiled
def _correct_velocities(block: Record, width: int, scratch: Array, count: int) -> None:
    bodies = block.bodies
    for _ in range(VELOCITY_ITERATIONS):
        for index in _JOINT_ORDER:
            joints.correct_velocities(
                block.joints[index], bodies[UPPER_BODIES[index]], bodies[index + 1], width
            )
        for index in range(count):
            own = scratch[index]
            contact_forces.correct_velocity(own, bodies[own.body])


@compiled
def _correct_positions(
    walkers: Array, rows: Array, block: Record, scratch: Array, count: int
) -> None:
    """A walker stops after the first iteration that finds all its errors within the slop."""
    bodies, progress, width = block.bodies, block.progress, whole_vectors(len(rows))
    for lane in range(LANES):
        progress.is_settled[lane] = lane >= len(rows)
    for _ in range(_POSITION_ITERATIONS):
        for lane in range(LANES):
            progress.is_within_slop[lane] = True
        for index in range(count):
            own = scratch[index]
            if not progress.is_settled[own.lane]:
                walker = walkers[rows[own.lane]]
                manifold, body = walker.contacts[own.contact].manifold, walker.bodies[own.body]
                separation = contact_forces.correct_position(
                    manifold, body, bodies[own.body], own.lane, _CORRECTED_SHARE
                )
                progress.is_within_slop[own.lane] &= separation >= -_TOLERATED_OVERLAP
        for index in _JOINT_ORDER:
            upper, lower = bodies[UPPER_BODIES[index]], bodies[index + 1]
            joints.correct_positions(block.joints[index], upper, lower, progress, width)
        settled = 0
        for lane in range(LANES):
            progress.is_settled[lane] |= progress.is_within_slop[lane]
            settled += progress.is_settled[lane]
        if settled == LANES:
            return


@compiled
def _sleep_if_at_rest(walker: Record, is_settled: int) -> None:
    """A walker that has rested for a while loses its velocities. Its motors wake it again."""
    least = LARGEST
    for index in range(BODIES):
        body = walker.bodies[index]
        is_turning = body.spin * body.spin > joints.ANGLE_SLOP * joints.ANGLE_SLOP
        is_moving = dot(body.velocity, body.velocity) > _RESTING_SPEED * _RESTING_SPEED
        body.rest_seconds = ZERO if is_turning or is_moving else body.rest_seconds + STEP
        least = min(least, body.rest_seconds)
    for index in range(BODIES if is_settled and least >= _SECONDS_TO_SLEEP else 0):
        body = walker.bodies[index]
        body.is_awake, body.rest_seconds, body.velocity, body.spin = False, ZERO, ORIGIN, ZERO
