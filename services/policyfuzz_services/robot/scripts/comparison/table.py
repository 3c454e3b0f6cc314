"""The values of a campaign file's terms in all recorded steps, and how exactly they are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.robot.scripts.comparison.recording import Recording
from policyfuzz_services.robot.scripts.derivation.fitting import TOLERANCE
from policyfuzz_services.robot.scripts.derivation.sources import Samples
from policyfuzz_services.robot.scripts.replay import Replay
from policyfuzz_services.robot.scripts.trace import Trace
from policyfuzz_services.robot.setup import RobotSetup
from policyfuzz_services.robot.spec import SPEED_COMMANDS
from policyfuzz_services.robot.terms.spec import Term

_LEAST_SPREAD = 5
"""A column varies if its range is so many times its rounding."""


@dataclass(frozen=True)
class Values:
    """Some columns, with a row for each compared step."""

    numbers: Array
    rounding: Array
    """The most by which each column is off, beyond float32's own rounding."""
    is_known: Array
    """Marks the columns that depend on nothing but what was recorded."""

    @property
    def width(self) -> int:
        """The number of columns."""
        return int(self.numbers.shape[1])

    @cached_property
    def varies(self) -> Array:
        """Marks the known columns that show more than one value."""
        noise = self.rounding + TOLERANCE * (1 + np.abs(self.numbers).min(axis=0))
        return np.asarray(self.is_known & (np.ptp(self.numbers, axis=0) > _LEAST_SPREAD * noise))

    def select(self, columns: Array | slice) -> "Values":
        """Returns some of the columns."""
        return Values(self.numbers[:, columns], self.rounding[columns], self.is_known[columns])

    def agrees(self, expected: Array, rounding: Array | float = 0.0) -> Array:
        """Marks the numbers that equal those `expected`, which have a `rounding` of their own."""
        allowed = TOLERANCE * (1 + np.abs(self.numbers)) + self.rounding + rounding
        return np.asarray(np.abs(self.numbers - expected) <= allowed)


class Table:
    """A recording's steps as the rows of one table, on which terms are evaluated."""

    def __init__(self, setup: RobotSetup, recording: Recording) -> None:
        """Replays the recording. A script's runs count for as long as an episode would last."""
        self.setup, self.recording = setup, recording
        replays = [Replay(setup, trace) for trace in recording.traces]
        if recording.is_log:
            replays[0].live_steps = len(recording.traces[0].actions)
        self.samples = samples = Samples(replays)
        self._blurred = list(map(self._same_steps, recording.blurred))
        self._guessed = self._same_steps(recording.guessed) if recording.guessed else None
        runs = [np.full(len(trace.actions), run) for run, trace in enumerate(recording.traces)]
        self._is_ordinary = samples.join(runs) < recording.ordinary
        self.skip_first(0)

    def skip_first(self, steps: int) -> None:
        """Compares no step that shows a value from before its run, at an age of up to `steps`.

        A script's first step is left out too, since MuJoCo may not have computed its sensors yet.
        """
        self.rows = np.flatnonzero(self.samples.steps > steps + 1)
        self.is_ordinary = self._is_ordinary[self.rows]
        """Marks the compared steps that no forced action has disturbed."""

    def recorded(self, read: Callable[[Trace], Array]) -> tuple[Array, Values]:
        """Returns what `read` finds in the traces: for all steps, and as values to compare."""

        def joined(samples: Samples) -> Array:
            """Returns the values of all the traces of some samples."""
            return samples.join([read(replay.trace) for replay in samples.replays])

        whole = joined(self.samples)
        rounding = np.zeros(whole.shape[1])
        for blurred in self._blurred:
            rounding = np.maximum(rounding, np.abs(joined(blurred) - whole).max(axis=0))
        return whole, Values(whole[self.rows].astype(np.float64), rounding, rounding >= 0)

    def evaluate(self, term: Term) -> Values:
        """Returns a term's values at its age, before any clip and scale."""

        def read(samples: Samples) -> Array:
            """Returns the term's values in the compared rows of some samples."""
            if term.term == "last_action":
                actions = samples.join([replay.trace.actions for replay in samples.replays])
                return np.asarray(actions[self.rows - term.age - 1], np.float64)
            keys = {"term": term.term, "stale": term.stale, **term.parameters}
            return np.asarray(samples.evaluate(keys)[self.rows - term.age], np.float64)

        numbers = read(self.samples)
        values = Values(numbers, np.zeros(numbers.shape[1]), np.ones(numbers.shape[1], bool))
        if self._blurred:
            errors = np.abs([read(blurred) - numbers for blurred in self._blurred])
            # Rounding may also flip a switch or wrap an angle, which says nothing of other steps.
            values = replace(values, rounding=2 * np.quantile(errors, 0.98, axis=(0, 1)))
        if self._guessed:
            is_known = np.isclose(read(self._guessed), numbers, atol=1e-7).all(axis=0)
            values = replace(values, is_known=np.asarray(is_known))
        if term.term == "joint_torques" and self.recording.is_log:
            values = replace(values, is_known=np.zeros(values.width, bool))
        if term.term == "command" and (names := term.parameters.get("names")):
            values = replace(values, is_known=values.is_known & self._are_given(names))
        return values

    def _are_given(self, commands: Sequence[str]) -> Array:
        """Marks the commands that have a known value: the speeds, and those that the file fixes."""
        stated = self.setup.spec.command
        return np.array(
            [
                name in SPEED_COMMANDS or not isinstance(stated.get(name), Varying)
                for name in commands
            ]
        )

    def _same_steps(self, traces: Sequence[Trace]) -> Samples:
        """Returns the samples of a copy of the traces, with the same rows as theirs."""
        replays = [Replay(self.setup, trace) for trace in traces]
        for replay, original in zip(replays, self.samples.replays, strict=True):
            replay.live_steps = original.live_steps
        return Samples(replays)
