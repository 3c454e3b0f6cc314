"""A subprocess that ends with this process, and whose own children end with it.

Run as a program, this file is the watchdog that sees to both after this process has been killed.
It must be another process, since a subprocess that hangs in native code cannot end itself.
"""

import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_SWEEPS = 5


class ProcessTree:
    """A subprocess with all its descendants. Its standard input and output are pipes."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path,
        *,
        stderr: int | None = None,
        leaving_seconds: float = 0.0,
    ) -> None:
        """Starts the command, which gets `leaving_seconds` to end if this process is killed."""
        # Descendants inherit it, which identifies those that have left their parent and session.
        self._marker = f"POLICYFUZZ_TREE_{secrets.token_hex(8).upper()}"
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env={**environment, self._marker: "1"},
            cwd=folder,
            # Ctrl-C is for the parent, which ends things in order.
            start_new_session=True,
        )
        self._root = psutil.Process(self.process.pid)
        self._first_end = threading.Lock()
        _watchdog.add(self._marker, f"{self.process.pid} {leaving_seconds}")

    @property
    def memory(self) -> int:
        """The resident bytes of the subprocess itself."""
        with suppress(psutil.Error):
            return int(self._root.memory_info().rss)
        return 0

    def end(self) -> int:
        """Kills the whole tree, and returns the subprocess's exit status, negative for a signal."""
        if self._first_end.acquire(blocking=False):
            _kill_trees({self._marker: self._root})
            _watchdog.remove(self._marker)
        return self.process.wait()


class _Watchdog:
    """The process that kills the trees if this process dies. It runs while there is any tree."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trees: dict[str, str] = {}
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, marker: str, details: str) -> None:
        """Registers a tree with the watchdog, and starts the watchdog if it is not running."""
        with self._lock:
            self._trees[marker] = f"{marker} {details}"
            if self._process and self._process.poll() is None:
                self._send_line(self._trees[marker])
                return
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-c", "import runpy, sys; sys.path[:] = sys.argv[2:]; "
                 "runpy.run_path(sys.argv[1], run_name='__main__')", __file__, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )  # fmt: skip
            self._send_line("\n".join(self._trees.values()))

    def remove(self, marker: str) -> None:
        """Unregisters a tree, and stops the watchdog if that was the last."""
        with self._lock:
            del self._trees[marker]
            if self._trees:
                self._send_line(marker)
            else:
                self._stop()

    def _send_line(self, line: str) -> None:
        """Writes a line to the watchdog's standard input, if it is still there."""
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.write(f"{line}\n".encode())

    def _stop(self) -> None:
        """Kills the watchdog process, if it is running."""
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None


_watchdog = _Watchdog()


def _kill_trees(trees: Mapping[str, psutil.Process | None]) -> None:
    """Kills each root with its descendants, and every process that carries a tree's marker."""
    for root in filter(None, trees.values()):
        family = [root]
        with suppress(psutil.Error):
            family += root.children(recursive=True)
        if sys.platform != "win32" and (root.is_running() or not psutil.pid_exists(root.pid)):
            with suppress(OSError):
                os.killpg(root.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    # Again, since one may have started another before it was killed.
    for _ in range(_SWEEPS):
        if not sum(_kill_if_marked(pid, trees) for pid in psutil.pids()):
            break


def _kill_if_marked(pid: int, markers: Mapping[str, object]) -> bool:
    """Kills a process if its environment has one of the markers, and returns whether it did."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if markers.keys() & process.environ().keys():
            process.kill()
            return True
    return False


def _run_watchdog() -> None:
    """Reads the registered trees from standard input, and kills those left when it closes."""
    trees: dict[str, psutil.Process | None] = {}
    seconds: dict[str, float] = {}
    for line in sys.stdin:
        match line.split():
            case [marker, pid, leaving_seconds]:
                trees[marker], seconds[marker] = None, float(leaving_seconds)
                with suppress(psutil.Error):
                    trees[marker] = psutil.Process(int(pid))
            case [marker] if marker in trees:
                del trees[marker], seconds[marker]
    _kill_trees({marker: root for marker, root in trees.items() if not seconds[marker]})
    leaving = {marker: root for marker, root in trees.items() if seconds[marker]}
    psutil.wait_procs(list(filter(None, leaving.values())), max(seconds.values(), default=0))
    _kill_trees(leaving)


if __name__ == "__main__":
    _run_watchdog()
