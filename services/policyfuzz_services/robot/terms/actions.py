"""The action terms.

Each takes `values`, which are the offset plus the scaled action in the `columns` of its joints, and
returns the targets of those joints.
"""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import action_term


@action_term()
def position(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is the joint's target angle."""
    return values


@action_term(control="speed")
def speed(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is the joint's target speed, and the torque is `kd * (target - dq)`."""
    return values


@action_term(control="torque")
def torque(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is the joint's torque."""
    return values


@action_term(is_relative=True)
def incremental(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is added to the previous target, within the servo's or else the joint's range."""
    low, high = state.robot.target_ranges[:, columns]
    return np.asarray(np.clip(state.joint_targets[:, columns] + values, low, high))


@action_term(is_relative=True)
def relative(state: RobotState, values: Array, columns: Array) -> Array:
    """The value is added to the joint's angle at the moment of the action."""
    return np.asarray(state.joint_angles[:, columns] + values)
