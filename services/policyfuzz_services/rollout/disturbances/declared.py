"""One disturbance of a spec: checked against its kind, with its coordinates."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, suggest
from policyfuzz_services.domain.physics import Only, Physics
from policyfuzz_services.domain.spaces import Coordinate
from policyfuzz_services.domain.spec import DisturbanceSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.disturbances.amounts import Amount
from policyfuzz_services.rollout.disturbances.base import Context, Disturbance
from policyfuzz_services.rollout.disturbances.registry import find_kind


class Declared:
    def __init__(self, name: str, spec: DisturbanceSpec, clock: Clock) -> None:
        self.name, self._kind_name = name, spec.kind
        with self.named_in_errors():
            self.kind = kind = find_kind(spec.kind)
            self._parameters = {**kind.parameters, **kind.window}
            written = spec.parameters
            self._check_keys(written)
            self._text = {key: _text(key, written[key]) for key in kind.settings if key in written}
            self._only = _only(written["only"]) if "only" in written else ()
            self._amounts = {
                key: Amount(key, parameter, written[key], clock)
                for key, parameter in self._parameters.items()
                if key in written
            }
        self._varying = [key for key, amount in self._amounts.items() if amount.varies]
        self.size = len(self._varying)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except PolicyfuzzError as error:
            subject = f"The disturbance {self.name!r} of the kind {self._kind_name!r:.60}"
            raise type(error)(f"{subject} is refused. {error}") from error

    def coordinates(self, physics: Physics) -> list[Coordinate]:
        coordinates = []
        for key in self._varying:
            neutral = self._parameters[key].neutral
            if neutral is None:
                neutral = self.kind.neutral(key, physics, {**self._text, "only": self._only})
            coordinates.append(self._amounts[key].coordinate(f"{self.name}.{key}", neutral))
        return coordinates

    def start(self, context: Context, inputs: Array, is_disabled: bool = False) -> Disturbance:
        """`inputs` has a column for each of its coordinates."""
        values = self.values(inputs)
        if is_disabled:
            values["at"] = np.full(len(inputs), context.horizon + 1)
        return self.kind(self.name, context, values, list(self._amounts), self._text, self._only)

    def values(self, inputs: Array) -> Arrays:
        stored, zeros = dict(zip(self._varying, inputs.T, strict=True)), np.zeros(len(inputs))
        defaults = {
            key: np.full(len(inputs), each.neutral, np.int64 if each.is_time else np.float64)
            for key, each in self._parameters.items()
            if each.neutral is not None
        }
        return defaults | {k: a.column(stored.get(k, zeros)) for k, a in self._amounts.items()}

    def extremes(self) -> Array:
        """Returns inputs in which each coordinate takes each of its choices, or both its bounds."""
        ends = [self._amounts[key].ends() for key in self._varying]
        count = max(map(len, ends), default=1)
        return np.array([np.resize(each, count) for each in ends]).reshape(self.size, count).T

    def _check_keys(self, written: dict[str, Any]) -> None:
        kind = self.kind
        window = kind.window if kind.takes_window else ()
        known = [*kind.parameters, *window, *kind.settings, *["only"] * kind.takes_only]
        for key in (key for key in written if key not in known):
            raise SetupError(f"It takes no {key!r:.60}; {suggest(key, known)}")
        for key in (key for key, is_required in kind.settings.items() if is_required):
            if key not in written:
                raise SetupError(f"{key!r} is missing.")
        if len(both := [key for key in kind.alternatives if key in written]) > 1:
            raise SetupError(f"Give only one of {' and '.join(both)}.")
        amounts = [key for key, each in kind.parameters.items() if not each.is_circumstance]
        if amounts and not any(key in written for key in amounts):
            raise SetupError(f"It would do nothing; give {' or '.join(amounts)}.")


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SetupError(f"{key!r} should be text, and cannot vary; {value!r:.60} is not.")
    return value


def _only(written: Any) -> Only:
    only = written if isinstance(written, list) else [written]
    if not only or not all(type(each) in (int, str) for each in only):
        raise SetupError(f"'only' should list indices or names, not {written!r:.60}.")
    return only
