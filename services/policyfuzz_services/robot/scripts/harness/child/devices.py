"""Replaces keyboards, gamepads, windows and rate limiters. No key is ever pressed."""

import builtins
import getpass
import io
import itertools
import math
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from policyfuzz_services.robot.scripts.harness.child.control import Control
from policyfuzz_services.robot.scripts.harness.child.episode import PlannedEpisode
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, patch
from policyfuzz_services.robot.scripts.harness.child.stand_ins import Idle

_MODULES = (
    "curses",
    "evdev",
    "getch",
    "getkey",
    "glfw",
    "hid",
    "inputs",
    "keyboard",
    "mujoco.glfw",
    "OpenGL",
    "pygame",
    "pyjoystick",
    "pynput",
    "pyspacemouse",
    "readchar",
    "sshkeyboard",
    "termios",
    "tty",
)
_CONSTANT_RESULTS: dict[str, Any] = {
    **dict.fromkeys(("init", "get_init", "create_window", "is_alive", "joystick_present"), True),
    # One gamepad is plugged in, since many scripts refuse to start without.
    "get_count": 1,
    "get_numaxes": 6,
    "get_numbuttons": 16,
    "get_numhats": 1,
    "get_axis": 0.0,
    "get_button": 0,
    "get_hat": (0, 0),
    "get_name": "Xbox Controller",
    "is_pressed": False,
    "window_should_close": False,
    "read_one": None,
    "getch": -1,
    **dict.fromkeys(("get_framebuffer_size", "get_window_size"), (640, 480)),
    **dict.fromkeys(("get_cursor_pos", "get_pos", "get_rel"), (0, 0)),
}
_BLOCKING = ("get_gamepad", "get_key", "read_loop", "read_event", "read_key", "readkey", "readchar",
             "getkey", "listen_keyboard", "join", "wait", "read")  # fmt: skip
_MOST_POLLS = 1000


class _RateLimiter:
    """Takes the place of `loop_rate_limiters.RateLimiter`."""

    slack = 0.0

    def __init__(self, frequency: float, *_: Any, **__: Any) -> None:
        self.dt = self.period = 1 / frequency
        self.next_tick = time.perf_counter() + self.period

    def remaining(self) -> float:
        """Returns the seconds until the next tick."""
        return self.next_tick - time.perf_counter()

    def sleep(self) -> None:
        """Moves the clock to the next tick."""
        time.sleep(max(self.remaining(), 0))
        self.next_tick = time.perf_counter() + self.period


class _Terminal(io.TextIOBase):
    """A standard input on which Enter answers each prompt, and nothing but a command is typed."""

    def __init__(self, control: Control, wait_for_input: Callable[[], None]) -> None:
        self._command, self._wait_for_input = control.command, wait_for_input

    def fileno(self) -> int:
        return 0

    def isatty(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> str:
        self._wait_for_input()
        return ""

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self.read() + self._command.take_typed_line() + "\n"


def install(control: Control, imports: Imports) -> None:
    """Replaces the modules of input devices, and the standard input."""

    def wait_for_input(*_: Any, **__: Any) -> Any:
        """Blocks a listener's thread for good. The simulation's thread gets no events."""
        if control.is_bystander():
            threading.Event().wait()
        control.clock.sleep(0)
        return []

    def tick(framerate: float = 0) -> int:
        """Takes the place of pygame's rate limiter, and returns the milliseconds of a frame."""
        control.clock.sleep(seconds := 1 / framerate if framerate else 0)
        return round(1000 * seconds)

    results: dict[str, Callable[..., Any]] = {
        **{name: _constant(value) for name, value in _CONSTANT_RESULTS.items()},
        **dict.fromkeys(_BLOCKING, wait_for_input),
        "get_time": lambda: time.perf_counter(),
        "get_ticks": lambda: round(1000 * time.perf_counter()),
        "tick": tick,
        "wrapper": lambda function, *args: function(idle("curses.window"), *args),
    }

    polls = itertools.count(1)

    def poll() -> None:
        """Stops a thread that polls without a sleep. Stopping at once could leave a lock held."""
        if control.is_bystander() and next(polls) % _MOST_POLLS == 0:
            control.stop_if_left_behind()

    def idle(name: str) -> Any:
        if name in ("pygame.error", "termios.error"):
            return OSError
        return Idle(name, results, poll)

    for module in _MODULES:
        imports.replace(module, idle)
    imports.after("pygame.locals", _export_key_names)
    imports.replace("loop_rate_limiters", lambda _: _RateLimiter)
    # A pipe that stays open and empty is never ready, unlike the null device.
    os.dup2(os.pipe()[0], 0)
    sys.stdin = _Terminal(control, wait_for_input)
    patch(builtins, input=lambda *_: sys.stdin.readline()[:-1])
    patch(getpass, getpass=lambda *_, **__: sys.stdin.read())
    _patch_select(control)


def _constant(value: Any) -> Callable[..., Any]:
    """Returns a function that returns the value."""
    return lambda *_, **__: value


def _export_key_names(module: Any) -> None:
    """Gives `from pygame.locals import *` the usual names."""
    keys = [*"abcdefghijklmnopqrstuvwxyz0123456789", "UP", "DOWN", "LEFT", "RIGHT", "SPACE",
            "ESCAPE", "RETURN", "TAB", "LSHIFT", "RSHIFT", "LCTRL"]  # fmt: skip
    events = ["QUIT", "KEYDOWN", "KEYUP", "JOYAXISMOTION", "JOYBUTTONDOWN", "JOYBUTTONUP"]
    module.__all__ = [*events, *(f"K_{key}" for key in keys)]


class _Typist:
    """Holds a new command back until the script's last look at its input before a policy step.

    A variable changes at that step too. Typed sooner, it would stop a gait's clock between steps.
    """

    def __init__(self, control: Control) -> None:
        self._control = control
        self._calls = 0
        self._last_look = self._due = -math.inf
        """The physics steps that had been taken at the last look, and will at the awaited one."""

    def has_line(self) -> bool:
        """Whether the script finds a line at this look."""
        has_line, episode = self._control.command.has_typed_line(), self._control.episode
        if not isinstance(episode, PlannedEpisode):
            return has_line
        if episode.calls != self._calls:
            self._calls, self._due = episode.calls, self._last_look + episode.plan.decimation
        self._last_look = episode.substeps
        return has_line and episode.substeps >= self._due


def _patch_select(control: Control) -> None:
    """Makes a wait for the standard input a sleep."""
    real_select, typist = select.select, _Typist(control)

    def select_now(readers: Any, writers: Any, errors: Any, timeout: float | None = None) -> Any:
        if list(readers) not in ([sys.stdin], [0]) or writers:
            return real_select(readers, writers, errors, timeout)
        if control.is_bystander():
            threading.Event().wait()
        control.clock.sleep(timeout or 0)
        return list(readers) if typist.has_line() else [], [], []

    patch(select, select=select_now)
