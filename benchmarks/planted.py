"""Problems with known faults, each rarer than 1 in 100,000, whose return falls toward them.

A family is one way to hide faults, and a seed places them. Seeds below 1,000 are for tuning.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
from scipy.stats import special_ortho_group

from policyfuzz_services.domain.batches import Array

FIRST_REPORTING_SEED = 1_000
_FAULTS = 5
_LOG_RARITY = (-7.0, -5.3)
_INTEGERS, _CHOICES = 50, 4


@dataclass(frozen=True)
class Fault:
    """A ball or a box in some of the coordinates, each of which runs from 0 to 1."""

    columns: Array
    centre: Array
    radius: float
    norm: float = 2
    slope: float = 1.0
    axes: Array | None = None
    """A matrix that turns and stretches the fault, and keeps its volume."""
    choices: dict[int, int] = field(default_factory=dict)
    """The categorical coordinates that it needs, with their values."""

    def margin(self, shares: Array) -> Array:
        """Returns each input's distance from the fault times its slope; below 0 inside it."""
        offsets = shares[:, self.columns] - self.centre
        offsets = offsets if self.axes is None else offsets @ self.axes
        outside = np.linalg.norm(offsets, self.norm, axis=1) - self.radius
        wrong = sum(shares[:, column] != value for column, value in self.choices.items())
        return np.asarray(self.slope * (outside + (self.radius + 0.15) * wrong))


def _least(margins: Array, shares: Array) -> Array:
    """Returns the least of the faults' margins, which is the return by default."""
    return np.asarray(margins.min(axis=1))


@dataclass(frozen=True)
class Problem:
    """An input space with planted faults, and the return that leads toward them."""

    dim: int
    faults: list[Fault]
    combine: Callable[[Array, Array], Array] = _least
    """Makes the return of the faults' margins and the coordinates."""
    integers: range = range(0)
    categories: range = range(0)
    units: tuple[float, ...] = ()
    """If given, each fault breaks a requirement of its own, whose margin is in these units."""
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def env(self) -> dict[str, Any]:
        """The spec of the problem's environment."""
        inputs = {f"x{n}": self._values(n) | {"option": f"x{n}"} for n in range(self.dim)}
        spec = {"name": f"{__file__}:Planted", "arguments": self.arguments, "inputs": inputs}
        requirements = {f"r{n}": f"always(info.r{n} > 0)" for n in range(len(self.units))}
        return spec | {"horizon": 1, "crash": "terminated", "requirements": requirements}

    @property
    def agent(self) -> str:
        """The name of an agent that does nothing."""
        return f"{__file__}:idle"

    @property
    def highs(self) -> Array:
        """The upper end of each coordinate's range."""
        highs = np.ones(self.dim)
        highs[self.integers], highs[self.categories] = _INTEGERS - 1, _CHOICES - 1
        return highs

    def faults_of(self, inputs: Array) -> Array:
        """Marks, for each input, the faults that it lies in."""
        return np.asarray(self.evaluate(inputs)[0] < 0)

    def evaluate(self, inputs: Array) -> tuple[Array, Array]:
        """Returns each fault's margin, and the return."""
        shares = np.array(inputs, dtype=float)
        shares[:, self.integers] /= _INTEGERS - 1
        margins = np.column_stack([fault.margin(shares) for fault in self.faults])
        returns = self.combine(margins, shares)
        return margins * (self.units or 1), returns

    def _values(self, column: int) -> dict[str, Any]:
        """Returns a coordinate's range or choices, as a campaign file states them."""
        if column in self.integers:
            return {"range": [0, _INTEGERS - 1], "integer": True}
        if column in self.categories:
            return {"choices": list(range(_CHOICES))}
        return {"range": [0, 1]}


def _radius(size: int, volume: float, norm: float = 2) -> float:
    """Returns the radius of a ball or a box in `size` dimensions that has this volume."""
    unit = 2**size if norm == np.inf else math.pi ** (size / 2) / math.gamma(size / 2 + 1)
    return float((volume / unit) ** (1 / size))


def _scattered(rng: np.random.Generator, dim: int, size: int, norm: float = 2) -> list[Fault]:
    """Returns faults of `size` coordinates each, no two of which touch."""
    faults: list[Fault] = []
    while len(faults) < _FAULTS:
        columns, centre = np.sort(rng.choice(dim, size, replace=False)), rng.uniform(0.1, 0.9, size)
        radius = _radius(size, 10 ** rng.uniform(*_LOG_RARITY), norm)
        if all(
            np.linalg.norm(other.centre - centre) > other.radius + radius + 0.15
            for other in faults
            if np.array_equal(other.columns, columns)
        ):
            faults.append(Fault(columns, centre, radius, norm, slope=2 ** rng.uniform(-0.7, 0.7)))
    return faults


def _regions(dim: int, rng: np.random.Generator) -> Problem:
    """Returns a problem whose faults are balls in all the coordinates."""
    return Problem(dim, _scattered(rng, dim, dim))


def _windows(dim: int, rng: np.random.Generator) -> Problem:
    """Returns a problem whose faults are boxes in three of many coordinates."""
    return Problem(dim, _scattered(rng, dim, 3, np.inf))


def _corners(rng: np.random.Generator) -> Problem:
    """Returns a problem whose faults lie in corners of seven coordinates."""
    faults = [
        replace(fault, centre=fault.centre.round(), radius=2 * fault.radius)
        for fault in _scattered(rng, 16, 7, np.inf)
    ]
    return Problem(16, faults)


def _seen_in(share: Array, faults: list[Fault], level: float) -> list[Fault]:
    """Makes the faults so steep that only a share of the space lies below `level`."""
    return [
        replace(fault, slope=level / (_radius(len(fault.columns), own) - fault.radius))
        for fault, own in zip(faults, share, strict=True)
    ]


def _near_miss(dim: int, size: int, rng: np.random.Generator) -> Problem:
    """Returns a problem in which a bowl that nearly fails covers all but a hundredth around each
    fault.
    """
    faults = _seen_in(10 ** rng.uniform(-2.3, -1.7, _FAULTS), _scattered(rng, dim, size), 0.15)
    bottom = rng.uniform(0.2, 0.8, dim)

    def combine(margins: Array, shares: Array) -> Array:
        bowl = 0.01 + 0.4 * np.linalg.norm(shares - bottom, axis=1) / math.sqrt(dim)
        return np.asarray(np.minimum(margins.min(axis=1), bowl))

    return Problem(dim, faults, combine)


def _flat(rng: np.random.Generator) -> Problem:
    """Returns a problem whose return is flat everywhere but near its faults."""
    faults = _seen_in(10 ** rng.uniform(-2.7, -2, _FAULTS), _scattered(rng, 10, 4), 1)
    return Problem(10, faults, lambda margins, _: np.minimum(margins.min(axis=1), 1))


def _mixed(rng: np.random.Generator) -> Problem:
    """Returns a problem whose faults each need two reals, an integer and two choices."""
    faults = []
    for _ in range(_FAULTS):
        columns = np.append(rng.choice(4, 2, replace=False), rng.integers(4, 8))
        centre = np.append(rng.uniform(0.1, 0.9, 2), rng.integers(_INTEGERS) / (_INTEGERS - 1))
        choices = {8 + int(n): int(rng.integers(_CHOICES)) for n in rng.choice(4, 2, replace=False)}
        faults.append(Fault(columns, centre, rng.uniform(0.01, 0.02), np.inf, choices=choices))
    return Problem(12, faults, integers=range(4, 8), categories=range(8, 12))


def _oblique(rng: np.random.Generator) -> Problem:
    """Returns a problem of ellipsoids, ten times as long as wide, along no coordinate."""
    stretch = 10 ** np.linspace(-0.5, 0.5, 6)
    faults = [
        replace(fault, axes=special_ortho_group.rvs(6, random_state=rng) * stretch)
        for fault in _scattered(rng, 6, 6)
    ]
    return Problem(6, faults)


def _unequal(rng: np.random.Generator) -> Problem:
    """Returns a problem of ellipsoids in which one coordinate counts 30 times another."""
    weights = np.diag(30 ** np.linspace(-0.5, 0.5, 4))
    return Problem(12, [replace(fault, axes=weights) for fault in _scattered(rng, 12, 4)])


def _wells(rng: np.random.Generator) -> Problem:
    """Returns a problem of narrow bells, with a drop at each fault, beside a wide one that never
    fails.
    """
    bottom = rng.uniform(0.3, 0.7, 5)

    def combine(margins: Array, shares: Array) -> Array:
        narrow = np.exp(-((np.maximum(margins, 0) / 0.15) ** 2)).max(axis=1)
        wide = 0.9 * np.exp(-((shares - bottom) ** 2).sum(axis=1) / 0.5)
        return np.where(margins.min(axis=1) < 0, -100, 1 - np.maximum(narrow, wide))

    return Problem(5, _scattered(rng, 5, 5), combine)


def _rough(rng: np.random.Generator) -> Problem:
    """Returns a problem in which every coordinate changes the return erratically, as in chaos."""
    waves = rng.normal(0, 1_000, 12)

    def combine(margins: Array, shares: Array) -> Array:
        return np.asarray(margins.min(axis=1) + 0.02 * np.sin(shares @ waves))

    return Problem(12, _scattered(rng, 12, 4), combine)


def _blended(rng: np.random.Generator) -> Problem:
    """Returns a problem in which all the faults lower the return at once."""

    def combine(margins: Array, shares: Array) -> Array:
        return np.asarray(-np.exp(-np.maximum(margins, 0) / 0.15).sum(axis=1))

    return Problem(20, _scattered(rng, 20, 4), combine)


def _requirements(rng: np.random.Generator) -> Problem:
    """Returns a problem in which the requirement with the smallest units has the least margin."""
    return Problem(10, _scattered(rng, 10, 5), units=tuple(10.0 ** np.arange(-2, _FAULTS - 2)))


FAMILIES: dict[str, Callable[[np.random.Generator], Problem]] = {
    "regions-2": functools.partial(_regions, 2),
    "regions-8": functools.partial(_regions, 8),
    "regions-20": functools.partial(_regions, 20),
    "windows-30": functools.partial(_windows, 30),
    "windows-100": functools.partial(_windows, 100),
    "corners": _corners,
    "near-miss-4": functools.partial(_near_miss, 4, 4),
    "near-miss-12": functools.partial(_near_miss, 12, 3),
    "flat": _flat,
    "mixed": _mixed,
    "oblique": _oblique,
    "unequal": _unequal,
    "wells": _wells,
    "rough": _rough,
    "blended": _blended,
    "requirements": _requirements,
}


@functools.cache
def problem(family: str, seed: int) -> Problem:
    """Returns the problem of a family that a seed gives."""
    made = FAMILIES[family](np.random.default_rng([seed, *family.encode()]))
    return replace(made, arguments={"family": family, "seed": seed})


class Planted(gymnasium.Env[Array, Array]):
    """The environment of a planted problem, which observes its input and ends after one step."""

    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, family: str, seed: int) -> None:
        self._problem = problem(family, seed)
        self.observation_space = gymnasium.spaces.Box(0, _INTEGERS, (self._problem.dim,))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._input = [(options or {}).get(f"x{n}", 0) for n in range(self._problem.dim)]
        return np.float32(self._input), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        (margins,), returns = self._problem.evaluate(np.array([self._input]))
        info = {f"r{n}": margin for n, margin in enumerate(margins)}
        fails = not self._problem.units and margins.min() < 0
        return np.float32(self._input), float(returns[0]), bool(fails), False, info


def idle(observation: Array) -> list[float]:
    """Returns the action 0, as an agent that has no effect."""
    return [0.0]
