"""Disturbances and signals of a MuJoCo model and its data, which belong to one episode."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import mul
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.syntax import format_signal_path
from policyfuzz_services.domain.physics import Only, Undo, Vector, select_indices
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.physics.attributes import AttributePhysics
from policyfuzz_services.physics.mujoco_contacts import (
    ArrayChange,
    ContactFriction,
    overrides_friction,
)


class MujocoPhysics(AttributePhysics):
    """The disturbances and signals of one MuJoCo episode, whose `root` has `model` and `data`.

    A subclass implements `kick`, with `add_velocity`.
    """

    signal_names: Sequence[str] = ("qpos", "qvel", "sensor")
    _had_damping = False

    @property
    def layout(self) -> Any:
        """The model from which to read names, sizes and all else that no disturbance changes."""
        return self.root.model

    def signal(self, path: Sequence[int | str]) -> Callable[[], float]:
        """Returns a function that reads the element of MuJoCo's data that `path` names."""
        field, index = self.locate(path)
        return partial(getattr(self.root.data, field).item, index)

    def locate(self, path: Sequence[int | str]) -> tuple[str, int]:
        """Returns the field of `MjData` that holds a signal, and the signal's index in it."""
        model, first, keys = self.layout, path[0], path[1:]
        if first == "sensor":
            field, groups = "sensordata", mujoco_model.sensor_indices_by_name(model)
        elif first == "qpos":
            field, groups = "qpos", mujoco_model.qpos_indices_by_joint(model)
        else:
            field, groups = "qvel", mujoco_model.dof_indices_by_joint(model)
        sizes = {"sensordata": model.nsensordata, "qpos": model.nq, "qvel": model.nv}
        indices: Sequence[int] = range(sizes[field])
        noun = "sensor" if first == "sensor" else "joint"
        if keys and isinstance(keys[0], str):
            if not groups:
                raise SetupError(f"The model has no {noun} with a name.")
            indices, keys = select_indices(keys[:1], len(indices), groups, noun), keys[1:]
        if len(keys) > 1 or not (keys or len(indices) == 1):
            raise SetupError(
                f"{format_signal_path(tuple(path))} should be one number; give one index, "
                f"from 0 to {len(indices) - 1}."
            )
        return field, indices[select_indices(keys, len(indices), {}, f"{first} element")[0]]

    def set_attribute(self, path: str, value: Any) -> Undo:
        """Sets an attribute, refreshes any constants derived from it, and returns the undo."""
        undo = super().set_attribute(path, value)
        return self._refresh_constants(undo) if mujoco_model.affects_constants(path) else undo

    def push(self, body: str | None, force: Vector) -> Undo:
        """Adds a force to the body's `xfrc_applied`, and returns the undo."""
        applied = self.root.data.xfrc_applied
        return _apply_changes((applied, (self._body_id(body), slice(3)), lambda old: old + force))

    def add_velocity(self, velocity: Vector) -> None:
        """Adds to the base's linear velocity, or raises `SetupError` if it cannot move that way."""
        axes = mujoco_model.base_slide_axes(self.layout, self.base)
        for dof, change in velocity_changes(axes, velocity).items():
            self.root.data.qvel[dof] += change

    @property
    def base(self) -> int:
        """The id of the body at the root of the robot."""
        return mujoco_model.base_body(self.layout)

    @property
    def trunk(self) -> int:
        """The id of the body that takes loads and pushes by default."""
        return mujoco_model.trunk_body(self.layout, self.base)

    @property
    def contact_friction(self) -> ContactFriction:
        """The object that reads and changes the friction of this model's contacts."""
        model, data = self.layout, mujoco_model.spare_data(self.layout)
        data.qpos[:] = model.qpos0
        mujoco.mj_kinematics(model, data)
        return ContactFriction(model, data)

    def geoms(self, only: Only) -> Array:
        """Returns the ids of the geoms that `only` selects, by index, name or body."""
        by_name = mujoco_model.geom_ids_by_name(self.layout)
        return np.array(select_indices(only, self.layout.ngeom, by_name, "geom or body"))

    def friction(self, only: Only = ()) -> float:
        """Returns the nominal sliding friction of the ground contacts, or those of `only`."""
        return self.contact_friction.nominal(self.root.model, self.geoms(only) if only else None)

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        """Changes the sliding friction of all contacts or those of `only`; returns the undo."""
        model = self.root.model
        if only:
            return _apply_changes(*self.contact_friction.changes(model, change, self.geoms(only)))
        if overrides_friction(self.layout):
            return _apply_changes((model.opt.o_friction, slice(2), change))
        return _apply_changes(
            (model.geom_friction, np.s_[:, 0], change), (model.pair_friction, np.s_[:, :2], change)
        )

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        """Changes a body's mass and centre, and returns the undo. Only `scale` affects inertia."""
        model, index = self.root.model, self._body_id(body)
        if (mass := model.body_mass[index]) * scale + add <= 0:
            raise SetupError(f"It would leave no mass; the body has {mass:.3g} kg.")
        changes: list[ArrayChange] = [
            (model.body_mass, index, lambda old: old * scale + add),
            (model.body_inertia, index, lambda old: old * scale),
        ]
        if any(shift):
            # The compiler has noted where a centre of mass is at its body's origin, and MuJoCo
            # then does not read it.
            body_geoms = self.layout.geom_bodyid == index
            body_sites = self.layout.site_bodyid == index
            changes += [
                (model.body_ipos, index, lambda old: old + shift),
                (model.body_sameframe, index, np.zeros_like),
                (model.geom_sameframe, body_geoms, np.zeros_like),
                (model.site_sameframe, body_sites, np.zeros_like),
            ]
            if self.layout.body_simple[index]:
                raise SetupError("MuJoCo has simplified this body, so its centre cannot shift.")
        return self._refresh_constants(_apply_changes(*changes))

    def scale_motors(self, scale: float, only: Only) -> Undo:
        """Scales plain motors' gears and servos' gains, with their limits, and returns the undo."""
        model, layout, driven = self.root.model, self.layout, self.driven
        if not driven:
            raise SetupError("The model has no actuators.")
        # An index is that of an action.
        named = [key for key in only if isinstance(key, str)]
        numbered = [key for key in only if not isinstance(key, str)]
        chosen = []
        if numbered:
            chosen += [driven[i] for i in select_indices(numbered, len(driven), {}, "joint")]
        if named or not only:
            chosen += select_indices(named, layout.nu, self.actuators if named else {}, "joint")
        motors = np.unique(chosen)
        joints = mujoco_model.driven_joints(layout, motors)
        is_plain = layout.actuator_biastype[motors] == mujoco.mjtBias.mjBIAS_NONE.value
        # A gear would also scale a rotor's armature and damping, by its square.
        for rotor in ("actuator_armature", "actuator_damping"):
            if hasattr(layout, rotor):
                is_plain &= getattr(layout, rotor)[motors] == 0
        if (layout.actuator_biastype[motors] > mujoco.mjtBias.mjBIAS_AFFINE.value).any():
            raise SetupError("Muscles and an actuator's own force law cannot be scaled.")

        scaled = partial(mul, scale)

        # A servo's gear would also scale the position that it measures.
        servos = motors[~is_plain]
        return _apply_changes(
            (model.actuator_gear, motors[is_plain], scaled),
            (model.actuator_gainprm, servos, scaled),
            (model.actuator_biasprm, servos, scaled),
            (model.actuator_forcerange, servos, scaled),
            (model.jnt_actfrcrange, joints, scaled),
        )

    @property
    def actuators(self) -> Mapping[str, list[int]]:
        """The ids of the actuators, under their own names and those of their joints."""
        return mujoco_model.actuator_ids_by_name(self.layout)

    @property
    def driven(self) -> Sequence[int]:
        """The id of the actuator of each element of the action."""
        return range(self.layout.nu)

    def scale_damping(self, scale: float, only: Only) -> Undo:
        """Scales the damping of the selected joints and their actuators; returns the undo."""
        model, layout = self.root.model, self.layout
        by_name = mujoco_model.dof_indices_by_joint(layout) if only else {}
        dofs = select_indices(only, layout.nv, by_name, "joint")
        on_joint = layout.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        motors = on_joint & np.isin(layout.actuator_trnid[:, 0], layout.dof_jntid[dofs])
        # An actuator's rotor damps its joint too. Older releases of MuJoCo lack most of these.
        places: dict[str, Any] = {"dof_damping": dofs, "dof_dampingpoly": dofs}
        places |= {"actuator_damping": motors, "actuator_dampingpoly": motors}
        damped = [name for name in places if hasattr(layout, name)]
        changes = [(getattr(model, name), places[name], partial(mul, scale)) for name in damped]
        if not (self._had_damping or any(array[index].any() for array, index, _ in changes)):
            raise SetupError("These joints have no damping to scale.")
        self._had_damping = True
        return _apply_changes(*changes)

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        """Rotates gravity, the magnetic field and the wind alike, and returns the undo."""
        axis, options = slope_axis(heading), self.root.model.opt

        def tilt(vector: Array) -> Array:
            """Returns the vector rotated by the slope's angle about its axis."""
            across = np.cross(axis, vector) * math.sin(angle)
            along = axis * (axis @ vector) * (1 - math.cos(angle))
            return np.asarray(vector * math.cos(angle) + across + along)

        # The ground keeps its place, so all else that is fixed in the world turns.
        fields = (options.gravity, options.magnetic, options.wind)
        return _apply_changes(*((field, slice(None), tilt) for field in fields))

    def _body_id(self, name: str | None) -> int:
        """Returns the id of a movable body by its name, or the trunk's for None."""
        if name is None:
            return self.trunk
        model = self.layout
        index = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name)
        if index <= 0 or not model.body_weldid[index]:
            movable = [model.body(i).name for i in np.flatnonzero(model.body_weldid)]
            problem = "There is no body" if index < 0 else "Nothing can move the body"
            raise SetupError(f"{problem} {name!r:.60}; {suggest(name, filter(None, movable))}")
        return int(index)

    def set_constants(self) -> None:
        """Recomputes what MuJoCo derives from the masses and the geometry."""
        mujoco_model.update_constants(self.root.model)

    def _refresh_constants(self, undo: Undo) -> Undo:
        """Recomputes the derived constants now, and returns an undo function that does so again."""

        self.set_constants()
        return chain_undos(undo, self.set_constants)


def velocity_changes(axes: Mapping[int, Array], velocity: Vector) -> dict[int, float]:
    """Returns a velocity's part along each sliding degree of freedom, and refuses a remainder."""
    changes = {dof: float(axis @ velocity) for dof, axis in axes.items()}
    remainder = np.array(velocity) - sum(changes[dof] * axis for dof, axis in axes.items())
    if np.abs(remainder).max() > 1e-9:
        axis_name = "xyz"[int(np.abs(remainder).argmax())]
        raise SetupError(f"The base cannot move along {axis_name}, so it takes no such velocity.")
    return changes


def chain_undos(first: Undo, second: Undo) -> Undo:
    """Returns an undo function that calls `first` and then `second`."""

    def undo_both() -> None:
        first()
        second()

    return undo_both


def slope_axis(heading: float) -> Array:
    """Returns the axis about which gravity turns, for ground that rises along the heading."""
    return np.array([-math.sin(heading), math.cos(heading), 0])


def _apply_changes(*changes: ArrayChange) -> Undo:
    """Applies changes to arrays in place, and returns a function that restores the old values."""
    before = [(array, index, np.copy(array[index])) for array, index, _ in changes]
    for array, index, change in changes:
        array[index] = change(array[index])

    def undo() -> None:
        """Restores the values that the changes replaced."""
        for array, index, original in before:
            array[index] = original

    return undo
