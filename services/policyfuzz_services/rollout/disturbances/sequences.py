"""Turns the declared disturbances into events, and works out when each starts.

An event is a disturbance of its own, whose time counts from the start of the event before it. So
the events of a sequence come in the order of their numbers.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import LimitError, SetupError, suggest
from policyfuzz_services.domain.events import OCCURS, SEQUENCE_KEYS, event_name
from policyfuzz_services.domain.input_space import Coordinate
from policyfuzz_services.domain.spec import DisturbanceSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.disturbances.base import (
    FOREVER,
    WINDOW,
    BatchContext,
    Disturbance,
    Parameter,
)
from policyfuzz_services.rollout.disturbances.declared import (
    DeclaredDisturbance,
    ParameterValue,
    find_disturbance_kind,
    naming_errors,
)

_OCCURS = Parameter(is_circumstance=True, takes_any=True)
# Every random case has the event. Only a search and a triage leave it out.
_ALWAYS_DRAWN = {"choices": ["no", "yes"], "weights": [0, 1]}
# The default pause between two events, for times with a unit and for times in steps.
_PAUSE_SECONDS, _PAUSE_STEPS = 0.2, 10
_EXAMPLE_GAP = "`gap: {range: [0.2s, 1s]}`"


class Event:
    """One occurrence of a declared disturbance."""

    def __init__(
        self,
        declared: DeclaredDisturbance,
        previous: "Event | None" = None,
        gap: "tuple[str, ParameterValue] | None" = None,
    ) -> None:
        """Takes the event before it, and the name and value of the time that lies between them.

        An event with a `previous` one and no `gap` repeats that one's gap.
        """
        self.declared, self.name, self.previous = declared, declared.name, previous
        self.in_sequence = False
        """Whether its disturbance has `times` or `after`, or another comes after it."""
        self._gap = gap
        self._occurs: ParameterValue | None = None

    def join_sequence(self, clock: Clock) -> None:
        """Marks the event as part of a sequence, from which it must be able to be absent."""
        self.in_sequence = True
        if not self.declared.is_neutral_at_nominal:
            self._occurs = ParameterValue(OCCURS, _OCCURS, _ALWAYS_DRAWN, clock)

    @property
    def coordinates(self) -> list[Coordinate]:
        """The event's part of the input space. It is complete after `declared.try_out`."""
        added = [value.coordinate(name, None) for name, value in self._added_coordinates()]
        return [*self.declared.coordinates, *added]

    @property
    def dim(self) -> int:
        """The number of its coordinates."""
        return self.declared.dim + len(self._added_coordinates())

    @property
    def delay_range(self) -> Array:
        """The fewest and the most steps from the previous event's start, or from the reset."""
        if self._gap:
            delays = self._gap[1].column(self._gap[1].extremes())
        elif self.previous:
            return self.previous.delay_range
        else:
            delays = self.declared.values(self.declared.extremes())["at"]
        return np.minimum([delays.min(), delays.max()], FOREVER // limits.COORDINATES)

    @property
    def start_range(self) -> Array:
        """The earliest and the latest step at which it starts."""
        return np.asarray(self.delay_range + (self.previous.start_range if self.previous else 0))

    @property
    def longest(self) -> int:
        """The most steps that it lasts."""
        return int(np.max(self.declared.values(self.declared.extremes()).get("lasts", 1)))

    def values(self, inputs: Array, earlier: Mapping[str, Arrays]) -> Arrays:
        """Returns its parameters as columns over the episodes, with `at` counted from the reset.

        An event of a sequence also has the columns `gap` and `occurs`.
        """
        own, added = np.hsplit(inputs, [self.declared.dim])
        values = self.declared.values(own)
        if not self.in_sequence:
            return values
        if self.previous:
            before = earlier[self.previous.name]
            if self._gap:
                stored = added[:, 0] if self._gap[1].varies else np.zeros(len(inputs))
                values["gap"] = self._gap[1].column(stored)
            else:
                values["gap"] = before["gap"]
            values["at"] = np.minimum(before["at"] + values["gap"], FOREVER)
        is_switched_on = added[:, -1] > 0 if self._occurs else True
        return values | {OCCURS: is_switched_on & self.declared.has_amount(values)}

    def _added_coordinates(self) -> list[tuple[str, ParameterValue]]:
        """Returns the gap if it varies and the switch if there is one, each with its name."""
        added = [self._gap] if self._gap and self._gap[1].varies else []
        return [*added, (f"{self.name}.{OCCURS}", self._occurs)] if self._occurs else added


class Schedule:
    """The events of all the disturbances that a spec declares, in written order."""

    def __init__(self, disturbances: Mapping[str, DisturbanceSpec], clock: Clock) -> None:
        """Parses and checks the disturbances, and links the events of each sequence."""
        self.by_disturbance: dict[str, list[Event]] = {}
        self._clock, self._names = clock, list(disturbances)
        for name, spec in disturbances.items():
            with naming_errors(name, spec.kind):
                self.by_disturbance[name] = list(self._parse_events(name, spec))
        self.events = [event for events in self.by_disturbance.values() for event in events]

    @property
    def coordinates(self) -> list[Coordinate]:
        """The coordinates of all the events, once each has been tried out."""
        return [coordinate for event in self.events for coordinate in event.coordinates]

    def values(self, inputs: Array) -> dict[str, Arrays]:
        """Returns each event's `values` by name. The events' coordinates end each input."""
        remaining = inputs[:, inputs.shape[1] - sum(event.dim for event in self.events) :]
        values: dict[str, Arrays] = {}
        for event in self.events:
            own, remaining = np.hsplit(remaining, [event.dim])
            values[event.name] = event.values(own, values)
        return values

    def start(
        self, context: BatchContext, inputs: Array, disabled: Collection[str]
    ) -> dict[str, Disturbance]:
        """Returns each event set up for one batch, by name. The `disabled` ones never act."""
        started = {}
        for event, values in zip(self.events, self.values(inputs).values(), strict=True):
            is_enabled = event.declared.disturbance not in disabled
            occurs = values[OCCURS] & is_enabled if event.in_sequence else is_enabled
            values["at"] = np.where(occurs, values["at"], context.horizon + 1)
            started[event.name] = event.declared.start(context, values)
            started[event.name].in_sequence = event.in_sequence
        return started

    def _parse_events(self, name: str, spec: DisturbanceSpec) -> Iterator[Event]:
        """Yields the events of one disturbance, and refuses times that contradict each other."""
        kind = find_disturbance_kind(spec.kind)
        # A plug-in may have a parameter of its own with such a name.
        reserved = set(SEQUENCE_KEYS) - {*kind.parameters, *kind.settings}
        keys = {key: value for key, value in spec.parameters.items() if key in reserved}
        written = {key: value for key, value in spec.parameters.items() if key not in reserved}
        times = _check_sequence_keys(kind, keys, written)
        previous = self._last_event_of(keys["after"], name) if "after" in keys else None
        if times > 1 and not keys.keys() & {"gap", "every"}:
            written["at"], keys["gap"] = _spread_over_range(written, times, self._clock)
        for number in range(1, times + 1) if times > 1 else [0]:
            gap = None
            if previous:
                written.pop("at", None)
                key = "every" if "every" in keys and number > 1 else "gap"
                if key == "gap" or number == 2:
                    owner = event_name(name, number) if key == "gap" else name
                    value = ParameterValue(key, WINDOW["at"], keys[key], self._clock)
                    gap = f"{owner}.{key}", value
            declared = DeclaredDisturbance(
                name, spec.replace(parameters=written), self._clock, number
            )
            event = _refuse_same_step(Event(declared, previous, gap))
            if previous:
                previous.join_sequence(self._clock)
            if previous or ("times" in keys and kind.takes_window):
                event.join_sequence(self._clock)
            yield (previous := event)

    def _last_event_of(self, other: Any, name: str) -> Event:
        """Returns the last event of the disturbance that `after` names."""
        if isinstance(other, str) and other in self.by_disturbance:
            return self.by_disturbance[other][-1]
        if other in self._names:
            order = "itself; use `times`" if other == name else f"{other!r}; write that above it"
            raise SetupError(f"It cannot come after {order}.")
        others = [known for known in self._names if known != name]
        advice = suggest(str(other), others) if others else "there is no other."
        raise SetupError(f"'after' should name a disturbance, not {other!r:.60}; {advice}")


def _check_sequence_keys(
    kind: type[Disturbance], keys: Mapping[str, Any], written: Mapping[str, Any]
) -> int:
    """Returns how many events a disturbance has, and refuses keys that leave their times open."""
    times = keys.get("times", 1)
    is_digits = isinstance(times, str) and re.fullmatch(r"\s*\d{1,9}\s*", times)
    if is_digits or (isinstance(times, float) and times.is_integer()):
        times = int(times)
    if type(times) is not int or times < 1:
        raise SetupError(
            f"'times' should be a whole number from 1 to {limits.EVENTS}, not {times!r:.60}. It "
            "cannot vary, and need not, since each event can be absent."
        )
    if times > limits.EVENTS:
        raise LimitError(f"It has {times:,} events; the limit is {limits.EVENTS}.")
    follows, has_gap, has_period = ("after" in keys), ("gap" in keys), ("every" in keys)
    if not kind.takes_window and (times > 1 or follows):
        raise SetupError("It holds for a whole episode, so it can neither repeat nor start later.")
    if "times" not in keys and (has_period or (has_gap and not follows)):
        remedy = "`every` needs `times`" if has_period else "`gap` needs `times` or `after`"
        raise SetupError(f"It has only one event; {remedy}.")
    if follows and "at" in written:
        raise SetupError("With `after`, its time is the `gap` since that one's start; remove `at`.")
    if follows and not has_gap:
        raise SetupError(f"Say how long after {keys['after']!r:.60} it starts, as {_EXAMPLE_GAP}.")
    if has_gap and has_period and not follows:
        raise SetupError("Give only one of gap, which each event has of its own, and every.")
    if times > 1 and "lasts" in kind.window and "lasts" not in written and not kind.replaces:
        raise SetupError("Its events would each last to the end, and pile up; give `lasts`.")
    return times


def _spread_over_range(
    written: Mapping[str, Any], times: int, clock: Clock
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an `at` and a `gap` that keep the events apart, and all within the range of `at`.

    The range is cut into equal parts. The first event lies in the first, and no gap exceeds one.
    """
    at = written.get("at")
    if not (isinstance(at, dict) and set(at) == {"range"}):
        raise SetupError(
            f"Say when its events come: give {_EXAMPLE_GAP}, a period as `every`, or a plain "
            "range as `at` for them all."
        )
    value = ParameterValue("at", WINDOW["at"], at, clock)
    first, last = value.column(value.extremes()).tolist()
    least = round(_PAUSE_SECONDS / clock.step_seconds) if value.in_seconds else _PAUSE_STEPS
    if "lasts" in written:
        lasts = ParameterValue("lasts", WINDOW["lasts"], written["lasts"], clock)
        least += int(lasts.column(lasts.extremes()).max())
    least, part = max(least, 1), (last - first) // times
    if part < least:
        raise SetupError(
            f"The range of `at` is too short to keep {times} events apart; widen it, or give "
            f"{_EXAMPLE_GAP}, and `at` is then the first event's time."
        )

    def as_range(*steps: int) -> dict[str, Any]:
        """Returns a range of steps in the unit that `at` is written in."""
        in_seconds = [f"{step * clock.step_seconds:.9g}s" for step in steps if value.in_seconds]
        return {"range": in_seconds or list(steps)}

    return as_range(first, first + part), as_range(least, part)


def _refuse_same_step(event: Event) -> Event:
    """Returns the event, and refuses a kick that can share its step with the kick before it."""
    kind, previous = event.declared.kind, event.previous
    follows_kick = previous and previous.declared.kind is kind and "lasts" not in kind.window
    if follows_kick and not event.delay_range[0]:
        raise SetupError(
            "Two of its kind in the same step are one of twice the size; start the range of the "
            "time between them at one step or more, such as 0.2s."
        )
    return event
