"""Compares the MuJoCo model of a campaign file with that of a script, part by part."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.physics.mujoco_contacts import can_collide
from policyfuzz_services.robot.rotations import rotation_matrices
from policyfuzz_services.robot.scripts.comparison.differences import (
    Difference,
    format_names,
    format_numbers,
)

_SCENE, _CONTACTS = "scene", "contacts"
# For each field, what it is called and the robot's key that sets it.
_OPTIONS = {
    "gravity": ("gravity", _SCENE),
    "wind": ("the wind", _SCENE),
    "density": ("the air's density", _SCENE),
    "viscosity": ("the air's viscosity", _SCENE),
    "iterations": ("the solver's iterations", "solver.iterations"),
    "ls_iterations": ("the iterations of the line search", "solver.ls_iterations"),
    "noslip_iterations": ("the noslip iterations", _SCENE),
    "impratio": ("the solver's impratio", "solver.impratio"),
}
_CHOICES = {
    "cone": (mujoco.mjtCone, "the friction cone", "solver.cone"),
    "solver": (mujoco.mjtSolver, "the solver", _SCENE),
}
_BODY_FIELDS = {
    "body_mass": ("mass", _SCENE),
    "body_ipos": ("centre of mass", _SCENE),
    "body_inertia": ("inertia", _SCENE),
    "body_gravcomp": ("gravity compensation", _SCENE),
}
_DOF_FIELDS = {
    "dof_armature": ("armature", "armature"),
    "dof_damping": ("passive damping", "joint_damping"),
    "dof_frictionloss": ("dry friction", "joint_friction"),
}
_JOINT_FIELDS = {
    "jnt_axis": ("axis", _SCENE),
    "jnt_pos": ("anchor", _SCENE),
    "jnt_stiffness": ("stiffness", _SCENE),
    "jnt_solref": ("limit's solref", _SCENE),
    "jnt_solimp": ("limit's solimp", _SCENE),
}
_GEOM_FIELDS = {
    "geom_type": ("kind of shape", _SCENE),
    "geom_friction": ("friction", _CONTACTS),
    "geom_priority": ("contact priority", _CONTACTS),
    "geom_condim": ("condim", _CONTACTS),
    "geom_solref": ("solref", _CONTACTS),
    "geom_solimp": ("solimp", _CONTACTS),
    "geom_contype": ("contype", "self_collision"),
    "geom_conaffinity": ("conaffinity", "self_collision"),
    "geom_margin": ("contact margin", _SCENE),
    "geom_size": ("size", _SCENE),
    "geom_pos": ("position", _SCENE),
    "geom_quat": ("orientation", _SCENE),
}
_WHOLE_FIELDS = {
    "pair_friction": "contact pairs",
    "eq_data": "equality constraints",
    "tendon_stiffness": "tendons' stiffnesses",
    "hfield_size": "height fields' sizes",
    "hfield_data": "height fields' heights",
}
# A robot's model sets these for its own speed or safety, and they change no trajectory.
_OWN_FLAGS = ("AUTORESET", "ISLAND", "SLEEP", "ENERGY", "FWDINV")
_RELATIVE, _ABSOLUTE = 1e-4, 1e-7
_MOST_NUMBERS = 33


def skeleton_difference(own: Any, theirs: Any) -> Difference | None:
    """Returns how the joints of two models differ, if so that no state of one fits the other."""
    joints = [_joint_names(model) for model in (own, theirs)]
    if joints[0] == joints[1] and np.array_equal(own.jnt_type, theirs.jnt_type):
        return None
    only = [[name for name in one if name not in other] for one, other in (joints, joints[::-1])]
    texts = [
        f"{len(names)} joints" + (f" with {format_names(extra)}" if extra else "")
        for names, extra in zip(joints, only, strict=True)
    ]
    if not any(only):
        texts[1] += " in another order, or of other kinds"
    return _difference("the scene's joints", _SCENE, texts, [*only[0], *only[1]])


def model_differences(own: Any, theirs: Any) -> Iterator[Difference]:
    """Yields how two models with the same joints differ, apart from their motors and stepping."""
    yield from _option_differences(own.opt, theirs.opt)
    dofs = np.arange(own.nv)
    names = _joint_names(own)
    yield from _field_differences(
        own, theirs, _DOF_FIELDS, [names[joint] for joint in own.dof_jntid], dofs, dofs
    )
    yield from _value_difference("range", _SCENE, names, _joint_ranges(own), _joint_ranges(theirs))
    hinges = np.flatnonzero(own.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value)
    hinge_names, places = [names[joint] for joint in hinges], own.jnt_qposadr[hinges]
    yield from _field_differences(own, theirs, _JOINT_FIELDS, hinge_names, hinges, hinges)
    yield from _value_difference(
        "reference angle", _SCENE, hinge_names, own.qpos0[places], theirs.qpos0[places]
    )
    bodies = [_moving_bodies(model) for model in (own, theirs)]
    if unmatched := _unmatched("bodies", *bodies):
        yield unmatched
        return
    ids = [np.array([found[name] for name in bodies[0]], int) for found in bodies]
    yield from _field_differences(own, theirs, _BODY_FIELDS, list(bodies[0]), *ids)
    # The pose of a free body in its scene is only a start.
    is_attached = own.body_dofnum[ids[0]] < 6
    attached = [name for name, is_so in zip(bodies[0], is_attached, strict=True) if is_so]
    poses = {"body_pos": ("position", _SCENE), "body_quat": ("orientation", _SCENE)}
    yield from _field_differences(own, theirs, poses, attached, *(i[is_attached] for i in ids))
    geoms = [_colliding_geoms(model) for model in (own, theirs)]
    if unmatched := _unmatched("geoms that collide", *geoms):
        yield unmatched
    shared = [name for name in geoms[0] if name in geoms[1]]
    ids = [np.array([found[name] for name in shared], int) for found in geoms]
    yield from _field_differences(own, theirs, _GEOM_FIELDS, shared, *ids)
    if unmatched := _unmatched(
        "pairs of bodies that never collide", *map(_exclusions, (own, theirs))
    ):
        yield unmatched
    for field, noun in _WHOLE_FIELDS.items():
        values = [getattr(model, field) for model in (own, theirs)]
        if values[0].shape != values[1].shape or not _are_close(*values).all():
            texts = [
                f"{len(rows)} with {format_numbers(rows.ravel()[:_MOST_NUMBERS])}"
                if len(rows)
                else "none"
                for rows in values
            ]
            yield _difference(f"the {noun}", _SCENE, texts)


def _option_differences(own: Any, theirs: Any) -> Iterator[Difference]:
    """Yields the options of the simulation that differ."""
    for field, (kinds, subject, key) in _CHOICES.items():
        names = [kinds(getattr(o, field)).name.partition("_")[2].lower() for o in (own, theirs)]
        if names[0] != names[1]:
            yield _difference(subject, key, names)
    for field, (subject, key) in _OPTIONS.items():
        values = [getattr(options, field) for options in (own, theirs)]
        if not _are_close(*values).all():
            yield _difference(subject, key, map(format_numbers, values))
    for field, bits in (
        ("disableflags", mujoco.mjtDisableBit),
        ("enableflags", mujoco.mjtEnableBit),
    ):
        for name, bit in bits.__members__.items():
            is_set = [bool(getattr(options, field) & bit.value) for options in (own, theirs)]
            flag = name.partition("_")[2]
            if flag and flag not in _OWN_FLAGS and is_set[0] != is_set[1]:
                states = ["on" if has == (field == "enableflags") else "off" for has in is_set]
                yield _difference(f"MuJoCo's flag {flag.lower()}", _SCENE, states)


def _field_differences(
    own: Any,
    theirs: Any,
    fields: dict[str, tuple[str, str]],
    names: list[str],
    own_ids: Array,
    their_ids: Array,
) -> Iterator[Difference]:
    """Yields one difference for each of these fields in which any of the named parts differ."""
    for field, (noun, key) in fields.items():
        values = getattr(own, field)[own_ids], getattr(theirs, field)[their_ids]
        if field == "body_inertia":
            values = _inertia_matrices(own)[own_ids], _inertia_matrices(theirs)[their_ids]
            # A body that is made heavier gets more inertia with it, which is no second mistake.
            has_same_mass = _are_close(own.body_mass[own_ids], theirs.body_mass[their_ids])
            values = values[0], np.where(has_same_mass[:, None], values[1], values[0])
        elif field.endswith("_quat"):
            # A quaternion and its negative are the same turn.
            values = values[0], values[1] * np.copysign(1, (values[0] * values[1]).sum(1))[:, None]
        elif field == "geom_size":
            # A plane is endless, and its size only says how it is drawn.
            is_plane = own.geom_type[own_ids] == mujoco.mjtGeom.mjGEOM_PLANE.value
            values = values[0], np.where(is_plane[:, None], values[0], values[1])
        yield from _value_difference(noun, key, names, *values)


def _value_difference(
    noun: str, key: str, names: list[str], own: Array, theirs: Array
) -> Iterator[Difference]:
    """Yields a difference if the rows of any of the named parts differ, with the first's values."""
    if names and len(
        rows := np.flatnonzero(~_are_close(own, theirs).reshape(len(names), -1).all(1))
    ):
        differing = list(dict.fromkeys(names[row] for row in rows))
        texts = [format_numbers(values[rows[0]]) for values in (own, theirs)]
        if differing[1:]:
            texts[0] += f" for {differing[0]}"
        yield _difference(f"the {noun} of {format_names(differing)}", key, texts, differing)


def _unmatched(noun: str, own: Collection[str], theirs: Collection[str]) -> Difference | None:
    """Returns a difference if one model has parts of this kind that the other lacks."""
    only = [[n for n in one if n not in other] for one, other in ((own, theirs), (theirs, own))]
    if not any(only):
        return None
    texts = [
        f"{len(parts)}" + (f" with {format_names(extra)}" if extra else "")
        for parts, extra in zip((own, theirs), only, strict=True)
    ]
    return _difference(f"the {noun}", _SCENE, texts, [*only[0], *only[1]])


def _joint_names(model: Any) -> list[str]:
    """Returns the names of a model's joints. Scenes call the base's free joint what they like."""
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value
    return [
        model.body(model.jnt_bodyid[j]).name if is_free[j] else model.joint(j).name or f"joint {j}"
        for j in range(model.njnt)
    ]


def _joint_ranges(model: Any) -> Array:
    """Returns each joint's range, which is endless if it has no limit."""
    return np.where(model.jnt_limited[:, None], model.jnt_range, [-np.inf, np.inf])


def _inertia_matrices(model: Any) -> Array:
    """Returns each body's inertia in its own frame, as the six numbers of MJCF's `fullinertia`."""
    axes = rotation_matrices(model.body_iquat)
    matrices = axes * model.body_inertia[:, None] @ axes.transpose(0, 2, 1)
    return np.asarray(matrices[:, [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]])


def _exclusions(model: Any) -> list[str]:
    """Returns the names of the pairs of bodies whose contacts a model excludes."""
    pairs = (divmod(signature, 1 << 16) for signature in model.exclude_signature.tolist())
    return ["/".join(sorted(model.body(body).name for body in pair)) for pair in pairs]


def _moving_bodies(model: Any) -> dict[str, int]:
    """Returns the ids of the bodies that joints move, by their names or else their places."""
    moving = np.flatnonzero(
        model.body_weldid * (model.body_mocapid[model.body_rootid] < 0)
    ).tolist()
    return {model.body(body).name or f"body {place}": body for place, body in enumerate(moving)}


def _colliding_geoms(model: Any) -> dict[str, int]:
    """Returns the ids of the geoms that collide, by names that do not depend on other bodies."""
    geoms: dict[str, int] = {}
    counts: dict[int, int] = {}
    for geom in np.flatnonzero(can_collide(model)).tolist():
        body = int(model.geom_bodyid[geom])
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_PLANE.value and "the floor" not in geoms:
            geoms["the floor"] = geom
            continue
        counts[body] = counts.get(body, 0) + 1
        name = model.geom(geom).name or f"geom {counts[body]} of {model.body(body).name or body}"
        geoms[name] = geom
    return geoms


def _are_close(own: Any, theirs: Any) -> Array:
    """Marks the values that are equal, up to the digits with which scenes are written."""
    return np.asarray(np.isclose(own, theirs, rtol=_RELATIVE, atol=_ABSOLUTE))


def _difference(
    subject: str, key: str, texts: Iterable[str], names: list[str] | None = None
) -> Difference:
    """Returns a difference in the robot's `key`. `texts` are the file's value and the script's."""
    key, (file, script) = f"env.robot.{key}", texts
    return Difference(subject=subject, key=key, file=file, script=script, names=names or [])
