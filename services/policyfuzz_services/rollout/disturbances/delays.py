"""Delay and dropout: disturbances that give an earlier observation or action."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import size_limit_error
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import Parameter
from policyfuzz_services.rollout.disturbances.elementwise import (
    ActionDisturbance,
    Elementwise,
    ObservationDisturbance,
)


class _Earlier(Elementwise):
    """Keeps the last `length` values of each episode, by their step modulo that length."""

    length = 1

    def prepare(self) -> None:
        shape = (len(self.starts), self.length, self.elements.size)
        if (size := shape[1] * shape[2] * self.elements.dtype.itemsize) > limits.DELAY_BYTES:
            remedy = "shorten it, or limit it with `only`"
            raise size_limit_error(
                "For one episode it would hold", size, limits.DELAY_BYTES, remedy
            )
        self.kept = np.zeros(shape, self.elements.dtype)
        self._starts_at_zero = self.noun == "action" and self.context.spaces.action.kind == "box"

    def takes(self, spec: TensorSpec) -> bool:
        return not (self.noun == "action" and self.context.spaces.action_mask)

    def advice(self) -> str:
        return " with a mask, which may forbid an earlier action"

    def steps_of(self, rows: Array, values: Array) -> Array:
        """Returns the steps, after filling in what comes before the first."""
        steps: Array = self.context.steps[rows]
        if not (self._starts_at_zero or steps.all()):
            self.kept[rows[steps == 0]] = values[steps == 0, None]
        return steps


class _Delay(_Earlier):
    parameters: ClassVar[Mapping[str, Parameter]] = {
        "by": Parameter(least=0, most=limits.DELAY_STEPS, is_time=True, is_delay=True)
    }

    def prepare(self) -> None:
        self.whole, self.rest = np.divmod(self.values["by"], self.context.substeps_per_step)
        self.length = int(self.whole.max(initial=0)) + 1
        self.is_split = bool(self.rest.any())
        super().prepare()

    def disturb(self, rows: Array, values: Array) -> Array:
        steps = self.steps_of(rows, values)
        self.kept[rows, steps % self.length] = values
        return np.asarray(self.kept[rows, (steps - self.whole[rows]) % self.length])


class _Dropout(_Earlier):
    parameters: ClassVar[Mapping[str, Parameter]] = {"chance": Parameter(least=0, most=1)}

    def disturb(self, rows: Array, values: Array) -> Array:
        self.steps_of(rows, values)
        is_lost = self.noise.uniform(rows, 1)[:, 0] < self.values["chance"][rows]
        arrived = ~(is_lost & self.active(rows))
        self.kept[rows[arrived], 0] = values[arrived]
        return np.asarray(self.kept[rows, 0])


class ObservationDelay(ObservationDisturbance, _Delay):
    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        if (substeps := self.context.substeps) and self.is_split:
            now, earlier = (
                self.elements.take(substeps.earlier_observations(rows, rest))
                for rest in (0 * rows, self.rest[rows])
            )
            self._shift = now, earlier
        return super().observe(rows, observations)

    def disturb(self, rows: Array, values: Array) -> Array:
        if self.is_split:
            # It keeps what the disturbances before it have added.
            now, earlier = self._shift
            values = np.where(self.rest[rows, None] > 0, earlier + (values - now), values)
        return super().disturb(rows, values)


class ActionDelay(ActionDisturbance, _Delay):
    def act(self, rows: Array, actions: Array) -> Array:
        if (substeps := self.context.substeps) and self.is_split:
            substeps.delay_actions(rows, self.elements.indices, self.rest[rows] * self.active(rows))
        return super().act(rows, actions) if self.length > 1 else actions


class ObservationDropout(ObservationDisturbance, _Dropout):
    pass


class ActionDropout(ActionDisturbance, _Dropout):
    pass
