"""The CARLA servers of this process, and the child processes that hold their clients.

CARLA's client can hang or abort whatever loads it, so each server has its own client process.
"""

import functools
import queue
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import (
    ConflictError,
    EpisodeError,
    HangError,
    InfrastructureError,
    OverloadedError,
    PolicyfuzzError,
    UnavailableError,
)
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.simulation.environments.carla import locations

_LEAVING_SECONDS = 10.0

CALL_SECONDS = 60.0
_LOAD_SECONDS = 180.0
_LEAST_REST_SECONDS = 20.0
_TURN_SECONDS = 1.0


class ClientProcess(ChildProcess):
    """A child process that holds a CARLA client, and whose methods one thread at a time may call.

    A call that fails kills the process, since its state is then unknown.
    """

    def __init__(
        self,
        name: str,
        module: str,
        refusal: type[PolicyfuzzError] = InfrastructureError,
        **options: Any,
    ) -> None:
        """Starts `module` of the package `client`, with the options of a `Program`.

        `name` begins the sentences about its failures, and `refusal` is the error for a wrong
        set-up.
        """
        self._name, self._refusal = name, refusal
        program = ChildProgram(
            module=f"{__package__}.client.{module}",
            search_path=(),
            is_quiet=True,
            leaving_seconds=_LEAVING_SECONDS,
            **options,
        )
        try:
            super().__init__(program)
        except OSError as error:
            raise refusal(
                f"{name} cannot start with {program.python}: {error.strerror}."
            ) from error

    def call(self, method: str, seconds: float, **arguments: Any) -> Any:
        """Calls a method in the child process, and returns its result within `seconds`."""
        try:
            self.send((method, arguments))
            return self._receive_answer(seconds)
        except BaseException:
            self.kill()
            raise

    def _receive_answer(self, seconds: float) -> Any:
        """Returns the pending call's result, or raises for a refusal, failure, hang or death."""
        try:
            kind, value = self.receive(seconds)
        except queue.Empty:
            raise HangError(f"{self._name} gave no answer within {seconds:g} s.") from None
        except EOFError:
            raise EpisodeError(f"{self._name} died ({self.cause_of_death()}).") from None
        if kind == "refusal":
            raise self._refusal(value)
        if kind == "failure":
            raise EpisodeError(f"{self._name} raised {value}.")
        return value


class Server:
    """One CARLA server, reached through its own client process by one thread at a time."""

    version: str
    spawn_points: Array
    """The x, y, z and yaw of each spawn point of the town."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.resting_until = 0.0
        self.loads = 0
        """How often it has loaded the town since the count was last reset."""
        self._client: ClientProcess | None = None
        lock = Path(tempfile.gettempdir(), f"policyfuzz-carla-{quote(address, safe='')}.lock")
        self._lock = filelock.FileLock(lock, mode=0o666, thread_local=False, blocking=False)

    @property
    def connected(self) -> bool:
        """Whether the server's client process is alive."""
        return self._client is not None and self._client.is_alive

    def call(self, method: str, seconds: float = CALL_SECONDS, **arguments: Any) -> Any:
        """Calls a method of the server's client, and returns its result.

        A call that fails ends the client, and `connect` then starts another.
        """
        assert self._client
        return self._client.call(method, seconds, **arguments)

    def connect(self) -> None:
        """Starts a client and loads the town, unless a connected client gets answers.

        Raises:
            ConflictError: Another process on this machine is using the server.
            UnavailableError: The server does not answer.
        """
        with suppress(EpisodeError):
            if self.connected and self.call("greet"):
                return
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except filelock.Timeout:
            raise ConflictError(
                f"Another policyfuzz process is using the CARLA server at {self.address}; "
                "wait for it, or name another server with --carla."
            ) from None
        client = ClientProcess(f"The client of the CARLA server at {self.address}", "program")
        try:
            if not (version := client.call("connect", CALL_SECONDS, address=self.address)):
                client.kill()
                raise UnavailableError(
                    f"No CARLA server answers at {self.address}; start one with "
                    "`./CarlaUE4.sh -RenderOffScreen` (or -nullrhi without a GPU) as "
                    "docs/study/carla.md shows, or name yours with --carla HOST:PORT."
                )
            self._client, self.version = client, version
            self.loads += 1
            self.spawn_points = np.array(client.call("load", _LOAD_SECONDS)).reshape(-1, 4)
        except EpisodeError as error:
            raise UnavailableError(f"{error} Restart that server.") from error

    def disconnect(self) -> None:
        """Ends the client, and leaves the server empty and running freely if it still answers."""
        if self._client and not self._client.is_alive:
            # A client that died has left its actors, and the world waiting for its ticks.
            with suppress(PolicyfuzzError):
                self.connect()
        if self._client:
            self._client.close()
        self._client = None

    def close(self) -> None:
        """Disconnects, and lets other processes on this machine use the server."""
        self.disconnect()
        self._lock.release()


class Servers:
    """A pool that lends each CARLA server to one thread at a time.

    The pool connects when it is first used, also after `close`.
    """

    def __init__(self, addresses: tuple[str, ...]) -> None:
        self.all = [Server(address) for address in addresses]
        self._idle = list(self.all)
        self._changed = threading.Condition()
        self._opened = False
        self._last_loss = ""

    def open(self) -> None:
        """Connects to all servers on first use, and raises an error if any of them does not answer.

        A server that is silent from the start is likely a mistake.
        """
        with self._changed:
            if self._opened:
                return
            try:
                with ThreadPoolExecutor(len(self._idle) or 1) as threads:
                    list(threads.map(Server.connect, self._idle))
            except PolicyfuzzError as error:
                self.close()
                if isinstance(error, UnavailableError):
                    raise InfrastructureError(str(error)) from error
                raise
            self._opened = True

    def take(self) -> Server:
        """Borrows a connected server, to `give_back`. A lost server rests while others work.

        Raises:
            OverloadedError: No server became free soon enough.
            UnavailableError: All servers are lost.
        """
        self.open()
        while True:
            server = self._take_next_idle()
            began = time.monotonic()
            try:
                server.connect()
                return server
            except UnavailableError as error:
                events.warning("%s", error)
                self._last_loss = str(error)
                # At least as long as the try took, so that a hung server uses up the patience.
                ended = time.monotonic()
                server.resting_until = ended + max(_LEAST_REST_SECONDS, ended - began)
                self.give_back(server)
            except BaseException:
                self.give_back(server)
                raise

    def take_this(self, server: Server) -> None:
        """Borrows one particular server as soon as it is idle, without connecting it."""
        with self._changed:
            self._changed.wait_for(lambda: server in self._idle)
            self._idle.remove(server)

    def give_back(self, server: Server) -> None:
        """Returns a borrowed server to the pool."""
        with self._changed:
            self._idle.append(server)
            self._changed.notify_all()

    def close(self) -> None:
        """Disconnects all idle servers."""
        with self._changed:
            for server in self._idle:
                server.close()
                server.resting_until = 0.0
            self._opened = False

    def _take_next_idle(self) -> Server:
        """Borrows the first idle server that is not resting, and waits up to a second for one."""

        def awake(servers: list[Server]) -> list[Server]:
            """Returns those of the servers that are not resting after a lost connection."""
            return [server for server in servers if server.resting_until <= time.monotonic()]

        with self._changed:
            if not awake(self.all):
                raise UnavailableError(self._last_loss)
            if not (ready := self._changed.wait_for(lambda: awake(self._idle), _TURN_SECONDS)):
                raise OverloadedError("Every CARLA server is running an episode; try again soon.")
            self._idle.remove(ready[0])
            return ready[0]


_shared = functools.cache(Servers)
_sharing = threading.Lock()


def named_servers() -> Servers:
    """Returns the process's shared pool of the CARLA servers that its environment names."""
    with _sharing:
        return _shared(locations.carla_servers())
