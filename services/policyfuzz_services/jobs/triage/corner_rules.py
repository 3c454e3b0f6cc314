"""Rules for crashes that lie at the ends of several disturbances' ranges.

A search puts so many tests there that its passes hardly show which of those ends matter.
"""

from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.rules import Clause, Interval, Rule
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.jobs.triage.rule_search import round_bound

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
