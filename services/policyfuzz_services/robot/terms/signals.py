"""The signals that suit any task. Each returns one number for each episode."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.rotations import last_axis_sums
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import signal


@signal
def tilt(state: RobotState) -> Array:
    """The angle between the robot's own up and the vertical, in rad."""
    return state.tilt


@signal
def height(state: RobotState) -> Array:
    """The height of the trunk above the ground beneath it, in m."""
    return state.height


@signal
def forward_speed(state: RobotState) -> Array:
    """The base's forward speed in its own frame."""
    return state.speeds[:, 0]


@signal
def sideways_speed(state: RobotState) -> Array:
    """The base's speed to its left."""
    return state.speeds[:, 1]


@signal
def turn_speed(state: RobotState) -> Array:
    """The base's angular speed about its own up."""
    return state.speeds[:, 2]


@signal
def vertical_speed(state: RobotState) -> Array:
    """The base's speed along the world's z."""
    return state.base_world_velocity[:, 2]


@signal
def speed_error(state: RobotState) -> Array:
    """How far the robot's horizontal velocity is from the commanded one, in m/s."""
    return np.asarray(np.hypot(*(state.speeds[:, :2] - state.command[:, :2]).T))


@signal
def turn_error(state: RobotState) -> Array:
    """How far the robot's turning speed is from the commanded one, in rad/s."""
    return np.asarray(np.abs(state.speeds[:, 2] - state.command[:, 2]))


@signal
def torque_share(state: RobotState) -> Array:
    """The largest torque of any joint, as a share of that joint's limit."""
    robot, physics = state.robot, state.batch.physics
    limits = robot.torque_limits
    if not np.isfinite(limits).any():
        raise SetupError("The scene gives the motors no limits, so there is no torque_share.")
    # A disturbance that weakens a motor shrinks its limit.
    if (of_motors := physics.varied_field("actuator_forcerange")) is not None:
        of_joints = robot.model.jnt_actfrcrange[robot.joints]
        if (ranges := physics.varied_field("jnt_actfrcrange")) is not None:
            of_joints = ranges[state.rows[:, None], robot.joints]
        limits = robot.joint_torque_limits(of_motors[state.rows[:, None], robot.motors], of_joints)
    return np.asarray((np.abs(state.joint_torques) / np.maximum(limits, 1e-9)).max(axis=1))


@signal
def joint_limit_share(state: RobotState) -> Array:
    """How near the worst joint is to a limit: 0 at mid-range, and 1 at an end."""
    model, joints = state.robot.model, state.robot.joints
    low, high = np.moveaxis(state.model_field("jnt_range")[:, joints], -1, 0)
    halves = np.where(model.jnt_limited[joints], (high - low) / 2, np.inf)
    return np.asarray((np.abs(state.joint_angles - (low + high) / 2) / halves).max(axis=1))


@signal
def action_rate(state: RobotState) -> Array:
    """The root mean square speed of those targets that are angles, in rad/s."""
    is_angle = state.robot.has_angle_target
    squares = last_axis_sums(np.where(is_angle, state.target_changes**2, 0))
    return np.asarray(np.sqrt(squares / max(1, is_angle.sum())) / state.robot.step_seconds)


@signal
def joint_shaking(state: RobotState) -> Array:
    """The mean size of the worst joint's movement above 10 Hz, in rad."""
    return np.asarray(_shaking_and_chatter(state)[0])


@signal
def joint_chatter(state: RobotState) -> Array:
    """The amplitude of the worst joint's movement that reverses at every step, in rad."""
    return np.asarray(_shaking_and_chatter(state)[1])


@signal
def ground_contacts(state: RobotState) -> Array:
    """The number of the robot's contacts with the ground."""
    return state.batch.count_contacts("ground_contacts", state)


@signal
def body_contacts(state: RobotState) -> Array:
    """The number of contacts with the ground of all but the robot's feet."""
    return state.batch.count_contacts("body_contacts", state)


@signal
def foot_slip(state: RobotState) -> Array:
    """The fastest that a foot slides at its strongest contact, in m/s."""
    return state.batch.foot_slip(state)


@signal
def power(state: RobotState) -> Array:
    """The mechanical power over all the policy's joints, in watts."""
    return last_axis_sums(np.abs(state.joint_torques * state.joint_velocities))


def _shaking_and_chatter(state: RobotState) -> Array:
    """Returns both measures of shaking as rows, and advances their filters once for each state."""
    if "shaking" not in state.values:
        meter = state.batch.shaking_meter
        measures = meter.update(state.rows, state.target_changes, state.joint_velocities)
        state.values["shaking"] = np.array(measures)
    return state.values["shaking"]
