"""Disturbances in which a real drive differs from its model: gains, inertia, friction and speed."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import UNBOUNDED, Physics
from policyfuzz_services.rollout.disturbances.base import SPREAD, Parameter
from policyfuzz_services.rollout.disturbances.physical import JointDisturbance, Parameters, Values

_FACTOR, _ADDED = Parameter(neutral=1, least=0), Parameter(least=0)
_TIME_CONSTANT = Parameter(least=0, is_time=True, is_continuous=True)


class _Destabilising(JointDisturbance):
    """A change to the joints that a simulation with too long a step would blame for shaking."""

    riskier_side: ClassVar[int]
    """1 if larger amounts need a shorter step, and -1 if smaller ones do."""

    def try_out(self, row: int, physics: Physics) -> None:
        """Tries the change with every joint at the riskier end of its spread."""
        values = {name: column.item(row) for name, column in self.values.items()}
        for name in self.spread_parameters():
            values[name] = max(values[name] + self.riskier_side * values["spread"], 0)
        physics.author = self
        self.apply(physics, values)
        try:
            physics.check_stability()
        finally:
            physics.restore(self)


class Gains(_Destabilising):
    """Scales the stiffness and the damping of the joints' PD law."""

    parameters: ClassVar[Parameters] = {"kp": _FACTOR, "kd": _FACTOR, **SPREAD}
    riskier_side = 1

    def spread_parameters(self) -> Sequence[str]:
        """Returns the gains that are given, or else both. Each gets a draw of its own."""
        return [name for name in ("kp", "kd") if name in self.given] or ("kp", "kd")

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that the model has the gains that are scaled, and then tries the change."""
        gains = dict(zip(("kp", "kd"), physics.gains(self.only), strict=True))
        if not any(gains.values()):
            raise SetupError(
                "These joints have plain motors, so no PD law lies within the model; use "
                "`motor_strength`, or for a script the adapter that policyfuzz init derives."
            )
        for name, gain in gains.items():
            if name in self.given and not gain:
                raise SetupError(f"These joints have no {name} to scale.")
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> None:
        """Scales the gains of the selected servos."""
        physics.scale_gains(values["kp"], values["kd"], self.only)


class Armature(_Destabilising):
    """Scales or adds to the inertia of the rotors, as the joints feel it."""

    parameters: ClassVar[Parameters] = {"scale": _FACTOR, "add": _ADDED, **SPREAD}
    alternatives = spread_over = ("scale", "add")
    riskier_side = -1

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that there is an armature if it is scaled, and then tries the change."""
        if "add" not in self.given and not physics.armature(self.only):
            raise SetupError("These joints have no armature to scale; give `add`, in kg m².")
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> None:
        """Changes the armature of the selected joints."""
        physics.change_armature(values["scale"], values["add"], self.only)


class JointFriction(JointDisturbance):
    """Scales or adds to the dry friction of joints."""

    parameters: ClassVar[Parameters] = {
        "scale": _FACTOR,
        "add": _ADDED,
        "share": Parameter(least=0, most=1),
        **SPREAD,
    }
    alternatives, spread_over = ("scale", "add"), ("scale", "add", "share")

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that there is a friction if it is scaled, and then tries the change."""
        if "scale" in self.spread_parameters() and not physics.joint_friction(self.only):
            raise SetupError("These joints have no friction to scale; give `add` or `share`.")
        super().try_out(row, physics)

    def apply(self, physics: Physics, values: Values) -> None:
        """Changes the friction of the selected joints."""
        share = values["share"] if "share" in self.given else None
        physics.change_joint_friction(values["scale"], values["add"], share, self.only)


class MotorLag(JointDisturbance):
    """Makes the motors' torques follow their demands with a first-order lag."""

    parameters: ClassVar[Parameters] = {"by": _TIME_CONSTANT, "spread": _TIME_CONSTANT}
    spread_over, comes_last = ("by",), True

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks that the motors can lag."""
        physics.check_motor_lag(self.only)

    def apply(self, physics: Physics, values: Values) -> None:
        """Adds to the time constant of the selected motors."""
        physics.lag_motors(values["by"], self.only)


class TorqueSpeed(JointDisturbance):
    """Gives the motors less torque the faster they turn."""

    parameters: ClassVar[Parameters] = {
        "no_load_speed": Parameter(neutral=None, least=0.01, most=UNBOUNDED),
        "stall": Parameter(neutral=None, least=0.01, most=UNBOUNDED),
        **SPREAD,
    }
    spread_over, comes_last = ("no_load_speed",), True

    @classmethod
    def neutral(cls, parameter: str, physics: Physics, text: Mapping[str, Any]) -> Any:
        """Returns a value beyond any range, since the largest one does the least."""
        return UNBOUNDED

    def prepare(self) -> None:
        """Refuses a curve that has no speed."""
        if "no_load_speed" not in self.given:
            raise SetupError("'no_load_speed' is missing: the speed with no torque left, in rad/s.")
        super().prepare()

    def apply(self, physics: Physics, values: Values) -> None:
        """Gives the selected motors the curve. By default it starts to fall at once."""
        stall = values.get("stall", np.ones_like(values["spread"]))
        physics.set_torque_curve(values["no_load_speed"], stall, self.only)
