"""The solver's working copy of several walkers, with one in each vector lane.

The iterations of one walker are a long chain of dependent operations, so the processor would mostly
wait. A loop over the lanes of these records compiles to vector instructions instead.
"""

import numpy as np

from policyfuzz_services.simulation.environments.walker.mechanics.plane import (
    HALF,
    TWO,
    Real,
    Record,
    compiled,
    dot,
    inlined,
    length,
    pose_at,
    scaled,
)
from policyfuzz_services.simulation.environments.walker.mechanics.state import (
    BODIES,
    INDEX,
    JOINTS,
    REAL,
    record,
)

LANES, _VECTOR = 32, 8
_MOST_TURN = HALF * np.float32(np.pi)


def _in_lanes(names: str) -> np.dtype[np.void]:
    return record(**dict.fromkeys(names.split(), (REAL, LANES)))


BODY_LANES = _in_lanes("vx vy spin x y angle inverse_mass inverse_inertia")
JOINT_LANES = _in_lanes(
    # The anchors from each body's centre: turned as at the start of the step, and unturned.
    "upper_x upper_y lower_x lower_y upper_local_x upper_local_y lower_local_x lower_local_y "
    # The symmetric matrix from impulses to velocities, its first cofactors, and two reciprocals of
    # determinants: of the whole, and of the part without the stop.
    "kxx kxy kxz kyy kyz kzz cofactor_x cofactor_y cofactor_z whole_scale point_scale "
    "motor_mass motor_speed motor_limit stop stop_angle rest_angle "
    "impulse_x impulse_y stop_impulse motor_impulse"
)
PROGRESS = record(is_settled=(INDEX, LANES), is_within_slop=(INDEX, LANES))
BLOCK = record(bodies=(BODY_LANES, BODIES), joints=(JOINT_LANES, JOINTS), progress=PROGRESS)


@inlined
def whole_vectors(count: int) -> int:
    """Solving a few idle lanes too is faster than a remainder one by one."""
    return (count + _VECTOR - 1) // _VECTOR * _VECTOR


@compiled
def load_body(lanes: Record, lane: int, body: Record) -> None:
    lanes.vx[lane], lanes.vy[lane] = body.velocity.real, body.velocity.imag
    lanes.x[lane], lanes.y[lane] = body.centre.real, body.centre.imag
    lanes.spin[lane], lanes.angle[lane] = body.spin, body.angle
    lanes.inverse_mass[lane], lanes.inverse_inertia[lane] = body.inverse_mass, body.inverse_inertia


@compiled
def store_body(lanes: Record, lane: int, body: Record) -> None:
    body.velocity, body.spin = complex(lanes.vx[lane], lanes.vy[lane]), lanes.spin[lane]
    place(body, complex(lanes.x[lane], lanes.y[lane]), lanes.angle[lane])


@inlined
def place(body: Record, centre: Real, angle: Real) -> None:
    body.centre, body.angle = centre, angle
    body.origin, body.rotation = pose_at(centre, angle, body.local_centre)


@compiled
def move(lanes: Record, lane: int, seconds: Real) -> None:
    """A body is slowed to two metres and a quarter turn in one move."""
    velocity, spin = complex(lanes.vx[lane], lanes.vy[lane]), lanes.spin[lane]
    shift, turn = scaled(seconds, velocity), seconds * spin
    if dot(shift, shift) > TWO * TWO:
        velocity = scaled(TWO / length(shift), velocity)
    if turn * turn > _MOST_TURN * _MOST_TURN:
        spin *= _MOST_TURN / abs(turn)
    lanes.vx[lane], lanes.vy[lane], lanes.spin[lane] = velocity.real, velocity.imag, spin
    lanes.x[lane] += seconds * velocity.real
    lanes.y[lane] += seconds * velocity.imag
    lanes.angle[lane] += seconds * spin
