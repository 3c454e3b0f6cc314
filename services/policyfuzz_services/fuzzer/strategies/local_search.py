"""The local search of `cma-es`, and the basins in which such searches end.

A search lowers one margin from one start. It probes by moving each coordinate a quarter of its
range, holds those with under a tenth of the largest effect, and runs CMA-ES on the others. Once a
held coordinate matters more than what is left to gain, it probes again. It keeps the start's
environment seed.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cmaes import CMA

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.domain.state import stored_keys

_PROBE_STEP = 0.25
_MOST_PROBED_TWICE, _MOST_PROBED, _MOST_SEARCHED, _MOST_CHOICES = 32, 256, 48, 8
_LEAST_EFFECT, _HELD_SHARE = 0.1, 0.3
_PATIENCE = 4
_LEAST_GAIN = 0.05
_SETTLED_AFTER, _MOST_GENERATIONS = 4, 60
# A narrow start keeps to a small basin beside a large one; a wide one is not misled by noise.
_WIDTHS = (1.0, 0.4)

_FIRST_SHELL, _SHELL_GROWTH = 6, 1.5
_USUAL_QUANTILE = 0.9


class LocalSearch:
    """Alternates probes of single coordinates with CMA-ES, for as long as the margin falls.

    `points` are the tests of this round. Once `tell` has had their margins, they are those of the
    next, or none if the search has stalled.
    """

    saved = stored_keys(
        best="best",
        least="least",
        columns="columns",
        points="points",
        probed="_probed",
        probed_at="_probed_at",
        mean="_mean",
        width="_width",
        generations="_generations",
        idle="_stalls",
        scale="_scale",
        least_effect="_least_effect",
        held_effect="_held_effect",
    )

    def __init__(self, cube: UnitCube, start: Array, margin: float) -> None:
        """Starts a search at the point `start`, whose test had this margin."""
        self._cube = cube
        self.best, self.least = start, margin
        self.columns: Array = np.arange(0)
        """The coordinates that have been seen to matter."""
        self.points: Array = np.zeros((0, cube.dim))
        self._probed: Array | None = None
        """The coordinate that each probe of the current round changes."""
        self._probed_at = margin
        self._mean, self._width = start, 0.0
        # The optimiser is rebuilt from these, so that a snapshot holds nothing of its library.
        self._generations: list[tuple[Array, Array]] = []
        self._stalls, self._scale = 0, 0.0
        self._least_effect, self._held_effect = _LEAST_EFFECT, 0.0

    def probe(self, rng: np.random.Generator) -> None:
        """Sets `points` to a round of probes, each changing one coordinate of `best`."""
        cube, columns, values = self._cube, [], []
        for column in np.sort(rng.permutation(cube.dim)[:_MOST_PROBED]):
            current, step = self.best[column], cube.steps[column]
            if cube.categorical[column]:
                others = step * np.arange(round(1 / step) + 1)
                tried = rng.permutation(others[np.abs(others - current) > step / 2])[:_MOST_CHOICES]
            else:
                ends = current + max(_PROBE_STEP, step) * np.array([1, -1])
                tried = np.clip(ends, cube.low[column], cube.high[column])
                tried = tried[tried != current]
                if cube.dim > _MOST_PROBED_TWICE:
                    tried = tried[[np.abs(tried - current).round(9).argmax()]]
            columns += [column] * len(tried)
            values += tried.tolist()
        self._probed, self._probed_at = np.array(columns), self.least
        self.points = np.tile(self.best, (len(columns), 1))
        self.points[np.arange(len(columns)), columns] = values

    def tell(self, margins: Array, rng: np.random.Generator) -> None:
        """Learns the margins of this round's `points`, and chooses the points of the next round.

        An episode that did not run to its end has an infinite margin.
        """
        before = self.least
        # A probe of a number goes so far that a lower margin there may be another basin's.
        is_near = True if self._probed is None else self._cube.categorical[self._probed]
        if (near := np.where(is_near, margins, np.inf)).min() < self.least:
            self.best, self.least = self.points[near.argmin()], float(near.min())
        if self._probed is not None:
            self._start_cma(np.abs(np.where(np.isfinite(margins), margins - before, 0)), rng)
        else:
            self._tell_cma(margins, before)
        if self._needs_more_coordinates(margins):
            self._least_effect *= _LEAST_EFFECT
            self.probe(rng)
        elif self._should_continue:
            self._sample_generation(rng)
        elif self._probed_at - self.least > _LEAST_GAIN * self._scale:
            self.probe(rng)
        else:
            self.points = self.points[:0]

    @property
    def has_settled(self) -> bool:
        """Whether CMA-ES has run long enough that `best` is near where it will end."""
        return len(self._generations) >= _SETTLED_AFTER

    @property
    def _numeric_columns(self) -> Array:
        """The coordinates that matter and are not categorical, which CMA-ES moves."""
        return np.asarray(self.columns[~self._cube.categorical[self.columns]])

    @property
    def _should_continue(self) -> bool:
        """Whether CMA-ES still gains, has generations left, and has coordinates to move."""
        is_moving = self._stalls < _PATIENCE and len(self._generations) < _MOST_GENERATIONS
        return is_moving and bool(len(self._numeric_columns))

    def _needs_more_coordinates(self, margins: Array) -> bool:
        """Whether a coordinate that is held now matters more than all that are moved."""
        spread = np.quantile(margins, 0.5, method="lower") - self.least
        has_room = bool(self._generations) and len(self.columns) < _MOST_SEARCHED
        return has_room and bool(spread < _HELD_SHARE * self._held_effect)

    def _start_cma(self, changes: Array, rng: np.random.Generator) -> None:
        """Picks the coordinates whose probes moved the margin most, and starts CMA-ES on them."""
        assert self._probed is not None
        effects = np.zeros(self._cube.dim)
        np.maximum.at(effects, self._probed, changes)
        strongest = np.argsort(-effects, kind="stable")[:_MOST_SEARCHED]
        self.columns = np.sort(strongest[effects[strongest] > self._least_effect * effects.max()])
        self._held_effect = float(np.delete(effects, self.columns).max(initial=0))
        self._mean = self.best
        self._width = rng.choice(_WIDTHS) * start_width(len(self._numeric_columns))
        self._probed, self._generations, self._stalls = None, [], 0
        self._scale = float(effects.max())
        vars(self).pop("_optimiser", None)

    @cached_property
    def _optimiser(self) -> CMA:
        """The CMA-ES optimiser, built on first use by replaying the generations so far."""
        mean = self._mean[self._numeric_columns]
        optimiser = CMA(mean, self._width, population_size=6 + 2 * len(mean))
        for points, margins in self._generations:
            optimiser.tell(list(zip(points, margins, strict=True)))
        return optimiser

    def _tell_cma(self, margins: Array, least_before: float) -> None:
        """Gives CMA-ES the margins of its generation, and counts the generations without gain."""
        points = self.points[:, self._numeric_columns]
        self._optimiser.tell(list(zip(points, margins, strict=True)))
        # A good start may stay the best for long, while the population closes in on it.
        quartiles = [np.quantile(earlier, 0.25, method="lower") for _, earlier in self._generations]
        has_gained = np.quantile(margins, 0.25, method="lower") < min(quartiles, default=np.inf)
        self._stalls = 0 if has_gained or self.least < least_before else self._stalls + 1
        if points.std(axis=0).mean() < start_width(points.shape[1]) ** 2 / 10:
            self._stalls = _PATIENCE
        self._generations.append((points, margins))

    def _sample_generation(self, rng: np.random.Generator) -> None:
        """Sets `points` to the next generation of CMA-ES; held coordinates stay as in `best`."""
        optimiser, cube = self._optimiser, self._cube
        optimiser.reseed_rng(int(rng.integers(2**32)))
        points = np.tile(self.best, (optimiser.population_size, 1))
        points[:, self._numeric_columns] = [optimiser.ask() for _ in points]
        self.points = np.clip(points, cube.low, cube.high)


@dataclass(frozen=True, kw_only=True, eq=False)
class Basins(Batch):
    """The places where local searches ended, each with its objective and its least margin."""

    objectives: Array
    centres: Array
    matters: Array
    """Marks the coordinates that the margin depends on there."""
    margins: Array


def basins_containing(basins: Basins, point: Array, cube: UnitCube) -> Array:
    """Marks the basins whose centre is so near that a search from `point` would end there."""
    sizes = basins.matters.sum(axis=1)
    squares = (cube.gaps(basins.centres, point) ** 2 * basins.matters).sum(axis=1)
    return np.asarray(squares < sizes * np.array([start_width(size) for size in sizes]) ** 2)


def unexplained_margins(basins: Basins, points: Array, margins: Array, cube: UnitCube) -> Array:
    """Returns how far each margin lies below what is usual at its distance from any basin.

    So a case on the slope of an unknown fault stands out, even beside a wide near miss whose
    margins are lower.
    """
    usual = np.full(len(points), np.quantile(margins, _USUAL_QUANTILE))
    growths = np.arange(np.log(max(1, len(points) / _FIRST_SHELL)) / np.log(_SHELL_GROWTH))
    edges = (_FIRST_SHELL * _SHELL_GROWTH**growths).astype(int)
    for centre, matters, least in zip(basins.centres, basins.matters, basins.margins, strict=True):
        distances = np.linalg.norm(cube.gaps(points, centre, np.flatnonzero(matters)), axis=1)
        places, levels = [0.0], [least]
        for shell in filter(len, np.split(np.argsort(distances, kind="stable"), edges)):
            # Other basins only lower a margin, so this one's own are the upper ones.
            rank = int(_USUAL_QUANTILE * (len(shell) - 1))
            places.append(distances[shell[rank]])
            levels.append(np.partition(margins[shell], rank)[rank])
        usual = np.minimum(usual, np.interp(distances, places, np.maximum.accumulate(levels)))
    return np.asarray(usual - margins)


def start_width(size: int) -> float:
    """Returns the first step size of a search in `size` coordinates, as a share of their ranges.

    That is how far one of the best hundredth of the cases lies from their centre, along a
    coordinate.
    """
    return float(0.25 * 0.01 ** (1 / max(size, 1)))
