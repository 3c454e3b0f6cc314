"""Convex shapes: their normals, their mass, and the boxes around them."""

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    ONE,
    ORIGIN,
    ZERO,
    Pose,
    Real,
    Record,
    Vector,
    compiled,
    cross,
    dot,
    greater,
    inlined,
    lesser,
    right_of,
    scaled,
    to_world,
    unit,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import SKIN

_THIRD, _QUARTER = ONE / np.float32(3), np.float32(0.25)


@inlined
def following(shape: Record, corner: int) -> int:
    return corner + 1 if corner + 1 < shape.count else 0


@compiled
def complete_polygon(shape: Record) -> None:
    """Derives the normals and the centroid from the corners."""
    moment, area = ORIGIN, ZERO
    for corner in range(shape.count):
        here, ahead = shape.corners[corner], shape.corners[following(shape, corner)]
        shape.normals[corner] = unit(right_of(ahead - here))
        triangle = HALF * cross(here, ahead)
        area += triangle
        moment += scaled(triangle * _THIRD, here + ahead)
    shape.centroid = scaled(ONE / area, moment)


@compiled
def mass_of(shape: Record, density: Real) -> tuple[Real, Vector, Real]:
    """Returns the mass, its centre, and the inertia about the origin, summed over triangles."""
    middle = ORIGIN
    for corner in range(shape.count):
        middle += shape.corners[corner]
    middle = scaled(ONE / np.float32(shape.count), middle)
    moment, area, inertia = ORIGIN, ZERO, ZERO
    for corner in range(shape.count):
        a, b = shape.corners[corner] - middle, shape.corners[following(shape, corner)] - middle
        triangle = HALF * cross(a, b)
        area += triangle
        moment += scaled(triangle * _THIRD, a + b)
        across = a.real * a.real + b.real * a.real + b.real * b.real
        up = a.imag * a.imag + b.imag * a.imag + b.imag * b.imag
        inertia += _QUARTER * _THIRD * cross(a, b) * (across + up)
    mass, offset = density * area, scaled(ONE / area, moment)
    centre = offset + middle
    return mass, centre, density * inertia + mass * (dot(centre, centre) - dot(offset, offset))


@compiled
def farthest_corner(shape: Record, direction: Vector) -> int:
    best, most = 0, dot(shape.corners[0], direction)
    for corner in range(1, shape.count):
        extent = dot(shape.corners[corner], direction)
        if extent > most:
            best, most = corner, extent
    return best


@inlined
def lower_left(a: Vector, b: Vector) -> Vector:
    return complex(lesser(a.real, b.real), lesser(a.imag, b.imag))


@inlined
def upper_right(a: Vector, b: Vector) -> Vector:
    return complex(greater(a.real, b.real), greater(a.imag, b.imag))


@inlined
def widened(low: Vector, high: Vector, margin: Real) -> tuple[Vector, Vector]:
    return low - complex(margin, margin), high + complex(margin, margin)


@compiled
def box_around(shape: Record, pose: Pose) -> tuple[Vector, Vector]:
    low = high = to_world(pose, shape.corners[0])
    for corner in range(1, shape.count):
        point = to_world(pose, shape.corners[corner])
        low, high = lower_left(low, point), upper_right(high, point)
    return widened(low, high, SKIN)


@inlined
def overlaps(box: Record, low: Vector, high: Vector) -> bool:
    is_beside = low.real > box.high.real or box.low.real > high.real
    return not (is_beside or low.imag > box.high.imag or box.low.imag > high.imag)
