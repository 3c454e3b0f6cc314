"""The CARLA servers of this process. Each runs one episode at a time, through its own client."""

import functools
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
    InfrastructureError,
    OverloadedError,
    PolicyfuzzError,
    UnavailableError,
)
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.environments.carla.client_process import ClientProcess

CALL_SECONDS = 60.0
_LOAD_SECONDS = 180.0
_LEAST_REST_SECONDS = 20.0
_TURN_SECONDS = 1.0


class Server:
    """For one thread at a time."""

    version: str
    spawn_points: Array
    """x, y, z and yaw."""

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
        return self._client is not None and self._client.is_alive

    def call(self, method: str, seconds: float = CALL_SECONDS, **arguments: Any) -> Any:
        """A call that fails ends the client, and `connect` then starts another."""
        assert self._client
        return self._client.call(method, seconds, **arguments)

    def connect(self) -> None:
        """Makes sure of a client that the server answers, and of the town."""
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
        """Leaves the server empty and running freely, if it still answers."""
        if self._client and not self._client.is_alive:
            # A client that died has left its actors, and the world waiting for its ticks.
            with suppress(PolicyfuzzError):
                self.connect()
        if self._client:
            self._client.close()
        self._client = None

    def close(self) -> None:
        self.disconnect()
        self._lock.release()


class Servers:
    """Threads may share it. It connects when it is first used, also after `close`."""

    def __init__(self, addresses: tuple[str, ...]) -> None:
        self.all = [Server(address) for address in addresses]
        self._idle = list(self.all)
        self._changed = threading.Condition()
        self._opened = False
        self._last_loss = ""

    def open(self) -> None:
        """At first every server must answer, at once: a silent one is likely a mistake."""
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
        """Returns a connected server, to `give_back`. One that is lost rests while others work.

        Raises:
            OverloadedError: None became free soon enough.
            UnavailableError: All are lost.
        """
        self.open()
        while True:
            server = self._next_idle()
            began = time.monotonic()
            try:
                server.connect()
                return server
            except UnavailableError as error:
                events.warning("%s", error)
                self._last_loss = str(error)
                # At least as long as the try took, so that a hung server uses up the patience.
                now = time.monotonic()
                server.resting_until = now + max(_LEAST_REST_SECONDS, now - began)
                self.give_back(server)
            except BaseException:
                self.give_back(server)
                raise

    def take_this(self, server: Server) -> None:
        """Waits for one server, which may not be connected."""
        with self._changed:
            self._changed.wait_for(lambda: server in self._idle)
            self._idle.remove(server)

    def give_back(self, server: Server) -> None:
        with self._changed:
            self._idle.append(server)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for server in self._idle:
                server.close()
                server.resting_until = 0.0
            self._opened = False

    def _next_idle(self) -> Server:
        def awake(servers: list[Server]) -> list[Server]:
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
    """All environments and campaigns of a process share them."""
    with _sharing:
        return _shared(locations.carla_servers())
