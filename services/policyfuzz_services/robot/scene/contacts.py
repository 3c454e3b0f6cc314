"""Tells a robot's feet from the rest of it, and counts their contacts with the ground."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.physics import mujoco_contacts as contacts
from policyfuzz_services.robot.scene.model import RobotModel

_COUNTER_SENSOR = "policyfuzz counter"
_ANYTHING, _GEOM = mujoco.mjtObj.mjOBJ_UNKNOWN.value, mujoco.mjtObj.mjOBJ_GEOM.value
_BODY, _SUBTREE = mujoco.mjtObj.mjOBJ_BODY.value, mujoco.mjtObj.mjOBJ_XBODY.value
# Heights above the soles, as shares of the trunk's.
_SOLE, _ANKLE = 0.02, 0.15


class ContactCounters:
    """The contact sensors behind the signals `ground_contacts` and `body_contacts`.

    A sensor counts the contacts between two sets of geoms, and runs at every physics step. So each
    count is written as the shortest signed sum of sets.
    """

    def __init__(self, robot: RobotModel, formulas: Collection[str]) -> None:
        """Plans sensors for only those signals that one of the formulas names."""
        model, whole = robot.model, _GeomSet(1, _SUBTREE, robot.base.root)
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
    model, data, geoms = robot.model, robot.standing, robot.ground.robot_geoms
    # Along the robot's own up, which holds whether it starts level or along a tilted floor.
    axes = robot.stance.axes
    up = data.xmat[robot.base.body].reshape(3, 3) @ (contacts.UP if axes is None else axes[2])
    lows, highs = (
        contacts.geom_bottoms(model, data, geoms, up),
        -contacts.geom_bottoms(model, data, geoms, -up),
    )
    links = model.body_weldid[model.geom_bodyid[geoms]]
    ancestors = [_ancestor_links(model, link) for link in links]
    is_last = ~np.isin(links, list(itertools.chain(*ancestors)))
    soles, ankles = lows.min() + np.array([_SOLE, _ANKLE]) * robot.stance.height
    is_foot = (lows < soles) | (np.where(is_last, lows, highs) < ankles)
    # A leg that starts in the air is known by a twin that stands: its last link is as deep.
    depths = np.array(list(map(len, ancestors)))
    is_raised = is_last & ~np.isin(links, links[is_foot]) & np.isin(depths, depths[is_foot])
    return np.asarray(geoms[~(is_foot | is_raised)])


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
