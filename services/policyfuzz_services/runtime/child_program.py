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
    """Carries messages between a process and its child, over the child's standard streams."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], None] = lambda: None
    ) -> None:
        """Starts a thread that reads the incoming messages into a queue."""
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A thread, because only that gives reads a timeout on every platform.
        threading.Thread(target=self._read_messages, args=(incoming, on_close), daemon=True).start()

    def send(self, message: Any) -> None:
        """Sends a pickled message to the other side."""
        self._outgoing.write(pickle.dumps(message, _PROTOCOL))
        self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the next message from the other side.

        Raises `queue.Empty` after `timeout`, and `EOFError` once the other side has gone.
        """
        message = self._inbox.get(timeout=timeout)
        if message is _CLOSED:
            self._inbox.put(_CLOSED)
            raise EOFError
        return message

    def close(self) -> None:
        """Closes the outgoing pipe, which tells the other side to end."""
        with suppress(OSError):
            self._outgoing.close()

    def _read_messages(self, incoming: IO[bytes], on_close: Callable[[], None]) -> None:
        """Queues incoming messages until the pipe closes, and then calls `on_close`."""
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError), incoming:
                while True:
                    self._inbox.put(pickle.load(incoming))
        finally:
            self._inbox.put(_CLOSED)
            on_close()


def pipes_to_parent(on_close: Callable[[], None] = lambda: os._exit(0)) -> Pipes:
    """Returns a child's pipes to its parent, made from its standard input and output.

    What a library reads or prints afterwards misses the pipes.
    """
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return Pipes(incoming, outgoing, on_close)
