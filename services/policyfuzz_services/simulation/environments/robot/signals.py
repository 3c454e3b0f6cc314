"""The signals of a robot that requirements read, with the meters of shaking and of contacts."""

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
from policyfuzz_services.simulation.physics import mujoco_contacts as contacts

_CUTOFF_HERTZ, _HIGHEST_CUTOFF_SHARE = 10.0, 0.4
_SHAKING_SECONDS, _CHATTER_SECONDS = 0.3, 1.0
# Turns a speed into the angle that it moves a joint by at 16 Hz.
_SPEED_TO_ANGLE = 0.01
_COUNTER_SENSOR = "policyfuzz counter"
_ANYTHING, _GEOM = mujoco.mjtObj.mjOBJ_UNKNOWN.value, mujoco.mjtObj.mjOBJ_GEOM.value
_BODY, _SUBTREE = mujoco.mjtObj.mjOBJ_BODY.value, mujoco.mjtObj.mjOBJ_XBODY.value
# Heights above the soles, as shares of the trunk's.
_SOLE, _ANKLE = 0.02, 0.15


class ShakingMeter:
    """Measures how much the joints shake, by high-pass filtering their targets and speeds.

    A gait has little above the cutoff, except for a moment as a foot lands, which the moving
    averages smooth away. The speeds show shaking that comes from the gains and not the policy.
    """

    def __init__(self, robot: RobotModel, episodes: int) -> None:
        """Computes the filter's coefficients for the control rate, and allocates its memory."""
        step, joints = robot.step_seconds, len(robot.joints)
        # A second-order Butterworth filter, by the bilinear transform.
        k = math.tan(math.pi * min(_CUTOFF_HERTZ * step, _HIGHEST_CUTOFF_SHARE))
        self._gain = gain = 1 / (1 + math.sqrt(2) * k + k * k)
        self._feedback = 2 * (k * k - 1) * gain, (1 - math.sqrt(2) * k + k * k) * gain
        self._weights = [
            1 - math.exp(-step / seconds) for seconds in (_SHAKING_SECONDS, _CHATTER_SECONDS)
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


class ContactCounters:
    """The contact sensors behind the signals `ground_contacts` and `body_contacts`.

    A sensor counts the contacts between two sets of geoms, and runs at every physics step. So each
    count is written as the shortest signed sum of sets.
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
            signal: np.array([a.sign * b.sign * ((a, b) in pairs) for a, b in self._pairs], float)
            for signal, pairs in sums.items()
        }
        self._columns = slice(0)

    def __len__(self) -> int:
        """Returns how many sensors the scene needs."""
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
        """Returns the number of contacts that `signal` counts, for each row of sensor data."""
        return np.asarray(sensors[:, self._columns] @ self._weights[signal])


def add_counters(spec: Any, count: int) -> None:
    """Adds `count` blank contact sensors to a scene, which `ContactCounters.attach` later aims."""
    count_field = 1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value
    for place in range(count):
        name = f"{_COUNTER_SENSOR} {place}"
        spec.add_sensor(name=name, type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[count_field, 0, 1])


def body_geoms(robot: RobotModel) -> Array:
    """Returns the robot's geoms that can touch the ground, other than feet, wheels and the like.

    A geom is part of a foot if the robot stands on it, if all of it lies below the ankles, or if
    it reaches below the ankles and belongs to the last link of a limb.
    """
    model, data, geoms = robot.model, robot.start, robot.ground.robot_geoms
    # Along the robot's own up, which holds whether it starts level or along a tilted floor.
    axes = robot.stance.axes
    up = data.xmat[robot.base].reshape(3, 3) @ (contacts.UP if axes is None else axes[2])
    lows, highs = (
        contacts.geom_bottoms(model, data, geoms, up),
        -contacts.geom_bottoms(model, data, geoms, -up),
    )
    links = model.body_weldid[model.geom_bodyid[geoms]]
    ancestors = [_ancestor_links(model, link) for link in links]
    is_last = ~np.isin(links, list(itertools.chain(*ancestors)))
    soles, ankles = lows.min() + np.array([_SOLE, _ANKLE]) * robot.standing_height
    is_foot = (lows < soles) | (np.where(is_last, lows, highs) < ankles)
    # A leg that starts in the air is known by a twin that stands: its last link is as deep.
    depths = np.array(list(map(len, ancestors)))
    is_raised = is_last & ~np.isin(links, links[is_foot]) & np.isin(depths, depths[is_foot])
    return np.asarray(geoms[~(is_foot | is_raised)])


@dataclass(frozen=True, kw_only=True)
class StepSignals:
    """The values at the end of a step from which signals are computed, one row for each episode."""

    rows: Array
    state: RobotState
    torques: Array
    torque_limits: Array
    target_changes: Array
    foot_speeds: Callable[[], Array]
    sensors: Array
    """The sensor values of the last physics step."""
    counters: ContactCounters
    shaking_meter: Callable[[], ShakingMeter]
    """Returns the batch's one meter, which is made when it is first needed."""

    @cached_property
    def shaking_and_chatter(self) -> tuple[Array, Array]:
        """The shaking and the chatter of each robot's worst joint.

        Whoever reads these must do so after every step, since reading advances the filters.
        """
        speeds = self.state.joint_velocities
        return self.shaking_meter().update(self.rows, self.target_changes, speeds)


def speed_error(state: RobotState) -> Array:
    """Returns how far the robot's horizontal velocity is from the commanded one, in m/s."""
    return np.asarray(np.hypot(*(state.speeds[:, :2] - state.command[:, :2]).T))


def _joint_limit_share(step: StepSignals) -> Array:
    """Returns how near the worst joint is to a limit: 0 at mid-range, and 1 at an end."""
    model, joints = step.state.robot.model, step.state.robot.joints
    low, high = model.jnt_range[joints].T
    halves = np.where(model.jnt_limited[joints], (high - low) / 2, np.inf)
    return np.asarray((np.abs(step.state.joint_angles - (low + high) / 2) / halves).max(axis=1))


def _torque_share(step: StepSignals) -> Array:
    """Returns the largest torque of any joint, as a share of that joint's limit."""
    return np.asarray((np.abs(step.torques) / np.maximum(step.torque_limits, 1e-9)).max(axis=1))


def _action_rate(step: StepSignals) -> Array:
    """Returns the root mean square speed of the joints' targets, in rad/s, leaving out wheels."""
    robot = step.state.robot
    squares = _row_sums(np.where(robot.wheels, 0, step.target_changes**2))
    return np.asarray(np.sqrt(squares / max(1, (~robot.wheels).sum())) / robot.step_seconds)


SIGNALS: dict[str, Callable[[StepSignals], Array]] = {
    "tilt": lambda step: step.state.tilt,
    "height": lambda step: step.state.height,
    "forward_speed": lambda step: step.state.speeds[:, 0],
    "sideways_speed": lambda step: step.state.speeds[:, 1],
    "turn_speed": lambda step: step.state.speeds[:, 2],
    "vertical_speed": lambda step: step.state.qvel[:, step.state.robot.base_velocity + 2],
    "forward_command": lambda step: step.state.command[:, 0],
    "sideways_command": lambda step: step.state.command[:, 1],
    "turn_command": lambda step: step.state.command[:, 2],
    "speed_error": lambda step: speed_error(step.state),
    "turn_error": lambda step: np.abs(step.state.speeds[:, 2] - step.state.command[:, 2]),
    "torque_share": _torque_share,
    "joint_limit_share": _joint_limit_share,
    "action_rate": _action_rate,
    "joint_shaking": lambda step: step.shaking_and_chatter[0],
    "joint_chatter": lambda step: step.shaking_and_chatter[1],
    "ground_contacts": lambda step: step.counters.count("ground_contacts", step.sensors),
    "body_contacts": lambda step: step.counters.count("body_contacts", step.sensors),
    "foot_slip": lambda step: step.foot_speeds().max(axis=1),
    "power": lambda step: _row_sums(np.abs(step.torques * step.state.joint_velocities)),
}


class _GeomSet(NamedTuple):
    """A set of geoms, as a contact sensor names one, that is added to a sum or taken from it."""

    sign: int
    kind: int
    id: int


def _ancestor_links(model: Any, link: int) -> list[int]:
    """Returns the links from this one's parent to the base. Welded bodies are one link."""
    links = []
    while link := int(model.body_weldid[model.body_parentid[link]]):
        links.append(link)
    return links


def _body_sets(robot: RobotModel, whole: _GeomSet) -> list[_GeomSet]:
    """Returns the shortest signed sum of sets that gives the robot's geoms other than its feet."""
    model, geoms = robot.model, body_geoms(robot)
    feet = np.setdiff1d(robot.ground.robot_geoms, geoms)
    whole_less_feet = [whole, *_geom_sets(model, -1, feet, geoms)]
    return min(_geom_sets(model, 1, geoms, feet), whole_less_feet, key=len)


def _geom_sets(model: Any, sign: int, geoms: Array, excluded: Array) -> list[_GeomSet]:
    """Returns sets that cover `geoms`: bodies, or single geoms where a body has excluded ones."""
    mixed = set(model.geom_bodyid[excluded].tolist())
    sets = (
        _GeomSet(sign, _GEOM, geom) if body in mixed else _GeomSet(sign, _BODY, body)
        for geom, body in zip(geoms.tolist(), model.geom_bodyid[geoms].tolist(), strict=True)
    )
    return list(dict.fromkeys(sets))


def _ground_sets(model: Any) -> list[_GeomSet]:
    """Returns the shortest signed sum for the ground: its bodies, or all less what moves."""
    ground = contacts.is_ground(model)
    bodies = np.unique(model.geom_bodyid[ground]).tolist()
    moving = np.unique(
        model.body_rootid[model.geom_bodyid[contacts.can_collide(model) & ~ground]]
    ).tolist()
    all_less_moving = [_GeomSet(1, _ANYTHING, -1), *(_GeomSet(-1, _SUBTREE, r) for r in moving)]
    return min([_GeomSet(1, _BODY, body) for body in bodies], all_less_moving, key=len)


def _row_sums(values: Array) -> Array:
    """Returns the sum of each row, added in one order whatever the array's layout in memory."""
    return np.asarray(np.cumsum(values, axis=1)[:, -1])
