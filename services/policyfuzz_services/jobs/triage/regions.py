"""Measures the region around a crash in which the same failure occurs, one coordinate at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage import rule_search
from policyfuzz_services.jobs.triage.episodes import Failure, Search, run_in_lockstep
from policyfuzz_services.jobs.triage.rule_search import Box
from policyfuzz_services.jobs.triage.rules import Choice, Interval, label_codes
from policyfuzz_services.jobs.triage.sampling import Variation

_SCAN_POINTS, _RETRIES, _SAMPLE_SIZE = 8, 3, 24
_MOST_NARROWINGS = 14
_MOST_UNSCREENED, _SMALLEST_GROUP, _SCREENING_TRIES, _UNCHANGED_SHARE = 12, 2, 10, 0.75
_SUFFICIENT_RATE = 0.95
_NARROW_SHARE, _SURROUNDING_WIDTHS, _CROWDED_RATE = 0.02, 8, 0.2
_CONTRACTION_FACTORS = (0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_SHARE_OF_BEST_RATE = 0.25


@dataclass(frozen=True)
class _Precision:
    """How finely a bound is located."""

    points: int
    """The values that are tried in each round of narrowing."""
    share_of_range: float
    """The tolerance as a share of the coordinate's range."""
    share_of_distance: float
    """The tolerance as a share of the distance from the crash to the bound. The smaller counts."""


_SHARP, _NOISY = _Precision(3, 0.002, 0.01), _Precision(12, 0.01, 0.1)


@dataclass(eq=False)
class Region:
    """The inputs around a shrunk crash that show the same failure. `measure` sets its `box`."""

    variation: Variation
    failure: Failure
    centre: Array
    redrawn: Array
    """A mask of the circumstances that the failure does not depend on."""
    recurrence: float
    """The failure's rate at the centre, with other seeds and those circumstances."""

    def __post_init__(self) -> None:
        self.box = Box(self.variation.space, {})
        self.noisy = self.recurrence < 1
        """Whether chance was seen to decide an outcome."""
        self._defining = self.variation.columns.defining(self.centre)
        self._needed = (self.variation.sides(self.centre) != 0) | self._defining
        self._gaps: dict[int, Array] = {}

    @property
    def depends_on_circumstances(self) -> bool:
        """Whether the failure recurs only if some circumstances keep their values.

        A circumstance is a coordinate that has no nominal value. The gaps and the commands of a
        sequence do not count, since they are part of the cause.
        """
        return bool((self.variation.circumstances & ~self.redrawn & ~self._defining).any())

    def measure(self) -> Search[None]:
        """Sets `box` to the bounds within which the failure occurs."""
        yield from self._measure_conditions(np.flatnonzero(self._needed).tolist())
        yield from self._cut_at_gaps()
        if (yield from self._rate_in(self.box)) < _SUFFICIENT_RATE:
            # It may also depend on a circumstance, or on an input that stays near nominal.
            variation = self.variation
            further = ~(self._needed | self.redrawn | variation.seeds) & variation.varies
            columns = np.flatnonzero(further & ~variation.columns.idle(self.centre))
            if len(columns) > _MOST_UNSCREENED:
                columns = yield from self._screen(columns)
            yield from self._measure_conditions(columns.tolist())
        yield from self._recentre()
        yield from self._drop_needless_conditions()

    def is_isolated(self, known: list[Box]) -> Search[bool]:
        """Returns whether the failure is rare just outside the box and the `known` ones.

        A narrow region with many more around it is what chance alone would produce.
        """
        variation, inputs = self.variation, np.tile(self.centre, (_SAMPLE_SIZE, 1))
        for column, (low, high) in self._closed_intervals().items():
            if high - low < _NARROW_SHARE * variation.scale[column]:
                reach = _SURROUNDING_WIDTHS * (high - low)
                inputs[:, column] = variation.rng.uniform(low - reach, high + reach, _SAMPLE_SIZE)
        inputs = variation.clip(inputs)
        inputs = inputs[~rule_search.in_any_box([self.box, *known], inputs)]
        if not len(inputs):
            return True
        checks = yield variation.redraw(inputs, self.redrawn)
        return bool(checks.has_failure(self.failure).mean() < _CROWDED_RATE)

    def tight_box(self) -> Search[Box]:
        """Returns the box, contracted toward the centre if few of the cases in it fail.

        That happens when the failing region is round, and leaves the box's corners empty.
        """
        if self.noisy or (yield from self._rate_in(self.box)) >= 2 * _SHARE_OF_BEST_RATE:
            return self.box
        box, rate = yield from self._widest_good_contraction(self.box)
        variation = self.variation
        is_numeric = variation.varies & ~(variation.categorical | variation.seeds)
        if rate < _SHARE_OF_BEST_RATE and 2 * len(self.box.intervals) > is_numeric.sum():
            # Sides that are each harmless alone may not be so together.
            low, high = self.box.clip(np.array([variation.low, variation.high])).tolist()
            names = [coordinate.name for coordinate in variation.space.coordinates]
            intervals = {
                column: Interval(coordinate=names[column], low=low[column], high=high[column])
                for column in np.flatnonzero(is_numeric).tolist()
            }
            closed = self.box.with_conditions(intervals)
            other, other_rate = yield from self._widest_good_contraction(closed)
            return other if other_rate > rate else box
        return box

    def _widest_good_contraction(self, box: Box) -> Search[tuple[Box, float]]:
        """Returns the widest contraction that fails often enough, and the highest rate of any.

        Often enough is `_SHARE_OF_BEST_RATE` of that highest rate.
        """
        boxes = [box, *(box.contract(self.centre, factor) for factor in _CONTRACTION_FACTORS)]
        rates = np.array((yield from run_in_lockstep(map(self._rate_in, boxes))))
        return boxes[int(np.argmax(rates >= _SHARE_OF_BEST_RATE * rates.max()))], rates.max()

    def _closed_intervals(self) -> dict[int, tuple[float, float]]:
        """Returns the box's intervals that have both a low and a high bound, by column."""
        return {
            column: (interval.low, interval.high)
            for column, interval in self.box.intervals.items()
            if interval.low is not None and interval.high is not None
        }

    def _measure_conditions(self, columns: Iterable[int]) -> Search[None]:
        """Measures the box's conditions on these coordinates anew."""
        columns = list(columns)
        conditions = yield from run_in_lockstep(map(self._find_condition, columns))
        self.box = self.box.with_conditions(dict(zip(columns, conditions, strict=True)))

    def _screen(self, columns: Array) -> Search[Array]:
        """Returns those of many coordinates whose random values make the failure rarer.

        They are drawn anew in groups, and a group that makes a difference is halved.
        """
        redrawn = self.redrawn | np.isin(np.arange(len(self.centre)), columns)
        checks = yield self.variation.redraw(np.tile(self.centre, (_SCREENING_TRIES, 1)), redrawn)
        if checks.has_failure(self.failure).mean() >= _UNCHANGED_SHARE * self.recurrence:
            return columns[:0]
        if len(columns) <= _SMALLEST_GROUP:
            return columns
        halves = yield from run_in_lockstep(map(self._screen, np.array_split(columns, 2)))
        return np.concatenate(halves)

    def _cut_at_gaps(self) -> Search[None]:
        """Cuts the box short where stored passes show that it spans a gap between two regions."""
        passing = self.variation.passing
        columns = np.flatnonzero(self._needed & ~self.variation.categorical).tolist()
        if self.noisy or not columns or not len(inside := passing[self.box.contains(passing)]):
            return
        shares = np.linspace(0, 1, _SCAN_POINTS)
        values = [np.unique(np.quantile(inside[:, c], shares, method="nearest")) for c in columns]
        marks = yield from run_in_lockstep(map(self._fails_at, columns, values))
        for column, tried, fails in zip(columns, values, marks, strict=True):
            if not fails.all():
                self._gaps[column] = tried[~fails]
        yield from self._measure_conditions(self._gaps)

    def _recentre(self) -> Search[None]:
        """Moves the centre toward the box's middle, and measures again if the box is ill filled.

        From near the edge of a round region, each coordinate can move only a little.
        """
        variation, middle = self.variation, self.centre.copy()
        if self.noisy or not self._closed_intervals() or len(self.box.intervals) < 2:
            return
        is_filled = (yield from self._rate_in(self.box)) >= _SUFFICIENT_RATE
        columns = list(self._closed_intervals() if is_filled else self.box.intervals)
        corners = self.box.clip(np.array([variation.low, variation.high]))
        middle[columns] = corners.mean(axis=0)[columns]
        steps = variation.clip(self.centre + np.outer([1, 0.5, 0.25], middle - self.centre))
        checks = yield variation.redraw(steps, self.redrawn)
        if len(failing := steps[checks.has_failure(self.failure)]):
            self.centre = failing[0]
            if not is_filled:
                yield from self._measure_conditions(self.box.intervals)

    def _drop_needless_conditions(self) -> Search[None]:
        """Drops the conditions on coordinates at nominal that matter only near the centre."""
        columns = [column for column in self.box.conditions if not self._needed[column]]
        if columns:
            searches = [self._rate_in(self.box), *map(self._rate_beyond_condition, columns)]
            inside, *beyond = yield from run_in_lockstep(searches)
            limit = inside / (3 if self.noisy else 2)
            needless = [c for c, rate in zip(columns, beyond, strict=True) if rate > limit]
            self.box = self.box.with_conditions(dict.fromkeys(needless))

    def _rate_in(self, box: Box) -> Search[float]:
        """Returns the failure's rate on random cases in a box."""
        return self._rate_on(self.variation.sample_in(box, _SAMPLE_SIZE))

    def _rate_beyond_condition(self, column: int) -> Search[float]:
        """Returns the failure's rate on cases that meet all the box's conditions but this one."""
        without = self.box.with_conditions({column: None})
        drawn = self.variation.sample_in(without, 20 * _SAMPLE_SIZE)
        beyond = drawn[~self.box.contains(drawn.inputs)][:_SAMPLE_SIZE]
        return (yield from self._rate_on(beyond)) if len(beyond) else 0.0

    def _rate_on(self, cases: Cases) -> Search[float]:
        """Runs the cases, and returns the share of their complete episodes that have the failure.

        For a failure of the agent alone, the crashes that the validator shares are left out.
        """
        checks = yield cases
        judged = checks.could_show(self.failure).sum()
        return float(checks.has_failure(self.failure).sum() / max(1, judged))

    def _fails_at(self, column: int, values: Array) -> Search[Array]:
        """Returns a mask of one coordinate's values with which the centre still fails."""
        inputs = np.tile(self.centre, (len(values), 1))
        inputs[:, column] = values
        checks = yield self.variation.redraw(self.variation.clip(inputs), self.redrawn)
        fails = checks.has_failure(self.failure)
        # A coordinate at nominal is no cause merely because the validator fails elsewhere on it.
        return fails if self._needed[column] else fails | ~checks.could_show(self.failure)

    def _find_condition(self, column: int) -> Search[Interval | Choice | None]:
        """Returns the values of one coordinate with which the centre fails; None for all."""
        variation = self.variation
        if variation.categorical[column]:
            return (yield from self._find_failing_labels(column))
        ends = (variation.low[column], variation.high[column])
        low, high = yield from run_in_lockstep(self._find_bound(column, end) for end in ends)
        return rule_search.interval_condition(variation.space.coordinates[column], low, high)

    def _find_failing_labels(self, column: int) -> Search[Choice | None]:
        """Returns the labels of one coordinate with which the centre fails; None for all."""
        coordinate, current = self.variation.space.coordinates[column], self.centre[column]
        codes = np.array(list(label_codes(coordinate).values()), dtype=np.float64)
        tries = 1 + _RETRIES if self.noisy else 1
        fails = yield from self._fails_at(column, np.repeat(codes, tries))
        kept = fails.reshape(-1, tries).mean(axis=1) >= self.recurrence / 2
        amounts = coordinate.amounts(np.append(codes, current))
        nominal = self.variation.nominal[column]
        if self._needed[column] and coordinate.nominal is not None and amounts is not None:
            sides = np.sign(amounts - amounts[:-1][codes == nominal])
            kept &= kept[codes == nominal] | (sides[:-1] == sides[-1])
        labels = set(map(coordinate.show, codes[kept | (codes == current)]))
        return rule_search.choice_condition(coordinate, labels)

    def _find_bound(self, column: int, end: float) -> Search[float | None]:
        """Returns where the failure stops between the centre and `end`; None if it does not."""
        start, nominal = self.centre[column], self.variation.nominal[column]
        if start == end:
            return None
        count = _SCAN_POINTS if self._needed[column] else 2
        grid = np.hstack([np.linspace(start, end, count + 1), nominal, self._gaps.get(column, [])])
        points = np.append(self._values_between(column, start, end, grid), end)
        fails = yield from self._fails_at(column, points)
        for first in np.flatnonzero(~fails).tolist():
            if (yield from self._passes_again(column, points[first])):
                inner = points[first - 1] if first else start
                return (yield from self._narrow_bound(column, inner, points[first]))
        return None

    def _narrow_bound(self, column: int, inner: float, outer: float) -> Search[float]:
        """Locates a bound between a value that fails (`inner`) and one that passes (`outer`)."""
        for _ in range(_MOST_NARROWINGS):
            precision = _NOISY if self.noisy else _SHARP
            tolerance = min(
                precision.share_of_range * self.variation.scale[column],
                precision.share_of_distance * abs(inner - self.centre[column]),
            )
            grid = np.linspace(inner, outer, precision.points + 2)
            points = self._values_between(column, inner, outer, grid)
            if abs(outer - inner) <= tolerance or not len(points):
                break
            fails = yield from self._fails_at(column, points)
            # The bound is where the rate falls to half of that at the centre.
            excess = np.cumsum(np.append(0, fails - self.recurrence / 2))
            cut = int(excess.argmax() if self.noisy else np.append(fails, False).argmin())
            inner, outer = np.concatenate([[inner], points, [outer]])[cut : cut + 2]
        return rule_search.round_bound(inner, outer, self.variation.space.coordinates[column])

    def _passes_again(self, column: int, value: float) -> Search[bool]:
        """Returns whether a value that passed once also mostly passes with other seeds."""
        fails = yield from self._fails_at(column, np.full(_RETRIES, value))
        self.noisy |= bool(fails.any())
        return bool(fails.sum() / (_RETRIES + 1) < self.recurrence / 2)

    def _values_between(self, column: int, start: float, end: float, values: Array) -> Array:
        """Returns the allowed values strictly between two others, in order from `start`."""
        values = np.unique(np.round(values) if self.variation.discrete[column] else values)
        values = values[(values - start) * (end - values) > 0]
        return np.asarray(values if start < end else values[::-1])
