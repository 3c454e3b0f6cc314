"""Hinges with a motor and two stops, solved by sequential impulses in all lanes at once.

The loops over lanes compute both sides of each choice and then pick, so that they vectorise.
"""

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    ONE,
    ZERO,
    Real,
    Record,
    Vector,
    clamped,
    compiled,
    cross,
    inlined,
    length,
    negated,
    reciprocal,
    rotation_by,
    scaled,
    swung,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import SLOP, STEP

ANGLE_SLOP, _MOST_CORRECTION = (np.float32(n) / np.float32(180) * np.float32(np.pi) for n in (2, 8))


@compiled
def load_joint(block: Record, lane: int, walker: Record, index: int) -> None:
    """Sets up the joint's equations, and applies the impulses of the last step."""
    joint, own = walker.joints[index], block.joints[index]
    upper, lower = walker.bodies[joint.upper], walker.bodies[index + 1]
    a, b = joint.upper_anchor - upper.local_centre, joint.lower_anchor - lower.local_centre
    own.upper_local_x[lane], own.upper_local_y[lane] = a.real, a.imag
    own.lower_local_x[lane], own.lower_local_y[lane] = b.real, b.imag
    a, b = upper.rotation * a, lower.rotation * b
    own.upper_x[lane], own.upper_y[lane] = a.real, a.imag
    own.lower_x[lane], own.lower_y[lane] = b.real, b.imag
    _load_matrix(own, lane, upper, a, lower, b)

    angle = lower.angle - upper.angle - joint.rest_angle
    stop = -ONE if angle <= joint.least_angle else ONE if angle >= joint.most_angle else ZERO
    if stop != joint.stop:
        joint.stop, joint.stop_impulse = stop, ZERO
    own.stop[lane], own.rest_angle[lane] = stop, joint.rest_angle
    own.stop_angle[lane] = joint.least_angle if stop < ZERO else joint.most_angle
    own.motor_speed[lane], own.motor_limit[lane] = joint.motor_speed, STEP * joint.motor_torque
    own.impulse_x[lane], own.impulse_y[lane] = joint.impulse.real, joint.impulse.imag
    own.stop_impulse[lane], own.motor_impulse[lane] = joint.stop_impulse, joint.motor_impulse
    for body, arm, sign in ((np.int64(joint.upper), a, -ONE), (index + 1, b, ONE)):
        lanes = block.bodies[body]
        twist = cross(arm, joint.impulse) + joint.motor_impulse + joint.stop_impulse
        lanes.vx[lane] += sign * lanes.inverse_mass[lane] * joint.impulse.real
        lanes.vy[lane] += sign * lanes.inverse_mass[lane] * joint.impulse.imag
        lanes.spin[lane] += sign * lanes.inverse_inertia[lane] * twist


@inlined
def _load_matrix(
    own: Record, lane: int, upper: Record, a: Vector, lower: Record, b: Vector
) -> None:
    masses, ia, ib = (
        upper.inverse_mass + lower.inverse_mass,
        upper.inverse_inertia,
        lower.inverse_inertia,
    )
    own.kxx[lane] = xx = masses + a.imag * a.imag * ia + b.imag * b.imag * ib
    own.kxy[lane] = xy = -a.imag * a.real * ia - b.imag * b.real * ib
    own.kxz[lane] = xz = -a.imag * ia - b.imag * ib
    own.kyy[lane] = yy = masses + a.real * a.real * ia + b.real * b.real * ib
    own.kyz[lane] = yz = a.real * ia + b.real * ib
    own.kzz[lane] = zz = ia + ib
    cofactors = _cross3((xy, yy, yz), (xz, yz, zz))
    own.cofactor_x[lane], own.cofactor_y[lane], own.cofactor_z[lane] = cofactors
    own.whole_scale[lane] = reciprocal(_dot3((xx, xy, xz), cofactors))
    own.point_scale[lane], own.motor_mass[lane] = reciprocal(xx * yy - xy * xy), reciprocal(zz)


@compiled
def store_joint(own: Record, lane: int, joint: Record) -> None:
    joint.impulse = complex(own.impulse_x[lane], own.impulse_y[lane])
    joint.stop_impulse, joint.motor_impulse = own.stop_impulse[lane], own.motor_impulse[lane]


@compiled
def correct_velocities(own: Record, upper: Record, lower: Record, width: int) -> None:
    """First the motor; then the impulse that keeps the anchors together, and holds at a stop."""
    for lane in range(width):
        ia, ib = upper.inverse_inertia[lane], lower.inverse_inertia[lane]
        wa, wb = upper.spin[lane], lower.spin[lane]
        before, limit = own.motor_impulse[lane], own.motor_limit[lane]
        wanted = before - own.motor_mass[lane] * (wb - wa - own.motor_speed[lane])
        own.motor_impulse[lane] = motor = clamped(wanted, -limit, limit)
        wa, wb = wa - ia * (motor - before), wb + ib * (motor - before)

        a, b = (
            complex(own.upper_x[lane], own.upper_y[lane]),
            complex(own.lower_x[lane], own.lower_y[lane]),
        )
        va, vb = complex(upper.vx[lane], upper.vy[lane]), complex(lower.vx[lane], lower.vy[lane])
        push, twist = _impulse(own, lane, vb + swung(wb, b) - va - swung(wa, a), wb - wa)
        own.impulse_x[lane] += push.real
        own.impulse_y[lane] += push.imag
        own.stop_impulse[lane] += twist
        va -= scaled(upper.inverse_mass[lane], push)
        vb += scaled(lower.inverse_mass[lane], push)
        upper.vx[lane], upper.vy[lane], lower.vx[lane], lower.vy[lane] = (
            va.real,
            va.imag,
            vb.real,
            vb.imag,
        )
        upper.spin[lane] = wa - ia * (cross(a, push) + twist)
        lower.spin[lane] = wb + ib * (cross(b, push) + twist)


@inlined
def _impulse(own: Record, lane: int, drift: Vector, turning: Real) -> tuple[Vector, Real]:
    """Cancels the anchors' drift, and at a stop the turning too, unless the stop would pull."""
    x = (own.kxx[lane], own.kxy[lane], own.kxz[lane])
    y = (own.kxy[lane], own.kyy[lane], own.kyz[lane])
    z = (own.kxz[lane], own.kyz[lane], own.kzz[lane])
    cofactors = (own.cofactor_x[lane], own.cofactor_y[lane], own.cofactor_z[lane])
    error, scale, held = (
        (drift.real, drift.imag, turning),
        -own.whole_scale[lane],
        own.stop_impulse[lane],
    )
    push = complex(scale * _dot3(error, cofactors), scale * _dot3(x, _cross3(error, z)))
    twist = scale * _dot3(x, _cross3(y, error))
    rest = negated(drift) + complex(held * z[0], held * z[1])
    free = _solved(x[0], x[1], y[1], own.point_scale[lane], rest)
    is_free = (own.stop[lane] == ZERO) | (own.stop[lane] * (held + twist) > ZERO)
    return (free, -held) if is_free else (push, twist)


@compiled
def correct_positions(
    own: Record, upper: Record, lower: Record, progress: Record, width: int
) -> None:
    """Turns the bodies back from beyond a stop, and then closes the gap between the anchors."""
    for lane in range(width):
        ma, ia = upper.inverse_mass[lane], upper.inverse_inertia[lane]
        mb, ib = lower.inverse_mass[lane], lower.inverse_inertia[lane]
        angle_a, angle_b, stop = upper.angle[lane], lower.angle[lane], own.stop[lane]
        beyond = stop * (angle_b - angle_a - own.rest_angle[lane] - own.stop_angle[lane])
        twist = -own.motor_mass[lane] * stop * clamped(beyond - ANGLE_SLOP, ZERO, _MOST_CORRECTION)
        is_moving = progress.is_settled[lane] == 0
        twist = twist if is_moving else ZERO
        angle_a, angle_b = angle_a - ia * twist, angle_b + ib * twist

        a = rotation_by(angle_a) * complex(own.upper_local_x[lane], own.upper_local_y[lane])
        b = rotation_by(angle_b) * complex(own.lower_local_x[lane], own.lower_local_y[lane])
        ca, cb = complex(upper.x[lane], upper.y[lane]), complex(lower.x[lane], lower.y[lane])
        gap = cb + b - ca - a
        xx = ma + mb + ia * a.imag * a.imag + ib * b.imag * b.imag
        xy = -ia * a.real * a.imag - ib * b.real * b.imag
        yy = ma + mb + ia * a.real * a.real + ib * b.real * b.real
        scale = reciprocal(xx * yy - xy * xy)
        push = _solved(xx, xy, yy, -scale if is_moving else ZERO, gap)
        ca, cb = ca - scaled(ma, push), cb + scaled(mb, push)
        upper.x[lane], upper.y[lane], lower.x[lane], lower.y[lane] = (
            ca.real,
            ca.imag,
            cb.real,
            cb.imag,
        )
        upper.angle[lane] = angle_a - ia * cross(a, push)
        lower.angle[lane] = angle_b + ib * cross(b, push)
        progress.is_within_slop[lane] &= (length(gap) <= SLOP) & (beyond <= ANGLE_SLOP)


@inlined
def _solved(xx: Real, xy: Real, yy: Real, scale: Real, v: Vector) -> Vector:
    """Cramer's rule; `scale` is the reciprocal of the determinant."""
    return complex(scale * (yy * v.real - xy * v.imag), scale * (xx * v.imag - xy * v.real))


@inlined
def _dot3(a: tuple[Real, ...], b: tuple[Real, ...]) -> Real:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _cross3(a: tuple[Real, ...], b: tuple[Real, ...]) -> tuple[Real, ...]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
