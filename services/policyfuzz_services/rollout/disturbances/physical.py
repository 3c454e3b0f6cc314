"""Disturbances that change the simulator: forces, masses, friction, motors and gravity."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import PerJoint, Physics, Rows, Vector
from policyfuzz_services.rollout.disturbances.base import SPREAD, WINDOW, Disturbance, Parameter

Values = Mapping[str, Any]
Parameters = Mapping[str, Parameter]
_SCALE = Parameter(neutral=1, least=0)


class PhysicalDisturbance(Disturbance):
    """Changes the simulator while it is active. A subclass implements `apply`."""

    needs_physics = True
    quantity = "model"
    """What the disturbance changes. Those of one quantity build on each other, in written order."""
    is_observed = False
    """Whether the change is made before its first step is observed, and not after."""
    takes_columns = False
    """Whether `apply` can serve several episodes at once, with a column for each of its values."""
    comes_last = False
    """Whether the change follows the others of its quantity, wherever it is written."""

    def apply(self, physics: Physics, values: Values) -> None:
        """Makes the change through the methods of `physics`, which saves the old values."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Registers the disturbance with its quantity, and notes the steps at which it switches."""
        self._is_on = np.zeros(len(self.starts), dtype=bool)
        peers = self.context.changes[self.quantity]
        peers.append(self)
        peers.sort(key=attrgetter("comes_last"))
        ahead = int(self.is_observed)
        edges = np.concatenate([self.starts[self.matters], self.ends[self.matters]]) - ahead
        self._edges = set(np.maximum(edges, 0).tolist())

    def try_out(self, row: int, physics: Physics) -> None:
        """Makes the change and takes it back at once, so that any error shows early."""
        self._apply_as_author(row, physics)
        physics.restore(self)

    def values_of(self, rows: Rows) -> Values:
        """Returns each parameter's value in one episode, or its column over several."""
        if isinstance(rows, np.ndarray):
            return {name: column[rows] for name, column in self.values.items()}
        return {name: column.item(rows) for name, column in self.values.items()}

    def before_reset(self, row: int, physics: Physics) -> None:
        """Applies a change that starts at step 0, if it must precede the first observation."""
        is_first = self.matters[row] and self.starts[row] == 0 < self.ends[row]
        if is_first and self.precedes_reset(physics):
            self._switch(np.array([row]))

    def precedes_reset(self, physics: Physics) -> bool:
        """Returns whether a change that starts at step 0 is made before the first observation."""
        return self.is_observed

    def act(self, rows: Array, actions: Array) -> Array:
        """Switches the change on or off in the episodes where that is due."""
        if self.context.is_in_step and self.context.ticks not in self._edges:
            return actions
        is_due = self.active(rows, int(self.is_observed)) & self.matters[rows]
        self._switch(rows[is_due != self._is_on[rows]])
        return actions

    def _switch(self, rows: Array) -> None:
        """Switches the change on or off in these episodes.

        The quantity gets the values that it had before this disturbance. Then this one and the
        later ones are applied to it, where they are on.
        """
        simulators, peers = self.context.physics, self.context.changes[self.quantity]
        affected = peers[peers.index(self) :]
        for peer in reversed(affected):
            for _, physics in simulators.split(rows[peer._is_on[rows]]):
                physics.restore(peer)
        self._is_on[rows] ^= True
        for peer in affected:
            for part, physics in simulators.split(rows[peer._is_on[rows]], peer.takes_columns):
                peer._apply_as_author(part, physics)

    def _apply_as_author(self, rows: Rows, physics: Physics) -> None:
        """Makes the change, and has the old values saved for this disturbance."""
        physics.author = self
        self.apply(physics, self.values_of(rows))


class Attribute(PhysicalDisturbance):
    """Sets, scales or adds to an attribute of the environment."""

    parameters: ClassVar[Parameters] = {
        "value": Parameter(neutral=None, takes_any=True),
        "scale": Parameter(neutral=1),
        "add": Parameter(),
    }
    alternatives = ("value", "scale", "add")
    settings: ClassVar[Mapping[str, bool]] = {"path": True}

    @classmethod
    def neutral(cls, parameter: str, physics: Physics, text: Mapping[str, Any]) -> Any:
        """Returns the attribute's own value in the environment."""
        original = physics.attribute(text["path"])
        return original.tolist() if isinstance(original, np.ndarray | np.generic) else original

    def prepare(self) -> None:
        """Names the quantity that changes, so that overlapping changes build on each other."""
        first = re.split(r"[.\[]", self.text["path"].strip())[0]
        self.quantity = "model" if first in ("model", "world") else f"attribute {first}"
        super().prepare()

    def apply(self, physics: Physics, values: Values) -> None:
        """Sets the attribute to `value`, or scales it and adds to it."""
        path = self.text["path"]
        if "value" in values:
            physics.set_attribute(path, values["value"])
            return
        original = np.asarray(physics.attribute(path))
        if original.dtype.kind not in "iuf":
            raise SetupError(f"{path!r} holds no number, so it takes only `value`.")
        physics.set_attribute(path, (original * values["scale"] + values["add"]).tolist())


class Push(PhysicalDisturbance):
    """Applies a force to a body."""

    parameters: ClassVar[Parameters] = {f"force_{axis}": Parameter() for axis in "xyz"}
    settings: ClassVar[Mapping[str, bool]] = {"body": False}
    quantity, takes_columns = "force", True

    def apply(self, physics: Physics, values: Values) -> None:
        """Applies a constant force to the body."""
        physics.push(self.text.get("body"), _vector(values, "force"))


class Friction(PhysicalDisturbance):
    """Sets or scales the friction of contacts."""

    parameters: ClassVar[Parameters] = {"value": Parameter(neutral=None, least=0), "scale": _SCALE}
    alternatives = ("value", "scale")
    takes_only = True

    @classmethod
    def neutral(cls, parameter: str, physics: Physics, text: Mapping[str, Any]) -> Any:
        """Returns the environment's own friction for the selected contacts."""
        return physics.friction(text["only"])

    def prepare(self) -> None:
        """Notes that the way to change just some contacts must be found for each episode."""
        self.takes_columns = not self.only
        super().prepare()

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that the friction can be read, and then tries the change."""
        # This refuses a change that no contact would feel.
        physics.friction(self.only)
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> None:
        """Sets the friction to `value` or scales it."""
        scale = values["scale"]
        physics.change_friction(lambda old: values.get("value", old * scale), self.only)


class Mass(PhysicalDisturbance):
    """Adds to or scales a body's mass, and shifts its centre."""

    parameters: ClassVar[Parameters] = {
        "add": Parameter(),
        "scale": Parameter(neutral=1, least=1e-3),
        **{f"shift_{axis}": Parameter() for axis in "xyz"},
    }
    alternatives = ("add", "scale")
    settings: ClassVar[Mapping[str, bool]] = {"body": False}
    takes_columns = True

    def apply(self, physics: Physics, values: Values) -> None:
        """Changes the body's mass and shifts its centre."""
        body, shift = self.text.get("body"), _vector(values, "shift")
        physics.change_mass(body, values["add"], values["scale"], shift)


class JointDisturbance(PhysicalDisturbance):
    """Changes joints or their motors. With `spread`, each gets its own amount."""

    takes_only = takes_columns = True
    spread_over: ClassVar[Sequence[str]] = ("scale",)
    """`spread` varies the first of these parameters that is given, or else the very first."""

    def values_of(self, rows: Rows) -> Values:
        """Returns the parameters' values, with a `PerJoint` for each that has a spread."""
        values = dict(super().values_of(rows))
        if "spread" in self.given:
            for name in self.spread_parameters():
                values[name] = PerJoint(partial(self._draw, name, rows))
        return values

    def spread_parameters(self) -> Sequence[str]:
        """Returns the parameters that `spread` varies in this declaration."""
        return [*(name for name in self.spread_over if name in self.given), *self.spread_over][:1]

    def _draw(self, parameter: str, rows: Rows, count: int) -> Array:
        """Returns the amounts of the first `count` joints, with any episodes as a second axis."""
        return np.asarray(self.spread_out(parameter, count)[rows].T)


class MotorStrength(JointDisturbance):
    """Scales the motors' forces and their limits."""

    parameters: ClassVar[Parameters] = {"scale": _SCALE, **SPREAD}

    def apply(self, physics: Physics, values: Values) -> None:
        """Scales the forces of the selected motors."""
        physics.scale_motors(values["scale"], self.only)


class Damping(JointDisturbance):
    """Scales the damping of joints."""

    parameters: ClassVar[Parameters] = {"scale": _SCALE, **SPREAD}

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that the joints are damped, and then tries the change."""
        if not physics.damping(self.only):
            raise SetupError("These joints have no damping to scale.")
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> None:
        """Scales the damping of the selected joints."""
        physics.scale_damping(values["scale"], self.only)


class SoftGround(PhysicalDisturbance):
    """Makes the ground yield, as a mat or a lawn does."""

    parameters: ClassVar[Parameters] = {"sink": Parameter(least=0, most=0.1)}
    # A contact's stiffness depends on the masses and the geometry, so those are settled first.
    takes_columns = comes_last = True

    def apply(self, physics: Physics, values: Values) -> None:
        """Softens the ground's contacts."""
        physics.soften_ground(values["sink"])


class Slope(PhysicalDisturbance):
    """Tilts gravity, as if the ground sloped."""

    parameters: ClassVar[Parameters] = {
        "degrees": Parameter(least=-90, most=90),
        "heading": Parameter(is_circumstance=True),
    }

    def precedes_reset(self, physics: Physics) -> bool:
        """Returns whether observations show the slope, so that the first one must too."""
        return physics.senses_slopes

    def apply(self, physics: Physics, values: Values) -> None:
        """Tilts gravity as if the ground sloped."""
        physics.tilt_gravity(*map(math.radians, (values["degrees"], values["heading"])))


class Kick(Disturbance):
    """Makes the base's velocity jump at one moment."""

    parameters: ClassVar[Parameters] = {f"velocity_{axis}": Parameter() for axis in "xy"}
    window: ClassVar[Parameters] = {"at": WINDOW["at"]}
    needs_physics = True

    def before_reset(self, row: int, physics: Physics) -> None:
        """Schedules a kick at step 0 for the end of the reset."""
        if self.starts[row] == 0:
            physics.kick(self._velocity(row), after_reset=True)

    def try_out(self, row: int, physics: Physics) -> None:
        """Schedules one kick, so that any error shows early."""
        physics.kick(self._velocity(row), after_reset=False)

    def act(self, rows: Array, actions: Array) -> Array:
        """Kicks the episodes whose moment has come; actions pass unchanged."""
        for row in rows[self.context.steps[rows] + 1 == self.starts[rows]].tolist():
            if self.starts[row] < self.context.horizon:
                self.context.physics[row].kick(self._velocity(row), after_reset=False)
        return actions

    def _velocity(self, row: int) -> Vector:
        """Returns the change of velocity in one episode."""
        return float(self.values["velocity_x"][row]), float(self.values["velocity_y"][row]), 0.0


def _vector(values: Values, name: str) -> Vector:
    """Returns the parameters NAME_x, NAME_y and NAME_z as a vector."""
    x, y, z = (values[f"{name}_{axis}"] for axis in "xyz")
    return x, y, z
