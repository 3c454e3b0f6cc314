"""Answers the calls of a `ClientProcess`, in that process."""

import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from policyfuzz_services.runtime.child_program import pipes_to_parent


class RefusalError(Exception):
    """A sentence for the user, about something that another try will not change."""


def answer_calls(target: object, leave: Callable[[], None] = lambda: None) -> None:
    """Calls `target`'s methods on the main thread, and `leave` once the parent has gone."""
    pipes = pipes_to_parent(on_close=lambda: None)
    # A shell's background job ignores SIGINT, which would disarm a library's watchdog.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipes.receive()
            pipes.send(_reply(getattr(target, method), arguments))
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
