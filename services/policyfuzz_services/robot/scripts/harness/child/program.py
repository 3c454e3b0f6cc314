"""The program of a script's process: it replaces the script's surroundings, and then runs it."""

import os
import re
import sys
import threading
import types
from pathlib import Path
from typing import Any

from policyfuzz_services.robot.scripts.harness.child import (
    devices,
    networks,
    physics,
    viewers,
)
from policyfuzz_services.robot.scripts.harness.child.control import Control
from policyfuzz_services.robot.scripts.harness.child.imports import Imports, patch
from policyfuzz_services.robot.scripts.harness.child.source import Source
from policyfuzz_services.robot.scripts.harness.messages import Launch
from policyfuzz_services.runtime.child_program import pipes_to_parent


def main() -> None:
    """Runs the script that the parent names, until the parent ends this process."""
    pipes = pipes_to_parent()
    launch: Launch = pipes.receive()
    control = Control(launch, pipes)
    imports = Imports(launch.unneeded_modules)
    source = Source(
        control.command, control.loops, control.files, watches_all=launch.finds_variables
    )
    control.files.install(imports)
    control.clock.install()
    control.seeds.install(imports)
    physics.install(control)
    networks.install(control, imports, source)
    viewers.install(control, imports)
    devices.install(control, imports)
    source.install()
    _report_endings(control)

    script = Path(launch.file)
    sys.argv = [launch.file, *launch.args]
    sys.path[:0] = imports.user_folders = [str(script.resolve().parent), str(Path.cwd())]
    sys.dont_write_bytecode = True
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = launch.file
    try:
        text = script.read_bytes()
        # A script with relative imports is meant to be run by `python -m`.
        if re.search(rb"^from \.", text, re.MULTILINE) and script.is_relative_to(Path.cwd()):
            module.__package__ = ".".join(script.parent.relative_to(Path.cwd()).parts)
        exec(source.compile(text, launch.file), vars(module))
    except BaseException as error:
        control.report_end(error)
    # The simulation may run in a thread that the script has started.
    while others := [thread for thread in threading.enumerate()[1:] if control.awaits(thread)]:
        others[0].join(0.1)
    control.report_end(None)


def _report_endings(control: Control) -> None:
    """Makes `os._exit`, and the end of the thread that simulates, reach the parent."""
    start, exit_now = threading.Thread.start, os._exit

    def start_watched(thread: Any) -> None:
        run = thread.run

        def run_watched() -> None:
            try:
                run()
            except BaseException as error:
                control.note_end_of_thread(error)
                raise
            control.note_end_of_thread(None)

        thread.run = run_watched
        start(thread)

    def exit_reported(status: int) -> None:
        if control.is_own_process:
            control.report_end(SystemExit(status))
        exit_now(status)

    patch(threading.Thread, start=start_watched)
    patch(os, _exit=exit_reported)
