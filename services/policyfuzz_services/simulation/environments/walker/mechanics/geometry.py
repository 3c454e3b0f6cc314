"""Plane vectors and convex shapes, for compiled code.

A vector is a complex64 number, so that a rotation is a product.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.state import SKIN

Real: TypeAlias = Any
Vector: TypeAlias = Any
Record: TypeAlias = Any
"""One of the structured types of `state`, passed by reference."""
Pose: TypeAlias = tuple[Vector, Vector]
"""A body's origin, and its rotation."""

F = TypeVar("F", bound=Callable[..., Any])

# A plain literal would make an expression float64.
ZERO, HALF, ONE, TWO = map(np.float32, (0, 0.5, 1, 2))
EPSILON, LARGEST = np.finfo(np.float32).eps, np.finfo(np.float32).max
ORIGIN, UNTURNED = map(np.complex64, (0, 1))

# The range reduction and the polynomials of the GNU C library's sinf and cosf.
_QUARTERS = float.fromhex("0x1.45F306DC9C883p+23")
_QUARTER_HEAD = float.fromhex("0x1.921FB544p0")
_QUARTER_TAIL = np.pi / 2 - _QUARTER_HEAD
_S1, _S2, _S3 = map(
    float.fromhex, ("-0x1.555545995a603p-3", "0x1.1107605230bc4p-7", "-0x1.994eb3774cf24p-13")
)
_C1, _C2 = map(float.fromhex, ("-0x1.ffffffd0c621cp-2", "0x1.55553e1068f19p-5"))
_C3, _C4 = map(float.fromhex, ("-0x1.6c087e89a359dp-10", "0x1.99343027bf8c3p-16"))

_THIRD, _QUARTER = ONE / np.float32(3), np.float32(0.25)


def compiled(function: F, **options: Any) -> F:
    """Compiles with Numba a function that only compiled code calls.

    The function must use no `:=`, which Numba fails to type.
    """
    options |= {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**options)(function))


def inlined(function: F) -> F:
    """Compiles a function as `compiled` does, and inlines it into its callers."""
    return compiled(function, forceinline=True)


@inlined
def rotation_by(angle: Real) -> Vector:
    """Returns the rotation by `angle`, as the complex number of its cosine and sine.

    Below 120 rad both equal those of the GNU C library, but they need no call or branch.
    """
    x = np.float64(angle)
    quarters = np.floor((np.trunc(x * _QUARTERS) + 2.0**23) * 2.0**-24)
    x = x - quarters * _QUARTER_HEAD - quarters * _QUARTER_TAIL
    x2 = x * x
    x3, x4 = x2 * x, x2 * x2
    sine = np.float32(x + x3 * _S1 + x3 * x2 * (_S2 + x2 * _S3))
    cosine = np.float32(1.0 + x2 * _C1 + x4 * _C2 + x4 * x2 * (_C3 + x2 * _C4))
    quadrant = np.float32(quarters - 4.0 * np.floor(0.25 * quarters))
    turned = complex(-sine, cosine) if (quadrant == 1) | (quadrant == 3) else complex(cosine, sine)
    return negate(turned) if quadrant >= 2 else turned


@inlined
def negate(v: Vector) -> Vector:
    """Returns the vector of the opposite direction."""
    return complex(-v.real, -v.imag)


@inlined
def multiply(factor: Real, v: Vector) -> Vector:
    """Returns the vector times a real factor."""
    return complex(factor * v.real, factor * v.imag)


@inlined
def dot(a: Vector, b: Vector) -> Real:
    """Returns the dot product of two vectors."""
    return a.real * b.real + a.imag * b.imag


@inlined
def cross(a: Vector, b: Vector) -> Real:
    """Returns the scalar cross product of two plane vectors."""
    return a.real * b.imag - a.imag * b.real


@inlined
def arm_velocity(spin: Real, arm: Vector) -> Vector:
    """Returns the velocity of the end of an arm that turns at the angular velocity `spin`."""
    return complex(-spin * arm.imag, spin * arm.real)


@inlined
def right_normal(v: Vector) -> Vector:
    """Returns the vector turned clockwise by a right angle."""
    return complex(v.imag, -v.real)


@inlined
def length(v: Vector) -> Real:
    """Returns the Euclidean length of a vector."""
    return np.sqrt(dot(v, v))


@inlined
def normalise(v: Vector) -> Vector:
    """Returns the vector scaled to length 1, or unchanged if it is nearly zero."""
    size = length(v)
    return v if size < EPSILON else multiply(ONE / size, v)


@inlined
def minimum(a: Real, b: Real) -> Real:
    """Returns the smaller number, with the comparison that Box2D makes."""
    return a if a < b else b


@inlined
def maximum(a: Real, b: Real) -> Real:
    """Returns the larger number, with the comparison that Box2D makes."""
    return a if a > b else b


@inlined
def clamp(value: Real, low: Real, high: Real) -> Real:
    """Returns the value limited to the range from `low` to `high`."""
    return maximum(low, minimum(value, high))


@inlined
def reciprocal(value: Real) -> Real:
    """Returns 1 / value, or 0 if the value is 0."""
    return ONE / value if value != ZERO else ZERO


@inlined
def to_world(pose: Pose, point: Vector) -> Vector:
    """Transforms a point from a body's frame into the world's."""
    return pose[1] * point + pose[0]


@inlined
def to_local(pose: Pose, point: Vector) -> Vector:
    """Transforms a point from the world's frame into a body's."""
    return pose[1].conjugate() * (point - pose[0])


@compiled
def pose_at(centre: Vector, angle: Real, local_centre: Vector) -> Pose:
    """Returns the pose of a body that has this angle and its centre of mass at `centre`."""
    rotation = rotation_by(angle)
    return centre - rotation * local_centre, rotation


@inlined
def next_corner(shape: Record, corner: int) -> int:
    """Returns the index of the corner that follows `corner` counter-clockwise."""
    return corner + 1 if corner + 1 < shape.count else 0


@compiled
def complete_polygon(shape: Record) -> None:
    """Derives a polygon's normals and centroid from its corners, in place."""
    moment, area = ORIGIN, ZERO
    for corner in range(shape.count):
        here, ahead = shape.corners[corner], shape.corners[next_corner(shape, corner)]
        shape.normals[corner] = normalise(right_normal(ahead - here))
        triangle = HALF * cross(here, ahead)
        area += triangle
        moment += multiply(triangle * _THIRD, here + ahead)
    shape.centroid = multiply(ONE / area, moment)


@compiled
def mass_properties(shape: Record, density: Real) -> tuple[Real, Vector, Real]:
    """Returns a polygon's mass, its centre of mass, and its inertia about the origin."""
    middle = ORIGIN
    for corner in range(shape.count):
        middle += shape.corners[corner]
    middle = multiply(ONE / np.float32(shape.count), middle)
    moment, area, inertia = ORIGIN, ZERO, ZERO
    for corner in range(shape.count):
        a, b = shape.corners[corner] - middle, shape.corners[next_corner(shape, corner)] - middle
        triangle = HALF * cross(a, b)
        area += triangle
        moment += multiply(triangle * _THIRD, a + b)
        across = a.real * a.real + b.real * a.real + b.real * b.real
        up = a.imag * a.imag + b.imag * a.imag + b.imag * b.imag
        inertia += _QUARTER * _THIRD * cross(a, b) * (across + up)
    mass, offset = density * area, multiply(ONE / area, moment)
    centre = offset + middle
    return mass, centre, density * inertia + mass * (dot(centre, centre) - dot(offset, offset))


@compiled
def farthest_corner(shape: Record, direction: Vector) -> int:
    """Returns the index of the shape's corner that lies farthest along `direction`."""
    best, most = 0, dot(shape.corners[0], direction)
    for corner in range(1, shape.count):
        extent = dot(shape.corners[corner], direction)
        if extent > most:
            best, most = corner, extent
    return best


@inlined
def lower_left(a: Vector, b: Vector) -> Vector:
    """Returns the point with the smaller x and the smaller y of two points."""
    return complex(minimum(a.real, b.real), minimum(a.imag, b.imag))


@inlined
def upper_right(a: Vector, b: Vector) -> Vector:
    """Returns the point with the larger x and the larger y of two points."""
    return complex(maximum(a.real, b.real), maximum(a.imag, b.imag))


@inlined
def widen_box(low: Vector, high: Vector, margin: Real) -> tuple[Vector, Vector]:
    """Returns the two corners of an axis-aligned box after growing it by `margin` on every side."""
    return low - complex(margin, margin), high + complex(margin, margin)


@compiled
def bounding_box(shape: Record, pose: Pose) -> tuple[Vector, Vector]:
    """Returns the lower left and upper right of the box around a posed shape and its skin."""
    low = high = to_world(pose, shape.corners[0])
    for corner in range(1, shape.count):
        point = to_world(pose, shape.corners[corner])
        low, high = lower_left(low, point), upper_right(high, point)
    return widen_box(low, high, SKIN)


@inlined
def boxes_overlap(box: Record, low: Vector, high: Vector) -> bool:
    """Whether `box` overlaps the axis-aligned box from `low` to `high`."""
    is_beside = low.real > box.high.real or box.low.real > high.real
    return not (is_beside or low.imag > box.high.imag or box.low.imag > high.imag)
