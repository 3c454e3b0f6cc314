"""The standard streams of a command: the answer alone goes to standard output."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from policyfuzz_services.domain.errors import InfrastructureError

_STDOUT, _STDERR = 1, 2


def reserve_stdout() -> None:
    """Moves `sys.stdout` to a descriptor of its own, and points descriptor 1 at standard error.

    Native code and child processes print to that one. It is never pointed back, since what they
    have buffered comes out only when the process exits.
    """
    if sys.stderr is None:
        _discard(_STDERR)
        sys.stderr = os.fdopen(_STDERR, "w", errors="backslashreplace", closefd=False)
    if sys.stdout is None:
        os.dup2(_STDERR, _STDOUT)
    elif _descriptor(sys.stdout) == _STDOUT:
        sys.stdout.flush()
        encoding = sys.stdout.encoding
        sys.stdout = os.fdopen(os.dup(_STDOUT), "w", encoding=encoding, errors="backslashreplace")
        os.dup2(_STDERR, _STDOUT)


@contextmanager
def checked_writes(stdout: IO[str] | None) -> Iterator[IO[str]]:
    """Yields the stream, and raises `InfrastructureError` unless all that is written gets out."""
    try:
        if stdout is None:
            raise OSError(errno.EBADF, "it is closed")
        yield stdout
        stdout.flush()
    except OSError as error:
        _discard(_descriptor(stdout))
        raise InfrastructureError(
            f"Cannot write to standard output: {error.strerror or error}; "
            "send it to a file with room, or to a reader that takes it all."
        ) from error


@contextmanager
def best_effort(stream: IO[str]) -> Iterator[None]:
    """Ignores a failure to write to the stream, since a lost message must not change the status."""
    try:
        yield
        stream.flush()
    except OSError:
        _discard(_descriptor(stream))


def _descriptor(stream: IO[str] | None) -> int | None:
    """Returns a stream's file descriptor, or None if it has none."""
    with suppress(io.UnsupportedOperation):
        return stream.fileno() if stream else None
    return None


def _discard(descriptor: int | None) -> None:
    """Points a file descriptor at the null device.

    Python would otherwise try the buffer again as it exits, and then give status 120.
    """
    if descriptor is not None:
        if (null := os.open(os.devnull, os.O_WRONLY)) != descriptor:
            os.dup2(null, descriptor)
            os.close(null)
        os.set_inheritable(descriptor, True)
