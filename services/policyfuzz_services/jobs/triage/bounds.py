"""Measures the region around a crash in which the same failure occurs, one coordinate at a time."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.triage import rules
from policyfuzz_services.jobs.triage.boxes import Box, choice, in_any, interval
from policyfuzz_services.jobs.triage.failures import Failure
from policyfuzz_services.jobs.triage.probing import Search, together
from policyfuzz_services.jobs.triage.rules import Choice, Interval, round_bound
from policyfuzz_services.jobs.triage.variation import Variation

_STOPS, _RETRIES, _SAMPLE = 8, 3, 24
_MOST_NARROWINGS = 14
_SUFFICIENT_RATE = 0.95
_NARROW, _SURROUNDING_WIDTHS, _CROWDED_RATE = 0.02, 8, 0.2
_FACTORS = (0.85, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_SHARE_OF_BEST_RATE = 0.25


@dataclass(frozen=True)
class _Precision:
    stops: int
    of_range: float
    of_distance: float
    """From the crash to the bound."""


_SHARP, _NOISY = _Precision(3, 0.002, 0.01), _Precision(12, 0.01, 0.1)


@dataclass(kw_only=True, eq=False)
class Region:
    """Begins at a shrunk crash, and learns its `box` from `measure`."""

    variation: Variation
    failure: Failure
    centre: Array
    redrawn: Array
    """Marks the circumstances that the failure does not depend on."""
    recurrence: float
    """The failure's rate at the centre, with other seeds and those circumstances."""

    def __post_init__(self) -> None:
        self.box = Box(self.variation.space, {})
        self.noisy = self.recurrence < 1
        """Whether chance was seen to decide an outcome."""
        self._needed = self.variation.sides(self.centre) != 0
        self._gaps: dict[int, Array] = {}

    @property
    def depends_on_circumstances(self) -> bool:
        return bool((self.variation.circumstances & ~self.redrawn).any())

    def measure(self) -> Search[None]:
        yield from self._scan(np.flatnonzero(self._needed).tolist())
        yield from self._stop_at_gaps()
        if (yield from self._rate(self.box)) < _SUFFICIENT_RATE:
            # It may also depend on a circumstance, or on an input that stays near nominal.
            own = self.variation
            further = ~(self._needed | self.redrawn | own.seeds) & (own.low < own.high)
            yield from self._scan(np.flatnonzero(further).tolist())
        yield from self._recentre()
        yield from self._prune()

    def is_isolated(self, known: list[Box]) -> Search[bool]:
        """False for a narrow region that is one of many, which chance alone would produce."""
        own, inputs = self.variation, np.tile(self.centre, (_SAMPLE, 1))
        for column, (low, high) in self._windows().items():
            if high - low < _NARROW * own.scale[column]:
                reach = _SURROUNDING_WIDTHS * (high - low)
                inputs[:, column] = own.rng.uniform(low - reach, high + reach, _SAMPLE)
        inputs = own.allowed(inputs)
        inputs = inputs[~in_any([self.box, *known], inputs)]
        if not len(inputs):
            return True
        failures = yield own.redrawn(inputs, self.redrawn)
        return bool(failures.show(self.failure).mean() < _CROWDED_RATE)

    def tightened(self) -> Search[Box]:
        """Narrows a box that the failure hardly fills, as one around a ball in many dimensions."""
        if self.noisy or (yield from self._rate(self.box)) >= 2 * _SHARE_OF_BEST_RATE:
            return self.box
        box, rate = yield from self._widest_within(self.box)
        own = self.variation
        numbers = np.flatnonzero((own.low < own.high) & ~(own.categorical | own.seeds)).tolist()
        if rate < _SHARE_OF_BEST_RATE and 2 * len(self.box.intervals) > len(numbers):
            # Sides that are each harmless alone may not be so together.
            low, high = self.box.nearest(np.array([own.low, own.high])).tolist()
            names = [coordinate.name for coordinate in own.space.coordinates]
            closed = {c: Interval(coordinate=names[c], low=low[c], high=high[c]) for c in numbers}
            other, other_rate = yield from self._widest_within(self.box.changed({**closed}))
            return other if other_rate > rate else box
        return box

    def _widest_within(self, box: Box) -> Search[tuple[Box, float]]:
        """Returns the widest box with a fair share of the best rate, and that best rate."""
        boxes = [box, *(box.scaled(self.centre, factor) for factor in _FACTORS)]
        rates = np.array((yield from together(map(self._rate, boxes))))
        return boxes[int(np.argmax(rates >= _SHARE_OF_BEST_RATE * rates.max()))], rates.max()

    def _windows(self) -> dict[int, tuple[float, float]]:
        return {
            column: (own.low, own.high)
            for column, own in self.box.intervals.items()
            if own.low is not None and own.high is not None
        }

    def _scan(self, columns: Iterable[int]) -> Search[None]:
        columns = list(columns)
        found = yield from together(map(self._condition, columns))
        self.box = self.box.changed(dict(zip(columns, found, strict=True)))

    def _stop_at_gaps(self) -> Search[None]:
        """A scan can step over the gap between two regions, which stored passes then lie in."""
        passing = self.variation.passing
        columns = np.flatnonzero(self._needed & ~self.variation.categorical).tolist()
        if self.noisy or not columns or not len(inside := passing[self.box.holds(passing)]):
            return
        shares = np.linspace(0, 1, _STOPS)
        values = [np.unique(np.quantile(inside[:, c], shares, method="nearest")) for c in columns]
        marks = yield from together(map(self._fails, columns, values))
        for column, own, fails in zip(columns, values, marks, strict=True):
            if not fails.all():
                self._gaps[column] = own[~fails]
        yield from self._scan(self._gaps)

    def _recentre(self) -> Search[None]:
        """From near the edge of a round region, each coordinate can move only a little."""
        own, middle = self.variation, self.centre.copy()
        if self.noisy or not self._windows() or len(self.box.intervals) < 2:
            return
        is_filled = (yield from self._rate(self.box)) >= _SUFFICIENT_RATE
        columns = list(self._windows() if is_filled else self.box.intervals)
        middle[columns] = self.box.nearest(np.array([own.low, own.high])).mean(axis=0)[columns]
        steps = own.allowed(self.centre + np.outer([1, 0.5, 0.25], middle - self.centre))
        failing = steps[(yield own.redrawn(steps, self.redrawn)).show(self.failure)]
        if len(failing):
            self.centre = failing[0]
        if len(failing) and not is_filled:
            yield from self._scan(self.box.intervals)

    def _prune(self) -> Search[None]:
        """Drops the conditions on coordinates at nominal that matter only near the centre."""
        columns = [column for column in self.box.conditions if not self._needed[column]]
        if columns:
            searches = [self._rate(self.box), *(self._rate_beyond(column) for column in columns)]
            inside, *beyond = yield from together(searches)
            most = inside / (3 if self.noisy else 2)
            idle = [c for c, rate in zip(columns, beyond, strict=True) if rate > most]
            self.box = self.box.changed(dict.fromkeys(idle))

    def _rate(self, box: Box) -> Search[float]:
        return self._rate_of(self.variation.within(box, _SAMPLE))

    def _rate_beyond(self, column: int) -> Search[float]:
        drawn = self.variation.within(self.box.changed({column: None}), 20 * _SAMPLE)
        beyond = drawn[~self.box.holds(drawn.inputs)][:_SAMPLE]
        return (yield from self._rate_of(beyond)) if len(beyond) else 0.0

    def _rate_of(self, cases: Cases) -> Search[float]:
        failures = yield cases
        return float(
            failures.show(self.failure).sum() / max(1, failures.tell_of(self.failure).sum())
        )

    def _fails(self, column: int, values: Array) -> Search[Array]:
        inputs = np.tile(self.centre, (len(values), 1))
        inputs[:, column] = values
        failures = yield self.variation.redrawn(self.variation.allowed(inputs), self.redrawn)
        fails = failures.show(self.failure)
        # A coordinate at nominal is no cause merely because the validator fails elsewhere on it.
        return fails if self._needed[column] else fails | ~failures.tell_of(self.failure)

    def _condition(self, column: int) -> Search[Interval | Choice | None]:
        own, coordinate = self.variation, self.variation.space.coordinates[column]
        if own.categorical[column]:
            return (yield from self._labels(column))
        ends = (own.low[column], own.high[column])
        low, high = yield from together(self._bound(column, end) for end in ends)
        return interval(coordinate, low, high)

    def _labels(self, column: int) -> Search[Choice | None]:
        coordinate, here = self.variation.space.coordinates[column], self.centre[column]
        codes = np.array(list(rules.codes_of(coordinate).values()), dtype=np.float64)
        tries = 1 + _RETRIES * self.noisy
        fails = yield from self._fails(column, np.repeat(codes, tries))
        kept = fails.reshape(-1, tries).mean(axis=1) >= self.recurrence / 2
        amounts = coordinate.amounts(np.append(codes, here))
        nominal = self.variation.nominal[column]
        if self._needed[column] and coordinate.nominal is not None and amounts is not None:
            sides = np.sign(amounts - amounts[:-1][codes == nominal])
            kept &= kept[codes == nominal] | (sides[:-1] == sides[-1])
        return choice(coordinate, set(map(coordinate.show, codes[kept | (codes == here)])))

    def _bound(self, column: int, end: float) -> Search[float | None]:
        """Returns where the failure stops on the way to `end`; None if it does not."""
        start, nominal = self.centre[column], self.variation.nominal[column]
        count = _STOPS if self._needed[column] else 2
        stops = np.hstack([np.linspace(start, end, count + 1), nominal, self._gaps.get(column, [])])
        stops = np.append(self._between(column, start, end, stops), [end] * bool(end != start))
        if not len(stops):
            return None
        fails = yield from self._fails(column, stops)
        for first in np.flatnonzero(~fails).tolist():
            if (yield from self._passes_again(column, stops[first])):
                break
        else:
            return None
        inner, outer = stops[first - 1] if first else start, stops[first]
        for _ in range(_MOST_NARROWINGS):
            precision = _NOISY if self.noisy else _SHARP
            enough = min(
                precision.of_range * self.variation.scale[column],
                precision.of_distance * abs(inner - start),
            )
            stops = self._between(
                column, inner, outer, np.linspace(inner, outer, precision.stops + 2)
            )
            if abs(outer - inner) <= enough or not len(stops):
                break
            fails = yield from self._fails(column, stops)
            # The bound is where the rate falls to half of that at the centre.
            gains = np.cumsum(np.append(0, fails - self.recurrence / 2))
            cut = int(gains.argmax() if self.noisy else np.append(fails, False).argmin())
            inner, outer = np.concatenate([[inner], stops, [outer]])[cut : cut + 2]
        return round_bound(inner, outer, self.variation.space.coordinates[column])

    def _passes_again(self, column: int, value: float) -> Search[bool]:
        fails = yield from self._fails(column, np.full(_RETRIES, value))
        self.noisy |= bool(fails.any())
        return bool(fails.sum() / (_RETRIES + 1) < self.recurrence / 2)

    def _between(self, column: int, start: float, end: float, values: Array) -> Array:
        """The allowed values strictly between two others, from `start` on."""
        values = np.unique(np.round(values) if self.variation.discrete[column] else values)
        values = values[(values - start) * (end - values) > 0]
        return np.asarray(values if start < end else values[::-1])
