"""Counts a campaign's tests and crashes on a grid over one or two coordinates."""

import itertools
from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.queries import MapAxis, OutcomeMap
from policyfuzz_services.domain.spaces import Coordinate
from policyfuzz_services.metrics.queries.columns import marks, scanned
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import inputs_of

_FIRST_TESTS = 10_000
_LEAST_CELLS, _MOST_CELLS = 6, 32
_TESTS_IN_A_CELL = 8


def outcome_map(directory: CampaignDirectory, x: str | None, y: str | None) -> OutcomeMap:
    space = directory.manifest.environment.input_space
    places = {c.name: i for i, c in enumerate(space.coordinates) if c.varies}
    if not places:
        raise SetupError("This campaign's cases differ only in their seeds, so it has no map.")
    for name in (name for name in (x, y) if name is not None and name not in places):
        raise SetupError(f"No coordinate {name!r:.80} varies; {suggest(name, places)}")
    parts = _complete_tests(directory)
    first = [(np.zeros((0, space.dim)), np.zeros(0, dtype=bool))]
    while sum(len(own) for own, _ in first) < _FIRST_TESTS and (part := next(parts, None)):
        first.append(part)
    inputs, crashed = map(np.concatenate, zip(*first, strict=True))

    def edges(name: str, cells: int) -> Array:
        return _edges(space.coordinates[places[name]], inputs[:, places[name]], cells)

    def contrast(name: str) -> float:
        cells = _cells(inputs[:_FIRST_TESTS, places[name]], edges(name, _LEAST_CELLS))
        crashes = np.bincount(cells, crashed[:_FIRST_TESTS])
        return float((crashes**2 / np.maximum(np.bincount(cells), 1)).sum())

    others = iter(
        sorted((name for name in places if name not in (x, y)), key=contrast, reverse=True)
    )
    names = list(dict.fromkeys(filter(None, [x or next(others, None), y or next(others, None)])))
    fitting = (directory.summary().tests / _TESTS_IN_A_CELL) ** (1 / len(names))
    axes = {name: edges(name, int(np.clip(fitting, _LEAST_CELLS, _MOST_CELLS))) for name in names}
    shape = [len(own) - 1 for own in axes.values()]
    tests, crashes = np.zeros((2, np.prod(shape)), dtype=np.int64)
    for own, own_crashed in itertools.chain([(inputs, crashed)], parts):
        each = [_cells(own[:, places[name]], axes[name]) for name in names]
        cells = np.ravel_multi_index(each, shape, order="F")
        tests += np.bincount(cells, minlength=len(tests))
        crashes += np.bincount(cells[own_crashed], minlength=len(tests))
    across, *up = (MapAxis(coordinate=name, edges=own.tolist()) for name, own in axes.items())
    return OutcomeMap(
        x=across, y=up[0] if up else None, tests=tests.tolist(), crashes=crashes.tolist()
    )


def _complete_tests(directory: CampaignDirectory) -> Iterator[tuple[Array, Array]]:
    """Yields the inputs of the tests that passed or crashed, and which of them crashed."""
    for segment in directory.verify():
        table = scanned(directory, segment, ["input", "outcome"])
        crashed = marks(table, "outcome", "crash")
        complete = crashed | marks(table, "outcome", "pass")
        yield inputs_of(table, directory.manifest.environment)[complete], crashed[complete]


def _edges(coordinate: Coordinate, seen: Array, cells: int) -> Array:
    """A missing bound is taken from the values that were seen."""
    seen = seen if len(seen) else np.zeros(1)
    low = seen.min() if coordinate.low is None else coordinate.low
    high = seen.max() if coordinate.high is None else coordinate.high
    if coordinate.kind != "real" and (coordinate.labels or high - low < cells):
        return np.arange(low - 0.5, high + 1)
    space = np.geomspace if coordinate.log else np.linspace
    return np.asarray(space(low, high if high > low else low + 1, cells + 1))


def _cells(values: Array, edges: Array) -> Array:
    return np.searchsorted(edges[1:-1], values, side="right")
