"""The endings that make an episode fail. Each gives a margin, which is below zero once it holds."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.state import RobotState

Ending: TypeAlias = Callable[[RobotState], Array]
FALL, DROP = "fall", "drop"
FALLEN_TILT = math.radians(60)
FALLEN_HEIGHT_SHARE = 0.5
DROP_DEPTH = 0.1


def ending_margin_name(ending: str) -> str:
    """Returns the name of an ending's margin as a signal, and of its least value as an extra."""
    return f"{ending}_margin"


def fall(state: RobotState) -> Array:
    """Returns the margin to a tilt of 60 degrees, or to half the standing height."""
    fallen_height = FALLEN_HEIGHT_SHARE * state.robot.stance.height
    return np.asarray(np.minimum(FALLEN_TILT - state.tilt, state.height - fallen_height))


def drop(state: RobotState) -> Array:
    """Returns the margin to the object lying 0.1 m below its place in the scene's start."""
    body = state.robot.object
    lowest = state.robot.start.xpos[body, 2] - DROP_DEPTH
    return np.asarray(state.output("xpos")[:, body, 2] - lowest)
