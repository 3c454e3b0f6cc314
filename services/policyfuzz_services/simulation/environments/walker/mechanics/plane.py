"""Vectors of the plane as complex64 numbers, so that a rotation is a product."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np

Real: TypeAlias = Any
Vector: TypeAlias = Any
Record: TypeAlias = Any
"""One of the structured types of `state`, passed by reference."""
Pose: TypeAlias = tuple[Vector, Vector]
"""A body's origin, and its rotation."""

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F, **options: Any) -> F:
    """For what only compiled code calls. It must use no `:=`, which Numba fails to type."""
    options |= {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**options)(function))


def inlined(function: F) -> F:
    return compiled(function, forceinline=True)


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


@inlined
def rotation_by(angle: Real) -> Vector:
    """Equal to that library's cosine and sine below 120 rad, but with no call or branch."""
    x = np.float64(angle)
    quarters = np.floor((np.trunc(x * _QUARTERS) + 2.0**23) * 2.0**-24)
    x = x - quarters * _QUARTER_HEAD - quarters * _QUARTER_TAIL
    x2 = x * x
    x3, x4 = x2 * x, x2 * x2
    sine = np.float32(x + x3 * _S1 + x3 * x2 * (_S2 + x2 * _S3))
    cosine = np.float32(1.0 + x2 * _C1 + x4 * _C2 + x4 * x2 * (_C3 + x2 * _C4))
    quadrant = np.float32(quarters - 4.0 * np.floor(0.25 * quarters))
    turned = complex(-sine, cosine) if (quadrant == 1) | (quadrant == 3) else complex(cosine, sine)
    return negated(turned) if quadrant >= 2 else turned


@inlined
def negated(v: Vector) -> Vector:
    return complex(-v.real, -v.imag)


@inlined
def scaled(factor: Real, v: Vector) -> Vector:
    return complex(factor * v.real, factor * v.imag)


@inlined
def dot(a: Vector, b: Vector) -> Real:
    return a.real * b.real + a.imag * b.imag


@inlined
def cross(a: Vector, b: Vector) -> Real:
    return a.real * b.imag - a.imag * b.real


@inlined
def swung(spin: Real, arm: Vector) -> Vector:
    """The velocity of the end of a turning arm."""
    return complex(-spin * arm.imag, spin * arm.real)


@inlined
def right_of(v: Vector) -> Vector:
    return complex(v.imag, -v.real)


@inlined
def length(v: Vector) -> Real:
    return np.sqrt(dot(v, v))


@inlined
def unit(v: Vector) -> Vector:
    size = length(v)
    return v if size < EPSILON else scaled(ONE / size, v)


@inlined
def lesser(a: Real, b: Real) -> Real:
    return a if a < b else b


@inlined
def greater(a: Real, b: Real) -> Real:
    return a if a > b else b


@inlined
def clamped(value: Real, low: Real, high: Real) -> Real:
    return greater(low, lesser(value, high))


@inlined
def reciprocal(value: Real) -> Real:
    return ONE / value if value != ZERO else ZERO


@inlined
def to_world(pose: Pose, point: Vector) -> Vector:
    return pose[1] * point + pose[0]


@inlined
def to_local(pose: Pose, point: Vector) -> Vector:
    return pose[1].conjugate() * (point - pose[0])


@compiled
def pose_at(centre: Vector, angle: Real, local_centre: Vector) -> Pose:
    rotation = rotation_by(angle)
    return centre - rotation * local_centre, rotation
