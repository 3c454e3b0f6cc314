"""Input, observation and action spaces, as data. environment.proto specifies each field."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from policyfuzz_services.domain import distributions
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.times import seconds_in

OBSERVATION = "observation"
ACTION_MASK = "action_mask"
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
            return low + distributions.by_weight(shares, self.weights)
        if self.normal:
            mean, deviation = self.normal
            half = is_whole / 2
            values = distributions.cut_normal(shares, mean, deviation, low - half, high + half)
            values += half
        elif self.log:
            values = distributions.log_uniform(shares, low, high + is_whole)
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
            return distributions.cut_normal_shares(values, mean, deviation, low, high)
        if self.log:
            return np.asarray(np.log(values / low) / np.log(high / low))
        return (values - low) / (high - low)

    def amounts(self, values: Array) -> Array | None:
        """Returns the numbers that values stand for; None if the choices are no numbers."""
        if not self.labels:
            return values
        with suppress(ValueError):
            numbers = [
                float(text) if (s := seconds_in(text)) is None else s for text in self.labels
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


class TensorSpec(Model):
    name: str
    kind: Literal["box", "discrete", "multi_discrete", "multi_binary"]
    dtype: str
    shape: tuple[int, ...]
    low: list[float]
    high: list[float]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @cached_property
    def choices(self) -> list[int]:
        """How many values each element of a discrete tensor can take."""
        low, high = self.bounds()
        return [int(count) for count in (high - low + 1).ravel()]

    def bounds(self) -> tuple[Array, Array]:
        return np.resize(self.low, self.shape), np.resize(self.high, self.shape)

    def check(self, batch: Array, count: int) -> None:
        """Refuses a batch from outside that is not `count` tensors of this shape."""
        if batch.shape != (count, *self.shape):
            raise SetupError(
                f"The tensor {self.name!r} has shape {batch.shape}, "
                f"but {(count, *self.shape)} was due."
            )

    def __str__(self) -> str:
        if self.kind == "discrete":
            return f"Discrete({self.choices[0]})"
        if self.kind == "multi_discrete":
            return f"MultiDiscrete({self.choices})"
        return f"{'Box' if self.kind == 'box' else 'MultiBinary'}{self.shape}"


class Spaces(Model):
    observations: list[TensorSpec] = Field(min_length=1)
    action: TensorSpec
    action_mask: bool = False

    @property
    def is_dict(self) -> bool:
        return [spec.name for spec in self.observations] != [OBSERVATION]

    def check(self, observations: Arrays, count: int) -> None:
        """Refuses observations from outside that are not those of `count` episodes."""
        for spec in self.observations:
            if spec.name not in observations:
                raise SetupError(f"The tensor {spec.name!r} is missing from the observations.")
            spec.check(observations[spec.name], count)

    def __str__(self) -> str:
        named = ", ".join(f"{spec.name}: {spec}" for spec in self.observations)
        observations = f"{{{named}}}" if self.is_dict else self.observations[0]
        return f"observations {observations} and actions {self.action}"


def check_rows(rows: Array, count: int) -> None:
    """Refuses rows from outside that are not increasing positions among `count` episodes."""
    if not (
        rows.ndim == 1
        and rows.dtype.kind == "i"
        and len(rows)
        and 0 <= rows[0] <= rows[-1] < count
        and (rows[1:] > rows[:-1]).all()
    ):
        raise SetupError(
            f"The tensor 'rows' should hold increasing integers from 0 to {count - 1}."
        )
