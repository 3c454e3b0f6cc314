"""Disturbances and signals of a MuJoCo model and its data, which belong to one episode."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.formulas.syntax import show_path
from policyfuzz_services.domain.physics import Only, Undo, Vector
from policyfuzz_services.domain.selection import selected
from policyfuzz_services.simulation.physics import mujoco_parts as parts
from policyfuzz_services.simulation.physics.attributes import AttributePhysics

_SOURCES_OF_CONSTANTS = ("body_mass", "body_inertia", "body_ipos", "body_iquat", "dof_armature")
_scratch = threading.local()


class MujocoPhysics(AttributePhysics):
    """`root` has `model` and `data`. A subclass implements `kick`, with `add_velocity`."""

    signal_names: Sequence[str] = ("qpos", "qvel", "sensor")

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
            field, groups = "sensordata", parts.sensors(model)
        elif first == "qpos":
            field, groups = "qpos", parts.joint_positions(model)
        else:
            field, groups = "qvel", parts.joint_velocities(model)
        sizes = {"sensordata": model.nsensordata, "qpos": model.nq, "qvel": model.nv}
        indices: Sequence[int] = range(sizes[field])
        noun = "sensor" if first == "sensor" else "joint"
        if keys and isinstance(keys[0], str):
            if not groups:
                raise SetupError(f"The model has no {noun} with a name.")
            indices, keys = selected(keys[:1], len(indices), groups, noun), keys[1:]
        if len(keys) > 1 or not (keys or len(indices) == 1):
            raise SetupError(
                f"{show_path(tuple(path))} should be one number; give one index, from 0 to "
                f"{len(indices) - 1}."
            )
        return field, indices[selected(keys, len(indices), {}, f"{first} element")[0]]

    def set_attribute(self, path: str, value: Any) -> Undo:
        undo = super().set_attribute(path, value)
        is_source = path.strip().startswith(tuple(f"model.{n}" for n in _SOURCES_OF_CONSTANTS))
        return self._with_constants(undo) if is_source else undo

    def push(self, body: str | None, force: Vector) -> Undo:
        applied = self.root.data.xfrc_applied
        return _changed((applied, (self._body(body), slice(3)), lambda own: own + force))

    def add_velocity(self, velocity: Vector) -> None:
        """Raises if the base cannot move that way."""
        model, data = self.layout, self.root.data
        axes, left = parts.base_axes(model, self.base), np.array(velocity)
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
        return parts.base_body(self.layout)

    def friction(self) -> float:
        return float(parts.ground_frictions(self.layout).max(initial=0))

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> Undo:
        model, layout = self.root.model, self.layout
        geoms: Any = slice(None)
        pairs: Any = slice(None)
        if only:
            geoms = selected(only, layout.ngeom, parts.geoms(layout), "geom or body")
            pairs = np.isin(layout.pair_geom1, geoms) | np.isin(layout.pair_geom2, geoms)
        return _changed(
            (model.geom_friction, (geoms, 0), change),
            (model.pair_friction, (pairs, slice(2)), change),
        )

    def change_mass(self, body: str | None, add: float, scale: float, shift: Vector) -> Undo:
        model, index = self.root.model, self._body(body)
        if (mass := model.body_mass[index]) * scale + add <= 0:
            raise SetupError(f"It would leave no mass; the body has {mass:.3g} kg.")
        changes: list[_Change] = [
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
        return self._with_constants(_changed(*changes))

    def scale_motors(self, scale: float, only: Only) -> Undo:
        model, layout, driven = self.root.model, self.layout, self.driven
        if not driven:
            raise SetupError("The model has no actuators.")
        # An index is that of an action.
        named = [each for each in only if isinstance(each, str)]
        numbered = [each for each in only if not isinstance(each, str)]
        chosen = [driven[i] for i in selected(numbered, len(driven), {}, "joint") if numbered]
        if named or not only:
            chosen += selected(named, layout.nu, self.actuators if named else {}, "joint")
        motors = np.unique(chosen)
        joints = parts.joints_of(layout, motors)
        is_plain = layout.actuator_biastype[motors] == mujoco.mjtBias.mjBIAS_NONE.value
        if (layout.actuator_biastype[motors] > mujoco.mjtBias.mjBIAS_AFFINE.value).any():
            raise SetupError("Muscles and an actuator's own force law cannot be scaled.")

        def scaled(own: Array) -> Array:
            return own * scale

        # A servo's gear would also scale the position that it measures.
        servos = motors[~is_plain]
        return _changed(
            (model.actuator_gear, motors[is_plain], scaled),
            (model.actuator_gainprm, servos, scaled),
            (model.actuator_biasprm, servos, scaled),
            (model.actuator_forcerange, servos, scaled),
            (model.jnt_actfrcrange, joints, scaled),
        )

    @property
    def actuators(self) -> Mapping[str, list[int]]:
        return parts.actuators(self.layout)

    @property
    def driven(self) -> Sequence[int]:
        """The actuator of each element of the action."""
        return range(self.layout.nu)

    def scale_damping(self, scale: float, only: Only) -> Undo:
        model, layout = self.root.model, self.layout
        dofs = selected(only, layout.nv, parts.joint_velocities(layout) if only else {}, "joint")
        if not model.dof_damping[dofs].any() and not hasattr(self, "_had_damping"):
            raise SetupError("These joints have no damping to scale.")
        self._had_damping = True
        return _changed((model.dof_damping, dofs, lambda own: own * scale))

    def tilt_gravity(self, angle: float, heading: float) -> Undo:
        axis = np.array([-math.sin(heading), math.cos(heading), 0])

        def tilted(own: Array) -> Array:
            across = np.cross(axis, own) * math.sin(angle)
            along = axis * (axis @ own) * (1 - math.cos(angle))
            return np.asarray(own * math.cos(angle) + across + along)

        return _changed((self.root.model.opt.gravity, slice(None), tilted))

    def _body(self, name: str | None) -> int:
        if name is None:
            return self.base
        model = self.layout
        index = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_BODY, name)
        if index <= 0 or not model.body_weldid[index]:
            movable = [model.body(i).name for i in np.flatnonzero(model.body_weldid)]
            problem = "There is no body" if index < 0 else "Nothing can move the body"
            raise SetupError(f"{problem} {name!r:.60}; {suggest(name, filter(None, movable))}")
        return int(index)

    def set_constants(self) -> None:
        """Works out again what follows from the masses."""
        # On spare data, since it overwrites the pose. It would also move the camera of a video.
        model = self.root.model
        sizes = (model.nbuffer, model.narena, model.names)
        if getattr(_scratch, "sizes", None) != sizes:
            _scratch.sizes, _scratch.data = sizes, mujoco.MjData(model)
        view = model.stat.extent, model.stat.center.copy(), model.stat.meansize
        mujoco.mj_setConst(model, _scratch.data)
        model.stat.extent, model.stat.center, model.stat.meansize = view

    def _with_constants(self, undo: Undo) -> Undo:
        def undo_all() -> None:
            undo()
            self.set_constants()

        self.set_constants()
        return undo_all


_Change = tuple[Array, Any, Callable[[Any], Any]]


def _changed(*changes: _Change) -> Undo:
    """Each is an array, an index into it, and a function from the old value to the new."""
    before = [(array, index, np.copy(array[index])) for array, index, _ in changes]
    for array, index, change in changes:
        array[index] = change(array[index])

    def undo() -> None:
        for array, index, own in before:
            array[index] = own

    return undo
