"""The signals of a robot.

Measures how much each joint shakes, with filters that run from step to step.

Counts a robot's contacts with the ground, with contact sensors that are added to its scene.
"""

import itertools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.environments.robot.state import RobotState
from policyfuzz_services.simulation.physics.mujoco_contacts import (
    UP,
    can_collide,
    geom_bottoms,
    is_ground,
)

_CUTOFF_HERTZ, _HIGHEST_CUTOFF_SHARE = 10.0, 0.4
_SHAKING_SECONDS, _CHATTER_SECONDS = 0.3, 1.0
# Turns a speed into the angle that it moves a joint by at 16 Hz.
_SPEED_TO_ANGLE = 0.01


class ShakingMeter:
    """Follows the target and the speed of each joint of a batch, through a high-pass filter.

    A gait has little above the cutoff, except for a moment as a foot lands, which the moving
    averages smooth away. The speeds show shaking that comes from the gains and not the policy.
    """

    def __init__(self, robot: RobotModel, episodes: int) -> None:
        step, joints = robot.step_seconds, len(robot.joints)
        # A second-order Butterworth filter, by the bilinear transform.
        k = math.tan(math.pi * min(_CUTOFF_HERTZ * step, _HIGHEST_CUTOFF_SHARE))
        self._gain = gain = 1 / (1 + math.sqrt(2) * k + k * k)
        self._feedback = 2 * (k * k - 1) * gain, (1 - math.sqrt(2) * k + k * k) * gain
        self._weights = [
            1 - math.exp(-step / each) for each in (_SHAKING_SECONDS, _CHATTER_SECONDS)
        ]
        self._target_scales = np.where(robot.wheels, _SPEED_TO_ANGLE, 1)
        self._speeds = np.tile(robot.start.qvel[robot.velocities], (episodes, 1))
        self._memory = np.zeros((5, episodes, 2 * joints))

    def update(self, rows: Array, target_changes: Array, speeds: Array) -> tuple[Array, Array]:
        """Takes one step, and returns the shaking and the chatter of the worst joint, in rad.

        Shaking is the mean size of what passes the filter. Chatter is the amplitude of the part
        that reverses at every step. A gait has almost none, so far less of it can be told.
        """
        speed_changes = (speeds - self._speeds[rows]) * _SPEED_TO_ANGLE
        self._speeds[rows] = speeds
        changes = np.hstack([target_changes * self._target_scales, speed_changes])
        last_changes, last, second_last, shaking, chatter = self._memory[:, rows]
        passed = self._gain * (changes - last_changes)
        passed -= self._feedback[0] * last + self._feedback[1] * second_last
        shaking += self._weights[0] * (np.abs(passed) - shaking)
        chatter = self._weights[1] * (passed + chatter) - chatter
        self._memory[:, rows] = changes, passed, last, shaking, chatter
        return shaking.max(axis=1), np.abs(chatter).max(axis=1)


_COUNTER_SENSOR = "policyfuzz counter"
_ANYTHING, _GEOM, _BODY, _SUBTREE = (
    mujoco.mjtObj.mjOBJ_UNKNOWN.value,
    mujoco.mjtObj.mjOBJ_GEOM.value,
    mujoco.mjtObj.mjOBJ_BODY.value,
    mujoco.mjtObj.mjOBJ_XBODY.value,
)
# Heights above the soles, as shares of the trunk's.
_SOLE, _ANKLE = 0.02, 0.15


class _GeomSet(NamedTuple):
    """A set of geoms, as a contact sensor names one, that is added to a sum or taken from it."""

    sign: int
    kind: int
    id: int


class ContactCounters:
    """The sensors behind the signals `ground_contacts` and `body_contacts`.

    A sensor counts the contacts between two sets of geoms, and runs at every physics step. So
    each count is written as the shortest signed sum of sets.
    """

    def __init__(self, robot: RobotModel, formulas: Collection[str]) -> None:
        """Plans sensors for only those signals that one of the formulas names."""
        model, whole = robot.model, _GeomSet(1, _SUBTREE, robot.base)
        parts = {"ground_contacts": [whole]}
        if any("body_contacts" in formula for formula in formulas):
            parts["body_contacts"] = _body_sets(robot, whole)
        sums = {
            signal: list(itertools.product(terms, _ground_sets(model)))
            for signal, terms in parts.items()
            if any(signal in formula for formula in formulas)
        }
        self._pairs = list(dict.fromkeys(itertools.chain(*sums.values())))
        self._weights = {
            signal: np.array([a.sign * b.sign * ((a, b) in own) for a, b in self._pairs], float)
            for signal, own in sums.items()
        }
        self._columns = slice(0)

    def __len__(self) -> int:
        return len(self._pairs)

    def attach(self, model: Any) -> None:
        """Points the sensors that `add_counters` gave the model at their geoms."""
        for place, (part, ground) in enumerate(self._pairs):
            sensor = model.sensor(f"{_COUNTER_SENSOR} {place}").id
            model.sensor_objtype[sensor], model.sensor_objid[sensor] = part.kind, part.id
            model.sensor_reftype[sensor], model.sensor_refid[sensor] = ground.kind, ground.id
            end = model.sensor_adr[sensor] + 1
            self._columns = slice(end - len(self), end)

    def count(self, signal: str, sensors: Array) -> Array:
        """Returns the signal for each row of sensor data."""
        return np.asarray(sensors[:, self._columns] @ self._weights[signal])


def add_counters(spec: Any, count: int) -> None:
    """Adds sensors for `ContactCounters.attach`, which needs the compiled scene to find feet."""
    found = 1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value
    for place in range(count):
        spec.add_sensor(
            name=f"{_COUNTER_SENSOR} {place}",
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            intprm=[found, 0, 1],
        )


def body_geoms(robot: RobotModel) -> Array:
    """Returns the robot's geoms that can touch the ground, other than feet, wheels and the like.

    A geom is part of a foot if the robot stands on it, if all of it lies below the ankles, or if
    it reaches below the ankles and belongs to the last link of a limb.
    """
    model, data, geoms = robot.model, robot.start, robot.ground.robot_geoms
    # Along the robot's own up, which holds whether it starts level or along a tilted floor.
    axes = robot.stance.axes
    up = data.xmat[robot.base].reshape(3, 3) @ (UP if axes is None else axes[2])
    lows, highs = geom_bottoms(model, data, geoms, up), -geom_bottoms(model, data, geoms, -up)
    links = model.body_weldid[model.geom_bodyid[geoms]]
    ancestors = [_ancestor_links(model, link) for link in links]
    is_last = ~np.isin(links, list(itertools.chain(*ancestors)))
    soles, ankles = lows.min() + np.array([_SOLE, _ANKLE]) * robot.standing_height
    is_foot = (lows < soles) | (np.where(is_last, lows, highs) < ankles)
    # A leg that starts in the air is known by a twin that stands: its last link is as deep.
    depths = np.array(list(map(len, ancestors)))
    is_raised = is_last & ~np.isin(links, links[is_foot]) & np.isin(depths, depths[is_foot])
    return np.asarray(geoms[~(is_foot | is_raised)])


def _ancestor_links(model: Any, link: int) -> list[int]:
    """Returns the links from this one's parent to the base. Welded bodies are one link."""
    found = []
    while link := int(model.body_weldid[model.body_parentid[link]]):
        found.append(link)
    return found


def _body_sets(robot: RobotModel, whole: _GeomSet) -> list[_GeomSet]:
    """Returns the `body_geoms` as terms, or as the whole robot less its feet."""
    model, geoms = robot.model, body_geoms(robot)
    feet = np.setdiff1d(robot.ground.robot_geoms, geoms)
    return min(
        _geom_sets(model, 1, geoms, feet), [whole, *_geom_sets(model, -1, feet, geoms)], key=len
    )


def _geom_sets(model: Any, sign: int, geoms: Array, excluded: Array) -> list[_GeomSet]:
    """Returns a term for each body, or for each geom of a body that has excluded ones too."""
    mixed = set(model.geom_bodyid[excluded].tolist())
    each = (
        _GeomSet(sign, _GEOM, geom) if body in mixed else _GeomSet(sign, _BODY, body)
        for geom, body in zip(geoms.tolist(), model.geom_bodyid[geoms].tolist(), strict=True)
    )
    return list(dict.fromkeys(each))


def _ground_sets(model: Any) -> list[_GeomSet]:
    """Returns the ground as its bodies, or as everything less what moves."""
    ground = is_ground(model)
    bodies = np.unique(model.geom_bodyid[ground]).tolist()
    moving = np.unique(model.body_rootid[model.geom_bodyid[can_collide(model) & ~ground]]).tolist()
    return min(
        [_GeomSet(1, _BODY, body) for body in bodies],
        [_GeomSet(1, _ANYTHING, -1), *(_GeomSet(-1, _SUBTREE, root) for root in moving)],
        key=len,
    )


class SignalMemory:
    """What the signals of one batch keep from step to step."""

    def __init__(self, episodes: int) -> None:
        self.episodes = episodes
        self.meter: ShakingMeter | None = None


@dataclass(frozen=True, kw_only=True)
class StepSignals:
    """The end of a step, with one row for each episode."""

    rows: Array
    state: RobotState
    torques: Array
    torque_limits: Array
    target_changes: Array
    foot_speeds: Callable[[], Array]
    sensors: Array
    """The sensor values of the last physics step."""
    counters: ContactCounters
    memory: SignalMemory

    @cached_property
    def shaking_and_chatter(self) -> tuple[Array, Array]:
        """Whoever reads these must do so after every step, since reading advances the filters."""
        memory = self.memory
        memory.meter = memory.meter or ShakingMeter(self.state.robot, memory.episodes)
        return memory.meter.update(self.rows, self.target_changes, self.state.joint_velocities)


def _joint_limit_share(now: StepSignals) -> Array:
    model, joints = now.state.robot.model, now.state.robot.joints
    low, high = model.jnt_range[joints].T
    halves = np.where(model.jnt_limited[joints], (high - low) / 2, np.inf)
    return np.asarray((np.abs(now.state.joint_angles - (low + high) / 2) / halves).max(axis=1))


def _torque_share(now: StepSignals) -> Array:
    return np.asarray((np.abs(now.torques) / np.maximum(now.torque_limits, 1e-9)).max(axis=1))


def _action_rate(now: StepSignals) -> Array:
    """Leaves out wheels, whose targets are speeds."""
    robot = now.state.robot
    squares = _row_sums(np.where(robot.wheels, 0, now.target_changes**2))
    return np.asarray(np.sqrt(squares / max(1, (~robot.wheels).sum())) / robot.step_seconds)


def speed_error(state: RobotState) -> Array:
    return np.asarray(np.hypot(*(state.speeds[:, :2] - state.command[:, :2]).T))


def _row_sums(values: Array) -> Array:
    """In one order, whatever the layout of the array in memory."""
    return np.asarray(np.cumsum(values, axis=1)[:, -1])


SIGNALS: dict[str, Callable[[StepSignals], Array]] = {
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
    "power": lambda now: _row_sums(np.abs(now.torques * now.state.joint_velocities)),
}
