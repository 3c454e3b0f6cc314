"""Messages between a process and a child that it started, over the child's standard streams."""

import pickle
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import cloudpickle

CLOSED = EOFError()


class Pipes:
    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_close: Callable[[], None] = lambda: None
    ) -> None:
        self._outgoing = outgoing
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # A thread, because only that gives reads a timeout on every platform.
        threading.Thread(target=self._read, args=(incoming, on_close), daemon=True).start()

    def send(self, message: Any) -> None:
        self._outgoing.write(cloudpickle.dumps(message))
        self._outgoing.flush()

    def receive(self, timeout: float | None = None) -> Any:
        """Raises `queue.Empty` after `timeout`, and `EOFError` once the other side has gone."""
        message = self._inbox.get(timeout=timeout)
        if message is CLOSED:
            self._inbox.put(CLOSED)
            raise EOFError
        return message

    def close(self) -> None:
        with suppress(OSError):
            self._outgoing.close()

    def _read(self, incoming: IO[bytes], on_close: Callable[[], None]) -> None:
        try:
            with incoming:
                while True:
                    self._inbox.put(pickle.load(incoming))
        except (EOFError, OSError, pickle.UnpicklingError):
            pass
        finally:
            self._inbox.put(CLOSED)
            on_close()
