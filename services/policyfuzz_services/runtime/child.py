"""A supervised process, for a library that can hang or abort whatever loads it."""

import json
import logging
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from policyfuzz_services.domain.errors import (
    EpisodeError,
    HangError,
    InfrastructureError,
    PolicyfuzzError,
)
from policyfuzz_services.runtime.child_program import LEAVING_SECONDS

# Another interpreter finds this package, but takes every library from its own environment.
_BOOT = """
import importlib, sys
sys.path[:] = [*filter(None, sys.path), sys.argv[1]]
import policyfuzz_services
sys.path.pop()
importlib.import_module(sys.argv[2]).main()
"""
_log = logging.getLogger(__name__)


class Child:
    """Runs `module.main`, which hands an object to `answer_calls`. For one thread at a time.

    A call that fails in any way kills the process, since its state is then unknown.
    """

    def __init__(
        self,
        name: str,
        module: str,
        *,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
        refusal: type[PolicyfuzzError] = InfrastructureError,
    ) -> None:
        """`name` starts the sentences about its failures."""
        self._name = name
        self._refusal = refusal
        self._last_words = ""
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        try:
            self._process = subprocess.Popen(
                [python, "-u", "-c", _BOOT, str(Path(__file__).parents[2]), module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment,
                # Ctrl-C is for the parent, which ends things in order.
                start_new_session=True,
            )
        except OSError as error:
            raise refusal(f"{name} cannot start with {python}: {error.strerror}.") from error
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._calls = self._process.stdin
        _follow(self._process.stdout, self._replies.put)
        self._output = _follow(self._process.stderr, self._overhear)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, seconds: float, **arguments: Any) -> Any:
        try:
            return self._exchange(method, seconds, arguments)
        except BaseException:
            self.kill()
            raise

    def close(self) -> None:
        """Lets it tidy up and end."""
        with suppress(OSError):
            self._calls.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(LEAVING_SECONDS)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._calls.close()

    def _exchange(self, method: str, seconds: float, arguments: dict[str, Any]) -> Any:
        if not self.alive:
            raise self._death()
        with suppress(BrokenPipeError):
            self._calls.write(f"{json.dumps([method, arguments])}\n".encode())
            self._calls.flush()
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise HangError(f"{self._name} gave no answer within {seconds:g} s.") from None
        if not reply.endswith(b"\n"):
            raise self._death()
        kind, value = json.loads(reply)
        if kind == "refusal":
            raise self._refusal(value)
        if kind == "failure":
            raise EpisodeError(f"{self._name} raised {value}.")
        return value

    def _death(self) -> EpisodeError:
        status = self._process.wait()
        self._output.join(timeout=1)
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        words = f": {self._last_words:.300}".rstrip(".: ")
        return EpisodeError(f"{self._name} died ({cause}{words}).")

    def _overhear(self, line: bytes) -> None:
        if text := line.decode(errors="replace").strip():
            self._last_words = text
            _log.debug("%s: %s", self._name, text)


def _follow(stream: IO[bytes], take: Callable[[bytes], None]) -> threading.Thread:
    """Hands over each line, and an empty one at the end."""

    def read() -> None:
        with stream:
            for line in stream:
                take(line)
        take(b"")

    (thread := threading.Thread(target=read, daemon=True)).start()
    return thread
