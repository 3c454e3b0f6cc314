"""Looks up the parts of a MuJoCo model, and keeps its derived constants up to date."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Only, select_indices
from policyfuzz_services.physics.attributes import parse_path

IndicesByName = dict[str, list[int]]
# A dummy link has less than these shares of the mass.
_DUMMY_OF_ALL, _DUMMY_OF_TRUNK = 0.01, 0.25
# Releases that do not list the inputs of mj_setConst derive less.
_CONSTANT_SOURCES = frozenset(
    getattr(mujoco.MjModel, "_setconst_inputs", None)
    or (
        *("qpos0", "body_pos", "body_quat", "body_ipos", "body_iquat", "body_mass", "body_inertia"),
        *("jnt_pos", "jnt_axis", "dof_armature", "actuator_gear", "site_pos", "site_quat"),
    )
)
_scratch = threading.local()


def qpos_indices_by_joint(model: Any) -> IndicesByName:
    """Returns the indices into `qpos` of each named joint."""
    return _spans_by_name(model.joint, model.jnt_qposadr, model.nq)


def dof_indices_by_joint(model: Any) -> IndicesByName:
    """Returns the indices into `qvel` of each named joint."""
    return _spans_by_name(model.joint, model.jnt_dofadr, model.nv)


def sensor_indices_by_name(model: Any) -> IndicesByName:
    """Returns the indices into `sensordata` of each named sensor."""
    return _spans_by_name(model.sensor, model.sensor_adr, model.nsensordata)


def geom_ids_by_name(model: Any) -> IndicesByName:
    """Returns the ids of the geoms under their own names, and under those of their bodies."""
    bodies = model.geom_bodyid.tolist()
    return _group_by_name((model.geom(i).name, model.body(b).name) for i, b in enumerate(bodies))


def actuator_ids_by_name(model: Any) -> IndicesByName:
    """Returns the ids of the actuators under their own names, and under those of their joints."""
    joints = [driven_joints(model, np.array([motor])) for motor in range(model.nu)]
    parts = [(model.actuator(motor), *map(model.joint, ids)) for motor, ids in enumerate(joints)]
    return _group_by_name([part.name for part in named] for named in parts)


def driven_joints(model: Any, motors: Array) -> Array:
    """Returns the ids of the joints that these actuators drive, where they drive one."""
    drives_joint = model.actuator_trntype[motors] == mujoco.mjtTrn.mjTRN_JOINT.value
    return np.asarray(model.actuator_trnid[motors[drives_joint], 0])


def select_single_axis_joints(model: Any, only: Only, motors: Array) -> list[int]:
    """Returns the hinges and slides that `only` names, or whose `motors` it gives by index."""
    slide = mujoco.mjtJoint.mjJNT_SLIDE.value
    by_name = {
        name: driven_joints(model, np.array(ids)).tolist()
        for name, ids in actuator_ids_by_name(model).items()
    }
    by_name |= {model.joint(j).name: [j] for j in np.flatnonzero(model.jnt_type >= slide).tolist()}
    by_name = {name: joints for name, joints in by_name.items() if name and joints}
    chosen: set[int] = set()
    for pick in only:
        if isinstance(pick, str):
            chosen.update(select_indices([pick], model.njnt, by_name, "joint"))
        else:
            picked = motors[select_indices([pick], len(motors), {}, "joint")]
            chosen.update(driven_joints(model, picked).tolist())
    return sorted(chosen)


def base_body(model: Any) -> int:
    """Returns the id of the first body that moves, in the tree that the actuators drive."""
    joints = driven_joints(model, np.arange(model.nu))
    if not model.njnt:
        raise SetupError("The model has no body that moves.")
    tree = model.body_rootid[model.jnt_bodyid[joints[0] if len(joints) else 0]]
    return int(model.jnt_bodyid[model.body_rootid[model.jnt_bodyid] == tree][0])


def trunk_body(model: Any, base: int) -> int:
    """Returns the body that carries loads: the base, unless that is only a dummy link.

    Models made from URDF often have a root of a few grams, with the real trunk fixed to it.
    """
    masses = np.where(model.body_rootid == model.body_rootid[base], model.body_mass, 0)
    welded = np.where(model.body_weldid == model.body_weldid[base], masses, 0)
    if welded.sum() < _DUMMY_OF_ALL * masses.sum():
        return int(masses.argmax())
    return int(welded.argmax()) if masses[base] < _DUMMY_OF_TRUNK * welded.max() else base


def base_slide_axes(model: Any, base: int) -> dict[int, Array]:
    """Returns the world's axis of each degree of freedom along which the base slides."""
    axes, rotation = {}, np.empty(9)
    mujoco.mju_quat2Mat(rotation, model.body_quat[base])
    for joint in np.flatnonzero(model.jnt_bodyid == base):
        kind, dof = model.jnt_type[joint], int(model.jnt_dofadr[joint])
        if kind == mujoco.mjtJoint.mjJNT_FREE.value:
            return dict(enumerate(np.eye(3), dof))
        if kind != mujoco.mjtJoint.mjJNT_SLIDE.value:
            break
        axes[dof] = rotation.reshape(3, 3) @ model.jnt_axis[joint]
    return axes


def affects_constants(path: str) -> bool:
    """Whether MuJoCo derives other fields of a model from the attribute at `path`."""
    return any(step.text in _CONSTANT_SOURCES for step in parse_path(path))


def spare_data(model: Any) -> Any:
    """Returns scratch `MjData` for the model, which no episode uses."""
    sizes = (model.nbuffer, model.narena, model.names)
    if getattr(_scratch, "sizes", None) != sizes:
        _scratch.sizes, _scratch.data = sizes, mujoco.MjData(model)
    return _scratch.data


def update_constants(model: Any) -> None:
    """Recomputes what MuJoCo derives from the model's masses and geometry."""
    # On spare data, since it overwrites the pose. It would also move the camera of a video.
    view = model.stat.extent, model.stat.center.copy(), model.stat.meansize
    mujoco.mj_setConst(model, spare_data(model))
    model.stat.extent, model.stat.center, model.stat.meansize = view


def _spans_by_name(element: Callable[[int], Any], starts: Array, total: int) -> IndicesByName:
    """Returns each named element's run of indices, from its start to the next or to `total`."""
    names, edges = [element(i).name for i in range(len(starts))], [*starts.tolist(), total]
    return {name: list(range(*edges[i : i + 2])) for i, name in enumerate(names) if name}


def _group_by_name(names_of_each: Iterable[Iterable[str]]) -> IndicesByName:
    """Returns the indices of the items that carry each name, given each item's names."""
    groups = defaultdict(list)
    for index, names in enumerate(names_of_each):
        for name in filter(None, dict.fromkeys(names)):
            groups[name].append(index)
    return dict(groups)
