"""Finds the stretches of an episode in which no disturbance starts or ends."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.robot import COMMANDS
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import Clock
from policyfuzz_services.rollout.disturbances.declared import Declared

_LEAST_AFTER_COMMAND, _LEAST_AT_END = 0.9, 1.4


@dataclass(frozen=True)
class Stretch:
    earliest: int
    """The first step at which it may begin."""
    steps: int


class Stretches:
    """Times that vary are taken at their earliest, their middle and their latest."""

    def __init__(self, spec: EnvironmentSpec, horizon: int, clock: Clock) -> None:
        self.timed: list[str] = []
        """The disturbances that start or end within an episode."""
        self.largest_commands = dict.fromkeys(COMMANDS, 0.0)
        """The largest size of each command that a disturbance gives."""
        self._events, self._commands = [np.zeros(3), np.full(3, horizon)], list[Array]()
        self._clock, self._horizon = clock, horizon
        for name, each in spec.disturbances.items():
            declared = Declared(name, each, clock)
            values = declared.values(declared.extremes())
            if each.kind == "command":
                for axis, own in self.largest_commands.items():
                    self.largest_commands[axis] = max(own, float(np.abs(values[axis]).max()))
            edges = np.clip([values["at"], values["at"] + values.get("lasts", 1)], 0, horizon)
            if edges[0].any() or (edges[1] < horizon).any():
                self.timed.append(name)
                events = [np.quantile(edge, [0, 0.5, 1]) for edge in edges]
                self._events += events
                self._commands += events if each.kind == "command" else []

    @property
    def longest(self) -> int:
        """The steps of the longest stretch that an episode is sure to have."""
        return int(self._lengths().max(axis=0).min())

    def settled(self, recovery: int) -> int:
        """Returns how many steps of an episode are sure to lie so long after the last event."""
        return int(np.maximum(self._lengths() - recovery, 0).sum(axis=0).min())

    def important(self) -> list[Stretch]:
        """Returns the last stretch and those after a new command, if a robot can settle in them."""
        within = [event for event in self._events if event[1] < self._horizon]
        starts = [(event, _LEAST_AFTER_COMMAND) for event in self._commands if event[1]]
        starts.append((max(within, key=lambda event: event[1]), _LEAST_AT_END))
        found = []
        for (earliest, middle, _), least_seconds in starts:
            later = (event[1] for event in self._events if event[1] > middle)
            steps = int(min(later, default=middle) - middle)
            if steps * self._clock.step_seconds >= least_seconds:
                found.append(Stretch(int(earliest), steps))
        return found

    def _lengths(self) -> Array:
        return np.diff(np.sort(self._events, axis=0), axis=0)
