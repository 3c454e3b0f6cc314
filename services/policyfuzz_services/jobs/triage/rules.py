"""Rules over the named coordinates of an input: what they hold for, and how they read."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.model import Model


class Interval(Model):
    """The condition that a number lies within inclusive bounds; None leaves that side open."""

    kind: Literal["interval"] = "interval"
    coordinate: str
    low: float | None
    high: float | None

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        """Returns a mask of the inputs that meet the condition."""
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
    """The condition that a categorical coordinate has one of these labels."""

    kind: Literal["choice"] = "choice"
    coordinate: str
    labels: list[str]

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        """Returns a mask of the inputs that meet the condition."""
        column = column_of(self.coordinate, space)
        codes = label_codes(space.coordinates[column])
        return np.isin(inputs[:, column], [codes[label] for label in self.labels])

    def __str__(self) -> str:
        return f"{self.coordinate} is {' or '.join(self.labels)}"


class Run(Model):
    """The condition that labels follow each other in a cyclic sequence, from `first` to `last`."""

    kind: Literal["run"] = "run"
    labels: list[str]
    first: str
    last: str

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        """Returns a mask of the inputs that meet the condition."""
        first = column_of(self.first, space)
        last_start = (column_of(self.last, space) - len(self.labels) + 1) % space.dim
        masks = [label_mask(label, inputs, space) for label in self.labels]
        return np.asarray(run_starts(masks)[:, first : last_start + 1].any(axis=1))

    def __str__(self) -> str:
        if len(self.labels) == 2 and self.labels[0] != self.labels[1]:
            run = f"{self.labels[1]} straight after {self.labels[0]}"
        else:
            run = " then ".join(self.labels)
        return f"{run} within {self.first} to {self.last}"


Condition: TypeAlias = Annotated[Interval | Choice | Run, Field(discriminator="kind")]
Clause: TypeAlias = list[Condition]


class Rule(Model):
    """A set of inputs: those that meet all the conditions of any one clause."""

    clauses: list[Clause]

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        """Returns a mask of the inputs that meet the rule."""
        return np.asarray(np.any([all_hold(c, inputs, space) for c in self.clauses], axis=0))

    def __str__(self) -> str:
        return "; or ".join(" and ".join(map(str, clause)) for clause in self.clauses)

    def in_words(self) -> str:
        """Returns the rule as it reads after "when", such as "x is at least 1 and c is pit"."""
        return ", or when ".join(" and ".join(map(_with_verb, clause)) for clause in self.clauses)


def all_hold(clause: Clause, inputs: Array, space: InputSpace) -> Array:
    """Returns a mask of the inputs that meet every condition of a clause."""
    inside = np.ones(len(inputs), dtype=bool)
    for condition in clause:
        inside &= condition.holds(inputs, space)
    return inside


def column_of(name: str, space: InputSpace) -> int:
    """Returns the position in an input of the coordinate with this name."""
    return [coordinate.name for coordinate in space.coordinates].index(name)


def label_codes(coordinate: Coordinate) -> dict[str, int]:
    """Maps the labels of a categorical coordinate to the numbers that stand for them."""
    codes = range(int(coordinate.low or 0), int(coordinate.high or 0) + 1)
    return {coordinate.show(code): code for code in codes}


def is_sequence(space: InputSpace) -> bool:
    """Returns whether an input is a cyclic sequence of labels, such as a course of obstacles."""
    return space.cyclic and all(c.kind == "categorical" for c in space.coordinates)


def sequence_labels(space: InputSpace) -> list[str]:
    """Returns every label that can occur in a sequence."""
    return list(dict.fromkeys(label for c in space.coordinates for label in label_codes(c)))


def label_mask(label: str, inputs: Array, space: InputSpace) -> Array:
    """Returns a mask, shaped like `inputs`, of the coordinates that have this label."""
    return np.asarray(inputs == [label_codes(c).get(label, np.nan) for c in space.coordinates])


def run_starts(masks: list[Array]) -> Array:
    """Returns a mask of the places from which the masks' labels follow each other, cyclically."""
    shifted = [np.roll(mask, -offset, axis=1) for offset, mask in enumerate(masks)]
    return np.asarray(np.all(shifted, axis=0))


def _with_verb(condition: Condition) -> str:
    """Returns a condition's text with a verb, such as "x is at least 1"."""
    if isinstance(condition, Run):
        return f"there is {condition}"
    predicate = str(condition).removeprefix(f"{condition.coordinate} ").removeprefix("is ")
    return f"{condition.coordinate} is {predicate}"
