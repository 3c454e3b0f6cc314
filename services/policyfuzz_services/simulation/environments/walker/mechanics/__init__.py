"""Rigid-body physics for the walker's one mechanism: five bodies, four motor joints, fixed ground.

The walker amplifies the last bit, so every expression has the float32 operations, in their order,
that Box2D 2.3 has under Gymnasium. Rearranging one changes the episodes; the tests compare them
with Box2D's. Terms that vanish because the ground neither moves nor yields are left out.

Python calls `assemble`, `set_mass` and `step`, which are compiled once and then kept on disk. A
step goes through `contacts`, `solver` (with `joints`) and `impacts`.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.walker import course
from policyfuzz_services.simulation.environments.walker.mechanics import (
    contacts,
    impacts,
    solver,
    state,
)
from policyfuzz_services.simulation.environments.walker.mechanics.geometry import (
    ONE,
    ZERO,
    Real,
    Record,
    Vector,
    arm_velocity,
    bounding_box,
    compiled,
    complete_polygon,
    dot,
    mass_properties,
    multiply,
    rotation_by,
    to_world,
    widen_box,
)

_GROUND_FRICTION, _GRAVITY = 2.5, -10j
_HIP_HEIGHT, _LEG_WIDTH, _LEG_LENGTH = -8 / course.SCALE, 8 / course.SCALE, 34 / course.SCALE
_START = complex(course.CELL * course.START_CELLS / 2, course.LEVEL + 2 * _LEG_LENGTH)
_HULL = np.array(
    [
        complex(x / course.SCALE, y / course.SCALE)
        for x, y in ((34, -8), (34, 1), (6, 9), (-30, 9), (-30, -8))
    ],
    np.complex64,
)
_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j], np.complex64)
_SQUARE_NORMALS = np.array([complex(0, -1), 1, 1j, -1], np.complex64)


@compiled
def _assemble_walker(walker: Record) -> None:
    """Fills a zeroed record with the bodies and joints of Gymnasium's walker, at the start."""
    walker.gravity, walker.ground_friction = _GRAVITY, _GROUND_FRICTION
    for index in range(state.BODIES):
        body, density = walker.bodies[index], ONE
        if index == state.HULL:
            body.shape.count, body.friction, body.origin, density = 5, 0.1, _START, np.float32(5)
            for corner in range(5):
                body.shape.corners[corner] = _HULL[corner]
            complete_polygon(body.shape)
        else:
            _shape_leg_part(body, index % 2 == 0, -0.05 if index <= 2 else 0.05)
        body.rotation = rotation_by(body.angle)
        mass, centre, inertia = mass_properties(body.shape, density)
        _set_body_mass(body, mass, multiply(ONE / mass, multiply(mass, centre)), inertia)
        low, high = bounding_box(body.shape, (body.origin, body.rotation))
        body.reach.low, body.reach.high = widen_box(low, high, contacts.REACH)
        body.has_new_reach = True
    for index in range(state.JOINTS):
        joint, is_knee = walker.joints[index], index % 2 == 1
        joint.upper = solver.UPPER_BODIES[index]
        joint.upper_anchor = complex(0, -_LEG_LENGTH / 2 if is_knee else _HIP_HEIGHT)
        joint.lower_anchor = complex(0, _LEG_LENGTH / 2)
        joint.least_angle, joint.most_angle = (-1.6, -0.1) if is_knee else (-0.8, 1.1)
        joint.rest_angle = walker.bodies[index + 1].angle - walker.bodies[joint.upper].angle


@compiled
def _shape_leg_part(body: Record, is_shin: bool, tilt: float) -> None:
    """Gives a body the box, the friction and the starting pose of a thigh or a shin."""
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
def _set_body_mass(body: Record, mass: Real, centre: Vector, inertia: Real) -> None:
    """Sets a body's mass, centre of mass and inertia.

    The inertia is about the body's origin, whose place and velocity stay as they are.
    """
    body.mass, body.inverse_mass, body.local_centre = mass, ONE / mass, centre
    body.inertia = inertia - mass * dot(centre, centre)
    body.inverse_inertia = ONE / body.inertia if inertia > ZERO else ZERO
    before, body.centre = body.centre, to_world((body.origin, body.rotation), centre)
    body.velocity += arm_velocity(body.spin, body.centre - before)


def make_workspace() -> tuple[Array, Array, Array]:
    """Allocates the scratch arrays that `step` takes after the walkers and the rows."""
    return (
        np.zeros(1, solver.BLOCK),
        np.empty(solver.LANES * state.MOST_CONTACTS, solver.CONSTRAINT),
        np.zeros(1, impacts.SIMPLEX),
    )


def _compile_entry_points(version: str) -> tuple[Callable[..., Any], ...]:
    """Returns the functions `assemble`, `set_mass` and `step`, cached by Numba under `version`.

    Numba's cache overlooks changes in other files, but not those of a closure's variables.
    """

    def assemble(walkers: Array) -> str:
        """Builds every walker of the array at its starting place."""
        for row in range(len(walkers)):
            _assemble_walker(walkers[row])
        return version

    def set_mass(bodies: Array, index: int, mass: Real, centre: Vector, inertia: Real) -> str:
        """Sets the mass, centre of mass and inertia of the body at `index`."""
        _set_body_mass(bodies[index], mass, centre, inertia)
        return version

    def step(walkers: Array, rows: Array, blocks: Array, scratch: Array, simplices: Array) -> str:
        """Advances the walkers in `rows` by one time step, `LANES` at a time."""
        for start in range(0, len(rows), solver.LANES):
            block_rows = rows[start : start + solver.LANES]
            for row in block_rows:
                contacts.add_contacts(walkers[row])
                contacts.update_contacts(walkers[row])
            solver.solve_step(walkers, block_rows, blocks[0], scratch)
            for row in block_rows:
                for index in range(state.BODIES):
                    contacts.renew_reach(walkers[row].bodies[index])
                contacts.add_contacts(walkers[row])
                impacts.resolve_impacts(walkers[row], blocks[0].bodies[0], scratch, simplices[0])
        return version

    cached: Any = numba.njit(cache=True, error_model="numpy")
    return cached(assemble), cached(set_mass), cached(step)


def _hash_sources() -> str:
    """Returns a hash of all the source files that the compiled physics depends on."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "course.py"]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


assemble, set_mass, step = _compile_entry_points(_hash_sources())
