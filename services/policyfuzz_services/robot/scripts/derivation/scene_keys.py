"""Derives the keys of a script's physics: its rate, what it changed in its model, and its start."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.rotations import conjugate, quaternion_product, rotation_matrices
from policyfuzz_services.robot.scripts.derivation.fitting import (
    NotDerivedError,
    agree,
    one_or_each,
    shortest,
)
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.spec import BodyOffset

_BY_JOINT = {
    "dof_armature": "armature",
    "dof_damping": "joint_damping",
    "dof_frictionloss": "joint_friction",
}
_BY_GEOM = ("friction", "condim", "priority", "solref", "solimp")
_SOLVER = ("iterations", "ls_iterations", "impratio")
_PHYSICAL = ("body_", "jnt_", "dof_", "geom_", "pair_", "eq_", "tendon_", "hfield_", "qpos")
_PHYSICAL_ONLY_THROUGH_OTHERS = ("rgba", "matid", "group", "user", "subtreemass", "0")
_INTEGRATORS = {
    mujoco.mjtIntegrator.mjINT_EULER.value: "euler",
    mujoco.mjtIntegrator.mjINT_RK4.value: "rk4",
    mujoco.mjtIntegrator.mjINT_IMPLICIT.value: "implicit",
    mujoco.mjtIntegrator.mjINT_IMPLICITFAST.value: "implicitfast",
}
_SIZES = ("nq", "nu", "nbody", "ngeom", "nsensor")
_ASSET_SUFFIXES = (".stl", ".obj", ".msh", ".png")
_FREE = mujoco.mjtJoint.mjJNT_FREE.value


def load_scene(trace: Trace) -> tuple[Any, dict[str, Any]]:
    """Returns a script's model as its file has it, and the keys that name that file.

    The model is None if the file gives no such model. Some scripts read the meshes themselves, from
    other folders than the file names, which then are the robot's `assets`.
    """
    if not trace.scene_file:
        return None, {}
    read = [file for file in map(Path, trace.files_read) if file.suffix.lower() in _ASSET_SUFFIXES]
    for files in ([], read):
        with suppress(ValueError, OSError):
            assets = {file.name: file.read_bytes() for file in files}
            scene = mujoco.MjModel.from_xml_path(trace.scene_file, assets)
            if all(getattr(scene, size) == getattr(trace.model, size) for size in _SIZES):
                # Of two files with one name the script has kept the later.
                folders = list(dict.fromkeys(file.parent for file in reversed(files)))
                keys = {"scene": Path(trace.scene_file), "assets": folders}
                return scene, {key: value for key, value in keys.items() if value}
    return None, {}


def timing_keys(traces: Sequence[Trace]) -> dict[str, Any]:
    """Returns the length of a physics step, and the number of them for each action."""
    gaps = np.concatenate([np.diff(trace.substep_of_call) for trace in traces])
    if gaps.min() != gaps.max() or not gaps.min():
        raise NotDerivedError(
            f"The script takes from {gaps.min()} to {gaps.max()} physics steps for an action, and "
            "an adapter always takes as many."
        )
    return {"timestep": float(traces[0].model.opt.timestep), "decimation": int(gaps[0])}


def changed_model_keys(model: Any, scene: Any, has_python_servos: bool) -> dict[str, Any]:
    """Returns the keys for what a script has changed in the `scene` that it loaded.

    A change that has no key raises `NotDerivedError`. Actuators are left to the fit of controls.
    """
    keys: dict[str, Any] = {}
    changed = set(_changed_fields(model, scene))
    integrator = _INTEGRATORS.get(model.opt.integrator)
    if has_python_servos and integrator == "implicitfast":
        # The adapter's PD law runs inside MuJoCo, which would integrate it implicitly. For all
        # else in a robot the two integrators are the same.
        integrator = "euler"
    if integrator != _INTEGRATORS.get(scene.opt.integrator):
        keys["integrator"] = integrator
    solver = {name: getattr(model.opt, name) for name in _SOLVER if f"opt.{name}" in changed}
    if "opt.cone" in changed:
        solver["cone"] = ("pyramidal", "elliptic")[model.opt.cone]
    keys["solver"] = solver
    for field, key in _BY_JOINT.items():
        if field in changed:
            values = getattr(model, field)
            dofs = np.flatnonzero(values != getattr(scene, field))
            hinges = [dof for dof in dofs if model.jnt_type[model.dof_jntid[dof]] != _FREE]
            keys[key] = {model.joint(model.dof_jntid[d]).name: float(values[d]) for d in hinges}
            if len(hinges) == len(dofs):
                changed.remove(field)
    if contact_fields := changed & {f"geom_{name}" for name in _BY_GEOM}:
        keys["contacts"] = _contact_rules(model, scene, sorted(contact_fields))
    changed -= contact_fields | {f"opt.{n}" for n in ("timestep", "integrator", "cone", *_SOLVER)}
    if changed:
        raise NotDerivedError(
            f"The script changes {', '.join(sorted(changed)):.200} in its model, for which a robot "
            "has no key; make that change in the scene's file."
        )
    return {key: value for key, value in keys.items() if value}


def start_candidates(trace: Trace, joints: Sequence[str], pose: Array) -> Iterator[dict[str, Any]]:
    """Yields the keys of `start` that may give the script's state at its first call."""
    substeps = int(trace.substep_of_call[0])
    if 0 < substeps <= 10_000:
        initial = _start_keys(trace, trace.before_substeps["qpos"][0], joints, pose)
        yield initial | {"physics_steps": substeps}
    yield _start_keys(trace, trace.at_calls["qpos"][0], joints, pose)


def _start_keys(trace: Trace, qpos: Array, joints: Sequence[str], pose: Array) -> dict[str, Any]:
    """Returns the keys that put the `joints`, whose default is `pose`, and all bodies at `qpos`."""
    model, keys = trace.model, dict[str, Any]()
    data, places = mujoco.MjData(model), [model.joint(name).qposadr[0] for name in joints]
    data.qpos[places] = pose
    for key in range(model.nkey):
        is_nearer = agree(model.key_qpos[key], qpos).sum() >= agree(data.qpos, qpos).sum()
        if is_nearer and model.key(key).name:
            keys["keyframe"] = model.key(key).name
            mujoco.mj_resetDataKeyframe(model, data, key)
    if not agree(data.qpos[places], qpos[places]).all():
        keys["pose"] = one_or_each(np.array([shortest(angle) for angle in qpos[places]]))
    root, bodies = model.body_rootid[model.joint(joints[0]).bodyid[0]], {}
    for joint in np.flatnonzero(model.jnt_type == _FREE):
        body, first = model.jnt_bodyid[joint], model.jnt_qposadr[joint]
        usual, actual = data.qpos[first : first + 7].copy(), qpos[first : first + 7]
        if body == root:
            is_as_keyframe = "keyframe" in keys and agree(usual, actual).all()
            keys |= {} if is_as_keyframe else {"height": shortest(actual[2])}
            usual[2] = actual[2]
        bodies[model.body(body).name] = _body_offset(usual, actual)
    for body in np.flatnonzero(model.body_mocapid >= 0):
        mocap = model.body_mocapid[body]
        usual = np.concatenate([data.mocap_pos[mocap], data.mocap_quat[mocap]])
        actual = np.concatenate([trace.at_calls[n][0, mocap] for n in ("mocap_pos", "mocap_quat")])
        bodies[model.body(body).name] = _body_offset(usual, actual)
    moved = {name: offset for name, offset in bodies.items() if name and offset}
    return keys | ({"bodies": moved} if moved else {})


def _body_offset(usual: Array, actual: Array) -> dict[str, float]:
    """Returns the keys that move a body from one position and quaternion to another."""
    before, after = (pose[3:] / np.linalg.norm(pose[3:]) for pose in (usual, actual))
    turn = rotation_matrices(quaternion_product(after, conjugate(before)))
    roll, yaw = np.arctan2(turn[2, 1], turn[2, 2]), np.arctan2(turn[1, 0], turn[0, 0])
    amounts = [*(actual[:3] - usual[:3]), roll, np.arcsin(np.clip(-turn[2, 0], -1, 1)), yaw]
    offsets = zip(BodyOffset.model_fields, map(shortest, amounts), strict=True)
    return {key: amount for key, amount in offsets if amount}


def _changed_fields(model: Any, scene: Any) -> Iterator[str]:
    """Yields the names of the options and the physical fields in which two models differ."""
    for name in dir(model.opt):
        if not name.startswith("_") and np.any(
            getattr(model.opt, name) != getattr(scene.opt, name)
        ):
            yield f"opt.{name}"
    for name in dir(model):
        is_physical = name.startswith(_PHYSICAL) and not name.endswith(
            _PHYSICAL_ONLY_THROUGH_OTHERS
        )
        if is_physical and not np.array_equal(getattr(model, name), getattr(scene, name)):
            yield name


def _contact_rules(model: Any, scene: Any, fields: Sequence[str]) -> list[dict[str, Any]]:
    """Returns the rules that give the scene's geoms the values of the script's in these fields."""
    rules: dict[str, dict[str, Any]] = {}
    for geom in np.flatnonzero(model.geom_contype | model.geom_conaffinity):
        if all(np.all(getattr(model, f)[geom] == getattr(scene, f)[geom]) for f in fields):
            continue
        # Without a stated priority, a rule's friction would win every contact.
        stated = {*fields, "geom_priority"}
        values = {f.removeprefix("geom_"): getattr(model, f)[geom].tolist() for f in sorted(stated)}
        name = model.geom(geom).name
        key, name = (
            ("geoms", name) if name else ("bodies", model.body(model.geom_bodyid[geom]).name)
        )
        names = rules.setdefault(str(values), values).setdefault(key, [])
        names += [] if name in names else [name]
    return list(rules.values())
