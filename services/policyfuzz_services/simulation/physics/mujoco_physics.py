"""Disturbances and signals of a MuJoCo model and its data, which belong to one episode."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.syntax import format_signal_path
from policyfuzz_services.domain.physics import Only, Undo, Vector, select_indices
from policyfuzz_services.simulation.physics import mujoco_model
from policyfuzz_services.simulation.physics.attributes import AttributePhysics
from policyfuzz_services.simulation.physics.mujoco_contacts import (
    ArrayChange,
    ContactFriction,
    overrides_friction,
)


class MujocoPhysics(AttributePhysics):
    """`root` has `model` and `data`. A subclass implements `kick`, with `add_velocity`."""

    signal_names: Sequence[str] = ("qpos", "qvel", "sensor")
    _had_damping = False

    @property
    def layout(self) -> Any:
        """The model, for what no disturbance changes."""
        return self.root.model

    def signal(self, path: Sequence[int | str]) -> Callable[[], float]:
        field, index = self.locate(path)
        return partial(getattr(self.root.data, field).item, index)

    def locate(self, path: Sequence[int | str]) -> tuple[str, int]:
        """Returns the field of the data that holds a signal, and its place there."""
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
                f"{format_signal_path(tuple(path))} should be one number; give one index, from 0 to "
                f"{len(indices) - 1}."
            )
        return field, indices[select_indices(keys, len(indices), {}, f"{first} element")[0]]

    def set_attribute(self, path: str, value: Any) -> Undo:
        undo = super().set_attribute(path, value)
        return self._with_constants(undo) if mujoco_model.affects_constants(path) else undo

    def push(self, body: str | None, force: Vector) -> Undo:
        applied = self.root.data.xfrc_applied
        return _apply_changes((applied, (self._body(body), slice(3)), lambda own: own + force))

    def add_velocity(self, velocity: Vector) -> None:
        """Raises if the base cannot move that way."""
        model, data = self.layout, self.root.data
        axes, left = mujoco_model.base_slide_axes(model, self.base), np.array(velocity)
        for dof, axis in axes.items():
            data.qvel[dof] += (along := float(axis @ velocity))
            left -= along * axis
        if np.abs(left).max() > 1e-9:
            axis_name = "xyz"[int(np.abs(left).argmax())]
            raise SetupError(
                f"The base cannot move along {axis_name}, so it takes no such velocity."
            )

    @property
    def base(self) -> int:
        return mujoco_model.base_body(self.layout)

    @property
    def trunk(self) -> int:
        return mujoco_model.trunk_body(self.layout, self.base)

    @property
    def contact_friction(self) -> ContactFriction:
        model, data = self.layout, mujoco_model.spare_data(self.layout)
        data.qpos[:] = model.qpos0
        mujoco.mj_kinematics(model, data)
        return ContactFriction(model, data)

    def geoms(self, only: Only) -> Array:
        return np.array(
            select_indices(
                only, self.layout.ngeom, mujoco_model.geom_ids_by_name(self.layout), "geom or body"
            )
        )

    def friction(self, only: Only = ()) -> float:
        return self.contact_friction.nominal(self.root.model, self.geoms(only) if only else None)

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        model = self.root.model
        if only:
            return _apply_changes(*self.contact_friction.changes(model, change, self.geoms(only)))
        if overrides_friction(self.layout):
            return _apply_changes((model.opt.o_friction, slice(2), change))
        return _apply_changes(
            (model.geom_friction, np.s_[:, 0], change), (model.pair_friction, np.s_[:, :2], change)
        )

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        model, index = self.root.model, self._body(body)
        if (mass := model.body_mass[index]) * scale + add <= 0:
            raise SetupError(f"It would leave no mass; the body has {mass:.3g} kg.")
        changes: list[ArrayChange] = [
            (model.body_mass, index, lambda own: own * scale + add),
            (model.body_inertia, index, lambda own: own * scale),
        ]
        if any(shift):
            # The compiler has noted where a centre of mass is at its body's origin, and MuJoCo
            # then does not read it.
            own_geoms, own_sites = (
                self.layout.geom_bodyid == index,
                self.layout.site_bodyid == index,
            )
            changes += [
                (model.body_ipos, index, lambda own: own + shift),
                (model.body_sameframe, index, np.zeros_like),
                (model.geom_sameframe, own_geoms, np.zeros_like),
                (model.site_sameframe, own_sites, np.zeros_like),
            ]
            if self.layout.body_simple[index]:
                raise SetupError("MuJoCo has simplified this body, so its centre cannot shift.")
        return self._with_constants(_apply_changes(*changes))

    def scale_motors(self, scale: float, only: Only) -> Undo:
        model, layout, driven = self.root.model, self.layout, self.driven
        if not driven:
            raise SetupError("The model has no actuators.")
        # An index is that of an action.
        named = [each for each in only if isinstance(each, str)]
        numbered = [each for each in only if not isinstance(each, str)]
        chosen = [driven[i] for i in select_indices(numbered, len(driven), {}, "joint") if numbered]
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

        def scaled(own: Array) -> Array:
            return own * scale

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
        return mujoco_model.actuator_ids_by_name(self.layout)

    @property
    def driven(self) -> Sequence[int]:
        """The actuator of each element of the action."""
        return range(self.layout.nu)

    def scale_damping(self, scale: float, only: Only) -> Undo:
        model, layout = self.root.model, self.layout
        dofs = select_indices(
            only, layout.nv, mujoco_model.dof_indices_by_joint(layout) if only else {}, "joint"
        )
        on_joint = layout.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        motors = on_joint & np.isin(layout.actuator_trnid[:, 0], layout.dof_jntid[dofs])
        # An actuator's rotor damps its joint too. Older releases of MuJoCo lack most of these.
        places: dict[str, Any] = {"dof_damping": dofs, "dof_dampingpoly": dofs}
        places |= {"actuator_damping": motors, "actuator_dampingpoly": motors}
        damped = [name for name in places if hasattr(layout, name)]
        changes: list[ArrayChange] = [
            (getattr(model, name), places[name], lambda own: own * scale) for name in damped
        ]
        if not (self._had_damping or any(array[index].any() for array, index, _ in changes)):
            raise SetupError("These joints have no damping to scale.")
        self._had_damping = True
        return _apply_changes(*changes)

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        axis, options = slope_axis(heading), self.root.model.opt

        def tilted(own: Array) -> Array:
            across = np.cross(axis, own) * math.sin(angle)
            along = axis * (axis @ own) * (1 - math.cos(angle))
            return np.asarray(own * math.cos(angle) + across + along)

        # The ground keeps its place, so all else that is fixed in the world turns.
        fields = (options.gravity, options.magnetic, options.wind)
        return _apply_changes(*((field, slice(None), tilted) for field in fields))

    def _body(self, name: str | None) -> int:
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
        """Works out again what follows from the masses and the geometry."""
        mujoco_model.update_constants(self.root.model)

    def _with_constants(self, undo: Undo) -> Undo:
        def undo_all() -> None:
            undo()
            self.set_constants()

        self.set_constants()
        return undo_all


def slope_axis(heading: float) -> Array:
    """Returns the axis about which gravity turns, for ground that rises along the heading."""
    return np.array([-math.sin(heading), math.cos(heading), 0])


def _apply_changes(*changes: ArrayChange) -> Undo:
    before = [(array, index, np.copy(array[index])) for array, index, _ in changes]
    for array, index, change in changes:
        array[index] = change(array[index])

    def undo() -> None:
        for array, index, own in before:
            array[index] = own

    return undo
