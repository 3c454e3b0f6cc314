"""The space of inputs that a search explores: its coordinates, and how a spec declares one.

environment.proto specifies each field.
"""

import json
import math
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from pydantic import Field, JsonValue, field_validator, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model, Positive, Real, omitted_unless_set
from policyfuzz_services.domain.times import parse_duration

# The quantiles whose mean stands for that of a distribution.
_EVEN_SHARES = (np.arange(4_096) + 0.5) / 4_096
# Where a normal distribution is cut off.
_MAX_DEVIATIONS = 8


class Coordinate(Model):
    """One element of an input: its name, its range, its distribution and how it mutates."""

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
        """Returns a real coordinate from `low` to `high`.

        By default it mutates by a quarter of its range, as in the study's MountainCar.
        """
        step = step or (high - low) / 4
        return cls(name=name, kind="real", low=low, high=high, step=step, frozen=low == high)

    @classmethod
    def integer(cls, name: str, low: float, high: float, step: float | None = None) -> "Coordinate":
        """Returns an integer coordinate from `low` to `high`.

        By default it mutates by a quarter of its range, and at least by 1.
        """
        step = 0.0 if low == high else (step or max((high - low) / 4, 1.0))
        return cls(name=name, kind="integer", low=low, high=high, step=step, frozen=low == high)

    def show(self, value: float, digits: int = 6) -> str:
        """Returns a value as text: its label, or the number with its unit."""
        if self.labels:
            return self.labels[int(value - (self.low or 0))]
        return f"{value:.{digits}g}{self.unit}" if self.kind == "real" else str(int(value))

    @property
    def varies(self) -> bool:
        """Whether cases can differ in this coordinate. A seed does not count."""
        return self.kind != "seed" and (self.low is None or self.low != self.high)

    @property
    def is_uniform(self) -> bool:
        """Whether random cases draw all of the coordinate's values equally often."""
        return not (self.log or self.normal or self.weights)

    def quantiles(self, shares: Array) -> Array:
        """Maps numbers from 0 to 1 to values, so that uniform numbers follow the distribution."""
        assert self.low is not None and self.high is not None
        low, high, is_whole = self.low, self.high, self.kind != "real"
        if self.weights:
            edges = np.cumsum(self.weights)
            choices = np.searchsorted(edges, shares * edges[-1], "right")
            # A choice with no weight never occurs, not even at the share 1.
            return np.asarray(low + np.minimum(choices, np.flatnonzero(self.weights)[-1]))
        if self.normal:
            mean, deviation = self.normal
            half = is_whole / 2
            normal = _TruncatedNormal(mean, deviation, low - half, high + half)
            values = normal.quantiles(shares) + half
        elif self.log:
            values = np.exp(np.log(low) + shares * (np.log(high + is_whole) - np.log(low)))
        else:
            values = low + shares * (high - low + is_whole)
        return np.asarray(np.clip(np.floor(values) if is_whole else values, low, high))

    def shares_below(self, values: Array) -> Array:
        """Returns the share of random values below each value; the inverse of `quantiles`."""
        assert self.low is not None and self.high is not None
        low, high = self.low, self.high + (self.kind != "real")
        if self.weights:
            edges = np.cumsum([0, *self.weights])
            return np.asarray(edges[(values - low).astype(int)] / edges[-1])
        if self.normal:
            mean, deviation = self.normal[0] + (self.kind != "real") / 2, self.normal[1]
            return _TruncatedNormal(mean, deviation, low, high).shares_below(values)
        if self.log:
            return np.asarray(np.log(values / low) / np.log(high / low))
        return (values - low) / (high - low)

    def amounts(self, values: Array) -> Array | None:
        """Returns the numbers that stored values stand for; None if the choices are not numbers."""
        if not self.labels:
            return values
        with suppress(ValueError):
            numbers = np.array([_label_as_number(label) for label in self.labels])
            return np.asarray(numbers[(values - (self.low or 0)).astype(int)])
        return None

    @property
    def usual(self) -> float | None:
        """The nominal value as declared, or else the mean or the likeliest choice."""
        if self.nominal is not None or self.low is None or self.high is None:
            return self.nominal
        if self.weights:
            return self.low + float(np.argmax(self.weights))
        mean = (self.low + self.high) / 2
        if self.normal and math.isclose(mean, self.normal[0], abs_tol=1e-9 * self.normal[1]):
            mean = self.normal[0]
        elif not self.is_uniform:
            mean = float(self.quantiles(_EVEN_SHARES).mean())
        return mean if self.kind == "real" else float(round(mean))

    @property
    def strongest(self) -> float:
        """The value of the coordinate that lies farthest from nominal."""
        assert self.usual is not None
        ends = self._extreme_values()
        amounts = self.amounts(np.append(ends, self.usual))
        distances = ends != self.usual if amounts is None else np.abs(amounts[:-1] - amounts[-1])
        return float(ends[::-1][distances[::-1].argmax()])

    def _extreme_values(self) -> Array:
        """Returns both bounds of a number, or every choice of a categorical coordinate."""
        assert self.low is not None and self.high is not None
        low, high = self.low, self.high
        return np.arange(low, high + 1) if self.labels else np.array([low, high])

    def severity(self, values: Array) -> Array:
        """Returns each value's share of the way from nominal to its side's end of the range."""
        extremes = self._extreme_values()
        amounts = self.amounts(np.concatenate([[self.usual], extremes, values]))
        if amounts is None:
            return np.asarray(values != self.usual, dtype=np.float64)
        ends, shifts = np.split(amounts[1:] - amounts[0], [len(extremes)])
        full_shifts = np.where(shifts > 0, ends.max(), ends.min())
        return np.asarray(shifts / np.where(shifts != 0, full_shifts, 1))


SEED = Coordinate(name="seed", kind="seed", low=0, high=2**31 - 1)


class InputSpace(Model):
    """The coordinates of an environment's input, in the order of its float64 vector."""

    coordinates: list[Coordinate] = Field(min_length=1)
    cyclic: bool = False

    @property
    def dim(self) -> int:
        """The number of coordinates."""
        return len(self.coordinates)

    @property
    def low(self) -> Array:
        """The lower bound of each coordinate; minus infinity where there is none."""
        return np.array([-np.inf if c.low is None else c.low for c in self.coordinates])

    @property
    def high(self) -> Array:
        """The upper bound of each coordinate; infinity where there is none."""
        return np.array([np.inf if c.high is None else c.high for c in self.coordinates])

    @property
    def discrete(self) -> Array:
        """A mask of the coordinates that hold whole numbers."""
        return np.array([c.kind != "real" for c in self.coordinates])

    @property
    def mutable(self) -> Array:
        """A mask of the coordinates that mutation may change."""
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
        """Draws `count` random inputs, each coordinate from its distribution. All need bounds."""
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
        """Whether any coordinate is the size of a disturbance."""
        return any(coordinate.role == "disturbance" for coordinate in self.coordinates)

    def severity(self, inputs: Array) -> Array:
        """Returns each input's largest severity among the disturbances' coordinates, or 0."""
        severities = [
            coordinate.severity(column)
            for coordinate, column in zip(self.coordinates, inputs.T, strict=True)
            if coordinate.role == "disturbance"
        ]
        return np.asarray(np.max([np.zeros(len(inputs)), *severities], axis=0))

    def contains(self, inputs: Array) -> Array:
        """Returns a mask of the inputs that lie in the space."""
        whole = (inputs == np.floor(inputs)) | ~self.discrete
        inside = np.isfinite(inputs) & (inputs >= self.low) & (inputs <= self.high)
        return np.asarray((whole & inside).all(axis=1))

    def distance(self, first: Array, second: Array) -> Array:
        """Returns the Euclidean distance between pairs of inputs, in units of `scale`."""
        return np.asarray(np.linalg.norm((first - second) / self.scale, axis=1))

    def show(self, values: Array) -> str:
        """Returns one input as text, without the coordinates that never vary or are NaN."""
        texts = [
            coordinate.show(value) if self.cyclic else f"{coordinate.name}={coordinate.show(value)}"
            for coordinate, value in zip(self.coordinates, values, strict=True)
            if (coordinate.varies or coordinate.kind == "seed") and not math.isnan(value)
        ]
        return (" " if self.cyclic else ", ").join(texts)


class Varying(Model):
    """A value that varies from case to case, as a spec declares it: a range, a normal or choices.

    environment.proto specifies each field, under InputSpec.
    """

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
    def _check_range(cls, bounds: list[float]) -> list[float]:
        """Refuses a range that is not [low, high]."""
        if bounds and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise ValueError(f"should be [low, high] with the lower bound first, not {bounds}")
        return bounds

    @field_validator("normal")
    @classmethod
    def _check_normal(cls, normal: list[float]) -> list[float]:
        """Refuses a normal distribution that is not [mean, positive deviation]."""
        if normal and (len(normal) != 2 or normal[1] <= 0):
            raise ValueError(f"should be [mean, deviation] with a deviation above 0, not {normal}")
        return normal

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        """Refuses keys that contradict each other, such as a range beside choices."""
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
            if max(low - mean, mean - high) > _MAX_DEVIATIONS * deviation:
                raise ValueError(f"has a range over {_MAX_DEVIATIONS} deviations from its mean")
        self._nominal_input()
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value of a number. Choices have no bounds."""
        if self.range:
            return self.range[0], self.range[1]
        mean, deviation = self.normal
        low, high = mean - _MAX_DEVIATIONS * deviation, mean + _MAX_DEVIATIONS * deviation
        return (math.floor(low), math.ceil(high)) if self.integer else (low, high)

    def coordinate(self, name: str) -> Coordinate:
        """Returns the coordinate of the input space that holds this value."""
        if self.choices:
            labels = [c if isinstance(c, str) else json.dumps(c) for c in self.choices]
            last = len(labels) - 1
            plain = Coordinate(
                name=name, kind="categorical", low=0, high=last, labels=labels, frozen=not last
            )
        else:
            constructor = Coordinate.integer if self.integer else Coordinate.real
            plain = constructor(name, *self.bounds, self.step or self._normal_step())
        return plain.replace(
            log=self.log, normal=self.normal, weights=self.weights, nominal=self._nominal_input()
        )

    def value(self, stored: float) -> Any:
        """Returns the choice or the number that an element of an input stands for."""
        if self.choices:
            return self.choices[int(stored)]
        return int(stored) if self.integer else stored

    def _normal_step(self) -> float | None:
        """Returns the mutation step for a normal distribution: at most one deviation.

        The default, a quarter of sixteen deviations, would take most mutants where no random case
        goes.
        """
        if not self.normal:
            return None
        low, high = self.bounds
        return max(min(self.normal[1], (high - low) / 4), float(self.integer)) or None

    def _nominal_input(self) -> float | None:
        """Returns the declared nominal value as an input holds it, or refuses it."""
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


def _label_as_number(label: str) -> float:
    """Returns the number or the seconds that a choice's label states, or raises `ValueError`."""
    # A choice such as "5m" or "3d" need not be a time, so those units are left alone.
    is_time = label.strip().lower().endswith(("s", "sec", "second"))
    seconds = parse_duration(label) if is_time else None
    return float(label) if seconds is None else seconds


class _TruncatedNormal:
    """A normal distribution that is cut to the bounds `low` and `high`."""

    def __init__(self, mean: float, deviation: float, low: float, high: float) -> None:
        # Late, since SciPy would double the time that a worker takes to start.
        from scipy.special import ndtr, ndtri

        self._cdf, self._inverse_cdf, self._mean = ndtr, ndtri, mean
        # A high range is mirrored into the lower tail, where small probabilities keep their digits.
        self._scale = -deviation if low + high > 2 * mean else deviation
        self._first, self._last = ndtr((np.array([low, high]) - mean) / self._scale)

    def quantiles(self, shares: Array) -> Array:
        """Maps uniform numbers to values of the distribution."""
        probabilities = self._first + shares * (self._last - self._first)
        return np.asarray(self._mean + self._scale * self._inverse_cdf(probabilities))

    def shares_below(self, values: Array) -> Array:
        """Returns the share of the distribution that lies below each value."""
        probabilities = self._cdf((values - self._mean) / self._scale)
        return np.asarray((probabilities - self._first) / (self._last - self._first))
