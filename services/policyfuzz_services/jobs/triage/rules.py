"""Rules for crashes that lie at the ends of several disturbances' ranges.

A search puts so many tests there that its passes hardly show which of those ends matter.

Rules over the named coordinates of an input: what they hold for, and how they read.

Learns a short rule for where a mode's crashes lie among all the inputs that were tested.

A region is scored as in a scan statistic: by the log likelihood ratio of one rate inside and a
lower one outside, against the same rate everywhere. The best of m useless conditions scores about
log m by luck, so each condition must earn more than that.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field
from scipy.special import xlogy

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.model import Model


class Interval(Model):
    """A number lies within inclusive bounds; None leaves that side open."""

    kind: Literal["interval"] = "interval"
    coordinate: str
    low: float | None
    high: float | None

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        values = inputs[:, column_of(self.coordinate, space)]
        low = -np.inf if self.low is None else self.low
        high = np.inf if self.high is None else self.high
        return np.asarray((values >= low) & (values <= high))

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.coordinate} at most {self.high:.15g}"
        if self.high is None:
            return f"{self.coordinate} at least {self.low:.15g}"
        if self.low == self.high:
            return f"{self.coordinate} is {self.low:.15g}"
        return f"{self.coordinate} between {self.low:.15g} and {self.high:.15g}"


class Choice(Model):
    """A categorical coordinate has one of these labels."""

    kind: Literal["choice"] = "choice"
    coordinate: str
    labels: list[str]

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        column = column_of(self.coordinate, space)
        codes = codes_of(space.coordinates[column])
        return np.isin(inputs[:, column], [codes[label] for label in self.labels])

    def __str__(self) -> str:
        return f"{self.coordinate} is {' or '.join(self.labels)}"


class Run(Model):
    """In a cyclic sequence, these labels follow each other somewhere from `first` to `last`."""

    kind: Literal["run"] = "run"
    labels: list[str]
    first: str
    last: str

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        first = column_of(self.first, space)
        last_start = (column_of(self.last, space) - len(self.labels) + 1) % space.dim
        marks = [marks_of(label, inputs, space) for label in self.labels]
        return np.asarray(run_starts(marks)[:, first : last_start + 1].any(axis=1))

    def __str__(self) -> str:
        if len(self.labels) == 2 and self.labels[0] != self.labels[1]:
            run = f"{self.labels[1]} straight after {self.labels[0]}"
        else:
            run = " then ".join(self.labels)
        return f"{run} within {self.first} to {self.last}"


Condition: TypeAlias = Annotated[Interval | Choice | Run, Field(discriminator="kind")]
Clause: TypeAlias = list[Condition]


class Rule(Model):
    clauses: list[Clause]
    """It holds where all the conditions of any one clause do."""

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        return np.asarray(np.any([all_hold(c, inputs, space) for c in self.clauses], axis=0))

    def __str__(self) -> str:
        return "; or ".join(" and ".join(map(str, clause)) for clause in self.clauses)

    def in_words(self) -> str:
        """As it reads after "when"."""
        return ", or when ".join(" and ".join(map(_with_verb, clause)) for clause in self.clauses)


def _with_verb(condition: Condition) -> str:
    if isinstance(condition, Run):
        return f"there is {condition}"
    rest = str(condition).removeprefix(f"{condition.coordinate} ").removeprefix("is ")
    return f"{condition.coordinate} is {rest}"


def all_hold(clause: Clause, inputs: Array, space: InputSpace) -> Array:
    inside = np.ones(len(inputs), dtype=bool)
    for condition in clause:
        inside &= condition.holds(inputs, space)
    return inside


def column_of(name: str, space: InputSpace) -> int:
    return [coordinate.name for coordinate in space.coordinates].index(name)


def codes_of(coordinate: Coordinate) -> dict[str, int]:
    """Maps the labels of a categorical coordinate to the numbers that stand for them."""
    codes = range(int(coordinate.low or 0), int(coordinate.high or 0) + 1)
    return {coordinate.show(code): code for code in codes}


def is_sequence(space: InputSpace) -> bool:
    return space.cyclic and all(c.kind == "categorical" for c in space.coordinates)


def sequence_labels(space: InputSpace) -> list[str]:
    return list(dict.fromkeys(label for c in space.coordinates for label in codes_of(c)))


def marks_of(label: str, inputs: Array, space: InputSpace) -> Array:
    """Marks the places of each sequence that hold `label`."""
    return np.asarray(inputs == [codes_of(c).get(label, np.nan) for c in space.coordinates])


def run_starts(marks: list[Array]) -> Array:
    """Marks the places from which the marked labels follow each other, around the end too."""
    shifted = [np.roll(own, -offset, axis=1) for offset, own in enumerate(marks)]
    return np.asarray(np.all(shifted, axis=0))


_MOST_CLAUSES = _MOST_CONDITIONS = _LONGEST_RUN = 3
_MOST_RUNS = 200
_EDGES = 64
_BEYOND_LUCK = 2.0
_BOUND_WORTH = 4.0
_LEAST_LIFT = 1.5


@dataclass(frozen=True)
class _Candidate:
    condition: Condition
    score: float
    cost: float


def find_rule(space: InputSpace, inputs: Array, hits: Array, weight: float = 1.0) -> Rule | None:
    """Returns None if the inputs marked by `hits` lie nowhere in particular.

    Args:
        weight: How much of an independent observation each hit is, from 0 to 1.
    """
    clauses: list[Clause] = []
    least_rate = _LEAST_LIFT * hits.mean()
    while len(clauses) < _MOST_CLAUSES and 0 < hits.sum() < len(hits):
        clause = _Search(space, inputs, hits, weight).clause()
        inside = all_hold(clause, inputs, space)
        # A further clause that is hardly above the usual rate would only blur the first.
        if not clause or (clauses and hits[inside].mean() < least_rate):
            break
        clauses.append(clause)
        inputs, hits = inputs[~inside], hits[~inside]
    return Rule(clauses=clauses) if clauses else None


class _Search:
    def __init__(self, space: InputSpace, inputs: Array, hits: Array, weight: float) -> None:
        self._space, self._inputs, self._hits, self._weight = space, inputs, hits, weight
        self._total_hits = int(hits.sum())

    def clause(self) -> Clause:
        clause: Clause = []
        while len(clause) < _MOST_CONDITIONS and (added := self._best_addition(clause)):
            clause.append(added)
        # An early condition was fitted without the later ones, which may move it or replace it.
        for _ in range(len(clause) if len(clause) > 1 else 0):
            clause = clause[1:]
            if again := self._best_addition(clause):
                clause.append(again)
        return sorted(clause, key=self._place)

    def _place(self, condition: Condition) -> int:
        name = condition.first if isinstance(condition, Run) else condition.coordinate
        return column_of(name, self._space)

    def _best_addition(self, clause: Clause) -> Condition | None:
        inside = all_hold(clause, self._inputs, self._space)
        inputs, hits = self._inputs[inside], self._hits[inside]
        taken = {c.coordinate for c in clause if not isinstance(c, Run)}
        candidates = list(self._runs(inputs, hits)) if is_sequence(self._space) else []
        for values, coordinate in zip(inputs.T, self._space.coordinates, strict=True):
            if coordinate.kind != "seed" and coordinate.name not in taken:
                search = self._choice if coordinate.kind == "categorical" else self._interval
                candidates += search(coordinate, values, hits)
        best = max(candidates, key=lambda c: c.score - c.cost, default=None)
        before = float(self._score(hits.sum(), len(hits)))
        return best.condition if best and best.score - best.cost > before + _BEYOND_LUCK else None

    def _score(self, hits: Array | int, tests: Array | int) -> Array:
        """Scores regions by the number of hits and of tests in each."""
        all_hits, all_tests = self._total_hits, len(self._hits)
        inside, size = np.maximum(hits, 0), np.maximum(tests, 0)
        ratio = (
            _fit(inside, size)
            + _fit(all_hits - inside, all_tests - size)
            - _fit(np.asarray(all_hits), np.asarray(all_tests))
        )
        return np.where(inside * all_tests > all_hits * size, self._weight * ratio, 0.0)

    def _interval(self, coordinate: Coordinate, values: Array, hits: Array) -> Iterator[_Candidate]:
        tested, hit = np.sort(values), np.sort(values[hits])

        def best(lows: Array, highs: Array) -> tuple[Array, Array, float]:
            counts = [
                np.searchsorted(own, highs, "right") - np.searchsorted(own, lows)[:, None]
                for own in (hit, tested)
            ]
            scores = self._score(*counts)
            row, column = np.unravel_index(scores.argmax(), scores.shape)
            return lows[[row]], highs[[column]], float(scores[row, column])

        edges = np.unique(np.quantile(hit, np.linspace(0, 1, _EDGES), method="nearest"))
        low, high, _ = best(edges, edges)
        low, high, _ = best(hit, high)
        low, high, score = best(low, hit)
        # A bound that shuts out only a few tests is more likely where the sample ends.
        if (opened := best(tested[:1], high))[2] > score - _BOUND_WORTH:
            low, high, score = opened
        if (opened := best(low, tested[-1:]))[2] > score - _BOUND_WORTH:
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

    def _choice(self, coordinate: Coordinate, values: Array, hits: Array) -> Iterator[_Candidate]:
        codes, index, tests = np.unique(values, return_inverse=True, return_counts=True)
        found = np.bincount(index, hits)
        # The best set of each size holds the labels with the highest rates.
        order = np.argsort(-found / tests, kind="stable")
        scores = self._score(found[order].cumsum(), tests[order].cumsum())
        for size in range(1, len(codes)):
            labels = [coordinate.show(code) for code in np.sort(codes[order[:size]])]
            tried = math.comb(len(codes), size) * len(codes) * self._space.dim
            yield _Candidate(
                Choice(coordinate=coordinate.name, labels=labels), scores[size - 1], math.log(tried)
            )

    def _runs(self, inputs: Array, hits: Array) -> Iterator[_Candidate]:
        space = self._space
        names, labels = [c.name for c in space.coordinates], sequence_labels(space)
        marks = {label: marks_of(label, inputs, space) for label in labels}
        for length in range(1, min(_LONGEST_RUN, space.dim) + 1):
            if len(labels) ** length > _MOST_RUNS:
                break
            cost = math.log(len(labels) ** length * space.dim**2)
            for run in itertools.product(labels, repeat=length):
                starts = run_starts([marks[label] for label in run])
                scores = self._score(_windows(starts[hits]), _windows(starts))
                # Its ends name a stretch, so it cannot go more than once around.
                scores = np.tril(scores, space.dim - length)
                first, last = np.unravel_index(scores.argmax(), scores.shape)
                last_name = names[(last + length - 1) % space.dim]
                condition = Run(labels=list(run), first=names[first], last=last_name)
                yield _Candidate(condition, scores[first, last], cost)


def _fit(hits: Array, tests: Array) -> Array:
    """The log likelihood of so many hits at their own rate."""
    misses = tests - hits
    return np.asarray(xlogy(hits, hits) + xlogy(misses, misses) - xlogy(tests, tests))


def _windows(marks: Array) -> Array:
    """Counts, for each first and last place, the rows that have a mark from one to the other."""
    size = marks.shape[1]
    counts = np.zeros((size, size), dtype=np.int64)
    next_mark = np.full(len(marks), size)
    for first in reversed(range(size)):
        next_mark[marks[:, first]] = first
        counts[first] = np.bincount(next_mark, minlength=size + 1)[:size].cumsum()
    return counts


def round_bound(inner: float, outer: float, coordinate: Coordinate) -> float:
    """The number with the fewest digits that keeps `inner` in and `outer` out."""
    coarsest = -math.ceil(math.log10(max(abs(inner), abs(outer))))
    for decimals in range(coarsest, coarsest + 15 if coordinate.kind == "real" else 1):
        bound = round(float(inner + outer) / 2, decimals) + 0.0
        if bound != outer and min(inner, outer) <= bound <= max(inner, outer):
            return bound
    return float(inner)


_INNER, _OUTER = 0.12, 0.2
"""An end's stretch of the range is a round number between these shares."""
_MOST_CRASHES, _LEAST_CRASHES = 0.6, 10


def corner_rules(space: InputSpace, inputs: Array, hits: Array) -> Iterator[Rule]:
    """First the ends that most hits share, and then all those of the corner with the most hits."""
    ends = list(_ends(space))
    if not ends or hits.sum() < _LEAST_CRASHES:
        return
    marks = np.column_stack([end.holds(inputs, space) for end in ends])
    shares = marks[hits].mean(axis=0)
    shared = (shares >= _MOST_CRASHES) & (shares > marks.mean(axis=0))
    corners, counts = np.unique(marks[hits], axis=0, return_counts=True)
    commonest = corners[counts.argmax()] & (counts.max() >= _LEAST_CRASHES)
    for chosen in dict.fromkeys([tuple(shared), tuple(commonest)]):
        clause: Clause = [end for end, is_chosen in zip(ends, chosen, strict=True) if is_chosen]
        if len(clause) > 1:
            yield Rule(clauses=[clause])


def _ends(space: InputSpace) -> Iterator[Interval]:
    for c in space.coordinates:
        if c.role != "disturbance" or c.kind != "real" or c.low is None or c.high is None:
            continue
        for end, other in ((c.low, c.high), (c.high, c.low)):
            if end not in (c.usual, other):
                bound = round_bound(end + _INNER * (other - end), end + _OUTER * (other - end), c)
                low, high = (None, bound) if end == c.low else (bound, None)
                yield Interval(coordinate=c.name, low=low, high=high)
