"""A campaign's running totals over its tests, kept up to date by reading only new segments.

Counts a campaign's tests and crashes on a grid over one or two coordinates.
"""

import itertools
import threading
from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.failures import MET_CRASH_RULE
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.summary import MapAxis, OutcomeMap, Overview, Trend
from policyfuzz_services.metrics.queries.pages import rows_with_word, scan_segment
from policyfuzz_services.metrics.store.checkpoints import Segment
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import inputs_from_table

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
        table = scan_segment(directory, segment, ["input", "outcome"])
        crashed = rows_with_word(table, "outcome", "crash")
        complete = crashed | rows_with_word(table, "outcome", "pass")
        yield inputs_from_table(table, directory.manifest.environment)[complete], crashed[complete]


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


_MOST_POINTS = 512
_MET = f"extra_{MET_CRASH_RULE}"


class TrendReader:
    """Threads may share it. It holds 8 bytes for each distinct crash."""

    def __init__(self, directory: CampaignDirectory) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._tests = self._met_crash_rule = 0
        self._first_crash: int | None = None
        self._trajectories = HashSet()
        # Rows of tests, seconds, distinct crashes and the least margin, at each multiple of _gap.
        self._points, self._gap = np.zeros((0, 4)), 1
        self._last = np.array([0, 0, 0, np.nan])

    def overview(self) -> Overview:
        with self._lock:
            summary = self._directory.summary()
            for segment in self._directory.verify():
                if self._tests <= segment.first_id < summary.tests:
                    self._add(segment)
            earlier = self._points[self._points[:, 0] < self._tests]
            tests, seconds, distinct, least = np.vstack([earlier, self._last]).T.tolist()
            return Overview(
                manifest=self._directory.manifest,
                summary=summary,
                trend=Trend(
                    tests=tests, seconds=seconds, distinct_crashes=distinct, least_margins=least
                ),
                met_crash_rule=self._met_crash_rule,
                first_crash=self._first_crash,
            )

    def _add(self, segment: Segment) -> None:
        stored = self._directory.columns()
        # The first release stored no margins, and they would have been the returns.
        margin = "margin" if "margin" in stored else "return"
        columns = ["outcome", "verdict", "seconds", "trajectory_hash", margin]
        table = scan_segment(self._directory, segment, columns + [_MET] * (_MET in stored))
        crashed = rows_with_word(table, "outcome", "crash")
        met = crashed & (table[_MET].to_numpy() == 1) if _MET in stored else crashed
        counted = np.flatnonzero(crashed & ~rows_with_word(table, "verdict", "unconfirmed"))
        distinct = counted[self._trajectories.add(table["trajectory_hash"].to_numpy()[counted])]
        margins = np.where(
            crashed | rows_with_word(table, "outcome", "pass"), table[margin], np.nan
        )
        least = np.fmin(np.fmin.accumulate(margins), self._last[3])

        self._met_crash_rule += int(met.sum())
        if self._first_crash is None and len(counted):
            self._first_crash = segment.first_id + int(counted[0])
        self._tests += segment.rows
        while self._tests > _MOST_POINTS * self._gap:
            self._gap *= 2
        rows = np.arange(-(segment.first_id + 1) % self._gap, segment.rows, self._gap)
        rows = np.append(rows, segment.rows - 1)
        found = self._last[2] + np.searchsorted(distinct, rows, side="right")
        seconds = table["seconds"].to_numpy()[rows]
        points = np.column_stack([segment.first_id + rows + 1, seconds, found, least[rows]])
        self._points = np.vstack([self._points[self._points[:, 0] % self._gap == 0], points[:-1]])
        self._last = points[-1]
