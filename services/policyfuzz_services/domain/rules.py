"""Rules over the named coordinates of an input: what they hold for, and how they read."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.spaces import Coordinate, InputSpace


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
