"""A region of the inputs that limits each of a few coordinates on its own."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.jobs.triage import rules
from policyfuzz_services.jobs.triage.rules import Choice, Interval, Rule, round_bound

# A bound that moves out to a crash is rounded within this share of the interval's width.
_ROUNDING = 0.02


@dataclass(frozen=True)
class Box:
    space: InputSpace
    conditions: dict[int, Interval | Choice]
    """By column."""

    @property
    def rule(self) -> Rule:
        return Rule(clauses=[[self.conditions[column] for column in sorted(self.conditions)]])

    @property
    def intervals(self) -> dict[int, Interval]:
        return {c: own for c, own in self.conditions.items() if isinstance(own, Interval)}

    def holds(self, inputs: Array) -> Array:
        return self.rule.holds(inputs, self.space)

    def changed(self, conditions: dict[int, Interval | Choice | None]) -> "Box":
        """None removes a coordinate's condition."""
        merged = {**self.conditions, **conditions}
        return Box(self.space, {column: own for column, own in merged.items() if own})

    def nearest(self, inputs: Array) -> Array:
        """Moves each number to the nearest value in its interval."""
        moved = inputs.copy()
        for column, own in self.intervals.items():
            moved[..., column] = np.clip(moved[..., column], own.low, own.high)
        return moved

    def including(self, point: Array) -> "Box":
        grown: dict[int, Interval | Choice | None] = {}
        for column, own in self.conditions.items():
            if not own.holds(point[None], self.space)[0]:
                grown[column] = _including(own, self.space.coordinates[column], point[column])
        return self.changed(grown)

    def scaled(self, centre: Array, factor: float) -> "Box":
        """Moves the bounds toward a point inside, to a share of their distance."""

        def moved(bound: float | None, column: int) -> float | None:
            if bound is None or bound == centre[column]:
                return bound
            inner, outer = centre[column] + (bound - centre[column]) * factor * np.array([1, 1.05])
            if self.space.discrete[column]:
                return float(round(inner))
            return round_bound(inner, outer, self.space.coordinates[column])

        return self.changed(
            {
                column: own.replace(low=moved(own.low, column), high=moved(own.high, column))
                for column, own in self.intervals.items()
            }
        )


def in_any(boxes: Iterable[Box], inputs: Array) -> Array:
    inside = np.zeros(len(inputs), dtype=bool)
    for box in boxes:
        inside |= box.holds(inputs)
    return inside


def interval(coordinate: Coordinate, low: float | None, high: float | None) -> Interval | None:
    """Leaves open a side that reaches the end of the range; None if both do."""
    if low is not None and coordinate.low is not None and low <= coordinate.low:
        low = None
    if high is not None and coordinate.high is not None and high >= coordinate.high:
        high = None
    if low is None and high is None:
        return None
    return Interval(coordinate=coordinate.name, low=low, high=high)


def choice(coordinate: Coordinate, labels: set[str]) -> Choice | None:
    """None if it would allow every label."""
    every = rules.codes_of(coordinate)
    kept = [label for label in every if label in labels]
    return Choice(coordinate=coordinate.name, labels=kept) if len(kept) < len(every) else None


def _including(
    condition: Interval | Choice, coordinate: Coordinate, value: float
) -> Interval | Choice | None:
    if isinstance(condition, Choice):
        return choice(coordinate, {*condition.labels, coordinate.show(value)})
    low, high = condition.low, condition.high
    ends = [coordinate.low if low is None else low, coordinate.high if high is None else high]
    slack = _ROUNDING * max(abs(value - end) for end in ends if end is not None)
    if low is not None and value < low:
        return interval(coordinate, round_bound(value, value - slack, coordinate), high)
    return interval(coordinate, low, round_bound(value, value + slack, coordinate))
