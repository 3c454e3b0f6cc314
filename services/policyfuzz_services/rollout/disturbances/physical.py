"""Disturbances that change the simulator: forces, masses, friction, motors, commands and ground."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Physics, Undo, Vector
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.rollout.disturbances.base import WINDOW, Disturbance, Parameter

Values = Mapping[str, Any]
Parameters = Mapping[str, Parameter]
_SCALE = Parameter(neutral=1, least=0)

TERRAIN_KINDS = ("rough_ground", "steps")


class PhysicalDisturbance(Disturbance):
    """Changes the simulator while it is active. A subclass implements `apply`."""

    needs_physics = True
    quantity = "model"
    """What the disturbance changes. Those of one quantity build on each other, in written order."""
    is_observed = False
    """Whether the change is made before its first step is observed, and not after."""

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Makes the change in one episode, and returns the function that undoes it."""
        raise NotImplementedError

    def prepare(self) -> None:
        """Registers the disturbance with its quantity, and notes the steps at which it switches."""
        self._undo: dict[int, Undo] = {}
        self._is_on = np.zeros(len(self.starts), dtype=bool)
        self.context.changes[self.quantity].append(self)
        ahead = int(self.is_observed)
        edges = np.concatenate([self.starts[self.matters], self.ends[self.matters]]) - ahead
        self._edges = set(np.maximum(edges, 0).tolist())

    def try_out(self, row: int, physics: Physics) -> None:
        """Applies the change and undoes it at once, so that any error shows early."""
        self.apply(physics, self.values_of(row))()

    def values_of(self, row: int) -> Values:
        """Returns each parameter's value in one episode."""
        return {name: column[row : row + 1].tolist()[0] for name, column in self.values.items()}

    def before_reset(self, row: int, physics: Physics) -> None:
        """Applies a change that starts at step 0, if it must precede the first observation."""
        is_first = self.matters[row] and self.starts[row] == 0 < self.ends[row]
        if is_first and self.precedes_reset(physics):
            self._toggle(row, physics)

    def precedes_reset(self, physics: Physics) -> bool:
        """Returns whether a change that starts at step 0 is made before the first observation."""
        return self.is_observed

    def act(self, rows: Array, actions: Array) -> Array:
        """Switches the change on or off in the episodes where that is due."""
        if self.context.is_in_step and self.context.ticks not in self._edges:
            return actions
        is_due = self.active(rows, int(self.is_observed)) & self.matters[rows]
        for row in rows[is_due != self._is_on[rows]].tolist():
            self._toggle(row, self.context.physics[row])
        return actions

    def _toggle(self, row: int, physics: Physics) -> None:
        """Switches the change on or off in one episode.

        Later disturbances of the same quantity are undone first, and applied again afterwards.
        """
        self._is_on[row] ^= True
        peers = self.context.changes[self.quantity]
        affected = peers[peers.index(self) :]
        for peer in reversed(affected):
            if undo := peer._undo.pop(row, None):
                undo()
        for peer in affected:
            if peer._is_on[row]:
                peer._undo[row] = peer.apply(physics, peer.values_of(row))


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
        """Names the quantity that changes, so that overlapping changes are undone in order."""
        first = re.split(r"[.\[]", self.text["path"].strip())[0]
        self.quantity = "model" if first in ("model", "world") else f"attribute {first}"
        super().prepare()

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Sets the attribute to `value`, or scales it and adds to it; returns the undo."""
        path = self.text["path"]
        if "value" in values:
            return physics.set_attribute(path, values["value"])
        original = np.asarray(physics.attribute(path))
        if original.dtype.kind not in "iuf":
            raise SetupError(f"{path!r} holds no number, so it takes only `value`.")
        return physics.set_attribute(path, (original * values["scale"] + values["add"]).tolist())


class Push(PhysicalDisturbance):
    """Applies a force to a body."""

    parameters: ClassVar[Parameters] = {f"force_{axis}": Parameter() for axis in "xyz"}
    settings: ClassVar[Mapping[str, bool]] = {"body": False}
    quantity = "force"

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Applies a constant force to the body, and returns the undo."""
        return physics.push(self.text.get("body"), _vector(values, "force"))


class Friction(PhysicalDisturbance):
    """Sets or scales the friction of contacts."""

    parameters: ClassVar[Parameters] = {"value": Parameter(neutral=None, least=0), "scale": _SCALE}
    alternatives = ("value", "scale")
    takes_only = True

    @classmethod
    def neutral(cls, parameter: str, physics: Physics, text: Mapping[str, Any]) -> Any:
        """Returns the environment's own friction for the selected contacts."""
        return physics.friction(text["only"])

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that the friction can be read, and then tries the change."""
        # This refuses a change that no contact would feel.
        physics.friction(self.only)
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Sets the friction to `value` or scales it, and returns the undo."""
        scale = values["scale"]
        return physics.change_friction(lambda old: values.get("value", old * scale), self.only)


class Mass(PhysicalDisturbance):
    """Adds to or scales a body's mass, and shifts its centre."""

    parameters: ClassVar[Parameters] = {
        "add": Parameter(),
        "scale": Parameter(neutral=1, least=1e-3),
        **{f"shift_{axis}": Parameter() for axis in "xyz"},
    }
    alternatives = ("add", "scale")
    settings: ClassVar[Mapping[str, bool]] = {"body": False}

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Changes the body's mass and shifts its centre, and returns the undo."""
        body, shift = self.text.get("body"), _vector(values, "shift")
        return physics.change_mass(body, values["add"], values["scale"], shift)


class MotorStrength(PhysicalDisturbance):
    """Scales the motors' forces and their limits."""

    parameters: ClassVar[Parameters] = {"scale": _SCALE}
    takes_only = True

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Scales the forces of the selected motors, and returns the undo."""
        return physics.scale_motors(values["scale"], self.only)


class Damping(PhysicalDisturbance):
    """Scales the damping of joints."""

    parameters: ClassVar[Parameters] = {"scale": _SCALE}
    takes_only = True

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Scales the damping of the selected joints, and returns the undo."""
        return physics.scale_damping(values["scale"], self.only)


class Slope(PhysicalDisturbance):
    """Tilts gravity, as if the ground sloped."""

    parameters: ClassVar[Parameters] = {
        "degrees": Parameter(least=-90, most=90),
        "heading": Parameter(is_circumstance=True),
    }

    def precedes_reset(self, physics: Physics) -> bool:
        """Returns whether observations show the slope, so that the first one must too."""
        return physics.senses_slopes

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Tilts gravity as if the ground sloped, and returns the undo."""
        return physics.tilt_gravity(*map(math.radians, (values["degrees"], values["heading"])))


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


class Command(PhysicalDisturbance):
    """Gives a robot another velocity command."""

    parameters: ClassVar[Parameters] = {
        name: Parameter(is_circumstance=True) for name in SPEED_COMMANDS
    }
    quantity = "command"
    is_observed = True

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Changes the commanded velocities that the spec gives, and returns the undo."""
        return physics.set_command(
            {name: values[name] for name in SPEED_COMMANDS if name in self.given}
        )


class RoughGround(PhysicalDisturbance):
    """Makes a robot's ground uneven."""

    parameters: ClassVar[Parameters] = {"height": Parameter(least=0, most=0.5)}
    quantity = "ground"
    is_observed, takes_window = True, False

    def prepare(self) -> None:
        """Draws a seed for each episode's terrain."""
        super().prepare()
        self.values["seed"] = self.noise.uniform(np.arange(len(self.starts)), 1)[:, 0] * 2**52

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Adds random bumps to the ground, and returns the undo."""
        return physics.roughen(values["height"], int(values["seed"]))


class Steps(PhysicalDisturbance):
    """Lays stairs on a robot's ground."""

    parameters: ClassVar[Parameters] = {
        "height": Parameter(least=-0.35, most=0.35),
        "count": Parameter(neutral=4, least=1, most=10, is_circumstance=True),
        "distance": Parameter(neutral=1, least=0.4, is_circumstance=True),
        "depth": Parameter(neutral=0.3, least=0.25, most=0.4, is_circumstance=True),
    }
    quantity = "ground"
    is_observed, takes_window = True, False

    def apply(self, physics: Physics, values: Values) -> Undo:
        """Lays a flight of stairs ahead of the robot, and returns the undo."""
        count = round(values["count"])
        return physics.add_steps(values["height"], count, values["distance"], values["depth"])


def _vector(values: Values, name: str) -> Vector:
    """Returns the parameters NAME_x, NAME_y and NAME_z as a vector, with 0 for a missing one."""
    x, y, z = (values.get(f"{name}_{axis}", 0.0) for axis in "xyz")
    return x, y, z
