"""Counts a robot's contacts with the ground, with contact sensors that are added to its scene."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.physics.mujoco_contacts import can_collide

_SENSOR = "policyfuzz counter"
_ANYTHING, _GEOM, _BODY, _SUBTREE = (
    mujoco.mjtObj.mjOBJ_UNKNOWN.value,
    mujoco.mjtObj.mjOBJ_GEOM.value,
    mujoco.mjtObj.mjOBJ_BODY.value,
    mujoco.mjtObj.mjOBJ_XBODY.value,
)
# Shares of the standing robot's height of the base.
_SOLE, _ANKLE = 0.02, 0.15


class _Term(NamedTuple):
    """A set of geoms, as a contact sensor names one, that is added to a sum or taken from it."""

    sign: int
    kind: int
    index: int


class ContactCounters:
    """The sensors behind the signals `ground_contacts` and `body_contacts`.

    A sensor counts the contacts between two sets of geoms, and runs at every physics step. So
    each count is written as the shortest signed sum of sets.
    """

    def __init__(self, robot: RobotModel, formulas: Collection[str]) -> None:
        """Only the signals that one of the formulas names get sensors."""
        model, whole = robot.model, _Term(1, _SUBTREE, robot.base)
        parts = {"ground_contacts": [whole]}
        if any("body_contacts" in formula for formula in formulas):
            parts["body_contacts"] = _shortest_sum(model, whole, body_geoms(robot))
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
            model.sensor_objtype[sensor], model.sensor_objid[sensor] = part.kind, part.index
            model.sensor_reftype[sensor], model.sensor_refid[sensor] = ground.kind, ground.index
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
    model = robot.model
    geoms = np.flatnonzero(_meets_ground(model) & (_roots(model) == robot.base))
    if not len(geoms):
        return geoms
    data = mujoco.MjData(model)
    data.qpos[:] = robot.start_qpos
    mujoco.mj_kinematics(model, data)
    bottoms, tops = np.array([_extent(model, data, geom) for geom in geoms]).T
    links = model.body_weldid[model.geom_bodyid[geoms]]
    ancestors = [_ancestors(model, link) for link in links]
    is_last = ~np.isin(links, list(itertools.chain(*ancestors)))
    # The joints at which the limbs begin tell the robot's size, wherever its base frame lies.
    lowest = bottoms.min()
    size = max(data.xanchor[robot.joints, 2].max(), data.subtree_com[robot.base, 2]) - lowest
    size = min(size, max(robot.standing_height, size / 2))
    ankles = lowest + _ANKLE * size
    is_foot = (bottoms < lowest + _SOLE * size) | (np.where(is_last, bottoms, tops) < ankles)
    # A leg that starts in the air is known by a twin that stands: its last link is as deep.
    depths = np.array(list(map(len, ancestors)))
    is_raised = is_last & ~np.isin(links, links[is_foot]) & np.isin(depths, depths[is_foot])
    return np.asarray(geoms[~(is_foot | is_raised)])


def _roots(model: Any) -> Array:
    return np.asarray(model.body_rootid[model.geom_bodyid])


def _is_static(model: Any) -> Array:
    return np.asarray(can_collide(model) & (model.body_treeid[model.geom_bodyid] < 0))


def _meets_ground(model: Any) -> Array:
    """Marks the geoms that collide with some geom of the ground."""
    ground = _is_static(model)
    types = np.bitwise_or.reduce(model.geom_contype[ground])
    affinities = np.bitwise_or.reduce(model.geom_conaffinity[ground])
    meets = ((model.geom_contype & affinities) | (model.geom_conaffinity & types)) > 0
    meets[model.pair_geom1[ground[model.pair_geom2]]] = True
    meets[model.pair_geom2[ground[model.pair_geom1]]] = True
    return np.asarray(meets)


def _ancestors(model: Any, link: int) -> list[int]:
    """Returns the links from this one's parent to the base. Welded bodies are one link."""
    found = []
    while link := int(model.body_weldid[model.body_parentid[link]]):
        found.append(link)
    return found


def _extent(model: Any, data: Any, geom: int) -> tuple[float, float]:
    """Returns the heights of the geom's lowest and highest points."""
    up, size, kind = data.geom_xmat[geom, 6:], model.geom_size[geom], model.geom_type[geom]
    centre = data.geom_xpos[geom, 2]
    if kind == mujoco.mjtGeom.mjGEOM_MESH.value:
        mesh = model.mesh(model.geom_dataid[geom])
        heights = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]] @ up
        return centre + heights.min(), centre + heights.max()
    if kind == mujoco.mjtGeom.mjGEOM_SPHERE.value:
        reach = size[0]
    elif kind == mujoco.mjtGeom.mjGEOM_CAPSULE.value:
        reach = size[0] + size[1] * abs(up[2])
    elif kind == mujoco.mjtGeom.mjGEOM_CYLINDER.value:
        reach = size[0] * np.hypot(*up[:2]) + size[1] * abs(up[2])
    else:
        reach = np.abs(up) @ size
    return centre - reach, centre + reach


def _shortest_sum(model: Any, whole: _Term, geoms: Array) -> list[_Term]:
    """Returns the geoms as terms, or as the whole robot less its other geoms."""
    own = np.flatnonzero(_meets_ground(model) & (_roots(model) == whole.index))
    others = np.setdiff1d(own, geoms)
    return min(_terms(model, 1, geoms, others), [whole, *_terms(model, -1, others, geoms)], key=len)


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
    ground = _is_static(model)
    bodies = np.unique(model.geom_bodyid[ground]).tolist()
    moving = np.unique(_roots(model)[can_collide(model) & ~ground]).tolist()
    return min(
        [_Term(1, _BODY, body) for body in bodies],
        [_Term(1, _ANYTHING, -1), *(_Term(-1, _SUBTREE, root) for root in moving)],
        key=len,
    )
