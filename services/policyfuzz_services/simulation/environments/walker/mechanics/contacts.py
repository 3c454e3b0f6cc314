"""Keeps the list of the pieces of ground within each body's reach, and notes when they touch.

Contacts are solved in the order of this list, so it matters in which step each one is made.
"""

import numpy as np

from policyfuzz_services.simulation.environments.walker.course import CELL, CELL_STARTS, CELLS
from policyfuzz_services.simulation.environments.walker.mechanics.collision import collide
from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    LARGEST,
    ORIGIN,
    TWO,
    ZERO,
    Record,
    Vector,
    clamped,
    compiled,
    inlined,
    pose_at,
    right_of,
    scaled,
    unit,
)
from policyfuzz_services.simulation.environments.walker.mechanics.shapes import (
    box_around,
    complete_polygon,
    lower_left,
    overlaps,
    upper_right,
    widened,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    MOST_CONTACTS,
    SKIN,
)

REACH = np.float32(0.1)


@compiled
def renew_reach(body: Record) -> None:
    """If the body's move has left its reach, the new one extends ahead by twice that move."""
    start = pose_at(body.start_centre, body.start_angle, body.local_centre)
    before, now = (
        box_around(body.shape, start),
        box_around(body.shape, (body.origin, body.rotation)),
    )
    low, high = lower_left(before[0], now[0]), upper_right(before[1], now[1])
    reach = body.reach
    if lower_left(reach.low, low) == reach.low and upper_right(reach.high, high) == reach.high:
        return
    low, high = widened(low, high, REACH)
    ahead = scaled(TWO, body.origin - start[0])
    reach.low, reach.high = low + lower_left(ahead, ORIGIN), high + upper_right(ahead, ORIGIN)
    body.has_new_reach = True


@compiled
def add_contacts(walker: Record) -> None:
    """Adds them piece by piece, and for each piece body by body."""
    left, right = LARGEST, -LARGEST
    for index in range(BODIES):
        body = walker.bodies[index]
        if body.has_new_reach:
            left, right = min(left, body.reach.low.real), max(right, body.reach.high.real)
    if not left < right:
        return
    for piece in range(walker.block_count):
        if walker.blocks[piece, 0] < right + CELL and walker.blocks[piece, 1] > left - CELL:
            _meet(walker, piece)
    first, last = clamped(left / CELL - 2, 0, CELLS), clamped(right / CELL + 2, 0, CELLS - 1)
    for cell in range(int(first), int(last)):
        _meet(walker, walker.block_count + cell)
    for index in range(BODIES):
        walker.bodies[index].has_new_reach = False


@inlined
def _diagonal(walker: Record, piece: int) -> tuple[Vector, Vector]:
    """The ends of an edge, or the lower left and the upper right corner of a block."""
    cell = piece - walker.block_count
    if cell >= 0:
        left = complex(CELL_STARTS[cell], walker.heights[cell])
        return left, complex(CELL_STARTS[cell + 1], walker.heights[cell + 1])
    sides = walker.blocks
    return complex(sides[piece, 0], sides[piece, 2]), complex(sides[piece, 1], sides[piece, 3])


@compiled
def _meet(walker: Record, piece: int) -> None:
    first, second = _diagonal(walker, piece)
    low, high = widened(lower_left(first, second), upper_right(first, second), SKIN)
    low, high = widened(low, high, REACH)
    for index in range(BODIES):
        body = walker.bodies[index]
        if not (body.has_new_reach and overlaps(body.reach, low, high)) or _has(
            walker, index, piece
        ):
            continue
        if walker.contact_count == MOST_CONTACTS:
            raise OverflowError("The walker moves too fast for its contacts to be followed.")
        contact = walker.contacts[walker.contact_count]
        walker.contact_count += 1
        contact.body, contact.piece, contact.reach.low, contact.reach.high = index, piece, low, high
        contact.manifold.count = contact.impacts = 0
        contact.is_timed = contact.is_dismissed = False
        _outline(contact.shape, first, second, piece < walker.block_count)
        body.is_awake = True


@inlined
def _has(walker: Record, body: int, piece: int) -> bool:
    count = 0
    for index in range(walker.contact_count):
        count += walker.contacts[index].piece == piece and walker.contacts[index].body == body
    return count > 0


@compiled
def _outline(shape: Record, first: Vector, second: Vector, is_block: bool) -> None:
    if is_block:
        shape.count, shape.corners[1], shape.corners[3] = 4, second, first
        shape.corners[0] = complex(second.real, first.imag)
        shape.corners[2] = complex(first.real, second.imag)
        complete_polygon(shape)
    else:
        shape.count, shape.corners[0], shape.corners[1] = 2, first, second
        shape.normals[0] = right_of(unit(second - first))


@compiled
def update_contacts(walker: Record) -> None:
    """Drops those that are out of reach, and finds where the others touch."""
    for index in range(walker.contact_count - 1, -1, -1):
        contact = walker.contacts[index]
        body = walker.bodies[contact.body]
        if overlaps(body.reach, contact.reach.low, contact.reach.high):
            update_contact(contact, body)
            continue
        if contact.manifold.count:
            body.is_on_ground = False
        walker.contact_count -= 1
        for later in range(index, walker.contact_count):
            walker.contacts[later] = walker.contacts[later + 1]


@compiled
def update_contact(contact: Record, body: Record) -> None:
    """A point that persists keeps its impulses."""
    manifold = contact.manifold
    count, features = manifold.count, (manifold.features[0], manifold.features[1])
    normal = (manifold.normal_impulses[0], manifold.normal_impulses[1])
    tangent = (manifold.tangent_impulses[0], manifold.tangent_impulses[1])
    collide(manifold, contact.shape, body.shape, (body.origin, body.rotation))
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
