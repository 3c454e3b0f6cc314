"""The walker's joints: hinges with a motor and two stops, solved by sequential impulses.

All lanes are solved at once. The loops over lanes compute both sides of each choice and then pick,
so that they vectorise.
"""

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.geometry import (
    ONE,
    ZERO,
    Real,
    Record,
    Vector,
    arm_velocity,
    clamp,
    compiled,
    cross,
    inlined,
    length,
    multiply,
    negate,
    reciprocal,
    rotation_by,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import SLOP, STEP

ANGLE_SLOP, _MOST_CORRECTION = (np.float32(n) / np.float32(180) * np.float32(np.pi) for n in (2, 8))


@compiled
def load_joint(block: Record, lane: int, walker: Record, index: int) -> None:
    """Sets up one joint's equations in a solver lane, and applies the last step's impulses."""
    joint, hinge = walker.joints[index], block.joints[index]
    upper, lower = walker.bodies[joint.upper], walker.bodies[index + 1]
    a, b = joint.upper_anchor - upper.local_centre, joint.lower_anchor - lower.local_centre
    hinge.upper_local_x[lane], hinge.upper_local_y[lane] = a.real, a.imag
    hinge.lower_local_x[lane], hinge.lower_local_y[lane] = b.real, b.imag
    a, b = upper.rotation * a, lower.rotation * b
    hinge.upper_x[lane], hinge.upper_y[lane] = a.real, a.imag
    hinge.lower_x[lane], hinge.lower_y[lane] = b.real, b.imag
    _load_matrix(hinge, lane, upper, a, lower, b)

    angle = lower.angle - upper.angle - joint.rest_angle
    stop = -ONE if angle <= joint.least_angle else ONE if angle >= joint.most_angle else ZERO
    if stop != joint.stop:
        joint.stop, joint.stop_impulse = stop, ZERO
    hinge.stop[lane], hinge.rest_angle[lane] = stop, joint.rest_angle
    hinge.stop_angle[lane] = joint.least_angle if stop < ZERO else joint.most_angle
    hinge.motor_speed[lane], hinge.motor_limit[lane] = (
        joint.motor_speed,
        STEP * joint.motor_torque,
    )
    hinge.impulse_x[lane], hinge.impulse_y[lane] = (joint.impulse.real, joint.impulse.imag)
    hinge.stop_impulse[lane], hinge.motor_impulse[lane] = (joint.stop_impulse, joint.motor_impulse)
    for body, arm, sign in ((np.int64(joint.upper), a, -ONE), (index + 1, b, ONE)):
        lanes = block.bodies[body]
        twist = cross(arm, joint.impulse) + joint.motor_impulse + joint.stop_impulse
        lanes.vx[lane] += sign * lanes.inverse_mass[lane] * joint.impulse.real
        lanes.vy[lane] += sign * lanes.inverse_mass[lane] * joint.impulse.imag
        lanes.spin[lane] += sign * lanes.inverse_inertia[lane] * twist


@inlined
def _load_matrix(
    hinge: Record, lane: int, upper: Record, a: Vector, lower: Record, b: Vector
) -> None:
    """Computes a joint's matrix from impulses to velocities, and its inverse's terms, in a lane."""
    masses = upper.inverse_mass + lower.inverse_mass
    ia, ib = upper.inverse_inertia, lower.inverse_inertia
    hinge.kxx[lane] = xx = masses + a.imag * a.imag * ia + b.imag * b.imag * ib
    hinge.kxy[lane] = xy = -a.imag * a.real * ia - b.imag * b.real * ib
    hinge.kxz[lane] = xz = -a.imag * ia - b.imag * ib
    hinge.kyy[lane] = yy = masses + a.real * a.real * ia + b.real * b.real * ib
    hinge.kyz[lane] = yz = a.real * ia + b.real * ib
    hinge.kzz[lane] = zz = ia + ib
    cofactors = _cross3((xy, yy, yz), (xz, yz, zz))
    hinge.cofactor_x[lane], hinge.cofactor_y[lane], hinge.cofactor_z[lane] = cofactors
    hinge.whole_scale[lane] = reciprocal(_dot3((xx, xy, xz), cofactors))
    hinge.point_scale[lane], hinge.motor_mass[lane] = (
        reciprocal(xx * yy - xy * xy),
        reciprocal(zz),
    )


@compiled
def store_joint(hinge: Record, lane: int, joint: Record) -> None:
    """Copies a joint's impulses from its lane to the walker, to warm-start the next step."""
    joint.impulse = complex(hinge.impulse_x[lane], hinge.impulse_y[lane])
    joint.stop_impulse, joint.motor_impulse = (hinge.stop_impulse[lane], hinge.motor_impulse[lane])


@compiled
def solve_joint_velocities(hinge: Record, upper: Record, lower: Record, width: int) -> None:
    """Runs one iteration of a joint's velocity constraints in the first `width` lanes.

    The motor acts first, and then the impulse that keeps the anchors together and holds at a stop.
    """
    for lane in range(width):
        ia, ib = upper.inverse_inertia[lane], lower.inverse_inertia[lane]
        wa, wb = upper.spin[lane], lower.spin[lane]
        before, limit = hinge.motor_impulse[lane], hinge.motor_limit[lane]
        wanted = before - hinge.motor_mass[lane] * (wb - wa - hinge.motor_speed[lane])
        hinge.motor_impulse[lane] = motor = clamp(wanted, -limit, limit)
        wa, wb = wa - ia * (motor - before), wb + ib * (motor - before)

        a = complex(hinge.upper_x[lane], hinge.upper_y[lane])
        b = complex(hinge.lower_x[lane], hinge.lower_y[lane])
        va, vb = complex(upper.vx[lane], upper.vy[lane]), complex(lower.vx[lane], lower.vy[lane])
        drift = vb + arm_velocity(wb, b) - va - arm_velocity(wa, a)
        push, twist = _joint_impulse(hinge, lane, drift, wb - wa)
        hinge.impulse_x[lane] += push.real
        hinge.impulse_y[lane] += push.imag
        hinge.stop_impulse[lane] += twist
        va -= multiply(upper.inverse_mass[lane], push)
        vb += multiply(lower.inverse_mass[lane], push)
        upper.vx[lane], upper.vy[lane] = va.real, va.imag
        lower.vx[lane], lower.vy[lane] = vb.real, vb.imag
        upper.spin[lane] = wa - ia * (cross(a, push) + twist)
        lower.spin[lane] = wb + ib * (cross(b, push) + twist)


@inlined
def _joint_impulse(hinge: Record, lane: int, drift: Vector, turning: Real) -> tuple[Vector, Real]:
    """Returns the linear and the angular impulse that cancel the drift of a joint's anchors.

    At a stop they cancel the turning too, unless the stop would have to pull.
    """
    x = (hinge.kxx[lane], hinge.kxy[lane], hinge.kxz[lane])
    y = (hinge.kxy[lane], hinge.kyy[lane], hinge.kyz[lane])
    z = (hinge.kxz[lane], hinge.kyz[lane], hinge.kzz[lane])
    cofactors = (hinge.cofactor_x[lane], hinge.cofactor_y[lane], hinge.cofactor_z[lane])
    error = (drift.real, drift.imag, turning)
    scale, held = -hinge.whole_scale[lane], hinge.stop_impulse[lane]
    push = complex(scale * _dot3(error, cofactors), scale * _dot3(x, _cross3(error, z)))
    twist = scale * _dot3(x, _cross3(y, error))
    free_error = negate(drift) + complex(held * z[0], held * z[1])
    free = _solve_2x2(x[0], x[1], y[1], hinge.point_scale[lane], free_error)
    is_free = (hinge.stop[lane] == ZERO) | (hinge.stop[lane] * (held + twist) > ZERO)
    return (free, -held) if is_free else (push, twist)


@compiled
def solve_joint_positions(
    hinge: Record, upper: Record, lower: Record, progress: Record, width: int
) -> None:
    """Runs one iteration of a joint's position correction in the first `width` lanes.

    The bodies turn back from beyond a stop, and then the gap between the anchors closes.
    """
    for lane in range(width):
        ma, ia = upper.inverse_mass[lane], upper.inverse_inertia[lane]
        mb, ib = lower.inverse_mass[lane], lower.inverse_inertia[lane]
        angle_a, angle_b, stop = upper.angle[lane], lower.angle[lane], hinge.stop[lane]
        beyond = stop * (angle_b - angle_a - hinge.rest_angle[lane] - hinge.stop_angle[lane])
        twist = -hinge.motor_mass[lane] * stop * clamp(beyond - ANGLE_SLOP, ZERO, _MOST_CORRECTION)
        is_moving = progress.is_settled[lane] == 0
        twist = twist if is_moving else ZERO
        angle_a, angle_b = angle_a - ia * twist, angle_b + ib * twist

        a = rotation_by(angle_a) * complex(hinge.upper_local_x[lane], hinge.upper_local_y[lane])
        b = rotation_by(angle_b) * complex(hinge.lower_local_x[lane], hinge.lower_local_y[lane])
        ca, cb = complex(upper.x[lane], upper.y[lane]), complex(lower.x[lane], lower.y[lane])
        gap = cb + b - ca - a
        xx = ma + mb + ia * a.imag * a.imag + ib * b.imag * b.imag
        xy = -ia * a.real * a.imag - ib * b.real * b.imag
        yy = ma + mb + ia * a.real * a.real + ib * b.real * b.real
        scale = reciprocal(xx * yy - xy * xy)
        push = _solve_2x2(xx, xy, yy, -scale if is_moving else ZERO, gap)
        ca, cb = ca - multiply(ma, push), cb + multiply(mb, push)
        upper.x[lane], upper.y[lane] = ca.real, ca.imag
        lower.x[lane], lower.y[lane] = cb.real, cb.imag
        upper.angle[lane] = angle_a - ia * cross(a, push)
        lower.angle[lane] = angle_b + ib * cross(b, push)
        progress.is_within_slop[lane] &= (length(gap) <= SLOP) & (beyond <= ANGLE_SLOP)


@inlined
def _solve_2x2(xx: Real, xy: Real, yy: Real, scale: Real, v: Vector) -> Vector:
    """Solves a symmetric 2 by 2 system by Cramer's rule; `scale` is 1 / determinant."""
    return complex(scale * (yy * v.real - xy * v.imag), scale * (xx * v.imag - xy * v.real))


@inlined
def _dot3(a: tuple[Real, ...], b: tuple[Real, ...]) -> Real:
    """Returns the dot product of two vectors of three numbers."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def _cross3(a: tuple[Real, ...], b: tuple[Real, ...]) -> tuple[Real, ...]:
    """Returns the cross product of two vectors of three numbers."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]
