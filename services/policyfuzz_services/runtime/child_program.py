"""The child's side of `core.child`. It uses only the standard library, so any Python can run it."""

import json
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any

LEAVING_SECONDS = 10.0


class RefusalError(Exception):
    """A sentence for the user, about something that another try will not change."""


def answer_calls(target: object, leave: Callable[[], None] = lambda: None) -> None:
    """Calls `target`'s methods on the main thread, and `leave` once the parent has gone."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    # What a library reads or prints must not touch the pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # A shell's background job ignores SIGINT, which would disarm a library's watchdog.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        for line in incoming:
            calls.put(line)
        calls.put(b"")
        # The main thread may hang, and nobody is left to kill it.
        threading.Timer(LEAVING_SECONDS, os._exit, [1]).start()

    threading.Thread(target=read, daemon=True).start()
    for line in iter(calls.get, b""):
        method, arguments = json.loads(line)
        reply = json.dumps(_reply(getattr(target, method), arguments))
        try:
            outgoing.write(f"{reply}\n".encode())
        except BrokenPipeError:
            break
    leave()
    # Destructors of native libraries can hang or abort.
    os._exit(0)


def _reply(method: Callable[..., Any], arguments: dict[str, Any]) -> tuple[str, Any]:
    try:
        return "result", method(**arguments)
    except RefusalError as error:
        return "refusal", str(error)
    # Libraries also exit, or interrupt the main thread from a watchdog.
    except BaseException as error:
        traceback.print_exc()
        return "failure", " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".: ")
