"""Finds the parts of a MuJoCo model, as names with the indices that each stands for."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError

Groups = dict[str, list[int]]


def joint_positions(model: Any) -> Groups:
    return _spans((model.joint(i).name for i in range(model.njnt)), model.jnt_qposadr, model.nq)


def joint_velocities(model: Any) -> Groups:
    return _spans((model.joint(i).name for i in range(model.njnt)), model.jnt_dofadr, model.nv)


def sensors(model: Any) -> Groups:
    names = (model.sensor(i).name for i in range(model.nsensor))
    return _spans(names, model.sensor_adr, model.nsensordata)


def geoms(model: Any) -> Groups:
    """By their own names, and by those of their bodies."""
    bodies = model.geom_bodyid.tolist()
    return _grouped((model.geom(i).name, model.body(body).name) for i, body in enumerate(bodies))


def actuators(model: Any) -> Groups:
    """By their own names, and by those of their joints."""
    return _grouped(
        (model.actuator(i).name, *(model.joint(j).name for j in joints_of(model, np.array([i]))))
        for i in range(model.nu)
    )


def joints_of(model: Any, motors: Array) -> Array:
    drives_joint = model.actuator_trntype[motors] == mujoco.mjtTrn.mjTRN_JOINT.value
    return np.asarray(model.actuator_trnid[motors[drives_joint], 0])


def base_body(model: Any) -> int:
    """The first body that moves, in the tree that the actuators drive."""
    joints = joints_of(model, np.arange(model.nu))
    if not model.njnt:
        raise SetupError("The model has no body that moves.")
    tree = model.body_rootid[model.jnt_bodyid[joints[0] if len(joints) else 0]]
    return int(model.jnt_bodyid[model.body_rootid[model.jnt_bodyid] == tree][0])


def base_axes(model: Any, base: int) -> dict[int, Array]:
    """Returns the world's axis of each degree of freedom along which the base slides."""
    axes, turned = {}, np.empty(9)
    mujoco.mju_quat2Mat(turned, model.body_quat[base])
    for joint in np.flatnonzero(model.jnt_bodyid == base):
        kind, dof = model.jnt_type[joint], int(model.jnt_dofadr[joint])
        if kind == mujoco.mjtJoint.mjJNT_FREE.value:
            return dict(enumerate(np.eye(3), dof))
        if kind != mujoco.mjtJoint.mjJNT_SLIDE.value:
            break
        axes[dof] = turned.reshape(3, 3) @ model.jnt_axis[joint]
    return axes


def ground_frictions(model: Any) -> Array:
    """Those of the contacts between a geom that moves and one that does not."""
    friction, priority = model.geom_friction[:, 0], model.geom_priority
    kind, affinity = model.geom_contype, model.geom_conaffinity
    moves = model.body_weldid[model.geom_bodyid] > 0
    ground, body = np.ix_(np.flatnonzero(~moves), np.flatnonzero(moves))
    collides = ((kind[ground] & affinity[body]) | (kind[body] & affinity[ground])) > 0
    of_contact = np.select(
        [priority[ground] > priority[body], priority[ground] < priority[body]],
        [friction[ground], friction[body]],
        np.maximum(friction[ground], friction[body]),
    )
    return np.concatenate([of_contact[collides], model.pair_friction[:, 0]])


def _spans(names: Iterable[str], starts: Array, total: int) -> Groups:
    edges = [*starts.tolist(), total]
    return {name: list(range(*edges[i : i + 2])) for i, name in enumerate(names) if name}


def _grouped(names_of_each: Iterable[Iterable[str]]) -> Groups:
    groups = defaultdict(list)
    for index, names in enumerate(names_of_each):
        for name in filter(None, dict.fromkeys(names)):
            groups[name].append(index)
    return dict(groups)
