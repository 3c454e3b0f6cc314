"""The kinds of disturbance that only robots have: commands, rough ground and steps."""

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Physics, Rows
from policyfuzz_services.robot.spec import SPEED_COMMANDS, RobotSpec
from policyfuzz_services.rollout.disturbances.base import Parameter
from policyfuzz_services.rollout.disturbances.physical import (
    Parameters,
    PhysicalDisturbance,
    Values,
)

# Another environment may name these kinds by mistake where MuJoCo is not installed.
if TYPE_CHECKING:
    from policyfuzz_services.robot.physics.disturbances import RobotPhysics


class Command(PhysicalDisturbance):
    """Gives a robot other values of some of its commands."""

    quantity = "command"
    is_observed = takes_columns = replaces = True

    @classmethod
    def parameters_for(cls, keys: Collection[str]) -> Parameters:
        """Returns the speeds, and any other key as a command, which `apply` then looks up."""
        others = sorted(set(keys) - {*SPEED_COMMANDS, *cls.window})
        return dict.fromkeys([*SPEED_COMMANDS, *others], Parameter(is_circumstance=True))

    def values_of(self, rows: Rows) -> Values:
        """Returns the commands to give, of which some may be those of an earlier-written peer.

        Peers are applied in written order. Where there is a sequence, the command that started
        last must win, so this one passes on what a peer that started after it has given.
        """
        peers, values = self.context.changes[self.quantity], dict(super().values_of(rows))
        if not any(peer.in_sequence for peer in peers):
            return values
        for name in set(self.given) - set(self.window):
            latest = self.starts[rows]
            for peer in reversed(peers[: peers.index(self)]):
                if name in peer.given:
                    is_later = peer._is_on[rows] & (peer.starts[rows] > latest)
                    values[name] = np.where(is_later, peer.values[name][rows], values[name])
                    latest = np.where(is_later, peer.starts[rows], latest)
        return values

    def apply(self, physics: Physics, values: Values) -> None:
        given = {name: values[name] for name in self.given if name not in self.window}
        _as_robot(physics, "commands").set_command(given)


class RoughGround(PhysicalDisturbance):
    """Makes a robot's ground uneven."""

    parameters: ClassVar[Parameters] = {"height": Parameter(least=0, most=0.5)}
    quantity = "ground"
    is_observed, takes_window = True, False

    def prepare(self) -> None:
        """Draws a seed for each episode's terrain."""
        super().prepare()
        self.values["seed"] = self.noise.uniform(np.arange(len(self.starts)), 1)[:, 0] * 2**52

    def apply(self, physics: Physics, values: Values) -> None:
        _as_robot(physics, "rough ground").roughen(values["height"], int(values["seed"]))


class Steps(PhysicalDisturbance):
    """Lays a flight of stairs ahead of a robot."""

    parameters: ClassVar[Parameters] = {
        "height": Parameter(least=-0.35, most=0.35),
        "count": Parameter(neutral=4, least=1, most=10, is_circumstance=True),
        "distance": Parameter(neutral=1, least=0.4, is_circumstance=True),
        "depth": Parameter(neutral=0.3, least=0.25, most=0.4, is_circumstance=True),
    }
    quantity = "ground"
    is_observed, takes_window = True, False

    def apply(self, physics: Physics, values: Values) -> None:
        _as_robot(physics, "steps").add_steps(
            values["height"], round(values["count"]), values["distance"], values["depth"]
        )


def needs_terrain(kinds: Collection[str], spec: RobotSpec) -> bool:
    """Whether one of the kinds shapes the ground. One that the task cannot take is refused."""
    shaping = [kind for kind in ("rough_ground", "steps") if kind in kinds]
    if shaping and spec.task_name == "manipulation":
        raise SetupError(
            f"The task manipulation takes no disturbance of the kind {shaping[0]!r}, whose ground "
            "exists only around a robot's feet; to tilt a hand or an arm, use `slope`."
        )
    if "steps" in shaping and spec.motion and not spec.motion.duration:
        raise SetupError(
            "The task tracking takes no disturbance of the kind 'steps', since the robot's heights "
            "are compared with those of the motion; use `rough_ground`."
        )
    if "steps" in shaping and spec.task_name == "get_up":
        raise SetupError(
            "The task get_up takes no disturbance of the kind 'steps', since the robot does not "
            "walk to them; use `rough_ground`."
        )
    return bool(shaping)


def _as_robot(physics: Physics, feature: str) -> "RobotPhysics":
    """Returns a robot's physics, and refuses any other for its lack of the `feature`."""
    if not hasattr(physics, "set_command"):
        raise SetupError(f"Only the environment `robot` has {feature}.")
    return cast("RobotPhysics", physics)
