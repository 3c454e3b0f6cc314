"""Disturbances and signals of MuJoCo, for one Gymnasium task and for a batch of robots."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, describe, suggest
from policyfuzz_services.domain.formulas.syntax import format_signal_path
from policyfuzz_services.domain.physics import (
    Amount,
    Number,
    Only,
    Physics,
    Vector,
    joint_amounts,
    select_indices,
)
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.physics.mujoco_contacts import ContactFriction, overrides_friction
from policyfuzz_services.physics.mujoco_dc_motors import DcMotors
from policyfuzz_services.physics.mujoco_joints import DrivenJoints
from policyfuzz_services.physics.mujoco_soft_ground import (
    ELLIPTIC,
    PYRAMID_GRIP,
    SoftGround,
    soften,
)


class MujocoPhysics(Physics, ABC):
    """The disturbances of MuJoCo, as changes to the named fields of its model and its data.

    A field has MuJoCo's shape. For several episodes it has one more axis, at the end, along which a
    column of amounts broadcasts. A subclass reads and writes the fields.
    """

    signal_names: Sequence[str] = ("qpos", "qvel", "sensor")
    has_stated_gains = False
    """Whether the servos' gains are the user's keys, and not the scene's own."""

    def __init__(self) -> None:
        self._authors_of_constants: set[Hashable] = set()

    @property
    @abstractmethod
    def layout(self) -> Any:
        """The model from which to read names, sizes and all else that no disturbance changes."""

    @property
    @abstractmethod
    def default_body(self) -> int:
        """The id of the body that takes loads and pushes by default."""

    @property
    @abstractmethod
    def contact_friction(self) -> ContactFriction:
        """The object that reads and changes the friction of this model's contacts."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """Returns the values of a field, such as `body_mass`, `opt.gravity` or `xfrc_applied`."""

    @abstractmethod
    def change(self, name: str, index: Any, function: Callable[[Any], Any]) -> None:
        """Maps the elements of a field at `index` to new values, and saves the old ones."""

    @abstractmethod
    def restore_fields(self, author: Hashable) -> None:
        """Puts back the values that were saved for an author."""

    @abstractmethod
    def set_constants(self) -> None:
        """Recomputes what MuJoCo derives from the masses and the geometry."""

    @property
    @abstractmethod
    def soft_ground(self) -> SoftGround:
        """The object that measures how deep this model's robot sinks."""

    @abstractmethod
    def measure_softening(self, ground: SoftGround, sink: Number) -> Number:
        """Returns the `softening` for a sink, in each episode's model as it is now."""

    def assign(self, name: str, index: Any, value: Any) -> None:
        """Sets the elements of a field at `index`, and saves the old ones."""
        self.change(name, index, lambda _: value)

    def multiply(self, name: str, index: Any, scale: Number) -> None:
        """Scales the elements of a field at `index`, and saves the old ones."""
        self.change(name, index, lambda old: old * scale)

    def multiply_each(self, name: str, ids: Array, scales: Array) -> None:
        """Scales some rows of a field, each by its own of the `joint_amounts`."""
        self.change(name, ids, lambda old: old * for_rows(scales, old))

    def refresh_constants(self) -> None:
        """Recomputes the derived constants, now and when this author's changes are restored."""
        self._authors_of_constants.add(self.author)
        try:
            self.set_constants()
        except (mujoco.FatalError, RuntimeError) as error:
            raise SetupError(f"MuJoCo cannot take the change ({describe(error)}).") from error

    def restore(self, author: Hashable) -> None:
        self.restore_fields(author)
        if author in self._authors_of_constants:
            self.set_constants()

    def locate_signal(self, path: Sequence[int | str]) -> tuple[str, int]:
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

    def push(self, body: str | None, force: Vector) -> None:
        """Adds a force to the body's `xfrc_applied`."""
        self.change("xfrc_applied", (self._body_id(body), slice(3)), lambda old: old + force)

    def velocity_changes(
        self, body: int, axes: Mapping[int, Array], velocity: Vector
    ) -> dict[int, float]:
        """Returns a velocity's part along each of a body's slides, and refuses a remainder."""
        changes = {dof: float(axis @ velocity) for dof, axis in axes.items()}
        remainder = np.array(velocity) - sum(changes[dof] * axis for dof, axis in axes.items())
        if np.abs(remainder).max() > 1e-9:
            raise SetupError(
                f"The body {self.layout.body(body).name!r} cannot move along "
                f"{'xyz'[np.abs(remainder).argmax()]}, so it takes no such velocity; use a `push`."
            )
        return changes

    def geoms(self, only: Only) -> Array:
        """Returns the ids of the geoms that `only` selects, by index, name or body."""
        by_name = mujoco_model.geom_ids_by_name(self.layout)
        return np.array(select_indices(only, self.layout.ngeom, by_name, "geom or body"))

    def friction(self, only: Only = ()) -> float:
        """Returns the nominal sliding friction of the ground contacts, or those of `only`."""
        return self.contact_friction.nominal(self.read, self.geoms(only) if only else None)

    def change_friction(self, change: Callable[[Any], Any], only: Only) -> None:
        """Changes the sliding friction of all contacts, or of those of `only`."""
        if only:
            for field_change in self.contact_friction.changes(self.read, change, self.geoms(only)):
                self.change(*field_change)
        elif overrides_friction(self.layout):
            self.change("opt.o_friction", slice(2), change)
        else:
            self.change("geom_friction", np.s_[:, 0], change)
            self.change("pair_friction", np.s_[:, :2], change)

    def change_mass(self, body: str | None, add: Number, scale: Number, shift: Vector) -> None:
        """Changes a body's mass and centre. Only `scale` affects its inertia."""
        layout, index = self.layout, self._body_id(body)
        if np.any((mass := self.read("body_mass")[index]) * scale + add <= 0):
            raise SetupError(f"It would leave no mass; the body has {np.min(mass):.3g} kg.")
        self.change("body_mass", index, lambda old: old * scale + add)
        self.multiply("body_inertia", index, scale)
        if (is_shifted := np.any(shift, axis=0)).any():
            if layout.body_simple[index]:
                raise SetupError(
                    f"MuJoCo has simplified the body {layout.body(index).name!r}, so its centre "
                    'cannot shift; give it simple="false" in the scene.'
                )
            self.change("body_ipos", index, lambda old: old + shift)
            # The compiler has noted where a centre of mass is at its body's origin, and MuJoCo
            # then does not read it.
            self.multiply("body_sameframe", index, ~is_shifted)
            self.multiply("geom_sameframe", layout.geom_bodyid == index, ~is_shifted)
            self.multiply("site_sameframe", layout.site_bodyid == index, ~is_shifted)
        self.refresh_constants()

    def scale_motors(self, scale: Amount, only: Only) -> None:
        """Scales plain motors' gears and servos' gains, with their limits."""
        layout, motors = self.layout, self.motors(only)
        self.check_motors_act()
        if (layout.actuator_biastype[motors] > mujoco.mjtBias.mjBIAS_AFFINE.value).any():
            raise SetupError("Muscles and an actuator's own force law cannot be scaled.")
        is_plain = layout.actuator_biastype[motors] == mujoco.mjtBias.mjBIAS_NONE.value
        # A gear would also scale a rotor's armature and damping, by its square.
        for rotor in ("actuator_armature", "actuator_damping"):
            if hasattr(layout, rotor):
                is_plain &= getattr(layout, rotor)[motors] == 0
        scales = joint_amounts(scale, motors)
        self.multiply_each("actuator_gear", motors[is_plain], scales[is_plain])
        # A servo's gear would also scale the position that it measures.
        for name in ("actuator_gainprm", "actuator_biasprm", "actuator_forcerange"):
            self.multiply_each(name, motors[~is_plain], scales[~is_plain])
        on_joint = layout.actuator_trntype[motors] == mujoco.mjtTrn.mjTRN_JOINT.value
        joints = mujoco_model.driven_joints(layout, motors)
        self.multiply_each("jnt_actfrcrange", joints, scales[on_joint])

    def motors(self, only: Only) -> Array:
        """Returns the ids of the actuators that `only` selects, by name or as actions."""
        layout, driven = self.layout, self.driven
        if not driven:
            raise SetupError("The model has no actuators.")
        named = [key for key in only if isinstance(key, str)]
        numbered = [key for key in only if not isinstance(key, str)]
        chosen = []
        if numbered:
            chosen += [driven[i] for i in select_indices(numbered, len(driven), {}, "joint")]
        if named or not only:
            chosen += select_indices(named, layout.nu, self.actuators if named else {}, "joint")
        return np.unique(chosen)

    @property
    def actuators(self) -> Mapping[str, list[int]]:
        """The ids of the actuators, under their own names and those of their joints."""
        return mujoco_model.actuator_ids_by_name(self.layout)

    @property
    def driven(self) -> Sequence[int]:
        """The id of the actuator of each element of the action."""
        return range(self.layout.nu)

    @property
    def is_speed_servo(self) -> Array:
        """Marks the actuators whose control is a speed that their damping follows."""
        gain, (_, kp, kd) = self.layout.actuator_gainprm[:, 0], -self.layout.actuator_biasprm.T[:3]
        return np.asarray((kp == 0) & (kd != 0) & (gain == kd))

    def check_motors_act(self) -> None:
        """Raises `SetupError` if the joints are driven by something else than the actuators."""

    def gains(self, only: Only = ()) -> tuple[float, float]:
        return DrivenJoints(self, only).gains()

    def scale_gains(self, kp: Amount, kd: Amount, only: Only) -> None:
        DrivenJoints(self, only).scale_gains(kp, kd)

    def armature(self, only: Only = ()) -> float:
        return DrivenJoints(self, only).armature()

    def change_armature(self, scale: Amount, add: Amount, only: Only) -> None:
        DrivenJoints(self, only).change_armature(scale, add)

    def joint_friction(self, only: Only = ()) -> float:
        return DrivenJoints(self, only).friction()

    def change_joint_friction(
        self, scale: Amount, add: Amount, share: Amount | None, only: Only
    ) -> None:
        DrivenJoints(self, only).change_friction(scale, add, share)

    def set_torque_curve(self, no_load_speed: Amount, stall: Amount, only: Only) -> None:
        DcMotors(self, only).set_curve(no_load_speed, stall)

    def soften_ground(self, sink: Number) -> None:
        ground = self.soft_ground
        factor = self.measure_softening(ground, sink)
        for solref, solimp, index in ground.places():
            softer = soften(self.layout, self.read(solref)[index], self.read(solimp)[index], factor)
            self.assign(solref, index, softer[0])
            self.assign(solimp, index, softer[1])
        grip = np.where(self.read("opt.cone") == ELLIPTIC, 1, PYRAMID_GRIP)
        self.change_friction(lambda old: old * grip, ())
        self.assign("opt.cone", ..., ELLIPTIC)
        self.multiply("opt.impratio", ..., factor)

    def damping(self, only: Only = ()) -> float:
        """Returns the largest coefficient of damping of the selected joints and their actuators."""
        places = self._damping_places(only).items()
        return max(float(np.abs(self.read(name)[ids]).max(initial=0)) for name, (ids, _) in places)

    def scale_damping(self, scale: Amount, only: Only) -> None:
        """Scales the damping of the selected joints and their actuators."""
        for name, (ids, joints) in self._damping_places(only).items():
            self.multiply_each(name, ids, joint_amounts(scale, joints))

    def tilt_gravity(self, angle: float, heading: float) -> None:
        """Rotates gravity, the magnetic field and the wind alike."""
        axis = slope_axis(heading)

        def tilt(vector: Array) -> Array:
            """Returns the vector rotated by the slope's angle about its axis."""
            across = np.cross(axis, vector) * math.sin(angle)
            along = axis * (axis @ vector) * (1 - math.cos(angle))
            return np.asarray(vector * math.cos(angle) + across + along)

        # The ground keeps its place, so all else that is fixed in the world turns.
        for name in ("opt.gravity", "opt.magnetic", "opt.wind"):
            self.change(name, slice(None), tilt)

    def _damping_places(self, only: Only) -> dict[str, tuple[Array, Array]]:
        """Returns the selected joints' rows in each field that damps them, and each row's joint."""
        layout = self.layout
        by_name = mujoco_model.dof_indices_by_joint(layout) if only else {}
        dofs = np.array(select_indices(only, layout.nv, by_name, "joint"), int)
        on_joint = layout.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value
        joints, targets = layout.dof_jntid[dofs], layout.actuator_trnid[:, 0]
        motors = np.flatnonzero(on_joint & np.isin(targets, joints))
        # An actuator's rotor damps its joint too. Older releases of MuJoCo lack most of these.
        places = dict.fromkeys(("dof_damping", "dof_dampingpoly"), (dofs, joints))
        places |= dict.fromkeys(
            ("actuator_damping", "actuator_dampingpoly"), (motors, targets[motors])
        )
        return {name: index for name, index in places.items() if hasattr(layout, name)}

    def _body_id(self, name: str | None) -> int:
        """Returns the id of a body by its name, or the default, and refuses one that is fixed."""
        model, kind = self.layout, mujoco.mjtObj.mjOBJ_BODY
        index = self.default_body if name is None else mujoco.mj_name2id(model, kind, name)
        if index >= 0 and model.body_treeid[index] >= 0:
            return int(index)
        movable = filter(None, (model.body(i).name for i in np.flatnonzero(model.body_treeid >= 0)))
        if name is None:
            raise SetupError(
                f"Nothing can move the body {model.body(index).name!r}, so give another as `body`; "
                f"{suggest('', movable)}"
            )
        problem = "There is no body" if index < 0 else "Nothing can move the body"
        raise SetupError(f"{problem} {name!r:.60}; {suggest(name, movable)}")


def for_rows(amounts: Array, rows: Array) -> Array:
    """Returns `joint_amounts` in a shape that broadcasts over a field's rows, one for each."""
    return np.expand_dims(amounts, tuple(range(1, 1 + rows.ndim - amounts.ndim)))


def slope_axis(heading: float) -> Array:
    """Returns the axis about which gravity turns, for ground that rises along the heading."""
    return np.array([-math.sin(heading), math.cos(heading), 0])
