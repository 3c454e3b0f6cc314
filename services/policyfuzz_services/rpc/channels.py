"""The client's side of a connection."""

import json
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from policyfuzz_services.core import limits
from policyfuzz_services.core.errors import SetupError, UnavailableError
from policyfuzz_services.rpc.statuses import as_error

Request = TypeVar("Request")
Response = TypeVar("Response")

CALL_SECONDS = 30.0
"""The deadline of a call, or of one message of a stream, that does little work."""
SLOW_CALL_SECONDS = 600.0
"""For those that load, train or move a model."""

MESSAGE_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
]
_OPTIONS = [
    *MESSAGE_OPTIONS,
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Services talk to each other directly, whatever proxy the environment names for the web.
    ("grpc.enable_http_proxy", 0),
]
_WATCHDOG_SECONDS = 0.25


def split_address(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", address.strip(), re.ASCII)
    if not found or int(found[2]) >= 2**16:
        raise SetupError(f"{address!r} should be HOST:PORT, such as 127.0.0.1:50051.")
    return found[1], int(found[2])


class Connection:
    """A channel to all the replicas of one service, which gRPC finds by DNS and takes in turn."""

    def __init__(self, service: str, address: str) -> None:
        host, port = split_address(address)
        self.channel = grpc.insecure_channel(f"dns:///{host}:{port}", _OPTIONS)
        self.peer = f"the {service} service at {host}:{port}"

    def call(self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS) -> Any:
        """Makes a call with one response; `request` is an iterator if the method takes a stream."""
        with as_error(self.peer):
            return method(request, timeout=seconds)

    def responses(
        self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS
    ) -> Iterator[Any]:
        """Makes a call with many responses, each of which may take `seconds`."""
        reader: _Reader[Any] = _Reader(method(request), self.peer)
        try:
            while (response := reader.next(seconds)) is not None:
                yield response
        finally:
            reader.call.cancel()

    def close(self) -> None:
        self.channel.close()


class Stream(Generic[Request, Response]):
    """A bidirectional call with a deadline for each response. For one thread at a time."""

    def __init__(self, connection: Connection, method: Callable[..., Any]) -> None:
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        call = method(iter(self._requests.get, None))
        self._reader: _Reader[Response] = _Reader(call, connection.peer)

    def send(self, request: Request) -> None:
        self._requests.put(request)

    def receive_or_end(self, seconds: float) -> Response | None:
        return self._reader.next(seconds)

    def receive(self, seconds: float) -> Response:
        if (response := self._reader.next(seconds)) is None:
            raise UnavailableError(f"The stream from {self._reader.peer} ended early.")
        return response

    def exchange(self, request: Request, seconds: float) -> Response:
        self.send(request)
        return self.receive(seconds)

    def close(self) -> None:
        self._requests.put(None)
        self._reader.call.cancel()


class _Reader(Generic[Response]):
    """gRPC has deadlines only for whole calls, so one thread cancels those that fall silent."""

    _all: ClassVar["weakref.WeakSet[_Reader[Any]]"] = weakref.WeakSet()
    _lock = threading.Lock()
    _watchdog: threading.Thread | None = None

    def __init__(self, call: Any, peer: str) -> None:
        self.call = call
        self.peer = peer
        self._deadline = float("inf")
        with _Reader._lock:
            _Reader._all.add(self)
            if _Reader._watchdog is None:
                _Reader._watchdog = threading.Thread(target=_Reader._watch, daemon=True)
                _Reader._watchdog.start()

    def next(self, seconds: float) -> Response | None:
        self._deadline = time.monotonic() + seconds
        try:
            with as_error(self.peer):
                return next(self.call, None)
        finally:
            self._deadline = float("inf")

    @classmethod
    def _watch(cls) -> None:
        while True:
            time.sleep(_WATCHDOG_SECONDS)
            with cls._lock:
                late = [r.call for r in cls._all if r._deadline < time.monotonic()]
            for call in late:
                call.cancel()
