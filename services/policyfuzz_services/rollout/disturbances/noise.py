"""Errors in the values of observations and actions: noise, bias, drift and scale."""

from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.spaces import ACTION_MASK, ActionDecoder, TensorSpec
from policyfuzz_services.rollout.disturbances.base import SPREAD, Parameter
from policyfuzz_services.rollout.disturbances.elementwise import (
    ActionDisturbance,
    Elementwise,
    ObservationDisturbance,
)

_HEADING = "heading"


class _Noise(Elementwise):
    """Adds Gaussian noise to real elements, or replaces discrete ones with a random choice."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "deviation": Parameter(least=0),
        "chance": Parameter(least=0, most=1),
    }
    alternatives = ("deviation", "chance")

    def takes(self, spec: TensorSpec) -> bool:
        """Returns whether the tensor suits the noise: a Box needs `deviation`, others `chance`."""
        return (spec.kind == "box") == ("deviation" in self.given)

    def advice(self) -> str:
        """Returns the end of a refusal, which suggests the other of `chance` and `deviation`."""
        return f"; give {'chance' if 'deviation' in self.given else 'deviation'} instead"

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values with Gaussian noise, or with some replaced by random choices."""
        size = self.elements.size
        if "deviation" in self.given:
            noise = self.noise.normal(rows, size)
            return np.asarray(values + self._deviations[rows] * noise)
        is_random = self.noise.uniform(rows, size) < self.values["chance"][rows, None]
        return np.where(is_random, self.random_choices(rows), values)

    @cached_property
    def _deviations(self) -> Array:
        """The deviation in each episode, as (episodes, 1 or selected elements)."""
        return np.asarray(self.values["deviation"][:, None] * self.unit_scales)

    def random_choices(self, rows: Array) -> Array:
        """Draws a random allowed value for each selected element of the episodes `rows`."""
        low, high = self.elements.low, self.elements.high
        return np.asarray(low + np.floor(self.noise.uniform(rows, len(low)) * (high - low + 1)))


class _InUnits(ObservationDisturbance):
    """The base class of disturbances whose amounts may be stated in the sensors' physical units."""

    settings: ClassVar[Mapping[str, bool]] = {"units": False}

    def prepare(self) -> None:
        """Finds the factor from the stated units to those of each selected element."""
        super().prepare()
        units = self.text.get("units", "scaled")
        if units not in ("scaled", "physical"):
            raise SetupError(f"'units' should be scaled or physical, not {units!r:.60}.")
        if units == "physical":
            self.unit_scales = self.context.sensors.scales(self.elements.indices)

    def amounts(self, parameter: str) -> Array:
        """Returns a parameter in the elements' units, as (episodes, 1 or selected elements)."""
        if "spread" in self.given:
            return np.asarray(self.per_element(parameter) * self.unit_scales)
        return np.asarray(self.values[parameter][:, None] * self.unit_scales)


class ObservationNoise(_InUnits, _Noise):
    """Puts noise on what the policy sees."""


class ActionNoise(ActionDisturbance, _Noise):
    """Puts noise on the policy's actions. A random choice respects the action mask."""

    def prepare(self) -> None:
        """Sets up the storage for action masks, if the environment has them."""
        super().prepare()
        spaces, self._masks = self.context.spaces, None
        self._actions = ActionDecoder(spaces.action)
        if spaces.action_mask and self._actions.is_choice:
            self._masks = np.ones((len(self.starts), sum(spaces.action.choices)), bool)

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Keeps the action masks, so that a random choice is an allowed one."""
        if self._masks is not None:
            self._masks[rows] = observations[ACTION_MASK]
        return observations

    def random_choices(self, rows: Array) -> Array:
        """Draws a random action for each episode, among those that its mask allows."""
        if self._masks is None:
            return super().random_choices(rows)
        scores = self.noise.uniform(rows, self._masks.shape[1])
        allowed = self._actions.from_scores(scores, self._masks[rows])
        return allowed.reshape(len(rows), -1)[:, self.elements.indices]


class ObservationBias(_InUnits):
    """Adds a constant to what the policy sees."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter(), **SPREAD}

    def prepare(self) -> None:
        """Works out each episode's bias."""
        super().prepare()
        self._biases = self.amounts("by").astype(self.elements.dtype)

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values plus their bias."""
        return np.asarray(values + self._biases[rows])


class ObservationDrift(_InUnits):
    """Adds an error that grows from 0: at a steady `rate`, and as a random walk."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "rate": Parameter(),
        "deviation": Parameter(least=0),
        **SPREAD,
    }

    def prepare(self) -> None:
        """Converts the amounts to those of one step, and starts each error at 0."""
        seconds = self.context.clock.step_seconds
        self._is_heading = _HEADING in self.only and _HEADING not in self.context.observation_groups
        if not self._is_heading:
            super().prepare()
            rates, size = self.amounts("rate"), self.elements.size
        elif len(self.only) == 1:
            rates, size = self.spread_out("rate", 1), 1
        else:
            raise SetupError(f"Give `{_HEADING}` a disturbance of its own.")
        self._ramps = rates * seconds
        self._deviations = self.values["deviation"][:, None] * self.unit_scales * seconds**0.5
        self._errors = np.zeros((len(self.starts), size))

    def try_out(self, row: int, physics: Physics) -> None:
        """Checks once that the policy sees its heading, if that is what drifts."""
        if self._is_heading and not row:
            self.context.sensors.check_heading()

    def act(self, rows: Array, actions: Array) -> Array:
        """Advances the errors to those of the coming observation; actions pass unchanged."""
        before = self._errors[rows]
        errors = before + self._ramps[rows]
        if "deviation" in self.given:
            errors += self._deviations[rows] * self.noise.normal(rows, errors.shape[1])
        if not self.is_constant:
            errors *= (self.active(rows) & self.active(rows, 1))[:, None]
        self._errors[rows] = errors
        if self._is_heading:
            for _, physics in self.context.physics.split(rows):
                self.context.sensors.turn_heading(physics, (errors - before)[:, 0])
        return actions

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns the observations with the errors. A wrong heading is in them already."""
        return observations if self._is_heading else super().observe(rows, observations)

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values plus their errors."""
        return np.asarray(values + self._errors[rows])


class ActionScale(ActionDisturbance):
    """Multiplies the policy's actions by a constant."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter(neutral=1), **SPREAD}

    def prepare(self) -> None:
        """Draws each element's factor."""
        super().prepare()
        self._factors = self.per_element("by")

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values times their factors."""
        return np.asarray(values * self._factors[rows])
