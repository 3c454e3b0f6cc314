"""The base classes of disturbances that change elements of observations or actions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import select_indices
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import Disturbance


def as_slice(indices: Array) -> slice | Array:
    """Returns indices that count up by 1 as a slice, which is faster, and others as they are."""
    is_run = (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_run else indices


class Elements:
    """Some elements of named tensors, as the columns of one matrix of real numbers."""

    def __init__(self, specs: Sequence[TensorSpec], indices: Array) -> None:
        """Takes the sorted `indices` of the elements, within all the tensors end to end."""
        # Each part is a tensor, its selected columns, and their place in the matrix.
        self._parts, bounds, first = [], [], 0
        for spec in specs:
            start, end = np.searchsorted(indices, [first, first + spec.size]).tolist()
            if start < end:
                columns = as_slice(indices[start:end] - first)
                self._parts.append((spec, columns, slice(start, end)))
                bounds.append(np.stack(spec.bounds()).reshape(2, -1)[:, columns])
            first += spec.size
        self.dtype = np.result_type(np.float32, *(spec.dtype for spec, _, _ in self._parts))
        with np.errstate(over="ignore"):
            self.low, self.high = np.hstack(bounds).astype(self.dtype)
        self.indices, self.size = indices, len(indices)
        first_spec = self._parts[0][0]
        is_flat = len(self._parts) == len(first_spec.shape) == 1 and first_spec.dtype == self.dtype
        self._flat_tensor = first_spec.name if is_flat else None
        self._is_whole = self.size == first_spec.size

    def take(self, tensors: Arrays) -> Array:
        """Returns the selected elements of the tensors, as (rows, elements)."""
        if name := self._flat_tensor:
            if self._is_whole:
                return tensors[name]
            return tensors[name][:, self._parts[0][1]].astype(self.dtype, copy=False)
        parts = [tensors[s.name].reshape(-1, s.size)[:, columns] for s, columns, _ in self._parts]
        return np.concatenate(parts, axis=1, dtype=self.dtype)

    def put(self, tensors: Arrays, values: Array) -> Arrays:
        """Returns a copy of the tensors with the selected elements replaced by `values`."""
        if name := self._flat_tensor:
            if self._is_whole:
                return tensors | {name: values.astype(tensors[name].dtype, copy=False)}
            flat = tensors[name].copy()
            flat[:, self._parts[0][1]] = values
            return tensors | {name: flat}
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
    unit_scales: Array = np.ones(1)
    """The factor from the units of the parameters to those of each selected element, or of all."""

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
