"""A child process's link to its parent. It uses only the standard library, for any Python."""

import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

_CLOSED = object()
_PROTOCOL = 5


class Pipes:
    """Messages between a process and a child that it started, over the child's standard streams."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A thread, because only that gives reads a timeout on every platform.
        threading.Thread(target=self._read, args=(incoming, on_close), daemon=True).start()

    def send(self, message: Any) -> None:
        self._outgoing.write(pickle.dumps(message, _PROTOCOL))
        self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Raises `queue.Empty` after `timeout`, and `EOFError` once the other side has gone."""
        message = self._inbox.get(timeout=timeout)
        if message is _CLOSED:
            self._inbox.put(_CLOSED)
            raise EOFError
        return message

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()

    def _read(self, incoming: IO[bytes], on_close: Callable[[], None]) -> None:
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError), incoming:
                while True:
                    self._inbox.put(pickle.load(incoming))
        finally:
            self._inbox.put(_CLOSED)
            on_close()


def pipes_to_parent(on_close: Callable[[], None] = lambda: os._exit(0)) -> Pipes:
    """Takes over the standard streams, so that what a library reads or prints misses the pipes."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return Pipes(incoming, outgoing, on_close)
