"""A value that varies from case to case, as a spec declares it."""

import json
import math
from typing import Any

from pydantic import Field, JsonValue, field_validator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import Model, Positive, Real, omitted_unless_set
from policyfuzz_services.domain.spaces import Coordinate

_DEVIATIONS = 8


class Varying(Model):
    """environment.proto specifies each field, under InputSpec."""

    range: list[Real] = Field(default_factory=list)
    choices: list[JsonValue] = Field(default_factory=list)
    integer: bool = False
    step: Positive | None = None
    log: bool = omitted_unless_set(False)
    normal: list[Real] = omitted_unless_set([])
    weights: list[Real] = omitted_unless_set([])
    nominal: JsonValue = omitted_unless_set(None)

    @field_validator("range")
    @classmethod
    def _ordered(cls, bounds: list[float]) -> list[float]:
        if bounds and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ValueError(f"should be [low, high] with the lower bound first, not {bounds}")
        return bounds

    @field_validator("normal")
    @classmethod
    def _has_spread(cls, normal: list[float]) -> list[float]:
        if normal and (len(normal) != 2 or normal[1] <= 0):
            raise ValueError(f"should be [mean, deviation] with a deviation above 0, not {normal}")
        return normal

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.range or self.normal) == bool(self.choices):
            raise ValueError("should have either a range or choices, or else normal")
        if self.integer and not all(bound.is_integer() for bound in self.range):
            raise ValueError(f"is integer, so its range should be whole numbers, not {self.range}")
        if self.log and (self.normal or not self.range or self.range[0] <= 0):
            raise ValueError("has log, so it should have a range above 0, and no normal")
        if self.weights and len(self.weights) != len(self.choices):
            raise ValueError("should have one weight for each of its choices")
        if self.weights and (min(self.weights) < 0 or not 0 < sum(self.weights) < math.inf):
            raise ValueError("should have weights of 0 or more, and not all 0")
        if self.normal and self.range:
            (mean, deviation), (low, high) = self.normal, self.range
            if max(low - mean, mean - high) > _DEVIATIONS * deviation:
                raise ValueError(f"has a range over {_DEVIATIONS} deviations from its mean")
        self._nominal_input()
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """Those of a number, which has no choices."""
        if self.range:
            return self.range[0], self.range[1]
        mean, deviation = self.normal
        low, high = mean - _DEVIATIONS * deviation, mean + _DEVIATIONS * deviation
        return (math.floor(low), math.ceil(high)) if self.integer else (low, high)

    def coordinate(self, name: str) -> Coordinate:
        if self.choices:
            labels = [c if isinstance(c, str) else json.dumps(c) for c in self.choices]
            last = len(labels) - 1
            plain = Coordinate(
                name=name, kind="categorical", low=0, high=last, labels=labels, frozen=not last
            )
        else:
            make = Coordinate.integer if self.integer else Coordinate.real
            plain = make(name, *self.bounds, self.step or self._normal_step())
        return plain.replace(
            log=self.log, normal=self.normal, weights=self.weights, nominal=self._nominal_input()
        )

    def value(self, stored: float) -> Any:
        """Returns what an element of an input stands for."""
        if self.choices:
            return self.choices[int(stored)]
        return int(stored) if self.integer else stored

    def _normal_step(self) -> float | None:
        """A quarter of sixteen deviations would take most mutants where no random case goes."""
        if not self.normal:
            return None
        low, high = self.bounds
        return max(min(self.normal[1], (high - low) / 4), float(self.integer)) or None

    def _nominal_input(self) -> float | None:
        if self.nominal is None:
            return None
        if self.choices:
            if self.nominal not in self.choices:
                raise ValueError(f"has the nominal {self.nominal!r:.60}, which is no choice of its")
            return float(self.choices.index(self.nominal))
        try:
            nominal = float(str(self.nominal))
        except ValueError:
            raise ValueError(f"should have a number as nominal, not {self.nominal!r:.60}") from None
        low, high = self.bounds
        if not low <= nominal <= high or (self.integer and not nominal.is_integer()):
            raise ValueError(f"has the nominal {nominal:g}, which it never takes; widen its range")
        return nominal
