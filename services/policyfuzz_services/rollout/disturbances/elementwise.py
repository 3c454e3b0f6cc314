"""Disturbances of observations and actions: noise, bias, scale, delay and dropout."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, size_limit_error
from policyfuzz_services.domain.physics import select_indices
from policyfuzz_services.domain.spaces import ACTION_MASK, ActionDecoder, TensorSpec
from policyfuzz_services.rollout.disturbances.base import SPREAD, Disturbance, Parameter


class Elements:
    """Some elements of named tensors, as the columns of one matrix of real numbers."""

    def __init__(self, specs: Sequence[TensorSpec], indices: Array) -> None:
        """Takes the sorted `indices` of the elements, within all the tensors end to end."""
        # Each part is a tensor, its selected columns, and their place in the matrix.
        self._parts, bounds, first = [], [], 0
        for spec in specs:
            start, end = np.searchsorted(indices, [first, first + spec.size]).tolist()
            if start < end:
                columns = slice(None) if end - start == spec.size else indices[start:end] - first
                self._parts.append((spec, columns, slice(start, end)))
                bounds.append(np.stack(spec.bounds()).reshape(2, -1)[:, columns])
            first += spec.size
        self.dtype = np.result_type(np.float32, *(spec.dtype for spec, _, _ in self._parts))
        with np.errstate(over="ignore"):
            self.low, self.high = np.hstack(bounds).astype(self.dtype)
        self.indices, self.size = indices, len(indices)
        first_spec = self._parts[0][0]
        is_whole = first_spec.shape == (self.size,) and first_spec.dtype == self.dtype
        self._whole_tensor = first_spec.name if is_whole and len(self._parts) == 1 else None

    def take(self, tensors: Arrays) -> Array:
        """Returns the selected elements of the tensors, as (rows, elements)."""
        if self._whole_tensor:
            return tensors[self._whole_tensor]
        parts = [tensors[s.name].reshape(-1, s.size)[:, columns] for s, columns, _ in self._parts]
        return np.concatenate(parts, axis=1, dtype=self.dtype)

    def put(self, tensors: Arrays, values: Array) -> Arrays:
        """Returns a copy of the tensors with the selected elements replaced by `values`."""
        if name := self._whole_tensor:
            return tensors | {name: values.astype(tensors[name].dtype, copy=False)}
        changed = dict(tensors)
        for spec, columns, place in self._parts:
            batch, part = tensors[spec.name], values[:, place]
            if batch.dtype.kind != "f":
                part = np.clip(np.rint(part), self.low[place], self.high[place])
            flat = batch.reshape(-1, spec.size).copy()
            flat[:, columns] = part
            changed[spec.name] = flat.reshape(batch.shape)
        return changed


class Elementwise(Disturbance):
    """The base class of disturbances that change selected elements of observations or actions."""

    takes_only = True
    noun: ClassVar[str]
    elements: Elements

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the changed elements, of shape (rows, elements).

        It is called on every step, and the result is used where the disturbance is active. It
        must not write into `values`.
        """
        raise NotImplementedError

    def takes(self, spec: TensorSpec) -> bool:
        """Returns whether the disturbance has a meaning for this tensor."""
        return spec.kind == "box"

    def column(self, parameter: str, rows: Array) -> Array:
        """Returns a parameter's values in the episodes `rows`, as (rows, 1)."""
        return self.values[parameter][rows, None].astype(self.elements.dtype)

    def per_element(self, parameter: str) -> Array:
        """Returns a parameter's values with their `spread`, as (episodes, selected elements)."""
        indices = self.elements.indices
        return self.spread_out(parameter, indices[-1] + 1)[:, indices].astype(self.elements.dtype)

    def _select_elements(
        self, specs: Sequence[TensorSpec], groups: Mapping[str, Sequence[int]]
    ) -> None:
        """Chooses the elements to disturb from `only`, and refuses those that make no sense."""
        suits = np.repeat([self.takes(spec) for spec in specs], [spec.size for spec in specs])
        indices = np.array(select_indices(self.only, len(suits), groups, f"{self.noun} element"))
        if not (suits[indices].all() if self.only else suits.any()):
            spaces = ", ".join(str(spec) for spec in specs if not self.takes(spec))
            raise SetupError(f"It has no meaning for {self.noun}s of {spaces}{self.advice()}.")
        self.elements = Elements(specs, indices[suits[indices]])

    def advice(self) -> str:
        """Returns the end of the message that refuses a tensor which `takes` has rejected."""
        return ""

    def _disturb_tensors(self, rows: Array, tensors: Arrays) -> Arrays:
        """Returns the tensors, disturbed in the episodes where the disturbance is active."""
        values = self.elements.take(tensors)
        changed = self._clip_to_bounds(self.disturb(rows, values))
        if not self.is_constant:
            changed = np.where(self.active(rows)[:, None], changed, values)
        return self.elements.put(tensors, changed)

    def _clip_to_bounds(self, values: Array) -> Array:
        """Returns the disturbed values within their bounds. Observations are left unbounded."""
        return values


class ObservationDisturbance(Elementwise):
    """Changes what the policy sees. A subclass implements `disturb`."""

    noun = "observation"

    def prepare(self) -> None:
        """Selects the elements of the observation to disturb."""
        self._select_elements(self.context.spaces.observations, self.context.observation_groups)
        super().prepare()

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Returns the observations, disturbed in the episodes where the disturbance is active."""
        return self._disturb_tensors(rows, observations)


class ActionDisturbance(Elementwise):
    """Changes what the simulator gets, within its bounds. A subclass implements `disturb`."""

    noun = "action"

    def prepare(self) -> None:
        """Selects the elements of the action to disturb."""
        self._select_elements([self.context.spaces.action], self.context.action_groups)
        super().prepare()

    def act(self, rows: Array, actions: Array) -> Array:
        """Returns the actions, disturbed in the episodes where the disturbance is active."""
        name = self.context.spaces.action.name
        return self._disturb_tensors(rows, {name: actions})[name]

    def _clip_to_bounds(self, values: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(values, self.elements.low), self.elements.high))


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
            return np.asarray(values + self.values["deviation"][rows, None] * noise)
        is_random = self.noise.uniform(rows, size) < self.values["chance"][rows, None]
        return np.where(is_random, self.random_choices(rows), values)

    def random_choices(self, rows: Array) -> Array:
        """Draws a random allowed value for each selected element of the episodes `rows`."""
        low, high = self.elements.low, self.elements.high
        return np.asarray(low + np.floor(self.noise.uniform(rows, len(low)) * (high - low + 1)))


class ObservationNoise(ObservationDisturbance, _Noise):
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


class ObservationBias(ObservationDisturbance):
    """Adds a constant to what the policy sees."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"by": Parameter()}

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values plus `by`."""
        return np.asarray(values + self.column("by", rows))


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


class _WithHistory(Elementwise):
    """The base class of disturbances that give an earlier observation or action.

    The history holds each episode's last `length` values, by their step modulo that length.
    """

    length = 1

    def prepare(self) -> None:
        """Allocates each episode's history, and refuses one that would be too large."""
        shape = (len(self.starts), self.length, self.elements.size)
        if (size := shape[1] * shape[2] * self.elements.dtype.itemsize) > limits.DELAY_BYTES:
            subject, remedy = "For one episode it would hold", "shorten it, or limit it with `only`"
            raise size_limit_error(subject, size, limits.DELAY_BYTES, remedy)
        self.history = np.zeros(shape, self.elements.dtype)
        self._starts_at_zero = self.noun == "action" and self.context.spaces.action.kind == "box"

    def takes(self, spec: TensorSpec) -> bool:
        """Returns true for any tensor but an action that has a mask."""
        return not (self.noun == "action" and self.context.spaces.action_mask)

    def advice(self) -> str:
        """Returns the end of a refusal, which says why a masked action cannot be repeated."""
        return " with a mask, which may forbid an earlier action"

    def start_history(self, rows: Array, values: Array) -> Array:
        """Fills the history of episodes at their first step, and returns their step numbers."""
        steps: Array = self.context.steps[rows]
        if not (self._starts_at_zero or steps.all()):
            self.history[rows[steps == 0]] = values[steps == 0, None]
        return steps


class _Delay(_WithHistory):
    """Gives the values from a fixed time ago, in whole steps and physics substeps."""

    parameters: ClassVar[Mapping[str, Parameter]] = {
        "by": Parameter(least=0, most=limits.DELAY_STEPS, is_time=True, is_delay=True)
    }

    def prepare(self) -> None:
        """Splits each episode's delay into whole steps and substeps, and sizes the history."""
        per_step = self.context.substeps_per_step
        self.delay_steps, self.delay_substeps = np.divmod(self.values["by"], per_step)
        self.length = int(self.delay_steps.max(initial=0)) + 1
        self.has_substep_delay = bool(self.delay_substeps.any())
        super().prepare()

    def disturb(self, rows: Array, values: Array) -> Array:
        """Adds the values to the history, and returns those from the delay's whole steps ago."""
        steps = self.start_history(rows, values)
        self.history[rows, steps % self.length] = values
        return np.asarray(self.history[rows, (steps - self.delay_steps[rows]) % self.length])


class _Dropout(_WithHistory):
    """Loses each step's values by chance, and then gives the last that arrived."""

    parameters: ClassVar[Mapping[str, Parameter]] = {"chance": Parameter(least=0, most=1)}

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the latest values that arrived, after losing this step's by chance."""
        self.start_history(rows, values)
        is_lost = self.noise.uniform(rows, 1)[:, 0] < self.values["chance"][rows]
        arrived = ~(is_lost & self.active(rows))
        self.history[rows[arrived], 0] = values[arrived]
        return np.asarray(self.history[rows, 0])


class ObservationDelay(ObservationDisturbance, _Delay):
    """Shows the policy an earlier observation."""

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        """Fetches the observations from within the last step, if needed, and applies the delay."""
        if (substeps := self.context.substeps) and self.has_substep_delay:
            current = substeps.earlier_observations(rows, np.zeros_like(rows))
            earlier = substeps.earlier_observations(rows, self.delay_substeps[rows])
            self._substep_values = self.elements.take(current), self.elements.take(earlier)
        return super().observe(rows, observations)

    def disturb(self, rows: Array, values: Array) -> Array:
        """Returns the values delayed by any substeps first, and then by the whole steps."""
        if self.has_substep_delay:
            # The difference keeps what the disturbances before this one have added.
            current, earlier = self._substep_values
            is_delayed = self.delay_substeps[rows, None] > 0
            values = np.where(is_delayed, earlier + (values - current), values)
        return super().disturb(rows, values)


class ActionDelay(ActionDisturbance, _Delay):
    """Gives the simulator an earlier action."""

    def act(self, rows: Array, actions: Array) -> Array:
        """Delays the actions by whole steps, and has the simulator add the remaining substeps."""
        substeps, is_whole = self.context.substeps, self._is_left_to_simulator
        if substeps and (is_whole or self.has_substep_delay):
            delays = self.values["by"] if is_whole else self.delay_substeps
            substeps.delay_actions(rows, self.elements.indices, delays[rows] * self.active(rows))
        return super().act(rows, actions) if self.length > 1 and not is_whole else actions

    @cached_property
    def _is_left_to_simulator(self) -> bool:
        """Whether the simulator holds back the whole steps too."""
        substeps = self.context.substeps
        return bool(substeps and self.length > 1 and substeps.take_whole_delay(self.length - 1))


class ObservationDropout(ObservationDisturbance, _Dropout):
    """Shows the policy the previous observation again when one is lost."""


class ActionDropout(ActionDisturbance, _Dropout):
    """Gives the simulator the previous action again when one is lost."""
