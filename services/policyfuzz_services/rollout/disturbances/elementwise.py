"""The base classes of disturbances that change elements of observations or of actions."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.physics import select_indices
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import Disturbance


class Elements:
    """Some elements of named tensors, as the columns of one matrix of real numbers."""

    def __init__(self, specs: Sequence[TensorSpec], indices: Array) -> None:
        self._parts = []
        first = 0
        for spec in specs:
            own = indices[(indices >= first) & (indices < first + spec.size)] - first
            if len(own):
                self._parts.append((spec, slice(None) if len(own) == spec.size else own))
            first += spec.size
        bounds = [np.stack(spec.bounds()).reshape(2, -1)[:, own] for spec, own in self._parts]
        self._edges = np.cumsum([0, *(each.shape[1] for each in bounds)]).tolist()
        self.dtype = np.result_type(np.float32, *(spec.dtype for spec, _ in self._parts))
        with np.errstate(over="ignore"):
            self.low, self.high = np.hstack(bounds).astype(self.dtype)
        self.indices, self.size = indices, len(indices)
        first_spec = self._parts[0][0]
        is_whole = first_spec.shape == (self.size,) and first_spec.dtype == self.dtype
        self._only = first_spec.name if is_whole and len(self._parts) == 1 else None

    def take(self, tensors: Arrays) -> Array:
        if self._only:
            return tensors[self._only]
        parts = [tensors[spec.name].reshape(-1, spec.size)[:, own] for spec, own in self._parts]
        return np.concatenate(parts, axis=1, dtype=self.dtype)

    def put(self, tensors: Arrays, values: Array) -> Arrays:
        if self._only:
            return tensors | {self._only: values.astype(tensors[self._only].dtype, copy=False)}
        changed = dict(tensors)
        for (spec, own), first, end in zip(self._parts, self._edges, self._edges[1:], strict=False):
            batch, part = tensors[spec.name], values[:, first:end]
            if batch.dtype.kind != "f":
                part = np.clip(np.rint(part), self.low[first:end], self.high[first:end])
            flat = batch.reshape(-1, spec.size).copy()
            flat[:, own] = part
            changed[spec.name] = flat.reshape(batch.shape)
        return changed


class Elementwise(Disturbance):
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
        """Whether the disturbance has a meaning for this tensor."""
        return spec.kind == "box"

    def column(self, parameter: str, rows: Array) -> Array:
        return self.values[parameter][rows, None].astype(self.elements.dtype)

    def _select(self, specs: Sequence[TensorSpec], groups: Mapping[str, Sequence[int]]) -> None:
        suits = np.repeat([self.takes(spec) for spec in specs], [spec.size for spec in specs])
        indices = np.array(select_indices(self.only, len(suits), groups, f"{self.noun} element"))
        if not (suits[indices].all() if self.only else suits.any()):
            spaces = ", ".join(str(spec) for spec in specs if not self.takes(spec))
            raise SetupError(f"It has no meaning for {self.noun}s of {spaces}{self.advice()}.")
        self.elements = Elements(specs, indices[suits[indices]])

    def advice(self) -> str:
        return ""

    def _changed(self, rows: Array, tensors: Arrays) -> Arrays:
        values = self.elements.take(tensors)
        changed = self._limited(self.disturb(rows, values))
        if not self.is_constant:
            changed = np.where(self.active(rows)[:, None], changed, values)
        return self.elements.put(tensors, changed)

    def _limited(self, values: Array) -> Array:
        return values


class ObservationDisturbance(Elementwise):
    """Changes what the policy sees. A subclass implements `disturb`."""

    noun = "observation"

    def prepare(self) -> None:
        self._select(self.context.spaces.observations, self.context.observation_groups)
        super().prepare()

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        return self._changed(rows, observations)


class ActionDisturbance(Elementwise):
    """Changes what the simulator gets, within its bounds. A subclass implements `disturb`."""

    noun = "action"

    def prepare(self) -> None:
        self._select([self.context.spaces.action], self.context.action_groups)
        super().prepare()

    def act(self, rows: Array, actions: Array) -> Array:
        name = self.context.spaces.action.name
        return self._changed(rows, {name: actions})[name]

    def _limited(self, values: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(values, self.elements.low), self.elements.high))
