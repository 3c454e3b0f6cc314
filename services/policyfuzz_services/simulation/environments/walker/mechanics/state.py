"""A walker's whole state as one record, and the tolerances that all the stages share."""

from typing import Any

import numpy as np

from policyfuzz_services.simulation.environments.walker.course import CELLS, MOST_BLOCKS

FPS = 50
STEP = np.float32(1 / FPS)
VELOCITY_ITERATIONS = 180

SLOP = np.float32(0.005)
"""The overlap and the gap in a joint that are left uncorrected, in metres."""
SKIN = np.float32(2) * SLOP
"""The thickness of the skin around each shape. Shapes touch when their skins do."""
BOTH_SKINS = SKIN + SKIN

HULL, BODIES, JOINTS = 0, 5, 4
"""The bodies are the hull, then each leg's thigh and shin. Joint n turns body n + 1."""
MOST_CONTACTS = 192


def record(**fields: Any) -> np.dtype[Any]:
    """Returns an aligned structured dtype. Each field is a type, or a type and a count."""
    return np.dtype(list(fields.items()), align=True)


REAL, VECTOR, INDEX, FLAG = np.float32, np.complex64, np.int32, np.bool_

SHAPE = record(
    # Counter-clockwise; an edge of the ground line has two corners.
    count=INDEX,
    corners=(VECTOR, 5),
    normals=(VECTOR, 5),
    centroid=VECTOR,
)
BOX = record(low=VECTOR, high=VECTOR)
BODY = record(
    shape=SHAPE,
    friction=REAL,
    mass=REAL,
    inertia=REAL,
    inverse_mass=REAL,
    inverse_inertia=REAL,
    local_centre=VECTOR,
    # It moves evenly from the start, at the share `start_time` of the step, to the present pose.
    start_time=REAL,
    start_centre=VECTOR,
    start_angle=REAL,
    centre=VECTOR,
    angle=REAL,
    origin=VECTOR,
    rotation=VECTOR,
    velocity=VECTOR,
    spin=REAL,
    force=VECTOR,
    # A loose box around it, which is renewed only when the body leaves it.
    reach=BOX,
    has_new_reach=FLAG,
    rest_seconds=REAL,
    is_awake=FLAG,
    # As in Gymnasium, the last contact to begin or end counts, even if another still touches.
    is_on_ground=FLAG,
    has_touched=FLAG,
)
JOINT = record(
    upper=INDEX,
    upper_anchor=VECTOR,
    lower_anchor=VECTOR,
    rest_angle=REAL,
    least_angle=REAL,
    most_angle=REAL,
    motor_speed=REAL,
    motor_torque=REAL,
    # -1 at the least angle, 1 at the most, and 0 between.
    stop=REAL,
    # The impulses of the last step, from which the next one starts.
    impulse=VECTOR,
    stop_impulse=REAL,
    motor_impulse=REAL,
)
MANIFOLD = record(
    # Up to two points of one shape lie against a face of the other, each in its shape's frame.
    count=INDEX,
    is_body_face=FLAG,
    face_point=VECTOR,
    face_normal=VECTOR,
    points=(VECTOR, 2),
    # Which corners and faces meet at each point, by which it is known again in the next step.
    features=(INDEX, 2),
    normal_impulses=(REAL, 2),
    tangent_impulses=(REAL, 2),
)
CONTACT = record(
    # A body, and a piece of the ground within its reach: a block, or after those an edge.
    body=INDEX,
    piece=INDEX,
    shape=SHAPE,
    reach=BOX,
    manifold=MANIFOLD,
    impact_time=REAL,
    is_timed=FLAG,
    is_dismissed=FLAG,
    impacts=INDEX,
)
WALKER = record(
    bodies=(BODY, BODIES),
    joints=(JOINT, JOINTS),
    gravity=VECTOR,
    ground_friction=REAL,
    heights=(REAL, CELLS),
    block_count=INDEX,
    # Each as its left, right, bottom and top.
    blocks=(REAL, (MOST_BLOCKS, 4)),
    # For each piece, the time of its last impact within this step.
    piece_times=(REAL, MOST_BLOCKS + CELLS),
    contact_count=INDEX,
    # From the oldest to the newest, and always visited the other way.
    contacts=(CONTACT, MOST_CONTACTS),
)
