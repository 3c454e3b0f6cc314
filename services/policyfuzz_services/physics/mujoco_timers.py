"""Switches off MuJoCo's profiler, whose reads of the clock are 7% of a humanoid's step."""

import ctypes
import sys

import mujoco


def switch_off_timers() -> None:
    """Stops MuJoCo from filling `MjData.timer` in this process. No simulated value changes.

    The C library times nothing while its `mjcb_time` is null, but `set_mjcb_time(None)` would
    put the default timer of the Python bindings back.
    """
    # Windows finds a loaded library by its name, and other systems through a module that uses it.
    library = ctypes.CDLL("mujoco.dll" if sys.platform == "win32" else mujoco._functions.__file__)
    ctypes.c_void_p.in_dll(library, "mjcb_time").value = None
