"""Version 1 of the suite `hardware`. docs/hardware.md gives the source of each range.

A released version is frozen, since results are compared by it. To change a range, add a version.
"""

import math
from typing import Any, TypeAlias

from policyfuzz_services.robot.suite.profile import GYMNASIUM, Profile

Entries: TypeAlias = dict[str, dict[str, Any] | str]
"""Each entry by its name: its keys, or the reason why the robot cannot take it."""

# The size of a humanoid such as Unitree's G1, for which the sources give their speeds.
_USUAL_SIZE, _GRAVITY = 0.9, 9.81
_USUAL_STEP_SECONDS, _USUAL_EPISODE_SECONDS = 0.02, 6.0
_LEAST_STEERED_SECONDS = 3.0
_NO_GROUND = "It does not stand on the ground."
_TOO_COARSE = "Its steps are too long for so short a delay."
_NOTHING_FREE = "Neither its base nor an object is free to move."
# Each entry's group of the observation, that in words, and the largest deviation in its unit.
_DRIFT = {
    "gyro_drift": ("measured_angular_velocity", "an angular velocity", 0.005),
    "velocity_drift": ("measured_linear_velocity", "a linear velocity", 0.02),
}
_NOISE = {
    "gyro_noise": ("measured_angular_velocity", "an angular velocity", 0.1),
    "tilt_noise": ("measured_orientation", "an orientation", 0.015),
    "angle_noise": ("measured_joint_angles", "a joint's angle", 0.005),
    "speed_noise": ("measured_joint_velocities", "a joint's velocity", 0.3),
    "velocity_noise": ("measured_linear_velocity", "a linear velocity", 0.06),
}


def entries(robot: Profile) -> Entries:
    """Returns the entries for a robot, in the order in which they act."""
    sensors = _sensors(robot)
    if robot.has_hidden_inputs:
        sensors = dict.fromkeys(sensors, "It would reach only some of the script's networks.")
    return _events(robot) | _world(robot) | _motors(robot) | _actions(robot) | sensors


def _events(robot: Profile) -> Entries:
    """Returns a change of command and two kicks, early enough to judge the recovery."""
    seconds, is_tracking = robot.shortest_seconds, robot.task == "tracking"
    pace = min(1, seconds / _USUAL_EPISODE_SECONDS)
    first, gaps = pace, (max(0.2, 2 * robot.step_seconds), 0.8 * pace)
    # A walker is judged on the last 2.7 s, and a motion from moment to moment.
    last = seconds - (1.3 if is_tracking else 3.5) * pace
    kick = _around(0.4 * _speed_scale(robot))
    # As a sequence of one, so that a triage can try a case without it.
    steer = {"kind": "command", "times": 1, **robot.commands}
    steer |= {"at": _times(first, last - 0.5 * pace)}
    shove: dict[str, Any] = {"kind": "kick", **{f"velocity_{axis}": kick for axis in robot.axes}}
    shove |= {"at": _times(0 if is_tracking else first, last)}
    if gaps[1] > gaps[0]:
        shove |= {"times": 2, "gap": _times(*gaps)}
    unsteered = {
        "No speed command has a range.": not robot.commands,
        "Its episodes are too short to judge a second command.": seconds < _LEAST_STEERED_SECONDS,
    }
    lying = {"It starts on the ground.": robot.task == "get_up"}
    return {
        "steer": _unless(steer, unsteered),
        "shove": _unless(shove, {_NOTHING_FREE: not robot.axes} | lying),
    }


def _world(robot: Profile) -> Entries:
    """Returns the entries of the ground, the load and a steady pull."""
    off_ground = {_NO_GROUND: not robot.has_ground}
    is_hand, is_task = robot.task == "manipulation", robot.task == GYMNASIUM
    shifts = {f"shift_{axis}": _around(0.025 * robot.size) for axis in robot.axes}
    load = {"kind": "mass", "add": _range(-0.03 * robot.mass, 0.1 * robot.mass), **shifts}
    floor = {"kind": "friction", "value": _range(0.4, 1.2)}
    if is_hand or is_task:
        # Their contacts are no rubber feet on a floor, so the scene's own friction is the basis.
        floor = {"kind": "friction", "scale": _range(0.7, 1.2)}
    if not robot.has_ground:
        load = {"kind": "mass", "scale": _range(0.8, 1.2)}
    soft = {"kind": "soft_ground", "sink": _range(0, 0.005 * robot.size)}
    pull = {"kind": "push", f"force_{robot.axes[-1:]}": _around(0.01 * _GRAVITY * robot.mass)}
    level = {
        "A script keeps its own ground.": robot.is_script,
        "A Gymnasium task would feel a slope, but not observe it.": is_task,
    }
    return {
        "floor": floor if is_hand else _unless(floor, off_ground),
        "soft_ground": _unless(soft, off_ground),
        "slope": _unless({"kind": "slope", "degrees": _around(2)}, level),
        "load": _unless(load, {_NOTHING_FREE: not robot.axes}),
        "tether": _unless(pull, off_ground | {_NOTHING_FREE: not robot.axes}),
    }


def _motors(robot: Profile) -> Entries:
    """Returns the entries in which real drives differ from the model's."""
    armature: dict[str, Any] | str = {"kind": "armature", "scale": _range(0.8, 1.2)}
    if not robot.has_armature:
        armature = "The scene has no armature, and no torque limit to estimate one from."
        if math.isfinite(robot.least_torque_limit):
            armature = {"kind": "armature", "add": _range(0, 1.5e-4 * robot.least_torque_limit)}
    damping = {"kind": "damping", "scale": _range(0.8, 1.2)}
    # A joint's speed is a link's speed over its length.
    pace = _speed_scale(robot) * _USUAL_SIZE / robot.size
    curve = {"kind": "torque_speed", "no_load_speed": _range(20 * pace, 40 * pace), "stall": 2.5}
    if robot.leg_joints:
        curve["only"] = list(robot.leg_joints)
    is_legged = robot.has_ground and robot.task != GYMNASIUM
    return {
        # First, since its share is of the limit as the entries before it leave that.
        "joint_friction": {"kind": "joint_friction", "share": _range(0, 0.02)},
        "strength": {"kind": "motor_strength", "scale": _range(0.9, 1.1)},
        "imbalance": {"kind": "motor_strength", "spread": _range(0, 0.1)},
        "gains": {"kind": "gains", "kp": _range(0.9, 1.1), "kd": _range(0.8, 1.2)},
        "armature": armature,
        "damping": _unless(damping, {"Its joints have no damping.": not robot.has_damping}),
        "motor_lag": {"kind": "motor_lag", "by": _times(0, _latency(robot) / 4)},
        "torque_speed": _unless(curve, {"The range is for real robots' legs.": not is_legged}),
    }


def _actions(robot: Profile) -> Entries:
    """Returns the entries that delay or lose actions."""
    long, short = 0.75 * _latency(robot), 0.25 * _latency(robot)
    lag = {"kind": "action_delay", "by": _times(0, long)}
    if not (robot.is_script or _rounds_to_zero(short, robot)):
        lag["jitter"] = _times(0, short)
    return {
        "lag": _unless(lag, {_TOO_COARSE: _rounds_to_zero(long, robot)}),
        "lost_actions": {"kind": "action_dropout", "chance": _range(0, 0.01)},
    }


def _sensors(robot: Profile) -> Entries:
    """Returns the entries of delay, offsets, drift and noise, on the sensors that the policy sees.

    The delay comes before the noise, so that each step gets fresh noise.
    """

    def on_sensor(kind: str, group: str, words: str, most: float) -> dict[str, Any] | str:
        """Returns an entry on a group of the observation, with a deviation in its own unit."""
        entry = {"kind": kind, "only": group, "units": "physical", "deviation": _range(0, most)}
        return _unless(
            entry, {f"No observation is known to be {words}.": group not in robot.sensors}
        )

    tilts = dict.fromkeys(["pitch"] if robot.axes == "x" else ["roll", "pitch"], _around(1.5))
    delay = 0.25 * _latency(robot)
    late = {"kind": "observation_delay", "only": "measured", "by": _times(0, delay)}
    unknown = {"What its observation measures is unknown.": "measured" not in robot.sensors}
    return {
        "sensor_lag": _unless(late, unknown | {_TOO_COARSE: _rounds_to_zero(delay, robot)}),
        "encoders": {"kind": "encoder_offset", "spread": _range(0, 0.02)},
        "imu": _unless({"kind": "imu_tilt", **tilts}, {_NO_GROUND: not robot.has_ground}),
        **{name: on_sensor("observation_drift", *drift) for name, drift in _DRIFT.items()},
        **{name: on_sensor("observation_noise", *noise) for name, noise in _NOISE.items()},
    }


def _unless(entry: dict[str, Any], reasons: dict[str, bool]) -> dict[str, Any] | str:
    """Returns the first of the reasons to leave an entry out that holds, or else the entry."""
    return next((reason for reason, holds in reasons.items() if holds), entry)


def _latency(robot: Profile) -> float:
    """Returns the time that the delays are shares of. A faster loop needs faster electronics."""
    return min(robot.step_seconds, _USUAL_STEP_SECONDS)


def _rounds_to_zero(delay: float, robot: Profile) -> bool:
    """Returns whether a delay is lost as it is rounded to physics steps, or to a task's steps."""
    return delay <= robot.substep_seconds / 2


def _speed_scale(robot: Profile) -> float:
    """Returns the factor on speeds that keeps the Froude number, speed² / (gravity x size)."""
    return math.sqrt(robot.size / _USUAL_SIZE)


def _range(low: float, high: float) -> dict[str, Any]:
    """Returns a range with its ends rounded to two significant digits."""
    return {"range": [float(f"{end:.2g}") for end in (low, high)]}


def _around(most: float) -> dict[str, Any]:
    """Returns a range that reaches equally far to both sides of 0."""
    return _range(-most, most)


def _times(first: float, last: float) -> dict[str, Any]:
    """Returns a range of times, given in seconds."""
    if last < 0.1:
        return {"range": [f"{round(1_000 * time, 2):g}ms" for time in (first, last)]}
    return {"range": [f"{round(time, 2):g}s" for time in (first, last)]}
