"""Counts a robot's contacts with the ground, with contact sensors that are added to its scene."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.physics.mujoco_contacts import (
    UP,
    bottoms,
    can_collide,
    is_ground,
)

_SENSOR = "policyfuzz counter"
_ANYTHING, _GEOM, _BODY, _SUBTREE = (
    mujoco.mjtObj.mjOBJ_UNKNOWN.value,
    mujoco.mjtObj.mjOBJ_GEOM.value,
    mujoco.mjtObj.mjOBJ_BODY.value,
    mujoco.mjtObj.mjOBJ_XBODY.value,
)
# Heights above the soles, as shares of the trunk's.
_SOLE, _ANKLE = 0.02, 0.15


class _Term(NamedTuple):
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
        model, whole = robot.model, _Term(1, _SUBTREE, robot.base)
        parts = {"ground_contacts": [whole]}
        if any("body_contacts" in formula for formula in formulas):
            parts["body_contacts"] = _shortest_sum(robot, whole)
        sums = {
            signal: list(itertools.product(terms, _ground_terms(model)))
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
            sensor = model.sensor(f"{_SENSOR} {place}").id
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
            name=f"{_SENSOR} {place}", type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[found, 0, 1]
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
    lows, highs = bottoms(model, data, geoms, up), -bottoms(model, data, geoms, -up)
    links = model.body_weldid[model.geom_bodyid[geoms]]
    ancestors = [_ancestors(model, link) for link in links]
    is_last = ~np.isin(links, list(itertools.chain(*ancestors)))
    soles, ankles = lows.min() + np.array([_SOLE, _ANKLE]) * robot.standing_height
    is_foot = (lows < soles) | (np.where(is_last, lows, highs) < ankles)
    # A leg that starts in the air is known by a twin that stands: its last link is as deep.
    depths = np.array(list(map(len, ancestors)))
    is_raised = is_last & ~np.isin(links, links[is_foot]) & np.isin(depths, depths[is_foot])
    return np.asarray(geoms[~(is_foot | is_raised)])


def _ancestors(model: Any, link: int) -> list[int]:
    """Returns the links from this one's parent to the base. Welded bodies are one link."""
    found = []
    while link := int(model.body_weldid[model.body_parentid[link]]):
        found.append(link)
    return found


def _shortest_sum(robot: RobotModel, whole: _Term) -> list[_Term]:
    """Returns the `body_geoms` as terms, or as the whole robot less its feet."""
    model, geoms = robot.model, body_geoms(robot)
    feet = np.setdiff1d(robot.ground.robot_geoms, geoms)
    return min(_terms(model, 1, geoms, feet), [whole, *_terms(model, -1, feet, geoms)], key=len)


def _terms(model: Any, sign: int, geoms: Array, excluded: Array) -> list[_Term]:
    """Returns a term for each body, or for each geom of a body that has excluded ones too."""
    mixed = set(model.geom_bodyid[excluded].tolist())
    each = (
        _Term(sign, _GEOM, geom) if body in mixed else _Term(sign, _BODY, body)
        for geom, body in zip(geoms.tolist(), model.geom_bodyid[geoms].tolist(), strict=True)
    )
    return list(dict.fromkeys(each))


def _ground_terms(model: Any) -> list[_Term]:
    """Returns the ground as its bodies, or as everything less what moves."""
    ground = is_ground(model)
    bodies = np.unique(model.geom_bodyid[ground]).tolist()
    moving = np.unique(model.body_rootid[model.geom_bodyid[can_collide(model) & ~ground]]).tolist()
    return min(
        [_Term(1, _BODY, body) for body in bodies],
        [_Term(1, _ANYTHING, -1), *(_Term(-1, _SUBTREE, root) for root in moving)],
        key=len,
    )
