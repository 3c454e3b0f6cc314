"""What fails in combination: pairs of coordinates, and the failure of the least severity.

A pair is of interest if it fails where each of its coordinates is tolerable alone.

Severity is a largest share, so the mildest failure tends to have every coordinate that matters
equally far out. Its search therefore breeds the *sides* that the coordinates take, and tries each
choice of sides a little below the least severity that has failed.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.envelope.models import Mildest, PairMap
from policyfuzz_services.jobs.envelope.sweep import Ray, Sweep, nearness_ranks
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.jobs.scores import ScoredCases, reported_value

_MAX_MAPS = 3
_MIN_TESTS_PER_MAP, _MAX_TESTS_PER_MAP = 50, 1_000
_SCREENING_ROUNDS = 3
_NEIGHBOURS, _CANDIDATES, _REFINEMENTS = 6, 8, 2
_SEARCH_SHARE, _RECURRENCE_SHARE = 0.75, 0.15
_ROUNDS, _MIN_TESTS_PER_ROUND = 10, 8
_PARENT_SHARE, _NEW_CIRCUMSTANCES_SHARE = 0.25, 0.3
_MAX_RECURRENCE_TESTS = 400


@dataclass(frozen=True)
class Pair:
    """Two coordinates, a value on one side of each, and the failures with both values."""

    rays: tuple[Ray, Ray]
    values: tuple[float, float]
    together: Share


def screen_pairs(
    sweep: Sweep, limits: dict[Ray, float], failing: Array, budget: int
) -> tuple[list[Pair], int]:
    """Tests pairs of coordinates at both their limits, and keeps the worst third each round.

    A few tests easily miss a rare failure, so the pairs within the input `failing` stay in.
    Returns the pairs, worst first, and how many more there are than the budget could try.
    """
    every = [pair for pair in itertools.combinations(limits, 2) if pair[0].column != pair[1].column]
    needed = [ray for ray in limits if ray.is_on_side(failing[ray.column])]

    def priority(pair: tuple[Ray, Ray]) -> tuple[bool, int]:
        """Returns a sort key that puts the pairs first that are likeliest to fail together."""
        # Coordinates that have a limit within their range are the likelier to add up.
        return not set(pair) <= set(needed), sum(limits[ray] == ray.values[-1] for ray in pair)

    every.sort(key=priority)
    pairs = every[: budget // _SCREENING_ROUNDS]
    if not pairs:
        return [], len(every)
    columns = np.array([[ray.column for ray in pair] for pair in pairs])
    values = np.array([[limits[ray] for ray in pair] for pair in pairs])
    tests, failures, order = np.zeros(len(pairs)), np.zeros(len(pairs)), np.arange(len(pairs))
    remaining, is_other = len(pairs), np.array([priority(pair)[0] for pair in pairs])
    for _ in range(_SCREENING_ROUNDS):
        rows = np.repeat(order[:remaining], budget // _SCREENING_ROUNDS // remaining)
        scored = sweep.test_at(columns[rows], values[rows])
        np.add.at(tests, rows, scored.complete)
        np.add.at(failures, rows, scored.failed)
        nearness = np.bincount(rows, nearness_ranks(scored), len(pairs))
        field = order[:remaining]
        rates = failures[field] / np.maximum(tests[field], 1)
        order[:remaining] = field[np.lexsort([nearness[field], is_other[field], -rates])]
        remaining = min(remaining, max(2 * _MAX_MAPS, remaining // 3))
    ranked = [
        Pair(pairs[n], tuple(values[n]), Share(count=failures[n], of=tests[n])) for n in order
    ]
    return ranked, len(every) - len(pairs)


def map_worst_pairs(sweep: Sweep, ranked: list[Pair], budget: int) -> list[PairMap]:
    """Returns maps of the first few `ranked` pairs, without those in which nothing fails."""
    worst: dict[tuple[int, int], Pair] = {}
    for pair in ranked:
        worst.setdefault((pair.rays[0].column, pair.rays[1].column), pair)
    chosen = list(worst.values())[: min(_MAX_MAPS, budget // _MIN_TESTS_PER_MAP)]
    maps = [
        _map_pair(sweep, pair, min(budget // len(chosen), _MAX_TESTS_PER_MAP)) for pair in chosen
    ]
    return [pair_map for pair_map in maps if pair_map.together.count or any(pair_map.failed)]


def search_mildest_failure(sweep: Sweep, budget: int) -> ScoredCases | None:
    """Searches by evolution for the failing case of the least severity; None if none fails."""
    count = int(_SEARCH_SHARE * budget)
    rounds = max(1, min(_ROUNDS, count // _MIN_TESTS_PER_ROUND))
    parents, cut = list(sweep.mildest), 0.4
    for _ in range(rounds):
        if not (least := _least_severity(sweep)):
            break
        size = max(count // rounds, 1)
        severities = least * (1 - cut * sweep.rng.random(size)) if sweep.mildest else np.ones(size)
        scored = sweep.test(_breed_cases(sweep, parents, severities))
        # Smaller steps once large ones no longer fail.
        cut = cut if scored.failed.mean() > _PARENT_SHARE / 2 else max(0.6 * cut, 0.03)
        best = np.argsort(nearness_ranks(scored), kind="stable")[: int(_PARENT_SHARE * size) + 1]
        parents = [scored[best], *(batch[:2] for batch in sweep.mildest)]
    spare = budget - count - int(_RECURRENCE_SHARE * budget)
    return _simplify_mildest(sweep, spare) if sweep.mildest else None


def confirm_mildest_failure(
    sweep: Sweep, mildest: ScoredCases | None, budget: int, info: EnvironmentInfo
) -> Mildest | None:
    """Returns the mildest failure as a result reports it, having measured how often it recurs.

    The tests since the search may have found a milder one than `mildest`.
    """
    if not sweep.mildest:
        return None
    repeats = min(int(_RECURRENCE_SHARE * budget) + 1, _MAX_RECURRENCE_TESTS)
    if mildest is None or _least_severity(sweep) < sweep.severities(mildest.cases.inputs).max():
        before = sweep.tests
        mildest = _simplify_mildest(sweep, repeats // 2)
        repeats -= sweep.tests - before
    again = sweep.test_at([sweep.columns], mildest.cases.inputs[[0] * repeats][:, sweep.columns])
    severities = sweep.severities(mildest.cases.inputs)[0]
    names = [sweep.space.coordinates[column].name for column in sweep.columns]
    return Mildest(
        **dict(mildest.failing_case(0, info)),
        severity=severities.max(),
        needs=[name for name, severity in zip(names, severities, strict=True) if severity],
        recurs=Share(count=again.failed.sum(), of=again.complete.sum()),
    )


def _map_pair(sweep: Sweep, pair: Pair, budget: int) -> PairMap:
    """Tests a pair of coordinates over both whole ranges, and returns which tests failed.

    Half the tests cover the ranges, and the others go where neighbours disagree.
    """
    from scipy.stats import qmc

    columns = [ray.column for ray in pair.rays]
    grids = [_value_grid(sweep, column) for column in columns]
    points, failed = np.empty((0, 2)), np.empty(0, dtype=bool)

    def values_at(shares: Array) -> Array:
        """Returns the pair's values at points of the unit square."""
        axes = zip(grids, shares.T, strict=True)
        return np.column_stack([grid[(axis * len(grid)).astype(int)] for grid, axis in axes])

    # Denser toward the ends, where a good policy fails first.
    even = qmc.Halton(2, seed=sweep.rng).random(budget // 2)
    new = np.minimum(np.sin(np.pi / 2 * even) ** 2, 1 - 1e-9)
    for _ in range(1 + _REFINEMENTS):
        scored = sweep.test_at([columns], values_at(new))
        points = np.vstack([points, new[scored.complete]])
        failed = np.append(failed, scored.failed[scored.complete])
        new = _draw_near_boundary(points, failed, budget // 2 // _REFINEMENTS, sweep.rng)
    first, second = (ray.coordinate for ray in pair.rays)
    values = values_at(points)
    return PairMap(
        coordinates=(first.name, second.name),
        at=(reported_value(first, pair.values[0]), reported_value(second, pair.values[1])),
        together=pair.together,
        first=[reported_value(first, value) for value in values[:, 0]],
        second=[reported_value(second, value) for value in values[:, 1]],
        failed=failed.tolist(),
    )


def _value_grid(sweep: Sweep, column: int) -> Array:
    """Returns a coordinate's values from end to end, evenly spaced where it is a number."""
    coordinate = sweep.space.coordinates[column]
    every = np.unique(np.hstack([ray.values for ray in sweep.rays if ray.column == column]))
    if coordinate.labels:
        amounts = coordinate.amounts(every)
        return every if amounts is None else every[np.argsort(amounts)]
    spaced = (np.geomspace if coordinate.log else np.linspace)(every[0], every[-1], 1_000)
    return spaced if coordinate.kind == "real" else np.unique(np.rint(spaced))


def _draw_near_boundary(
    points: Array, failed: Array, count: int, rng: np.random.Generator
) -> Array:
    """Returns `count` points of the unit square, mostly where nearby tests disagree."""
    candidates = rng.random((_CANDIDATES * count, 2))
    if len(points) < _NEIGHBOURS:
        return candidates[:count]
    shares = failed[KDTree(points).query(candidates, _NEIGHBOURS)[1]].mean(axis=1)
    weights = shares * (1 - shares) + 0.005
    return candidates[rng.choice(len(candidates), count, replace=False, p=weights / weights.sum())]


def _least_severity(sweep: Sweep) -> float:
    """Returns the severity of the mildest failure so far; 1 if there is none."""
    return float(sweep.severities(sweep.mildest[0].cases.inputs[:1]).max()) if sweep.mildest else 1


def _breed_cases(sweep: Sweep, parents: list[ScoredCases], severities: Array) -> Cases:
    """Returns a new case at each severity, by crossover and mutation of two parents.

    What is inherited is the direction from nominal in which each coordinate lies.
    """
    rng, count = sweep.rng, len(severities)
    cases = sweep.draw_nominal_cases(count)
    known = ScoredCases.concatenate(parents).cases if parents else cases
    first, second = (known[rng.integers(len(known), size=count)] for _ in range(2))
    is_kept = rng.random(count) >= _NEW_CIRCUMSTANCES_SHARE
    inputs = np.where(is_kept[:, None], first.inputs, cases.inputs)
    mixed = np.where(rng.random(inputs.shape) < 0.5, first.inputs, second.inputs)
    columns = sorted({ray.column for ray in sweep.chosen})
    inputs[:, sweep.columns] = sweep.nominal[sweep.columns]
    for column in columns:
        rays = [ray for ray in sweep.chosen if ray.column == column]
        sides = np.full(count, -1)
        for number, ray in enumerate(rays):
            sides[ray.is_on_side(mixed[:, column])] = number
        # One more side than there are rays leaves the coordinate at nominal.
        is_changed = rng.random(count) < np.where(sides < 0, 0.7, 0.7 / len(columns))
        weights = np.append(np.ones(len(rays)), 0.3)
        drawn = rng.choice(len(weights), count, p=weights / weights.sum())
        sides = np.where(is_changed, drawn, sides)
        for number, ray in enumerate(rays):
            inputs[sides == number, column] = ray.values_at_severity(severities[sides == number])
    return Cases.of(inputs, np.where(is_kept, first.env_seeds, cases.env_seeds))


def _simplify_mildest(sweep: Sweep, budget: int) -> ScoredCases:
    """Returns the mildest failure with every coordinate that it does not need at nominal."""
    mildest = sweep.mildest[0][:1]
    moved = [n for n in sweep.columns if mildest.cases.inputs[0, n] != sweep.nominal[n]]
    for column in moved[: max(budget, 0)]:
        inputs = mildest.cases.inputs.copy()
        inputs[0, column] = sweep.nominal[column]
        without = sweep.test(Cases.of(inputs, mildest.cases.env_seeds))
        mildest = without if without.failed[0] else mildest
    return mildest
