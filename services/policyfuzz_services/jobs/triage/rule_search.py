"""Learns a short rule for where a mode's crashes lie among all the inputs that were tested.

A region is scored as in a scan statistic: by the log likelihood ratio of one rate inside and a
lower one outside, against the same rate everywhere. The best of m useless conditions scores about
log m by luck, so each condition must earn more than that.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from policyfuzz_services.domain import rules
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.rules import Choice, Clause, Condition, Interval, Rule, Run
from policyfuzz_services.domain.spaces import Coordinate, InputSpace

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
        inside = rules.all_hold(clause, inputs, space)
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
        return rules.column_of(name, self._space)

    def _best_addition(self, clause: Clause) -> Condition | None:
        inside = rules.all_hold(clause, self._inputs, self._space)
        inputs, hits = self._inputs[inside], self._hits[inside]
        taken = {c.coordinate for c in clause if not isinstance(c, Run)}
        candidates = list(self._runs(inputs, hits)) if rules.is_sequence(self._space) else []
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
        names, labels = [c.name for c in space.coordinates], rules.sequence_labels(space)
        marks = {label: rules.marks_of(label, inputs, space) for label in labels}
        for length in range(1, min(_LONGEST_RUN, space.dim) + 1):
            if len(labels) ** length > _MOST_RUNS:
                break
            cost = math.log(len(labels) ** length * space.dim**2)
            for run in itertools.product(labels, repeat=length):
                starts = rules.run_starts([marks[label] for label in run])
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
