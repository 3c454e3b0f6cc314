"""The places where local searches ended, and how much of a case's margin they explain."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.failure_kinds import UnitCube
from policyfuzz_services.fuzzer.models.local_search import start_width

_FIRST_SHELL, _SHELL_GROWTH = 6, 1.5
_UPPER = 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class Basins(Batch):
    objectives: Array
    centres: Array
    matters: Array
    """Marks the coordinates that the margin depends on there."""
    margins: Array


def contain(basins: Basins, point: Array, cube: UnitCube) -> Array:
    """Marks the basins whose centre is so near that a search from `point` would end there."""
    sizes = basins.matters.sum(axis=1)
    squares = (cube.gaps(basins.centres, point) ** 2 * basins.matters).sum(axis=1)
    return np.asarray(squares < sizes * np.array([start_width(size) for size in sizes]) ** 2)


def unexplained(basins: Basins, points: Array, margins: Array, cube: UnitCube) -> Array:
    """Returns how far each margin lies below what is usual at its distance from any basin.

    So a case on the slope of an unknown fault stands out, even beside a wide near miss whose
    margins are lower.
    """
    usual = np.full(len(points), np.quantile(margins, _UPPER))
    growths = np.arange(np.log(max(1, len(points) / _FIRST_SHELL)) / np.log(_SHELL_GROWTH))
    edges = (_FIRST_SHELL * _SHELL_GROWTH**growths).astype(int)
    for centre, matters, least in zip(basins.centres, basins.matters, basins.margins, strict=True):
        distances = np.linalg.norm(cube.gaps(points, centre, np.flatnonzero(matters)), axis=1)
        places, levels = [0.0], [least]
        for shell in filter(len, np.split(np.argsort(distances, kind="stable"), edges)):
            # Other basins only lower a margin, so this one's own are the upper ones.
            rank = int(_UPPER * (len(shell) - 1))
            places.append(distances[shell[rank]])
            levels.append(np.partition(margins[shell], rank)[rank])
        usual = np.minimum(usual, np.interp(distances, places, np.maximum.accumulate(levels)))
    return np.asarray(usual - margins)
