"""Finds and maps the pairs of coordinates that fail together where each is tolerable alone."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.jobs.envelope import PairMap
from policyfuzz_services.domain.jobs.triage import Share
from policyfuzz_services.jobs.envelope.rays import Ray
from policyfuzz_services.jobs.envelope.sweep import Sweep, nearness_ranks
from policyfuzz_services.jobs.observations import stated_value

_MOST_MAPS = 3
_LEAST_PER_MAP, _MOST_PER_MAP = 50, 1_000
_HALVINGS = 3
_NEIGHBOURS, _CANDIDATES, _REFINEMENTS = 6, 8, 2


@dataclass(frozen=True)
class Pair:
    rays: tuple[Ray, Ray]
    values: tuple[float, float]
    together: Share


def screen(
    sweep: Sweep, limits: dict[Ray, float], failing: Array, budget: int
) -> tuple[list[Pair], int]:
    """Tests pairs of rays at both their limits, and halves the field each round.

    A few tests easily miss a rare failure, so the pairs within the input `failing` stay in.
    Returns the pairs, worst first, and how many more there are than the budget could try.
    """
    every = [pair for pair in itertools.combinations(limits, 2) if pair[0].column != pair[1].column]
    needed = [ray for ray in limits if ray.leads_to(failing[ray.column])]

    def priority(pair: tuple[Ray, Ray]) -> tuple[bool, int]:
        # Coordinates that have a limit within their range are the likelier to add up.
        return not set(pair) <= set(needed), sum(limits[ray] == ray.values[-1] for ray in pair)

    every.sort(key=priority)
    pairs = every[: budget // _HALVINGS]
    if not pairs:
        return [], len(every)
    columns = np.array([[ray.column for ray in pair] for pair in pairs])
    values = np.array([[limits[ray] for ray in pair] for pair in pairs])
    tests, failures, order = np.zeros(len(pairs)), np.zeros(len(pairs)), np.arange(len(pairs))
    left, is_other = len(pairs), np.array([priority(pair)[0] for pair in pairs])
    for _ in range(_HALVINGS):
        rows = np.repeat(order[:left], budget // _HALVINGS // left)
        observed = sweep.test_at(columns[rows], values[rows])
        np.add.at(tests, rows, observed.complete)
        np.add.at(failures, rows, observed.failed)
        nearness = np.bincount(rows, nearness_ranks(observed), len(pairs))
        own = order[:left]
        rates = failures[own] / np.maximum(tests[own], 1)
        order[:left] = own[np.lexsort([nearness[own], is_other[own], -rates])]
        left = min(left, max(2 * _MOST_MAPS, left // 3))
    ranked = [
        Pair(pairs[n], tuple(values[n]), Share(count=failures[n], of=tests[n])) for n in order
    ]
    return ranked, len(every) - len(pairs)


def maps(sweep: Sweep, ranked: list[Pair], budget: int) -> list[PairMap]:
    worst: dict[tuple[int, int], Pair] = {}
    for pair in ranked:
        worst.setdefault((pair.rays[0].column, pair.rays[1].column), pair)
    chosen = list(worst.values())[: min(_MOST_MAPS, budget // _LEAST_PER_MAP)]
    found = [_map(sweep, pair, min(budget // len(chosen), _MOST_PER_MAP)) for pair in chosen]
    return [own for own in found if own.together.count or any(own.failed)]


def _map(sweep: Sweep, pair: Pair, budget: int) -> PairMap:
    """Half the tests cover both whole ranges, and the others go where neighbours disagree."""
    from scipy.stats import qmc

    columns = [ray.column for ray in pair.rays]
    grids = [_grid(sweep, column) for column in columns]
    points, failed = np.empty((0, 2)), np.empty(0, dtype=bool)

    def values_at(shares: Array) -> Array:
        return np.column_stack(
            [grid[(own * len(grid)).astype(int)] for grid, own in zip(grids, shares.T, strict=True)]
        )

    # Denser toward the ends, where a good policy fails first.
    even = qmc.Halton(2, seed=sweep.rng).random(budget // 2)
    new = np.minimum(np.sin(np.pi / 2 * even) ** 2, 1 - 1e-9)
    for _ in range(1 + _REFINEMENTS):
        observed = sweep.test_at([columns], values_at(new))
        points = np.vstack([points, new[observed.complete]])
        failed = np.append(failed, observed.failed[observed.complete])
        new = _near_boundary(points, failed, budget // 2 // _REFINEMENTS, sweep.rng)
    first, second = (ray.coordinate for ray in pair.rays)
    values = values_at(points)
    return PairMap(
        coordinates=(first.name, second.name),
        at=(stated_value(first, pair.values[0]), stated_value(second, pair.values[1])),
        together=pair.together,
        first=[stated_value(first, value) for value in values[:, 0]],
        second=[stated_value(second, value) for value in values[:, 1]],
        failed=failed.tolist(),
    )


def _grid(sweep: Sweep, column: int) -> Array:
    """The values of a coordinate from end to end, evenly spaced where it is a number."""
    coordinate = sweep.space.coordinates[column]
    every = np.unique(np.hstack([ray.values for ray in sweep.rays if ray.column == column]))
    if coordinate.labels:
        amounts = coordinate.amounts(every)
        return every if amounts is None else every[np.argsort(amounts)]
    spaced = (np.geomspace if coordinate.log else np.linspace)(every[0], every[-1], 1_000)
    return spaced if coordinate.kind == "real" else np.unique(np.rint(spaced))


def _near_boundary(points: Array, failed: Array, count: int, rng: np.random.Generator) -> Array:
    candidates = rng.random((_CANDIDATES * count, 2))
    if len(points) < _NEIGHBOURS:
        return candidates[:count]
    shares = failed[KDTree(points).query(candidates, _NEIGHBOURS)[1]].mean(axis=1)
    weights = shares * (1 - shares) + 0.005
    return candidates[rng.choice(len(candidates), count, replace=False, p=weights / weights.sum())]
