"""Rules over the named coordinates of an input: what they hold for, and how they read."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import OCCURS, TIMING_KEYS, Place, place_of
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.model import Model, omitted_unless_set

_MOST_IN_SENTENCE, _FIRST_OF_MANY = 8, 4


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
    sequences: list[str] = omitted_unless_set([])
    """The disturbances for which earlier or later events may stand in for the numbered ones."""

    @classmethod
    def of(cls, clauses: list[Clause], space: InputSpace) -> "Rule":
        """Returns the rule in which a sequence's events are interchangeable, where they can be."""
        names = {place.disturbance for clause in clauses for place in _places(clause, space)}
        sequences = [
            name
            for name in sorted(names)
            if any(len(list(_renumbered(clause, [name], space))) > 1 for clause in clauses)
        ]
        return cls(clauses=clauses, sequences=sequences)

    def holds(self, inputs: Array, space: InputSpace) -> Array:
        """Returns a mask of the inputs that meet the rule."""
        clauses = (c for clause in self.clauses for c in _renumbered(clause, self.sequences, space))
        return np.asarray(np.any([all_hold(c, inputs, space) for c in clauses], axis=0))

    def __str__(self) -> str:
        text = "; or ".join(" and ".join(map(str, clause)) for clause in self.clauses)
        return text + self._other_events

    def in_words(self) -> str:
        """Returns the rule as it reads after "when", such as "x is at least 1 and c is pit"."""
        clauses = (shortened([*map(_with_verb, c)], "conditions hold") for c in self.clauses)
        return ", or when ".join(map(" and ".join, clauses)) + self._other_events

    @property
    def is_long(self) -> bool:
        """Whether `in_words` leaves some conditions out."""
        return max(map(len, self.clauses), default=0) > _MOST_IN_SENTENCE

    @property
    def _other_events(self) -> str:
        """The words that the rule also holds for other events; empty if it does not."""
        names = " or ".join(self.sequences)
        return f" (or likewise for other events of {names})" if names else ""


def shortened(items: list[str], rest: str) -> list[str]:
    """Returns the items, or of too many for a sentence the first few and "9 more `rest`"."""
    if len(items) <= _MOST_IN_SENTENCE:
        return items
    return [*items[:_FIRST_OF_MANY], f"{len(items) - _FIRST_OF_MANY} more {rest}"]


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


def _places(clause: Clause, space: InputSpace) -> list[Place]:
    """Returns the place of each condition's coordinate; none if the clause is about a run."""
    names = [condition.coordinate for condition in clause if not isinstance(condition, Run)]
    if len(names) < len(clause):
        return []
    return [place_of(space.coordinates[column_of(name, space)]) for name in names]


def _renumbered(clause: Clause, sequences: list[str], space: InputSpace) -> Iterator[Clause]:
    """Yields a clause with the events of these sequences moved along by each possible number.

    A clause stays as it is if it says when a sequence starts, or what comes how long after it.
    """
    places = _places(clause, space) if sequences else []
    if not places or any(place.key in TIMING_KEYS and place.number <= 1 for place in places):
        yield clause
        return
    known = {coordinate.name for coordinate in space.coordinates}

    def name_after(place: Place, shift: int) -> str:
        """Returns the name of the same coordinate of an event `shift` later."""
        return f"{place.disturbance}.{place.number + shift}.{place.key}"

    numbered = {n: p for n, p in enumerate(places) if p.number and p.key != "every"}
    options = []
    for name in sequences:
        moved = [place for place in numbered.values() if place.disturbance == name]
        shifts = range(-limits.EVENTS, limits.EVENTS) if moved else [0]
        options.append([s for s in shifts if all(name_after(p, s) in known for p in moved)])
    for chosen in itertools.product(*options):
        by_name, shifted = dict(zip(sequences, chosen, strict=True)), list(clause)
        for n, place in numbered.items():
            if shift := by_name.get(place.disturbance):
                shifted[n] = clause[n].replace(coordinate=name_after(place, shift))
        yield shifted


def _with_verb(condition: Condition) -> str:
    """Returns a condition's text with a verb, such as "x is at least 1"."""
    if isinstance(condition, Run):
        return f"there is {condition}"
    if condition.coordinate.endswith(f".{OCCURS}") and str(condition).endswith(" is yes"):
        return f"{condition.coordinate.removesuffix(f'.{OCCURS}')} occurs"
    predicate = str(condition).removeprefix(f"{condition.coordinate} ").removeprefix("is ")
    return f"{condition.coordinate} is {predicate}"
