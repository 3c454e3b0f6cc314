"""Forked copies of a child process, each with its own link to the child's parent.

The copies belong to the child's process tree, and so end with it.
"""

import os
import pickle
import queue
import signal
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from policyfuzz_services.domain.errors import InfrastructureError

CAN_FORK = sys.platform != "win32"
_NO_FORK = "Windows cannot fork a process."


class Link:
    """Carries messages over a local socket. It has no thread, which makes a round trip fast."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._incoming = connection, connection.makefile("rb")
        self._seconds: float | None = None

    def send(self, message: Any) -> None:
        """Sends a message. If the other side has gone, the next `receive` finds that out."""
        with suppress(OSError):
            self._socket.sendall(pickle.dumps(message, 5))

    def receive(self, seconds: float | None = None) -> Any:
        """Returns the next message.

        Raises `queue.Empty` after `seconds`, and `EOFError` if the other side has gone.
        """
        if seconds != self._seconds:
            self._socket.settimeout(seconds)
            self._seconds = seconds
        try:
            return pickle.load(self._incoming)
        except TimeoutError:
            raise queue.Empty from None
        except (OSError, pickle.UnpicklingError):
            raise EOFError from None

    def close(self) -> None:
        """Closes the socket."""
        self._incoming.close()
        self._socket.close()


class Fork(Link):
    """The parent's end of the link to a forked copy."""

    def __init__(self, connection: socket.socket, seconds: float) -> None:
        super().__init__(connection)
        self._process = psutil.Process(self.receive(seconds))

    def kill(self) -> None:
        """Kills the copy with the processes that it has started, and closes the link."""
        if sys.platform == "win32":
            raise NotImplementedError(_NO_FORK)
        pid = self._process.pid
        if self._process.is_running() or not psutil.pid_exists(pid):
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        self.close()


class ForkListener:
    """The socket to which the copies connect."""

    address: str
    _socket: socket.socket

    def __init__(self, folder: Path) -> None:
        """Listens in `folder`, which only this user may enter, since messages are pickles."""
        if sys.platform == "win32":
            raise NotImplementedError(_NO_FORK)
        self.address = str(folder / "s")
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(self.address)
        except OSError as error:
            self._socket.close()
            raise InfrastructureError(
                f"Cannot make a socket in {folder} ({error}); set TMPDIR to a short local path."
            ) from error
        self._socket.listen()

    def accept(self, seconds: float) -> Fork:
        """Returns the next copy, or raises `queue.Empty` after `seconds`."""
        self._socket.settimeout(seconds)
        try:
            return Fork(self._socket.accept()[0], seconds)
        except TimeoutError:
            raise queue.Empty from None

    def close(self) -> None:
        """Closes the socket."""
        self._socket.close()


class Forker:
    """Makes copies of this process, in which only the calling thread lives on."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._open_files = psutil.Process().open_files()

    def fork(self) -> Link | None:
        """Returns the link to the listener in the copy, and None in this process."""
        if sys.platform == "win32":
            raise NotImplementedError(_NO_FORK)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        with warnings.catch_warnings():
            # Python warns of any other thread.
            warnings.simplefilter("ignore", DeprecationWarning)
            if os.fork():
                return None
        os.setpgid(0, 0)
        for file in self._open_files:
            with suppress(OSError):
                _reopen(file.fd, file.path)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self._address)
        link = Link(connection)
        link.send(os.getpid())
        return link


def _reopen(descriptor: int, path: str) -> None:
    """Gives this process its own position in an open file, and discards what it adds to a log."""
    if sys.platform == "win32":
        raise NotImplementedError(_NO_FORK)
    import fcntl

    mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    reopened = os.open(os.devnull if mode == os.O_WRONLY else path, mode)
    os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(reopened, descriptor)
    os.close(reopened)
