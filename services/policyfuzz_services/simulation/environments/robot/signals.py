"""The signals of a robot."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.contacts import ContactCounters
from policyfuzz_services.simulation.environments.robot.state import State


class Memory:
    """What the signals of one batch keep from step to step."""

    def __init__(self, episodes: int) -> None:
        self.episodes = episodes


@dataclass(frozen=True, kw_only=True)
class Moment:
    """The end of a step, with one row for each episode."""

    rows: Array
    state: State
    torques: Array
    torque_limits: Array
    target_changes: Array
    foot_speeds: Callable[[], Array]
    sensors: Array
    """Of the last physics step."""
    counters: ContactCounters
    memory: "Memory"


def _joint_limit_share(now: Moment) -> Array:
    model, joints = now.state.robot.model, now.state.robot.joints
    low, high = model.jnt_range[joints].T
    halves = np.where(model.jnt_limited[joints], (high - low) / 2, np.inf)
    return np.asarray((np.abs(now.state.joint_angles - (low + high) / 2) / halves).max(axis=1))


def _torque_share(now: Moment) -> Array:
    return np.asarray((np.abs(now.torques) / np.maximum(now.torque_limits, 1e-9)).max(axis=1))


def _action_rate(now: Moment) -> Array:
    return np.asarray(
        np.sqrt(_sums(now.target_changes**2) / now.torques.shape[1]) / now.state.robot.step_seconds
    )


def speed_error(state: State) -> Array:
    return np.asarray(np.hypot(*(state.linear_velocity[:, :2] - state.command[:, :2]).T))


def _sums(values: Array) -> Array:
    """In one order, whatever the layout of the array in memory."""
    return np.asarray(np.cumsum(values, axis=1)[:, -1])


SIGNALS: dict[str, Callable[[Moment], Array]] = {
    "tilt": lambda now: now.state.tilt,
    "height": lambda now: now.state.height,
    "forward_speed": lambda now: now.state.linear_velocity[:, 0],
    "sideways_speed": lambda now: now.state.linear_velocity[:, 1],
    "turn_speed": lambda now: now.state.angular_velocity[:, 2],
    "forward_command": lambda now: now.state.command[:, 0],
    "sideways_command": lambda now: now.state.command[:, 1],
    "turn_command": lambda now: now.state.command[:, 2],
    "speed_error": lambda now: speed_error(now.state),
    "turn_error": lambda now: np.abs(now.state.angular_velocity[:, 2] - now.state.command[:, 2]),
    "torque_share": _torque_share,
    "joint_limit_share": _joint_limit_share,
    "action_rate": _action_rate,
    "foot_slip": lambda now: now.foot_speeds().max(axis=1),
    "power": lambda now: _sums(np.abs(now.torques * now.state.joint_velocities)),
}
