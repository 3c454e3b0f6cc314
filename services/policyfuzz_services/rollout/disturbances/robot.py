"""Disturbances that only a robot takes: another command, and uneven ground."""

from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.physics import Physics, Undo
from policyfuzz_services.domain.robot import COMMANDS
from policyfuzz_services.rollout.disturbances.base import Parameter
from policyfuzz_services.rollout.disturbances.physical import (
    Parameters,
    PhysicalDisturbance,
    Values,
)


class Command(PhysicalDisturbance):
    parameters: ClassVar[Parameters] = {name: Parameter(is_circumstance=True) for name in COMMANDS}
    quantity = "command"
    is_observed = True

    def apply(self, physics: Physics, values: Values) -> Undo:
        return physics.set_command({name: values[name] for name in COMMANDS if name in self.given})


class RoughGround(PhysicalDisturbance):
    parameters: ClassVar[Parameters] = {"height": Parameter(least=0, most=0.5)}
    quantity = "ground"
    is_observed, takes_window = True, False

    def prepare(self) -> None:
        super().prepare()
        self.values["seed"] = self.noise.uniform(np.arange(len(self.starts)), 1)[:, 0] * 2**52

    def apply(self, physics: Physics, values: Values) -> Undo:
        return physics.roughen(values["height"], int(values["seed"]))


class Steps(PhysicalDisturbance):
    parameters: ClassVar[Parameters] = {
        "height": Parameter(least=-0.35, most=0.35),
        "count": Parameter(neutral=4, least=1, most=10, is_circumstance=True),
        "distance": Parameter(neutral=1, least=0.4, is_circumstance=True),
        "depth": Parameter(neutral=0.3, least=0.25, most=0.4, is_circumstance=True),
    }
    quantity = "ground"
    is_observed, takes_window = True, False

    def apply(self, physics: Physics, values: Values) -> Undo:
        count = round(values["count"])
        return physics.add_steps(values["height"], count, values["distance"], values["depth"])
