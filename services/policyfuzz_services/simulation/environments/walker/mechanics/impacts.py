"""Keeps fast bodies from passing into the ground within a step.

The earliest impact is taken first: its body goes back to that time, is stopped by the ground alone,
and moves on for the rest of the step. Impacts are rare and full of branches, so this uses one lane.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker.mechanics import contact_forces, contacts
from policyfuzz_services.simulation.environments.walker.mechanics.lanes import (
    load_body,
    move,
    place,
    store_body,
)
from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    EPSILON,
    ONE,
    ZERO,
    Real,
    Record,
    compiled,
    lesser,
    scaled,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    SLOP,
    STEP,
    VELOCITY_ITERATIONS,
)
from policyfuzz_services.simulation.environments.walker.mechanics.time_of_impact import (
    NO_IMPACT,
    time_of_impact,
)

_MOST_REPEATS, _MOST_CONSTRAINTS, _POSITION_ITERATIONS = 8, 32, 20
_CORRECTED_SHARE, _TOLERATED_OVERLAP = np.float32(0.75), np.float32(1.5) * SLOP
_LATEST = ONE - np.float32(10) * EPSILON


@compiled
def resolve_impacts(walker: Record, lanes: Record, scratch: Array, simplex: Record) -> None:
    while True:
        first, time = _earliest(walker, simplex)
        if time > _LATEST:
            break
        contact = walker.contacts[first]
        body = walker.bodies[contact.body]
        before = body.start_time, body.start_centre, body.start_angle, body.centre, body.angle
        _skip_to(body, time)
        place(body, body.start_centre, body.start_angle)
        contacts.update_contact(contact, body)
        contact.is_timed, contact.impacts = False, contact.impacts + 1
        if contact.manifold.count:
            _rebound(walker, first, time, lanes, scratch)
        else:
            contact.is_dismissed = True
            body.start_time, body.start_centre, body.start_angle = before[:3]
            place(body, before[3], before[4])
    for index in range(BODIES):
        walker.bodies[index].start_time = ZERO
    for index in range(walker.contact_count):
        contact = walker.contacts[index]
        contact.is_timed, contact.impacts, walker.piece_times[contact.piece] = False, 0, ZERO


@compiled
def _earliest(walker: Record, simplex: Record) -> tuple[int, Real]:
    first, earliest = 0, ONE
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        body = walker.bodies[contact.body]
        if contact.is_dismissed or contact.impacts > _MOST_REPEATS or not body.is_awake:
            continue
        if not contact.is_timed:
            # Both count from the later one's last impact, even if that was with another body.
            if body.start_time < walker.piece_times[contact.piece]:
                _skip_to(body, walker.piece_times[contact.piece])
            walker.piece_times[contact.piece] = start = body.start_time
            share = time_of_impact(body, contact.shape, simplex)
            time = ONE if share == NO_IMPACT else lesser(start + (ONE - start) * share, ONE)
            contact.impact_time, contact.is_timed = time, True
        if contact.impact_time < earliest:
            first, earliest = index, contact.impact_time
    return first, earliest


@compiled
def _skip_to(body: Record, time: Real) -> None:
    """Lets the body's move start at that time."""
    share = (time - body.start_time) / (ONE - body.start_time)
    body.start_centre = scaled(ONE - share, body.start_centre) + scaled(share, body.centre)
    body.start_angle, body.start_time = (ONE - share) * body.start_angle + share * body.angle, time


@compiled
def _rebound(walker: Record, first: int, time: Real, lanes: Record, scratch: Array) -> None:
    own = walker.contacts[first].body
    body, count, scratch[0].contact = walker.bodies[own], 1, first
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        if contact.body == own and index != first and count < _MOST_CONSTRAINTS:
            contacts.update_contact(contact, body)
            if contact.manifold.count:
                scratch[count].contact, count = index, count + 1
        contact.is_timed &= contact.body != own

    load_body(lanes, 0, body)
    for _ in range(_POSITION_ITERATIONS):
        least = ZERO
        for index in range(count):
            manifold = walker.contacts[scratch[index].contact].manifold
            separation = contact_forces.correct_position(manifold, body, lanes, 0, _CORRECTED_SHARE)
            least = lesser(least, separation)
        if least >= -_TOLERATED_OVERLAP:
            break
    store_body(lanes, 0, body)
    body.start_centre, body.start_angle = body.centre, body.angle

    for index in range(count):
        contact_forces.set_up(scratch[index], 0, walker, scratch[index].contact)
        walker.piece_times[walker.contacts[scratch[index].contact].piece] = time
    _correct_velocity(lanes, scratch, count)
    move(lanes, 0, (ONE - time) * STEP)
    store_body(lanes, 0, body)
    contacts.renew_reach(body)
    contacts.add_contacts(walker)


@compiled
def _correct_velocity(lanes: Record, scratch: Array, count: int) -> None:
    for _ in range(VELOCITY_ITERATIONS):
        has_changed = False
        for index in range(count):
            own = scratch[index]
            before = _impulses(own)
            contact_forces.correct_velocity(own, lanes)
            has_changed |= _impulses(own) != before
        # An iteration that changes no impulse would only be repeated.
        if not has_changed:
            return


@compiled
def _impulses(own: Record) -> tuple[Real, ...]:
    normal, tangent = own.normal_impulses, own.tangent_impulses
    return normal[0], normal[1], tangent[0], tangent[1]
