"""Gives the episode's speed command to every read of the script's own variable for it."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.harness.child.calls import is_tensor, to_array
from policyfuzz_services.robot.scripts.harness.messages import ALL_SPEEDS
from policyfuzz_services.robot.scripts.harness.variables import STDIN, normalise


class Command:
    """The hooks at the reads and the assignments of the watched variables."""

    def __init__(self, variables: Iterable[str], begin_episode: Callable[[], None]) -> None:
        self.variables = set(map(normalise, variables))
        self.speeds: Sequence[float] | None = None
        """The command to give; None to leave the script its own."""
        self.records_reads = True
        self.last_reads: dict[str, Array] = {}
        self.varying: set[str] = set()
        self._begin_episode: Callable[[], None] | None = begin_episode
        self._active: dict[str, int] = {}
        self._derived: set[str] = set()
        self._typed: Sequence[float] | None = None
        self._shared: dict[str, Any] = {}
        """What was last read from each variable, of which the script may keep a reference."""

    def activate(self, variables: dict[str, int]) -> None:
        """Says which variables hold the command in this episode."""
        self._begin_episode, self._active = None, variables
        self.varying.clear()

    def give(self, speeds: Sequence[float] | None) -> None:
        """Starts the reads for a new observation, with a new command unless it is None."""
        self._derived.clear()
        if speeds is not None:
            self.speeds = speeds = tuple(map(float, speeds))
            for variable, speed in self._active.items():
                if variable in self._shared:
                    _overwrite(self._shared[variable], speed, speeds)

    def read(self, value: Any, variable: str) -> Any:
        """Returns the value that the script gets for a read of a variable."""
        if self._begin_episode:
            self._begin_episode()
        if variable in self._derived:
            return value
        self._shared[variable] = value
        if self.speeds is not None and variable in self._active:
            return _overwrite(value, self._active[variable], self.speeds)
        if self.records_reads and (numbers := _numbers(value)) is not None:
            if not np.array_equal(self.last_reads.get(variable, numbers), numbers):
                self.varying.add(variable)
            self.last_reads[variable] = numbers
        return value

    def has_typed_line(self) -> bool:
        """Whether the command is given on the standard input, and a new one waits there."""
        self.read((0, 0, 0), STDIN)
        return STDIN in self._active and self.speeds is not None and self.speeds != self._typed

    def take_typed_line(self) -> str:
        """Returns the command that waits on the standard input, as three numbers, or nothing."""
        if not self.has_typed_line():
            return ""
        self._typed = self.speeds
        return " ".join(map(repr, self.speeds or ()))

    def note_assignment(self, variable: str, is_derived: bool) -> None:
        """Notes whether a variable now holds the command as the script has scaled or clipped it."""
        if is_derived:
            self._derived.add(variable)
        else:
            self._derived.discard(variable)

    def present_speeds(self) -> Array | None:
        """Returns the given command, or else the script's own if it has been read."""
        if self.speeds is not None:
            return np.array(self.speeds)
        known = self._active.keys() & self.last_reads.keys()
        speeds = np.zeros(3)
        for variable in known:
            numbers, speed = self.last_reads[variable][:3], self._active[variable]
            if speed == ALL_SPEEDS:
                speeds[: len(numbers)] = numbers
            else:
                speeds[speed] = numbers[0]
        return speeds if known else None


def _numbers(value: Any) -> Array | None:
    """Returns a flat copy of a number or of a few numbers; None for anything else."""
    if is_tensor(value):
        value = to_array(value)
    if isinstance(value, list | tuple) and not all(isinstance(item, Real) for item in value):
        return None
    if isinstance(value, bool) or not isinstance(value, Real | list | tuple | np.ndarray):
        return None
    array = np.asarray(value)
    return array.astype(np.float64).ravel() if array.dtype.kind in "fiu" and array.size else None


def _overwrite(value: Any, speed: int, speeds: Sequence[float]) -> Any:
    """Returns the command in the type of `value`, which is itself changed if it can hold it.

    The first three numbers of a vector are the speeds, and a lone number is the forward speed.
    """
    if isinstance(value, np.ndarray) or is_tensor(value):
        array = to_array(value)
        if array.dtype.kind in "iu":
            value = value.float() if is_tensor(value) else value.astype(np.float64)
            array = to_array(value)
        if array.dtype.kind == "f" and array.flags.writeable:
            if array.size == 1:
                array.flat[0] = speeds[max(speed, 0)]
            elif array.size >= 3 and speed == ALL_SPEEDS:
                (array if array.ndim == 1 else array.flat)[:3] = speeds
        return value
    if isinstance(value, Real) and not isinstance(value, bool):
        kind = type(value) if isinstance(value, np.floating) else float
        return kind(speeds[max(speed, 0)])
    is_vector = isinstance(value, list | tuple) and len(value) >= 3 and speed == ALL_SPEEDS
    if not is_vector or not all(isinstance(item, Real) for item in value):
        return value
    if isinstance(value, list):
        value[:3] = speeds
        return value
    return getattr(value, "_make", tuple)((*speeds, *value[3:]))
