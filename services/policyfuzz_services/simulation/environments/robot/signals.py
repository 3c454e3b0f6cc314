"""The signals of a robot."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.contacts import ContactCounters
from policyfuzz_services.simulation.environments.robot.shaking import ShakingMeter
from policyfuzz_services.simulation.environments.robot.state import State


class Memory:
    """What the signals of one batch keep from step to step."""

    def __init__(self, episodes: int) -> None:
        self.episodes = episodes
        self.meter: ShakingMeter | None = None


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
    """The sensor values of the last physics step."""
    counters: ContactCounters
    memory: Memory

    @cached_property
    def shaking_and_chatter(self) -> tuple[Array, Array]:
        """Whoever reads these must do so after every step, since reading advances the filters."""
        memory = self.memory
        memory.meter = memory.meter or ShakingMeter(self.state.robot, memory.episodes)
        return memory.meter.update(self.rows, self.target_changes, self.state.joint_velocities)


def _joint_limit_share(now: Moment) -> Array:
    model, joints = now.state.robot.model, now.state.robot.joints
    low, high = model.jnt_range[joints].T
    halves = np.where(model.jnt_limited[joints], (high - low) / 2, np.inf)
    return np.asarray((np.abs(now.state.joint_angles - (low + high) / 2) / halves).max(axis=1))


def _torque_share(now: Moment) -> Array:
    return np.asarray((np.abs(now.torques) / np.maximum(now.torque_limits, 1e-9)).max(axis=1))


def _action_rate(now: Moment) -> Array:
    """Leaves out wheels, whose targets are speeds."""
    robot = now.state.robot
    squares = _sums(np.where(robot.wheels, 0, now.target_changes**2))
    return np.asarray(np.sqrt(squares / max(1, (~robot.wheels).sum())) / robot.step_seconds)


def speed_error(state: State) -> Array:
    return np.asarray(np.hypot(*(state.speeds[:, :2] - state.command[:, :2]).T))


def _sums(values: Array) -> Array:
    """In one order, whatever the layout of the array in memory."""
    return np.asarray(np.cumsum(values, axis=1)[:, -1])


SIGNALS: dict[str, Callable[[Moment], Array]] = {
    "tilt": lambda now: now.state.tilt,
    "height": lambda now: now.state.height,
    "forward_speed": lambda now: now.state.speeds[:, 0],
    "sideways_speed": lambda now: now.state.speeds[:, 1],
    "turn_speed": lambda now: now.state.speeds[:, 2],
    "vertical_speed": lambda now: now.state.qvel[:, now.state.robot.base_velocity + 2],
    "forward_command": lambda now: now.state.command[:, 0],
    "sideways_command": lambda now: now.state.command[:, 1],
    "turn_command": lambda now: now.state.command[:, 2],
    "speed_error": lambda now: speed_error(now.state),
    "turn_error": lambda now: np.abs(now.state.speeds[:, 2] - now.state.command[:, 2]),
    "torque_share": _torque_share,
    "joint_limit_share": _joint_limit_share,
    "action_rate": _action_rate,
    "joint_shaking": lambda now: now.shaking_and_chatter[0],
    "joint_chatter": lambda now: now.shaking_and_chatter[1],
    "ground_contacts": lambda now: now.counters.count("ground_contacts", now.sensors),
    "body_contacts": lambda now: now.counters.count("body_contacts", now.sensors),
    "foot_slip": lambda now: now.foot_speeds().max(axis=1),
    "power": lambda now: _sums(np.abs(now.torques * now.state.joint_velocities)),
}
