"""Explains each column of a script's observation: what it shows, how scaled, and how old."""

from dataclasses import dataclass, field

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.derivation.clocks import Clock, Gate, Gates, fit_clock
from policyfuzz_services.robot.scripts.derivation.fitting import agree, fit_line, shortest
from policyfuzz_services.robot.scripts.derivation.sources import (
    BASE_HEIGHT,
    Samples,
    Source,
    list_sources,
    starts_blind,
)

_MAX_STRIDE, _MAX_AGE = 10, 2
_COMPARED_ROWS, _FEWEST_ROWS, _MAX_TRIALS = 400, 8, 48
_EXACT_CORRELATION, _CLOSE_CORRELATION = 0.9999, 0.8


@dataclass(frozen=True, kw_only=True)
class Match:
    """A column that is `scale * (element + offset)`, within any clip and behind any gate."""

    source: Source
    element: int
    scale: float
    offset: float
    gate: Gate | None = None
    is_clipped: tuple[bool, bool] = (False, False)
    """Whether a clip made the column's least value, and its largest."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """What a column shows: a constant, a clock, or any one of its matches."""

    extremes: tuple[float, float]
    constant: float | None = None
    clock: Clock | None = None
    matches: list[Match] = field(default_factory=list)
    problem: str = ""
    """Why nothing explains the column, if that is so."""


@dataclass(frozen=True)
class Column:
    """One column of an observation: a reading that is so many policy steps old."""

    reading: Reading
    age: int


def explain_columns(observed: Array, samples: Samples) -> list[Column]:
    """Explains each column of the values that a script observed in the rows of `samples`."""
    matcher, parents = _Matcher(samples), _find_parents(observed, samples.steps)
    roots: dict[bytes, Column] = {}
    columns = []
    for index in range(observed.shape[1]):
        root, age = index, 0
        while root in parents:
            root, stride = parents[root]
            age += stride
        if (key := observed[:, root].tobytes()) not in roots:
            roots[key] = matcher.explain(observed[:, root].astype(np.float64))
        columns.append(Column(roots[key].reading, roots[key].age + age))
    return _refuse_height_scan(columns)


def _find_parents(observed: Array, steps: Array) -> dict[int, tuple[int, int]]:
    """Returns for each column of a history the column that it repeats, and how many steps later."""
    parents: dict[int, tuple[int, int]] = {}
    varying = np.flatnonzero(np.ptp(observed, axis=0) > 0).tolist()
    for stride in range(1, _MAX_STRIDE + 1):
        later, early = np.flatnonzero(steps >= stride), np.flatnonzero(steps < stride)
        # Adding 0 turns -0 into 0.
        by_values = {v.tobytes(): i for i, v in enumerate((observed[later - stride] + 0).T)}
        for index in set(varying) - parents.keys():
            parent = by_values.get((observed[later, index] + 0).tobytes(), index)
            start, first = observed[early, index], observed[early - steps[early], parent]
            if parent != index and (not start.any() or np.array_equal(start, first)):
                parents[index] = parent, stride
    return parents


class _Matcher:
    """Compares columns with every element of every source."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._gates, sources = samples, Gates(samples), list_sources(samples)
        self._first_step = int(starts_blind(samples.replays[0].trace))
        self._table = np.hstack([source.values for source in sources])
        self._elements = [(s, element) for s in sources for element in range(s.values.shape[1])]

    def explain(self, values: Array) -> Column:
        """Returns the explanation of a column that repeats no other."""
        extremes = float(values.min()), float(values.max())
        for age in range(_MAX_AGE + 1):
            rows = np.flatnonzero(self._samples.steps >= age + self._first_step)
            column, rows = values[rows], rows - age
            if np.ptp(column) < 1e-7 * (1 + abs(column[0])):
                return Column(Reading(extremes=extremes, constant=shortest(column[0])), age)
            if matches := self._matches(column, rows):
                return Column(Reading(extremes=extremes, matches=matches), age)
            if clock := fit_clock(column, rows, self._samples, self._gates):
                return Column(Reading(extremes=extremes, clock=clock), age)
        return Column(Reading(extremes=extremes, problem=self._problem(values)), 0)

    def _correlations(self, column: Array, rows: Array) -> Array:
        """Returns the size of the correlation of a column with each element, in some rows."""
        some = np.linspace(0, len(rows) - 1, min(len(rows), _COMPARED_ROWS)).astype(int)
        table, column = self._table[rows[some]], column[some] - column[some].mean()
        table -= table.mean(axis=0)
        sizes = np.sqrt(np.einsum("ij,ij->j", table, table) * (column @ column))
        return np.asarray(np.abs(column @ table) / (sizes + 1e-18))

    def _matches(self, column: Array, rows: Array) -> list[Match]:
        """Returns every element of which a column is a scaled, clipped or gated copy."""
        low, high = column.min(), column.max()
        is_plain = (column != 0) & (column > low) & (column < high)
        if is_plain.sum() < _FEWEST_ROWS:
            return []
        correlations = self._correlations(column[is_plain], rows[is_plain])
        matches = []
        for index in np.flatnonzero(correlations > _EXACT_CORRELATION)[:_MAX_TRIALS].tolist():
            values, (source, element) = self._table[rows, index], self._elements[index]
            rough = np.polyval(np.polyfit(values[is_plain], column[is_plain], 1), values[is_plain])
            if not agree(rough / 10, column[is_plain] / 10).all():
                continue
            scale, intercept = fit_line(values[is_plain], column[is_plain])
            if not scale:
                continue
            offset = fit_line(values[is_plain], column[is_plain] / scale)[1] if intercept else 0.0
            expected, gate = scale * (values + offset), None
            is_wrong = ~agree(expected.clip(low, high), column)
            if is_wrong.any():
                is_off = not column[is_wrong].any()
                if not (is_off and (gate := self._gates.find(rows[column != 0], rows[is_wrong]))):
                    continue
            beyond = expected[~agree(expected, column) & ~is_wrong]
            matches.append(
                Match(
                    source=source,
                    element=element,
                    scale=scale,
                    offset=offset,
                    gate=gate,
                    is_clipped=(bool((beyond < low).any()), bool((beyond > high).any())),
                )
            )
        return matches

    def _problem(self, column: Array) -> str:
        """Returns words for why a column has no explanation."""
        # A few huge values would decide the correlation alone.
        rows = np.flatnonzero(np.abs(column) <= np.quantile(np.abs(column), 0.95))
        correlations = self._correlations(column[rows], rows)
        if correlations.max() < _CLOSE_CORRELATION:
            return "no term, sensor, command or steady clock is like it"
        source = self._elements[int((correlations > correlations.max() - 0.01).argmax())][0]
        return (
            f"it is like {source.label} but not equal to it, as after a filter, an estimator, "
            "added noise or a switch"
        )


def _refuse_height_scan(columns: list[Column]) -> list[Column]:
    """Marks columns that all show the base's height, as a height scan does on a flat floor."""
    heights = [
        column
        for column in columns
        if not column.age and any(m.source.text == BASE_HEIGHT for m in column.reading.matches)
    ]
    if len(heights) <= _MAX_AGE + 1:
        return columns
    scan = Reading(extremes=(0, 0), problem="it may be a height scan, which a flat floor hides")
    readings = {column.reading for column in heights}
    return [Column(scan, c.age) if c.reading in readings else c for c in columns]
