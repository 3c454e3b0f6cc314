"""Builds rules: boxes that can be grown and contracted, and a search among the stored tests.

The search scores a region as a scan statistic does: by the log likelihood ratio of one rate inside
and a lower one outside, against the same rate everywhere. The best of m useless conditions scores
about log m by luck, so each condition must earn more than that. A "hit" is a crash of the mode.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import xlogy

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.triage import rules
from policyfuzz_services.jobs.triage.rules import Choice, Clause, Condition, Interval, Rule, Run

_MOST_CLAUSES = _MOST_CONDITIONS = _LONGEST_RUN = 3
_MOST_RUNS = 200
_CANDIDATE_EDGES = 64
_LEAST_SCORE_GAIN = 2.0
_LEAST_GAIN_OF_A_BOUND = 4.0
_LEAST_LIFT = 1.5
# A bound that moves out to a crash is rounded within this share of the interval's width.
_ROUNDING = 0.02
# The end of a disturbance's range reaches inward to a round number between these shares.
_END_INNER_SHARE, _END_OUTER_SHARE = 0.12, 0.2
_LEAST_SHARE_AT_AN_END, _LEAST_CORNER_CRASHES = 0.6, 10


@dataclass(frozen=True)
class Box:
    """A region of the input space that limits each of a few coordinates on its own."""

    space: InputSpace
    conditions: dict[int, Interval | Choice]
    """The condition on each limited coordinate, by its column."""

    @cached_property
    def rule(self) -> Rule:
        """The box as a rule with one clause."""
        return Rule.of(
            [[self.conditions[column] for column in sorted(self.conditions)]], self.space
        )

    @property
    def intervals(self) -> dict[int, Interval]:
        """The conditions on numeric coordinates, by column."""
        return {i: bounds for i, bounds in self.conditions.items() if isinstance(bounds, Interval)}

    def contains(self, inputs: Array) -> Array:
        """Returns a mask of the inputs that lie in the box."""
        return self.rule.holds(inputs, self.space)

    def with_conditions(self, conditions: Mapping[int, Interval | Choice | None]) -> "Box":
        """Returns a copy with these columns' conditions replaced, or removed where None."""
        merged = {**self.conditions, **conditions}
        return Box(self.space, {column: kept for column, kept in merged.items() if kept})

    def clip(self, inputs: Array) -> Array:
        """Returns the inputs with each numeric coordinate clipped to its interval."""
        clipped = inputs.copy()
        for column, interval in self.intervals.items():
            clipped[..., column] = np.clip(clipped[..., column], interval.low, interval.high)
        return clipped

    def extend_to(self, point: Array) -> "Box":
        """Returns the box, enlarged just enough to contain `point`."""
        extended = {
            column: _extend_condition(condition, self.space.coordinates[column], point[column])
            for column, condition in self.conditions.items()
            if not condition.holds(point[None], self.space)[0]
        }
        return self.with_conditions(extended)

    def contract(self, centre: Array, factor: float) -> "Box":
        """Returns the box with each bound at `factor` times its distance from `centre`."""

        def move(bound: float | None, column: int) -> float | None:
            """Returns one bound moved toward the centre, and rounded."""
            if bound is None or bound == centre[column]:
                return bound
            inner, outer = centre[column] + (bound - centre[column]) * factor * np.array([1, 1.05])
            if self.space.discrete[column]:
                return float(round(inner))
            return round_bound(inner, outer, self.space.coordinates[column])

        return self.with_conditions(
            {
                column: bounds.replace(low=move(bounds.low, column), high=move(bounds.high, column))
                for column, bounds in self.intervals.items()
            }
        )


def in_any_box(boxes: Iterable[Box], inputs: Array) -> Array:
    """Returns a mask of the inputs that lie in at least one of the boxes."""
    inside = np.zeros(len(inputs), dtype=bool)
    for box in boxes:
        inside |= box.contains(inputs)
    return inside


def interval_condition(
    coordinate: Coordinate, low: float | None, high: float | None
) -> Interval | None:
    """Returns the condition that a coordinate lies between two bounds; None if it always does.

    A side that reaches the end of the coordinate's range is left open.
    """
    if low is not None and coordinate.low is not None and low <= coordinate.low:
        low = None
    if high is not None and coordinate.high is not None and high >= coordinate.high:
        high = None
    if low is None and high is None:
        return None
    return Interval(coordinate=coordinate.name, low=low, high=high)


def choice_condition(coordinate: Coordinate, labels: set[str]) -> Choice | None:
    """Returns the condition that a coordinate has one of these labels; None if it always does."""
    all_labels = rules.label_codes(coordinate)
    kept = [label for label in all_labels if label in labels]
    return Choice(coordinate=coordinate.name, labels=kept) if len(kept) < len(all_labels) else None


def round_bound(inner: float, outer: float, coordinate: Coordinate) -> float:
    """Returns the number with the fewest digits that keeps `inner` in and `outer` out."""
    coarsest = -math.ceil(math.log10(max(abs(inner), abs(outer))))
    for decimals in range(coarsest, coarsest + 15 if coordinate.kind == "real" else 1):
        bound = round(float(inner + outer) / 2, decimals) + 0.0
        if bound != outer and min(inner, outer) <= bound <= max(inner, outer):
            return bound
    return float(inner)


def find_rule(space: InputSpace, inputs: Array, hits: Array, weight: float = 1.0) -> Rule | None:
    """Returns a short rule for where the inputs marked by `hits` lie; None if they lie anywhere.

    Args:
        weight: How much of an independent observation each hit is, from 0 to 1.
    """
    clauses: list[Clause] = []
    least_rate = _LEAST_LIFT * hits.mean()
    while len(clauses) < _MOST_CLAUSES and 0 < hits.sum() < len(hits):
        clause = _ClauseSearch(space, inputs, hits, weight).best_clause()
        inside = rules.all_hold(clause, inputs, space)
        # A further clause that is hardly above the usual rate would only blur the first.
        if not clause or (clauses and hits[inside].mean() < least_rate):
            break
        clauses.append(clause)
        inputs, hits = inputs[~inside], hits[~inside]
    return Rule.of(clauses, space) if clauses else None


def corner_rules(space: InputSpace, inputs: Array, hits: Array) -> Iterator[Rule]:
    """Yields rules for hits that lie at the ends of several disturbances' ranges.

    A search puts so many tests there that its passes hardly show which of those ends matter. The
    first rule has the ends that most hits share, the second those of the corner with the most hits.
    """
    ends = list(_disturbance_range_ends(space))
    if not ends or hits.sum() < _LEAST_CORNER_CRASHES:
        return
    marks = np.column_stack([end.holds(inputs, space) for end in ends])
    shares = marks[hits].mean(axis=0)
    shared = (shares >= _LEAST_SHARE_AT_AN_END) & (shares > marks.mean(axis=0))
    corners, counts = np.unique(marks[hits], axis=0, return_counts=True)
    commonest = corners[counts.argmax()] & (counts.max() >= _LEAST_CORNER_CRASHES)
    for chosen in dict.fromkeys([tuple(shared), tuple(commonest)]):
        clause: Clause = [end for end, is_chosen in zip(ends, chosen, strict=True) if is_chosen]
        if len(clause) > 1:
            yield Rule.of([clause], space)


@dataclass(frozen=True)
class _Candidate:
    """A condition that a clause might take on."""

    condition: Condition
    score: float
    penalty: float
    """The score that the best of as many useless conditions would get by luck."""


class _ClauseSearch:
    """A greedy search for the conjunction of conditions under which hits are most frequent."""

    def __init__(self, space: InputSpace, inputs: Array, hits: Array, weight: float) -> None:
        self._space, self._inputs, self._hits, self._weight = space, inputs, hits, weight
        self._total_hits = int(hits.sum())

    def best_clause(self) -> Clause:
        """Returns the best conditions in the order of their coordinates; none if none helps."""
        clause: Clause = []
        while len(clause) < _MOST_CONDITIONS and (added := self._best_addition(clause)):
            clause.append(added)
        if len(clause) > 1:
            # An early condition was fitted without the later ones, which may move or replace it.
            for _ in range(len(clause)):
                clause = clause[1:]
                if refitted := self._best_addition(clause):
                    clause.append(refitted)
        return sorted(clause, key=self._first_column)

    def _first_column(self, condition: Condition) -> int:
        """Returns the column of the first coordinate that a condition names."""
        name = condition.first if isinstance(condition, Run) else condition.coordinate
        return rules.column_of(name, self._space)

    def _best_addition(self, clause: Clause) -> Condition | None:
        """Returns the condition that improves a clause most; None if luck could do as well."""
        inside = rules.all_hold(clause, self._inputs, self._space)
        inputs, hits = self._inputs[inside], self._hits[inside]
        taken = {c.coordinate for c in clause if not isinstance(c, Run)}
        candidates = list(self._run_candidates(inputs, hits))
        for values, coordinate in zip(inputs.T, self._space.coordinates, strict=True):
            if coordinate.kind == "seed" or coordinate.name in taken:
                continue
            if coordinate.kind == "categorical":
                candidates += self._choice_candidates(coordinate, values, hits)
            else:
                candidates += self._interval_candidates(coordinate, values, hits)
        best = max(candidates, key=lambda c: c.score - c.penalty, default=None)
        to_beat = float(self._score(hits.sum(), len(hits))) + _LEAST_SCORE_GAIN
        return best.condition if best and best.score - best.penalty > to_beat else None

    def _score(self, hits: Array | int, tests: Array | int) -> Array:
        """Returns the log likelihood ratios of regions that hold so many hits and tests."""
        all_hits, all_tests = self._total_hits, len(self._hits)
        inside, size = np.maximum(hits, 0), np.maximum(tests, 0)
        ratio = (
            _log_likelihood(inside, size)
            + _log_likelihood(all_hits - inside, all_tests - size)
            - _log_likelihood(np.asarray(all_hits), np.asarray(all_tests))
        )
        return np.where(inside * all_tests > all_hits * size, self._weight * ratio, 0.0)

    def _interval_candidates(
        self, coordinate: Coordinate, values: Array, hits: Array
    ) -> Iterator[_Candidate]:
        """Yields the best interval of a numeric coordinate, if that leaves out any test."""
        tested, hit = np.sort(values), np.sort(values[hits])

        def best_bounds(lows: Array, highs: Array) -> tuple[Array, Array, float]:
            """Returns the pair of a low and a high bound that scores best, and its score."""
            counts = [
                np.searchsorted(ordered, highs, "right") - np.searchsorted(ordered, lows)[:, None]
                for ordered in (hit, tested)
            ]
            scores = self._score(*counts)
            row, column = np.unravel_index(scores.argmax(), scores.shape)
            return lows[[row]], highs[[column]], float(scores[row, column])

        edges = np.unique(np.quantile(hit, np.linspace(0, 1, _CANDIDATE_EDGES), method="nearest"))
        low, high, _ = best_bounds(edges, edges)
        low, high, _ = best_bounds(hit, high)
        low, high, score = best_bounds(low, hit)
        # A bound that shuts out only a few tests is more likely where the sample ends.
        if (opened := best_bounds(tested[:1], high))[2] > score - _LEAST_GAIN_OF_A_BOUND:
            low, high, score = opened
        if (opened := best_bounds(low, tested[-1:]))[2] > score - _LEAST_GAIN_OF_A_BOUND:
            low, high, score = opened
        below, above = tested[tested < low], tested[tested > high]
        if len(below) or len(above):
            condition = Interval(
                coordinate=coordinate.name,
                low=round_bound(low[0], below[-1], coordinate) if len(below) else None,
                high=round_bound(high[0], above[0], coordinate) if len(above) else None,
            )
            tried = len(np.unique(tested)) * len(edges) * self._space.dim
            yield _Candidate(condition, score, math.log(tried))

    def _choice_candidates(
        self, coordinate: Coordinate, values: Array, hits: Array
    ) -> Iterator[_Candidate]:
        """Yields the best set of a categorical coordinate's labels of each size."""
        codes, index, tests = np.unique(values, return_inverse=True, return_counts=True)
        hit_counts = np.bincount(index, hits)
        # The best set of each size holds the labels with the highest rates.
        order = np.argsort(-hit_counts / tests, kind="stable")
        scores = self._score(hit_counts[order].cumsum(), tests[order].cumsum())
        for size in range(1, len(codes)):
            labels = [coordinate.show(code) for code in np.sort(codes[order[:size]])]
            tried = math.comb(len(codes), size) * len(codes) * self._space.dim
            condition = Choice(coordinate=coordinate.name, labels=labels)
            yield _Candidate(condition, scores[size - 1], math.log(tried))

    def _run_candidates(self, inputs: Array, hits: Array) -> Iterator[_Candidate]:
        """Yields each short run of labels, with the stretch of a sequence where it scores best."""
        if not rules.is_sequence(space := self._space):
            return
        names, labels = [c.name for c in space.coordinates], rules.sequence_labels(space)
        marks = {label: rules.label_mask(label, inputs, space) for label in labels}
        for length in range(1, min(_LONGEST_RUN, space.dim) + 1):
            if len(labels) ** length > _MOST_RUNS:
                break
            penalty = math.log(len(labels) ** length * space.dim**2)
            for run in itertools.product(labels, repeat=length):
                starts = rules.run_starts([marks[label] for label in run])
                scores = self._score(_count_by_stretch(starts[hits]), _count_by_stretch(starts))
                # Its ends name a stretch, so it cannot go more than once around.
                scores = np.tril(scores, space.dim - length)
                first, last = np.unravel_index(scores.argmax(), scores.shape)
                last_name = names[(last + length - 1) % space.dim]
                condition = Run(labels=list(run), first=names[first], last=last_name)
                yield _Candidate(condition, scores[first, last], penalty)


def _log_likelihood(hits: Array, tests: Array) -> Array:
    """Returns the binomial log likelihood of so many hits among the tests, at their own rate."""
    misses = tests - hits
    return np.asarray(xlogy(hits, hits) + xlogy(misses, misses) - xlogy(tests, tests))


def _count_by_stretch(marks: Array) -> Array:
    """Counts, for each first and last column, the rows that have a mark from one to the other."""
    size = marks.shape[1]
    counts = np.zeros((size, size), dtype=np.int64)
    next_mark = np.full(len(marks), size)
    for first in reversed(range(size)):
        next_mark[marks[:, first]] = first
        counts[first] = np.bincount(next_mark, minlength=size + 1)[:size].cumsum()
    return counts


def _disturbance_range_ends(space: InputSpace) -> Iterator[Interval]:
    """Yields an interval at each end of a real disturbance's range that is not its usual value."""
    for coordinate in space.coordinates:
        low, high = coordinate.low, coordinate.high
        if coordinate.role != "disturbance" or coordinate.kind != "real":
            continue
        if low is None or high is None:
            continue
        for end, opposite in ((low, high), (high, low)):
            if end in (coordinate.usual, opposite):
                continue
            span = opposite - end
            inner, outer = end + _END_INNER_SHARE * span, end + _END_OUTER_SHARE * span
            bound = round_bound(inner, outer, coordinate)
            if end == low:
                yield Interval(coordinate=coordinate.name, low=None, high=bound)
            else:
                yield Interval(coordinate=coordinate.name, low=bound, high=None)


def _extend_condition(
    condition: Interval | Choice, coordinate: Coordinate, value: float
) -> Interval | Choice | None:
    """Returns the condition widened to allow `value`; None if it then allows everything."""
    if isinstance(condition, Choice):
        return choice_condition(coordinate, {*condition.labels, coordinate.show(value)})
    low, high = condition.low, condition.high
    ends = [coordinate.low if low is None else low, coordinate.high if high is None else high]
    slack = _ROUNDING * max(abs(value - end) for end in ends if end is not None)
    if low is not None and value < low:
        return interval_condition(coordinate, round_bound(value, value - slack, coordinate), high)
    return interval_condition(coordinate, low, round_bound(value, value + slack, coordinate))
