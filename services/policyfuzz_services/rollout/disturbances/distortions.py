"""Noise, bias and scale: disturbances that need only the present step."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import ACTION_MASK, ActionDecoder, TensorSpec
from policyfuzz_services.rollout.disturbances.base import Parameter
from policyfuzz_services.rollout.disturbances.elementwise import (
    ActionDisturbance,
    Elementwise,
    ObservationDisturbance,
)


class _Noise(Elementwise):
    parameters: ClassVar[Mapping[str, Parameter]] = {
        "deviation": Parameter(least=0),
        "chance": Parameter(least=0, most=1),
    }
    alternatives = ("deviation", "chance")

    def takes(self, spec: TensorSpec) -> bool:
        return (spec.kind == "box") == ("deviation" in self.given)

    def advice(self) -> str:
        return f"; give {'chance' if 'deviation' in self.given else 'deviation'} instead"

    def disturb(self, rows: Array, values: Array) -> Array:
        size = self.elements.size
        if "deviation" in self.given:
            noise = self.noise.normal(rows, size)
            return np.asarray(values + self.values["deviation"][rows, None] * noise)
        is_random = self.noise.uniform(rows, size) < self.values["chance"][rows, None]
        return np.where(is_random, self.random_choices(rows), values)

    def random_choices(self, rows: Array) -> Array:
        low, high = self.elements.low, self.elements.high
        return np.asarray(low + np.floor(self.noise.uniform(rows, len(low)) * (high - low + 1)))


class ObservationNoise(ObservationDisturbance, _Noise):
    pass


class ActionNoise(ActionDisturbance, _Noise):
    def prepare(self) -> None:
        super().prepare()
        spaces, self._masks = self.context.spaces, None
        self._actions = ActionDecoder(spaces.action)
        if spaces.action_mask and self._actions.is_choice:
            self._masks = np.ones((len(self.starts), sum(spaces.action.choices)), bool)

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        if self._masks is not None:
            self._masks[rows] = observations[ACTION_MASK]
        return observations

    def random_choices(self, rows: Array) -> Array:
        if self._masks is None:
            return super().random_choices(rows)
        scores = self.noise.uniform(rows, self._masks.shape[1])
        allowed = self._actions.from_scores(scores, self._masks[rows])
        return allowed.reshape(len(rows), -1)[:, self.elements.indices]


class ObservationBias(ObservationDisturbance):
    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter()}

    def disturb(self, rows: Array, values: Array) -> Array:
        return np.asarray(values + self.column("by", rows))


class ActionScale(ActionDisturbance):
    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter(neutral=1)}

    def disturb(self, rows: Array, values: Array) -> Array:
        return np.asarray(values * self.column("by", rows))
