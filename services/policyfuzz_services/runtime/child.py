"""A supervised child process: a simulation worker, a job, or a client of CARLA."""

import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz_services.runtime.child_program import Pipes
from policyfuzz_services.runtime.process_tree import ProcessTree

_DYING_SECONDS = 1.0
# This package comes last and briefly, so another interpreter takes every library from its own.
_BOOT = """
import importlib, sys
module, package, *paths = sys.argv[1:]
del sys.argv[1:]
sys.path[:] = [*(paths or filter(None, sys.path)), package]
import policyfuzz_services
sys.path.pop()
importlib.import_module(module).main()
"""
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ChildProgram:
    """How to start a child process: a module whose `main` calls `pipes_to_parent`.

    The defaults are this process's interpreter, search path, folder and variables, as they are now.
    """

    module: str
    python: str = sys.executable
    search_path: Sequence[str] = field(
        default_factory=lambda: [str(Path(path).absolute()) for path in sys.path]
    )
    """The child's `sys.path`; empty for the interpreter's own."""
    folder: Path = field(default_factory=Path.cwd)
    variables: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    is_quiet: bool = False
    """Whether the child's output goes to the debug log, and its last line into its cause of death.
    """
    leaving_seconds: float = 0.0
    """How long the child may tidy up once its parent has gone or has closed it."""


class ChildProcess:
    """A child process that exchanges messages with this one, and ends with it, as its children do.

    This is not a `multiprocessing` child: those run the user's main script again, or fork, which
    gRPC does not survive.
    """

    def __init__(self, program: ChildProgram) -> None:
        """Starts the program, or raises `OSError`."""
        package = str(Path(__file__).parents[2])
        self._leaving_seconds = program.leaving_seconds
        self._tree = ProcessTree(
            [program.python, "-c", _BOOT, program.module, package, *program.search_path],
            program.variables,
            program.folder,
            stderr=subprocess.PIPE if program.is_quiet else None,
            leaving_seconds=program.leaving_seconds,
        )
        process = self._process = self._tree.process
        assert process.stdin and process.stdout
        self._pipes = Pipes(process.stdout, process.stdin)
        self._last_line = ""
        self._output_reader = threading.Thread(target=self._log_output, daemon=True)
        self._output_reader.start()

    @property
    def is_alive(self) -> bool:
        """Whether the process is still running."""
        return self._process.poll() is None

    @property
    def memory(self) -> int:
        """The resident memory of the process, in bytes."""
        return self._tree.memory

    def send(self, message: Any) -> None:
        """Sends a message to the child. If it has gone, the next `receive` finds that out."""
        with suppress(OSError, ValueError):
            self._pipes.send(message)

    def receive(self, seconds: float | None = None) -> Any:
        """Returns the child's next message.

        Raises `queue.Empty` after `seconds`, and `EOFError` if the process has gone.
        """
        try:
            return self._pipes.receive(seconds)
        except queue.Empty:
            # A child that it has forked keeps the pipe open.
            if not self.is_alive:
                raise EOFError from None
            raise

    def cause_of_death(self) -> str:
        """Returns the dead child's exit status or signal, with the last line that it printed."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)
        status = self.kill()
        self._output_reader.join(_DYING_SECONDS)
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        return f"{cause}: {self._last_line:.300}".rstrip(".: ")

    def close(self) -> None:
        """Lets the child end by itself within its `leaving_seconds`, and then kills it."""
        self._pipes.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self._leaving_seconds)
        self.kill()

    def kill(self) -> int:
        """Kills the child and its children, and returns its exit status, negative for a signal.

        Any thread may call this.
        """
        status = self._tree.end()
        self._pipes.close()
        return status

    def _log_output(self) -> None:
        """Logs each line that the child prints, and remembers the last."""
        if printed := self._process.stderr:
            with printed:
                for line in filter(None, map(bytes.strip, printed)):
                    self._last_line = line.decode(errors="replace")
                    _log.debug("Process %d: %s", self._process.pid, self._last_line)
