"""A client process's two links: to its CARLA server, and to the `ClientProcess` of its parent."""

import os
import re
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import carla

from policyfuzz_services.runtime.child_program import pipes_to_parent

_STATED_RELEASE = "POLICYFUZZ_CARLA_RELEASE"
_GREETING_SECONDS = 4.0
# The parent keeps the deadlines: the client's own do not cover all the ways in which it hangs.
_CALL_SECONDS = 3_600.0


class RefusalError(Exception):
    """An error that another try will not change. Its message is a sentence for the user."""


def answer_calls(target: object, leave: Callable[[], None] = lambda: None) -> None:
    """Serves the parent's calls of `target`'s methods, and at the end runs `leave` and exits."""
    pipes = pipes_to_parent(on_close=lambda: None)
    # A shell's background job ignores SIGINT, which would disarm a library's watchdog.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipes.receive()
            pipes.send(_call_and_report(getattr(target, method), arguments))
    leave()
    # Destructors of native libraries can hang or abort.
    os._exit(0)


def _call_and_report(method: Callable[..., Any], arguments: dict[str, Any]) -> tuple[str, Any]:
    """Calls a method, and returns "result", "refusal" or "failure" with its value or message."""
    try:
        return "result", method(**arguments)
    except RefusalError as error:
        return "refusal", str(error)
    # Libraries also exit, or interrupt the main thread from a watchdog.
    except BaseException as error:
        traceback.print_exc()
        return "failure", " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".: ")


def connect(address: str) -> carla.Client:
    """Returns a client of the server at `address`, after checking that their versions match.

    A client that has found no server, or lost one, never recovers; make another.
    """
    host, _, port = address.rpartition(":")
    client = carla.Client(host.strip("[]"), int(port), worker_threads=2)
    ours, theirs = client.get_client_version(), greet(client)
    # The client itself only warns, and then aborts when it is asked for the world.
    release = _parse_release(theirs) or _parse_release(os.environ.get(_STATED_RELEASE, "").strip())
    if theirs == ours:
        return client
    if not release:
        raise RefusalError(
            f"The CARLA server at {address} gives the version {theirs:.40}, as if built from "
            f"source; set {_STATED_RELEASE} to the release that it is based on."
        )
    if release != _parse_release(ours):
        raise RefusalError(
            f"The CARLA server at {address} is version {release}, but the carla package is "
            f"{ours}; install the same version of both (carla 0.9.15 needs Python 3.10)."
        )
    return client


def greet(client: carla.Client) -> str:
    """Returns the server's version, which a living server tells at once, however busy it is."""
    client.set_timeout(_GREETING_SECONDS)
    version: str = client.get_server_version()
    client.set_timeout(_CALL_SECONDS)
    return version


def _parse_release(version: str) -> str:
    """Returns the X.Y.Z at the start of a version, or "" if there is none.

    Builds from source add a suffix, or give only a commit.
    """
    return match[0] if (match := re.match(r"\d+\.\d+\.\d+", version)) else ""
