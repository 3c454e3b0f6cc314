"""Puts Gymnasium's walker together, at the start of its course."""

import numpy as np

from policyfuzz_services.simulation.environments.walker.course import (
    CELL,
    LEVEL,
    SCALE,
    START_CELLS,
)
from policyfuzz_services.simulation.environments.walker.mechanics.constraints import UPPER_BODIES
from policyfuzz_services.simulation.environments.walker.mechanics.contacts import REACH
from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    ONE,
    ZERO,
    Real,
    Record,
    Vector,
    compiled,
    dot,
    rotation_by,
    scaled,
    swung,
    to_world,
)
from policyfuzz_services.simulation.environments.walker.mechanics.shapes import (
    box_around,
    complete_polygon,
    mass_of,
    widened,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import BODIES, HULL, JOINTS

_GROUND_FRICTION, _GRAVITY = 2.5, -10j
_HIP_HEIGHT, _LEG_WIDTH, _LEG_LENGTH = -8 / SCALE, 8 / SCALE, 34 / SCALE
_START = complex(CELL * START_CELLS / 2, LEVEL + 2 * _LEG_LENGTH)
_HULL = np.array(
    [complex(x / SCALE, y / SCALE) for x, y in ((34, -8), (34, 1), (6, 9), (-30, 9), (-30, -8))],
    np.complex64,
)
_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j], np.complex64)
_SQUARE_NORMALS = np.array([complex(0, -1), 1, 1j, -1], np.complex64)


@compiled
def assemble(walker: Record) -> None:
    walker.gravity, walker.ground_friction = _GRAVITY, _GROUND_FRICTION
    for index in range(BODIES):
        body, density = walker.bodies[index], ONE
        if index == HULL:
            body.shape.count, body.friction, body.origin, density = 5, 0.1, _START, np.float32(5)
            for corner in range(5):
                body.shape.corners[corner] = _HULL[corner]
            complete_polygon(body.shape)
        else:
            _leg_part(body, index % 2 == 0, -0.05 if index <= 2 else 0.05)
        body.rotation = rotation_by(body.angle)
        mass, centre, inertia = mass_of(body.shape, density)
        set_mass(body, mass, scaled(ONE / mass, scaled(mass, centre)), inertia)
        low, high = box_around(body.shape, (body.origin, body.rotation))
        body.reach.low, body.reach.high = widened(low, high, REACH)
        body.has_new_reach = True
    for index in range(JOINTS):
        joint, is_knee = walker.joints[index], index % 2 == 1
        joint.upper = UPPER_BODIES[index]
        joint.upper_anchor = complex(0, -_LEG_LENGTH / 2 if is_knee else _HIP_HEIGHT)
        joint.lower_anchor = complex(0, _LEG_LENGTH / 2)
        joint.least_angle, joint.most_angle = (-1.6, -0.1) if is_knee else (-0.8, 1.1)
        joint.rest_angle = walker.bodies[index + 1].angle - walker.bodies[joint.upper].angle


@compiled
def _leg_part(body: Record, is_shin: bool, tilt: float) -> None:
    width, depth = (
        (0.8 * _LEG_WIDTH, _LEG_LENGTH * 3 / 2) if is_shin else (_LEG_WIDTH, _LEG_LENGTH / 2)
    )
    body.shape.count, body.friction, body.angle = 4, 0.2, tilt
    body.origin = complex(_START.real, _START.imag - depth - _HIP_HEIGHT)
    for index in range(4):
        corner = _SQUARE[index]
        body.shape.corners[index] = complex(corner.real * width / 2, corner.imag * _LEG_LENGTH / 2)
        body.shape.normals[index] = _SQUARE_NORMALS[index]


@compiled
def set_mass(body: Record, mass: Real, centre: Vector, inertia: Real) -> None:
    """The inertia is about the body's origin, whose place and velocity stay as they are."""
    body.mass, body.inverse_mass, body.local_centre = mass, ONE / mass, centre
    body.inertia = inertia - mass * dot(centre, centre)
    body.inverse_inertia = ONE / body.inertia if inertia > ZERO else ZERO
    before, body.centre = body.centre, to_world((body.origin, body.rotation), centre)
    body.velocity += swung(body.spin, body.centre - before)
