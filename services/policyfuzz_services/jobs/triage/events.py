"""The events in a triage's inputs: which are present, how they renumber, and how they read."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.events import OCCURS, TIMING_KEYS, place_of
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.reporting.phrases import format_count, join_words
from policyfuzz_services.rollout.disturbances.sequences import Event, Schedule

_START_TIMES = 8
_FINEST_SUBSTEPS = 1_000
_NOUNS = {"kick": "kicks", "push": "pushes", "command": "command changes"}


class EventColumns:
    """The columns of an input, grouped by their disturbances and events.

    `nominal` is the nominal input, with NaN for the circumstances.
    """

    def __init__(self, space: InputSpace, nominal: Array) -> None:
        self._space, self.nominal = space, nominal
        places = list(map(place_of, space.coordinates))
        self.disturbances = np.array([place.disturbance or place.key for place in places])
        """Each column's disturbance. A plain input is one of its own."""
        self.events = np.array([place.event or place.key for place in places])
        """Each column's event."""
        self._keys = np.array([place.key for place in places])
        self._numbers = np.array([place.number for place in places])
        is_linked = np.isin(self._keys, ["gap", OCCURS]) & [bool(p.disturbance) for p in places]
        self.in_sequence = np.isin(self.events, self.events[is_linked | (self._numbers > 0)])
        self._by_number: dict[str, dict[int, dict[str, int]]] = defaultdict(dict)
        for column, (name, number, key) in enumerate(places):
            if number and key != "every":
                self._by_number[name].setdefault(number, {})[key] = column

    def present(self, point: Array) -> Array:
        """Marks the columns of the events that take place: those with anything off nominal."""
        is_off = np.nan_to_num(point - self.nominal) != 0
        is_switched_off = (self._keys == OCCURS) & self.in_sequence & (point == 0)
        return np.isin(self.events, np.setdiff1d(self.events[is_off], self.events[is_switched_off]))

    def idle(self, point: Array) -> Array:
        """Marks the columns of absent events, but for the times that a later event counts from."""
        present = self.present(point)
        is_idle = self.in_sequence & ~present
        # A sequence that follows another is written after it.
        last = np.flatnonzero(self.in_sequence & present).max(initial=-1)
        is_followed = np.any(present & (self._keys == "gap") & (self._numbers <= 1))
        for column in np.flatnonzero(is_idle & self._is_timing):
            is_later = (self.disturbances == self.disturbances[column]) & present
            is_later &= self._numbers >= self._numbers[column]
            is_idle[column] = not (is_later.any() or (is_followed and column < last))
        return np.asarray(is_idle)

    def defining(self, point: Array) -> Array:
        """Marks the circumstances that make a point's sequences what they are.

        Those are the gaps between the present events, and the values of their commands.
        """
        present = self.present(point) & self.in_sequence
        marks = present & ~self._is_timing
        for name in np.unique(self.disturbances[present]):
            of_name = self.disturbances == name
            numbers = self._numbers[of_name & present]
            first, last = numbers.min(), numbers.max()
            is_between = (first < self._numbers) & (self._numbers <= last)
            marks |= of_name & (self._keys == "gap") & (is_between | (self._numbers <= 1))
            marks |= of_name & (self._keys == "every") & (first < last)
        return np.asarray(marks & np.isnan(self.nominal) & self._space.mutable)

    def without(self, point: Array, event: str) -> Array:
        """Returns the point with one event absent."""
        return np.where((self.events == event) & ~np.isnan(self.nominal), self.nominal, point)

    def renumbered(self, point: Array, name: str) -> Array:
        """Returns inputs in which a sequence's present events come first, at several start times.

        There are none if its events already do.
        """
        events, present = self._by_number[name], self.present(point)
        numbers = [n for n, columns in events.items() if present[list(columns.values())].any()]
        moved = point
        for number in events:
            moved = self.without(moved, f"{name}.{number}")
        slots = list(self._closed_up(point, name, numbers))
        if [slot for slot, _ in slots] == numbers:
            return np.empty((0, len(point)))
        for number, (slot, gaps) in zip(numbers, slots, strict=True):
            for key in (events[number].keys() & events[slot].keys()) - set(TIMING_KEYS):
                moved[events[slot][key]] = point[events[number][key]]
            for earlier, gap in enumerate(reversed(gaps)):
                moved[events[slot - earlier]["gap"]] = gap
        start = events[1].get("at", events[1].get("gap"))
        if start is None:
            return moved[None]
        # The gait has a phase, which the sequence may need to meet again.
        times = np.unique(self._space.coordinates[start].quantiles(np.linspace(0, 1, _START_TIMES)))
        inputs = np.tile(moved, (len(times), 1))
        inputs[:, start] = times
        return inputs

    @property
    def sequences(self) -> list[str]:
        """The disturbances that have several events."""
        return list(self._by_number)

    @property
    def _is_timing(self) -> Array:
        """A mask of the columns that decide when events start."""
        return np.isin(self._keys, TIMING_KEYS)

    def _closed_up(
        self, point: Array, name: str, numbers: list[int]
    ) -> Iterator[tuple[int, list[float]]]:
        """Yields the lowest number that each event can take, and the gaps that then lead to it.

        An absent event between two others goes if one gap can span both of its own.
        """
        events, slot = self._by_number[name], 1
        if numbers:
            yield slot, []
        for before, number in itertools.pairwise(numbers):
            columns = [events[n].get("gap", -1) for n in range(before + 1, number + 1)]
            if columns[0] < 0:
                slot += len(columns)
                yield slot, []
                continue
            gaps = point[columns].tolist()
            is_number = not self._space.coordinates[columns[0]].labels
            if is_number and sum(gaps) <= self._space.high[columns[0]]:
                gaps = [sum(gaps)]
            slot += len(gaps)
            yield slot, gaps


class EventDescriber:
    """Says in words which events of its sequences an input has, and how far apart."""

    def __init__(
        self, env: EnvironmentSpec, step_seconds: float | None, columns: EventColumns
    ) -> None:
        # Only the events' starts are read. A coarse clock would refuse a delay of part of a step.
        self._schedule = Schedule(env.disturbances, Clock(step_seconds, _FINEST_SUBSTEPS))
        self._step_seconds, self._columns = step_seconds, columns

    def present_events(self, point: Array) -> list[Event]:
        """Returns the events of sequences that take place at a point."""
        present = self._columns.events[self._columns.present(point)]
        return [e for e in self._schedule.events if e.in_sequence and e.name in present]

    def describe(self, point: Array) -> str:
        """Returns a phrase such as "2 of the 3 kicks of shove, 0.38 s apart"; empty for none."""
        values, present = self._schedule.values(point[None]), self.present_events(point)
        starts = {event: int(values[event.name]["at"][0]) for event in present}
        phrases: list[str] = []
        for name in dict.fromkeys(
            e.declared.disturbance for e in sorted(starts, key=starts.__getitem__)
        ):
            declared = self._schedule.by_disturbance[name]
            phrase, events = name, [event for event in declared if event in starts]
            if len(declared) > 1:
                noun = _NOUNS.get(events[0].declared.kind_name, "events")
                count = f"{len(events)} of the {len(declared)}"
                if len(events) == len(declared):
                    count = "both" if len(events) == 2 else f"all {len(events)}"
                phrase = f"{count} {noun} of {name}"
            gaps = np.diff([starts[event] for event in events])
            if len(gaps):
                phrase += f", {join_words(list(map(self._format_time, gaps)))} apart"
                if self._overlap(events, gaps, values):
                    phrase += " and overlapping"
            first = starts[events[0]]
            if phrases:
                others = [e for e in present if e not in events and starts[e] <= first]
                earlier = max(others, key=starts.__getitem__)
                phrase += f", {self._format_time(first - starts[earlier])} after {earlier.name}"
            phrases.append(phrase)
        return ", and ".join(phrases)

    @staticmethod
    def _overlap(events: list[Event], gaps: Array, values: dict[str, dict[str, Array]]) -> bool:
        """Returns whether an event starts while the one before it still acts, and adds to it."""
        lengths = [np.max(values[event.name].get("lasts", 1)) for event in events[:-1]]
        return not events[0].declared.kind.replaces and bool((gaps < lengths).any())

    def _format_time(self, steps: int) -> str:
        """Returns a number of steps in seconds, if their length is known."""
        if self._step_seconds:
            return f"{steps * self._step_seconds:.3g} s"
        return format_count(steps, "step")
