"""Lowers one margin from one start: finds the coordinates that matter, then runs CMA-ES on them.

It probes by moving each coordinate a quarter of its range, and holds those with under a tenth of
the largest effect. Once a held one matters more than what is left to gain, it probes again. It
keeps the start's environment seed.
"""

from functools import cached_property

import numpy as np
from cmaes import CMA

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failure_kinds import UnitCube

_PROBE_STEP = 0.25
_MOST_PROBED_TWICE, _MOST_PROBED, _MOST_SEARCHED, _MOST_CHOICES = 32, 256, 48, 8
_LEAST_EFFECT, _HELD_SHARE = 0.1, 0.3
_PATIENCE = 4
_LEAST_GAIN = 0.05
_SETTLED_AFTER, _MOST_GENERATIONS = 4, 60
# A narrow start keeps to a small basin beside a large one; a wide one is not misled by noise.
_WIDTHS = (1.0, 0.4)


def start_width(size: int) -> float:
    """How far one of the best hundredth of the cases is from their centre, along a coordinate."""
    return float(0.25 * 0.01 ** (1 / max(size, 1)))


class LocalSearch:
    """Alternates probes of single coordinates with CMA-ES, for as long as the margin falls.

    `points` are the tests of this round. Once `tell` has had their margins, they are those of the
    next, or none if the search has stalled.
    """

    saved = (
        "best",
        "least",
        "columns",
        "points",
        "_probed",
        "_probed_at",
        "_mean",
        "_width",
        "_generations",
        "_idle",
        "_scale",
        "_least_effect",
        "_held_effect",
    )

    def __init__(self, cube: UnitCube, start: Array, margin: float) -> None:
        self._cube = cube
        self.best, self.least = start, margin
        self.columns: Array = np.arange(0)
        """The coordinates that have been seen to matter."""
        self.points: Array = np.zeros((0, cube.dim))
        self._probed: Array | None = None
        """In a round of probes, the coordinate that each changes."""
        self._probed_at = margin
        self._mean, self._width = start, 0.0
        # The optimiser is rebuilt from these, so that a snapshot holds nothing of its library.
        self._generations: list[tuple[Array, Array]] = []
        self._idle, self._scale = 0, 0.0
        self._least_effect, self._held_effect = _LEAST_EFFECT, 0.0

    def probe(self, rng: np.random.Generator) -> None:
        cube, columns, values = self._cube, [], []
        for column in np.sort(rng.permutation(cube.dim)[:_MOST_PROBED]):
            here, step = self.best[column], cube.steps[column]
            if cube.categorical[column]:
                others = step * np.arange(round(1 / step) + 1)
                tried = rng.permutation(others[np.abs(others - here) > step / 2])[:_MOST_CHOICES]
            else:
                ends = here + max(_PROBE_STEP, step) * np.array([1, -1])
                tried = np.clip(ends, cube.low[column], cube.high[column])
                tried = tried[tried != here]
                if cube.dim > _MOST_PROBED_TWICE:
                    tried = tried[[np.abs(tried - here).round(9).argmax()]]
            columns += [column] * len(tried)
            values += tried.tolist()
        self._probed, self._probed_at = np.array(columns), self.least
        self.points = np.tile(self.best, (len(columns), 1))
        self.points[np.arange(len(columns)), columns] = values

    def tell(self, margins: Array, rng: np.random.Generator) -> None:
        """An episode that did not run to its end has an infinite margin."""
        before = self.least
        # A probe of a number goes so far that a lower margin there may be another basin's.
        is_near = True if self._probed is None else self._cube.categorical[self._probed]
        if (near := np.where(is_near, margins, np.inf)).min() < self.least:
            self.best, self.least = self.points[near.argmin()], float(near.min())
        if self._probed is not None:
            self._begin(np.abs(np.where(np.isfinite(margins), margins - before, 0)), rng)
        else:
            self._learn(margins, before)
        if self._needs_more_coordinates(margins):
            self._least_effect *= _LEAST_EFFECT
            self.probe(rng)
        elif self._goes_on:
            self._sample(rng)
        elif self._probed_at - self.least > _LEAST_GAIN * self._scale:
            self.probe(rng)
        else:
            self.points = self.points[:0]

    @property
    def has_settled(self) -> bool:
        """Whether `best` is near where it will end."""
        return len(self._generations) >= _SETTLED_AFTER

    @property
    def _numbers(self) -> Array:
        return np.asarray(self.columns[~self._cube.categorical[self.columns]])

    @property
    def _goes_on(self) -> bool:
        is_moving = self._idle < _PATIENCE and len(self._generations) < _MOST_GENERATIONS
        return is_moving and bool(len(self._numbers))

    def _needs_more_coordinates(self, margins: Array) -> bool:
        """Whether a coordinate that is held now matters more than all that are moved."""
        spread = np.quantile(margins, 0.5, method="lower") - self.least
        has_room = bool(self._generations) and len(self.columns) < _MOST_SEARCHED
        return has_room and bool(spread < _HELD_SHARE * self._held_effect)

    def _begin(self, changes: Array, rng: np.random.Generator) -> None:
        assert self._probed is not None
        effects = np.zeros(self._cube.dim)
        np.maximum.at(effects, self._probed, changes)
        strongest = np.argsort(-effects, kind="stable")[:_MOST_SEARCHED]
        self.columns = np.sort(strongest[effects[strongest] > self._least_effect * effects.max()])
        self._held_effect = float(np.delete(effects, self.columns).max(initial=0))
        self._mean, self._width = self.best, rng.choice(_WIDTHS) * start_width(len(self._numbers))
        self._probed, self._generations, self._idle = None, [], 0
        self._scale = float(effects.max())
        vars(self).pop("_optimiser", None)

    @cached_property
    def _optimiser(self) -> CMA:
        size = len(self._numbers)
        optimiser = CMA(self._mean[self._numbers], self._width, population_size=6 + 2 * size)
        for points, margins in self._generations:
            optimiser.tell(list(zip(points, margins, strict=True)))
        return optimiser

    def _learn(self, margins: Array, least_before: float) -> None:
        points = self.points[:, self._numbers]
        self._optimiser.tell(list(zip(points, margins, strict=True)))
        # A good start may stay the best for long, while the population closes in on it.
        middles = [np.quantile(own, 0.25, method="lower") for _, own in self._generations]
        has_gained = np.quantile(margins, 0.25, method="lower") < min(middles, default=np.inf)
        self._idle = 0 if has_gained or self.least < least_before else self._idle + 1
        if points.std(axis=0).mean() < start_width(points.shape[1]) ** 2 / 10:
            self._idle = _PATIENCE
        self._generations.append((points, margins))

    def _sample(self, rng: np.random.Generator) -> None:
        optimiser, cube = self._optimiser, self._cube
        optimiser.reseed_rng(int(rng.integers(2**32)))
        points = np.tile(self.best, (optimiser.population_size, 1))
        points[:, self._numbers] = [optimiser.ask() for _ in points]
        self.points = np.clip(points, cube.low, cube.high)
