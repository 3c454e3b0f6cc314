"""Replaces the wall clock by one that follows the simulation, and sleeps by no wait at all."""

import time
from threading import get_ident
from typing import TYPE_CHECKING

from policyfuzz_services.robot.scripts.harness.child import places
from policyfuzz_services.robot.scripts.harness.child.imports import patch

if TYPE_CHECKING:
    from policyfuzz_services.robot.scripts.harness.child.control import Control

_SECOND = 10**9
_START = 1_000_000 * _SECOND
"""Far enough from 0 to pass for a date, and near enough to keep nanoseconds in a float."""
_MOST_LEAD = _SECOND // 10
_FREE_READS = 100
_SPIN = _SECOND // 10_000
_MOST_WAITS = 300_000
_real_sleep = time.sleep


class Clock:
    """The time that a script would see on a machine that keeps exactly to real time.

    Physics steps and sleeps both move it, and a sleep that waits out a step is not counted twice.
    Scripts use it several times in each physics step, so the usual path calls no other function.
    """

    def __init__(self, control: "Control") -> None:
        self._control = control
        self._simulated = self._now = _START
        self._waits = 0
        """The sleeps and reads of the clock since the last physics step."""

    def install(self) -> None:
        """Replaces the functions of the module `time`."""
        for name in ("time", "monotonic", "perf_counter"):
            patch(time, **{name: self._read, f"{name}_ns": self._read_nanoseconds})
        patch(time, sleep=self.sleep)

    def align(self) -> None:
        """Starts the simulation's time at the present, when an episode begins."""
        self._simulated = self._now
        self._waits = 0

    def advance(self, nanoseconds: int) -> None:
        """Accounts for one physics step."""
        self._waits = 0
        self._simulated += nanoseconds
        if self._now <= self._simulated:
            self._now = self._simulated
        elif self._now - self._simulated >= _MOST_LEAD:
            self._simulated = self._now

    def sleep(self, seconds: float) -> None:
        """Moves the clock on. Only a thread beside the simulation really waits."""
        control = self._control
        if get_ident() != control.owner and control.is_bystander():
            control.stop_if_left_behind()
            _real_sleep(seconds)
            control.stop_if_left_behind()
        elif control.owner is None and control.has_other_threads:
            # The script may be waiting for a thread that it has started.
            _real_sleep(min(seconds, 0.1))
            control.stop_if_left_behind()
        else:
            if seconds > 0:
                self._now += round(seconds * _SECOND)
            self._waits += 1
            if self._waits > _MOST_WAITS:
                self._refuse_waiting()

    def _read(self) -> float:
        """Returns the time in seconds. It creeps on for a script that waits by reading it."""
        if get_ident() == self._control.owner or not self._control.is_bystander():
            self._waits += 1
            if self._waits > _FREE_READS:
                self._now += _SPIN
                if self._waits > _MOST_WAITS:
                    self._refuse_waiting()
        return self._now / _SECOND

    def _read_nanoseconds(self) -> int:
        """Returns the time in nanoseconds."""
        self._read()
        return self._now

    def _refuse_waiting(self) -> None:
        """Ends a script that does nothing but wait."""
        self._control.fail(
            f"waits{places.here()} and never steps MuJoCo. If it waits for a key or a button, "
            "make it start without one."
        )
