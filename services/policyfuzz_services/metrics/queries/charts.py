"""The data of the dashboard's charts: a map of outcomes, and running totals over the tests."""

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
_MOST_POINTS = 512
_MET_COLUMN = f"extra_{MET_CRASH_RULE}"


def outcome_map(directory: CampaignDirectory, x: str | None, y: str | None) -> OutcomeMap:
    """Counts a campaign's tests and crashes on a grid over the coordinates `x` and `y`.

    A coordinate that is None becomes the one along which the first tests' crash rates differ most.
    """
    space = directory.manifest.environment.input_space
    indices = {c.name: i for i, c in enumerate(space.coordinates) if c.varies}
    if not indices:
        raise SetupError("This campaign's cases differ only in their seeds, so it has no map.")
    for name in (x, y):
        if name is not None and name not in indices:
            raise SetupError(f"No coordinate {name!r:.80} varies; {suggest(name, indices)}")
    parts = _read_judged_tests(directory)
    first = [(np.zeros((0, space.dim)), np.zeros(0, dtype=bool))]
    while sum(len(rows) for rows, _ in first) < _FIRST_TESTS and (part := next(parts, None)):
        first.append(part)
    inputs, crashed = map(np.concatenate, zip(*first, strict=True))

    def edges(name: str, cells: int) -> Array:
        """Returns the edges of about so many cells along the named coordinate."""
        return _cell_edges(space.coordinates[indices[name]], inputs[:, indices[name]], cells)

    def contrast(name: str) -> float:
        """Returns a score that grows with how unevenly crashes lie along the named coordinate."""
        cells = _cell_indices(inputs[:_FIRST_TESTS, indices[name]], edges(name, _LEAST_CELLS))
        crashes = np.bincount(cells, crashed[:_FIRST_TESTS])
        return float((crashes**2 / np.maximum(np.bincount(cells), 1)).sum())

    others = iter(
        sorted((name for name in indices if name not in (x, y)), key=contrast, reverse=True)
    )
    names = list(dict.fromkeys(filter(None, [x or next(others, None), y or next(others, None)])))
    fitting = (directory.summary().tests / _TESTS_IN_A_CELL) ** (1 / len(names))
    axes = {name: edges(name, int(np.clip(fitting, _LEAST_CELLS, _MOST_CELLS))) for name in names}
    shape = [len(bounds) - 1 for bounds in axes.values()]
    tests, crashes = np.zeros((2, np.prod(shape)), dtype=np.int64)
    for part_inputs, part_crashed in itertools.chain([(inputs, crashed)], parts):
        axis_cells = [_cell_indices(part_inputs[:, indices[name]], axes[name]) for name in names]
        cells = np.ravel_multi_index(axis_cells, shape, order="F")
        tests += np.bincount(cells, minlength=len(tests))
        crashes += np.bincount(cells[part_crashed], minlength=len(tests))
    across, *up = (MapAxis(coordinate=name, edges=bounds.tolist()) for name, bounds in axes.items())
    return OutcomeMap(
        x=across, y=up[0] if up else None, tests=tests.tolist(), crashes=crashes.tolist()
    )


def _read_judged_tests(directory: CampaignDirectory) -> Iterator[tuple[Array, Array]]:
    """Yields the inputs of the tests that passed or crashed, and which of them crashed."""
    for segment in directory.verify():
        table = scan_segment(directory, segment, ["input", "outcome"])
        crashed = rows_with_word(table, "outcome", "crash")
        complete = crashed | rows_with_word(table, "outcome", "pass")
        yield inputs_from_table(table, directory.manifest.environment)[complete], crashed[complete]


def _cell_edges(coordinate: Coordinate, seen: Array, cells: int) -> Array:
    """Returns the edges of the cells along a coordinate, with one cell for each of few choices.

    A bound that the coordinate lacks is taken from the values that were seen.
    """
    seen = seen if len(seen) else np.zeros(1)
    low = seen.min() if coordinate.low is None else coordinate.low
    high = seen.max() if coordinate.high is None else coordinate.high
    if coordinate.kind != "real" and (coordinate.labels or high - low < cells):
        return np.arange(low - 0.5, high + 1)
    space = np.geomspace if coordinate.log else np.linspace
    return np.asarray(space(low, high if high > low else low + 1, cells + 1))


def _cell_indices(values: Array, edges: Array) -> Array:
    """Returns each value's cell. Values beyond the edges go into the first or the last."""
    return np.searchsorted(edges[1:-1], values, side="right")


class TrendReader:
    """Keeps a campaign's running totals up to date by reading only its new segments.

    Threads may share a reader. It holds 8 bytes for each distinct crash.
    """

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
        """Returns the campaign's manifest, summary and trend as of its last checkpoint."""
        with self._lock:
            summary = self._directory.summary()
            for segment in self._directory.verify():
                if self._tests <= segment.first_id < summary.tests:
                    self._add_segment(segment)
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

    def _add_segment(self, segment: Segment) -> None:
        """Extends the running totals by the tests of the next segment."""
        stored = self._directory.columns()
        # Where no margin is stored, the return is the margin.
        margin = "margin" if "margin" in stored else "return"
        columns = ["outcome", "verdict", "seconds", "trajectory_hash", margin]
        if _MET_COLUMN in stored:
            columns.append(_MET_COLUMN)
        table = scan_segment(self._directory, segment, columns)
        crashed = rows_with_word(table, "outcome", "crash")
        met = crashed & (table[_MET_COLUMN].to_numpy() == 1) if _MET_COLUMN in stored else crashed
        counted = np.flatnonzero(crashed & ~rows_with_word(table, "verdict", "unconfirmed"))
        distinct = counted[self._trajectories.add(table["trajectory_hash"].to_numpy()[counted])]
        judged = crashed | rows_with_word(table, "outcome", "pass")
        margins = np.where(judged, table[margin], np.nan)
        least = np.fmin(np.fmin.accumulate(margins), self._last[3])

        self._met_crash_rule += int(met.sum())
        if self._first_crash is None and len(counted):
            self._first_crash = segment.first_id + int(counted[0])
        self._tests += segment.rows
        while self._tests > _MOST_POINTS * self._gap:
            self._gap *= 2
        rows = np.arange(-(segment.first_id + 1) % self._gap, segment.rows, self._gap)
        rows = np.append(rows, segment.rows - 1)
        counts = self._last[2] + np.searchsorted(distinct, rows, side="right")
        seconds = table["seconds"].to_numpy()[rows]
        points = np.column_stack([segment.first_id + rows + 1, seconds, counts, least[rows]])
        self._points = np.vstack([self._points[self._points[:, 0] % self._gap == 0], points[:-1]])
        self._last = points[-1]
