"""The client's side of a connection."""

import ipaddress
import json
import os
import queue
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import grpc

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError, UnavailableError
from policyfuzz_services.runtime.addresses import split_address
from policyfuzz_services.runtime.logs import current_campaign
from policyfuzz_services.runtime.rpc import quotas, security
from policyfuzz_services.runtime.rpc.statuses import as_error
from policyfuzz_services.runtime.rpc.watchdog import Alarm

Request = TypeVar("Request")
Response = TypeVar("Response")

# Read when gRPC first starts; otherwise its own remarks would come between our sentences.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

CALL_SECONDS = 30.0
"""The deadline of a call, or of one message of a stream, that does little work."""
SLOW_CALL_SECONDS = 600.0
"""For those that load, train or move a model."""

CAMPAIGN_HEADER = "policyfuzz-campaign-bin"
SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
    # A busy peer answers pings and a frozen one does not, so it is noticed long before a deadline.
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
_OPTIONS = [
    *SHARED_OPTIONS,
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # A restarted container may have a new address, which gRPC would seek only after 30 seconds.
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    # Services talk to each other directly, whatever proxy the environment names for the web.
    ("grpc.enable_http_proxy", 0),
]


class Connection:
    """Channels to all the replicas of one service, which gRPC takes in turn."""

    def __init__(self, service: str, address: str) -> None:
        """`address` is a HOST:PORT to look up in DNS, or several IPv4 addresses with commas."""
        target, credentials = _target(address), security.channel_credentials()
        # Sessions take turns among themselves: if short calls came between them in a regular
        # pattern, every session could land on the same replica. Both share their sockets.
        self.channel, self.session_channel = (
            grpc.secure_channel(target, credentials, _OPTIONS)
            if credentials
            else grpc.insecure_channel(target, _OPTIONS)
            for _ in range(2)
        )
        self.peer = f"the {service} service at {address.strip()}"
        self._authorization = security.authorization()

    def metadata(self) -> list[tuple[str, str | bytes]]:
        headers: dict[str, str | bytes | None] = {
            "authorization": self._authorization,
            CAMPAIGN_HEADER: current_campaign.get().encode(errors="replace"),
        }
        return [(key, value) for key, value in headers.items() if value]

    def call(self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS) -> Any:
        """Makes a call with one response; `request` is an iterator if the method takes a stream."""
        with as_error(self.peer):
            return method(request, timeout=seconds, metadata=self.metadata())

    def responses(
        self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS
    ) -> Iterator[Any]:
        """Makes a call with many responses, each of which may take `seconds`."""
        reader: _Reader[Any] = _Reader(method(request, metadata=self.metadata()), self.peer)
        try:
            while (response := reader.next(seconds)) is not None:
                yield response
        finally:
            reader.call.cancel()

    def close(self) -> None:
        self.channel.close()
        self.session_channel.close()


def _target(address: str) -> str:
    replicas = [split_address(part) for part in address.split(",")]
    listed = ",".join(f"{host}:{port}" for host, port in replicas)
    if len(replicas) == 1:
        return f"dns:///{listed}"
    try:
        for host, _ in replicas:
            ipaddress.IPv4Address(host)
    except ValueError as error:
        raise SetupError(f"A list of replicas takes IPv4 addresses, not {address!r}.") from error
    return f"ipv4:{listed}"


class Stream(Generic[Request, Response]):
    """A bidirectional call with a deadline for each response. For one thread at a time."""

    def __init__(
        self, connection: Connection, method: Callable[..., Any], heartbeat: Request | None = None
    ) -> None:
        """`heartbeat` is sent in long pauses, so that the server does not take it for idle."""
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        call = method(_sent(self._requests, heartbeat), metadata=connection.metadata())
        self._reader: _Reader[Response] = _Reader(call, connection.peer)

    def send(self, request: Request) -> None:
        self._requests.put(request)

    def receive_or_end(self, seconds: float) -> Response | None:
        try:
            return self._reader.next(seconds)
        except BaseException:
            # Otherwise gRPC's thread would wait for the next request for ever.
            self.close()
            raise

    def receive(self, seconds: float) -> Response:
        if (response := self.receive_or_end(seconds)) is None:
            self.close()
            raise UnavailableError(f"The stream from {self._reader.peer} ended early.")
        return response

    def exchange(self, request: Request, seconds: float) -> Response:
        self.send(request)
        return self.receive(seconds)

    def close(self) -> None:
        self._requests.put(None)
        self._reader.call.cancel()


def _sent(
    requests: queue.SimpleQueue[Request | None], heartbeat: Request | None
) -> Iterator[Request]:
    while True:
        try:
            request = requests.get(timeout=None if heartbeat is None else quotas.IDLE_SECONDS / 10)
        except queue.Empty:
            request = heartbeat
        if request is None:
            return
        yield request


class _Reader(Generic[Response]):
    def __init__(self, call: Any, peer: str) -> None:
        self.call = call
        self.peer = peer
        self._alarm = Alarm(call.cancel)

    def next(self, seconds: float) -> Response | None:
        self._alarm.set(seconds)
        try:
            with as_error(self.peer):
                return next(self.call, None)
        finally:
            self._alarm.clear()
