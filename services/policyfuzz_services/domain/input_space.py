"""A value that varies from case to case, as a spec declares it.

The distributions of coordinates, each as a map from uniform numbers to its values.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from pydantic import Field, JsonValue, field_validator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model, Positive, Real, omitted_unless_set
from policyfuzz_services.domain.times import parse_duration


def by_weight(shares: Array, weights: Sequence[float]) -> Array:
    """Returns indices. One with no weight is never drawn."""
    edges = np.cumsum(weights)
    last = np.flatnonzero(weights)[-1]
    return np.asarray(np.minimum(np.searchsorted(edges, shares * edges[-1], "right"), last))


def log_uniform(shares: Array, low: float, high: float) -> Array:
    return np.asarray(np.exp(np.log(low) + shares * (np.log(high) - np.log(low))))


def cut_normal(shares: Array, mean: float, deviation: float, low: float, high: float) -> Array:
    # Late, since SciPy would double the time that a worker takes to start.
    from scipy.special import ndtr, ndtri

    signed = _toward_lower_tail(mean, deviation, low, high)
    first, last = ndtr((np.array([low, high]) - mean) / signed)
    return np.asarray(mean + signed * ndtri(first + shares * (last - first)))


def cut_normal_shares(
    values: Array, mean: float, deviation: float, low: float, high: float
) -> Array:
    """The inverse of `cut_normal`."""
    from scipy.special import ndtr

    signed = _toward_lower_tail(mean, deviation, low, high)
    first, last = ndtr((np.array([low, high]) - mean) / signed)
    return np.asarray((ndtr((values - mean) / signed) - first) / (last - first))


def _toward_lower_tail(mean: float, deviation: float, low: float, high: float) -> float:
    """Mirrors the range into the tail where small probabilities keep their digits."""
    return -deviation if low + high > 2 * mean else deviation


_QUANTILES = 4_096


class Coordinate(Model):
    name: str
    kind: Literal["real", "integer", "categorical", "seed"]
    low: float | None = None
    high: float | None = None
    step: float = 0.0
    uniform_step: bool = False
    frozen: bool = False
    labels: list[str] = Field(default_factory=list)
    log: bool = omitted_unless_set(False)
    normal: list[float] = omitted_unless_set([])
    weights: list[float] = omitted_unless_set([])
    nominal: float | None = omitted_unless_set(None)
    role: Literal["input", "disturbance", "circumstance"] = omitted_unless_set("input")
    unit: str = omitted_unless_set("")

    @classmethod
    def real(cls, name: str, low: float, high: float, step: float | None = None) -> "Coordinate":
        """By default it mutates by a quarter of its range, as in the study's MountainCar."""
        step = step or (high - low) / 4
        return cls(name=name, kind="real", low=low, high=high, step=step, frozen=low == high)

    @classmethod
    def integer(cls, name: str, low: float, high: float, step: float | None = None) -> "Coordinate":
        """By default it mutates by a quarter of its range, and at least by 1."""
        step = 0.0 if low == high else step or max((high - low) / 4, 1.0)
        return cls(name=name, kind="integer", low=low, high=high, step=step, frozen=low == high)

    def show(self, value: float, digits: int = 6) -> str:
        if self.labels:
            return self.labels[int(value - (self.low or 0))]
        return f"{value:.{digits}g}{self.unit}" if self.kind == "real" else str(int(value))

    @property
    def varies(self) -> bool:
        """Whether cases differ in it; a seed does not count."""
        return self.kind != "seed" and (self.low is None or self.low != self.high)

    @property
    def is_uniform(self) -> bool:
        return not (self.log or self.normal or self.weights)

    def quantiles(self, shares: Array) -> Array:
        """Maps numbers from 0 to 1 to values, so that uniform ones follow the distribution."""
        assert self.low is not None and self.high is not None
        low, high, is_whole = self.low, self.high, self.kind != "real"
        if self.weights:
            return low + by_weight(shares, self.weights)
        if self.normal:
            mean, deviation = self.normal
            half = is_whole / 2
            values = cut_normal(shares, mean, deviation, low - half, high + half)
            values += half
        elif self.log:
            values = log_uniform(shares, low, high + is_whole)
        else:
            values = low + shares * (high - low + is_whole)
        return np.asarray(np.clip(np.floor(values) if is_whole else values, low, high))

    def shares_below(self, values: Array) -> Array:
        """The inverse of `quantiles`: the share of random values that lie below each of these."""
        assert self.low is not None and self.high is not None
        low, high = self.low, self.high + (self.kind != "real")
        if self.weights:
            edges = np.cumsum([0, *self.weights])
            return np.asarray(edges[(values - low).astype(int)] / edges[-1])
        if self.normal:
            mean, deviation = self.normal[0] + (self.kind != "real") / 2, self.normal[1]
            return cut_normal_shares(values, mean, deviation, low, high)
        if self.log:
            return np.asarray(np.log(values / low) / np.log(high / low))
        return (values - low) / (high - low)

    def amounts(self, values: Array) -> Array | None:
        """Returns the numbers that values stand for; None if the choices are no numbers."""
        if not self.labels:
            return values
        with suppress(ValueError):
            numbers = [
                float(text) if (s := parse_duration(text)) is None else s for text in self.labels
            ]
            return np.asarray(np.array(numbers)[(values - (self.low or 0)).astype(int)])
        return None

    @property
    def usual(self) -> float | None:
        """Its nominal value; by default the mean, or the likeliest choice."""
        if self.nominal is not None or self.low is None or self.high is None:
            return self.nominal
        if self.weights:
            return self.low + float(np.argmax(self.weights))
        mean = (self.low + self.high) / 2
        if self.normal and math.isclose(mean, self.normal[0], abs_tol=1e-9 * self.normal[1]):
            mean = self.normal[0]
        elif not self.is_uniform:
            mean = float(self.quantiles((np.arange(_QUANTILES) + 0.5) / _QUANTILES).mean())
        return mean if self.kind == "real" else float(round(mean))

    @property
    def strongest(self) -> float:
        """The value that lies farthest from nominal."""
        assert self.usual is not None
        ends = self._ends()
        amounts = self.amounts(np.append(ends, self.usual))
        distances = ends != self.usual if amounts is None else np.abs(amounts[:-1] - amounts[-1])
        return float(ends[::-1][distances[::-1].argmax()])

    def _ends(self) -> Array:
        assert self.low is not None and self.high is not None
        return (
            np.arange(self.low, self.high + 1) if self.labels else np.array([self.low, self.high])
        )

    def severity(self, values: Array) -> Array:
        """Returns the share of the way from nominal to the end of the range on that side."""
        every = self._ends()
        amounts = self.amounts(np.concatenate([[self.usual], every, values]))
        if amounts is None:
            return np.asarray(values != self.usual, dtype=np.float64)
        ends, shifts = np.split(amounts[1:] - amounts[0], [len(every)])
        way = np.where(shifts > 0, ends.max(), ends.min())
        return np.asarray(np.divide(shifts, way, out=np.zeros(len(shifts)), where=shifts != 0))


SEED = Coordinate(name="seed", kind="seed", low=0, high=2**31 - 1)


class InputSpace(Model):
    coordinates: list[Coordinate] = Field(min_length=1)
    cyclic: bool = False

    @property
    def dim(self) -> int:
        return len(self.coordinates)

    @property
    def low(self) -> Array:
        return np.array([-np.inf if c.low is None else c.low for c in self.coordinates])

    @property
    def high(self) -> Array:
        return np.array([np.inf if c.high is None else c.high for c in self.coordinates])

    @property
    def discrete(self) -> Array:
        return np.array([c.kind != "real" for c in self.coordinates])

    @property
    def mutable(self) -> Array:
        return np.array([not c.frozen and c.kind != "seed" for c in self.coordinates])

    @property
    def scale(self) -> Array:
        """The unit of distance along each coordinate: its range, or else four mutation steps."""
        span = self.high - self.low
        steps = np.array([4 * c.step or 1.0 for c in self.coordinates])
        return np.where(np.isfinite(span) & (span > 0), span, steps)

    @property
    def size(self) -> float:
        """The number of different inputs; infinite with a real coordinate that can vary."""
        span = self.high - self.low
        return float(math.prod(np.where(self.discrete | (span == 0), span + 1, np.inf).tolist()))

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Draws each coordinate from its distribution; all must have bounds."""
        low, high, discrete = self.low, self.high, self.discrete
        shares = rng.random((count, self.dim))
        offsets = shares * (high - low + discrete)
        inputs: Array = np.minimum(low + np.where(discrete, np.floor(offsets), offsets), high)
        for column, coordinate in enumerate(self.coordinates):
            if not coordinate.is_uniform:
                inputs[:, column] = coordinate.quantiles(shares[:, column])
        return inputs

    @property
    def is_disturbed(self) -> bool:
        return any(coordinate.role == "disturbance" for coordinate in self.coordinates)

    def severity(self, inputs: Array) -> Array:
        """Returns the largest severity among the coordinates of disturbances, or else 0."""
        each = [
            coordinate.severity(column)
            for coordinate, column in zip(self.coordinates, inputs.T, strict=True)
            if coordinate.role == "disturbance"
        ]
        return np.asarray(np.max([np.zeros(len(inputs)), *each], axis=0))

    def contains(self, inputs: Array) -> Array:
        whole = (inputs == np.floor(inputs)) | ~self.discrete
        inside = np.isfinite(inputs) & (inputs >= self.low) & (inputs <= self.high)
        return np.asarray((whole & inside).all(axis=1))

    def distance(self, first: Array, second: Array) -> Array:
        return np.asarray(np.linalg.norm((first - second) / self.scale, axis=1))

    def show(self, values: Array) -> str:
        """Words one input, leaving out the coordinates that never vary or are NaN."""
        varying = [
            (c, value)
            for c, value in zip(self.coordinates, values, strict=True)
            if (c.low is None or c.low != c.high) and not math.isnan(value)
        ]
        if self.cyclic:
            return " ".join(c.show(value) for c, value in varying)
        return ", ".join(f"{c.name}={c.show(value)}" for c, value in varying)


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
