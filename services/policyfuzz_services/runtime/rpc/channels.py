"""Connections to services, with deadlines for streams, and errors as gRPC statuses and back.

The mapping of errors makes local and remote services fail alike.
"""

import ipaddress
import json
import logging
import math
import os
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from policyfuzz_services.domain import errors, limits
from policyfuzz_services.domain.errors import OverloadedError, SetupError, UnavailableError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.runtime.logs import current_campaign, events
from policyfuzz_services.runtime.rpc import quotas, security

_ALARM_CHECK_SECONDS = 0.25

_STATUS_OF_ERROR = {
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.LimitError: grpc.StatusCode.OUT_OF_RANGE,
    errors.SetupError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.EpisodeError: grpc.StatusCode.ABORTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.PolicyfuzzError: grpc.StatusCode.INTERNAL,
}
_ERROR_OF_STATUS = {
    code: kind for kind, code in _STATUS_OF_ERROR.items() if kind is not errors.PolicyfuzzError
}
_TIMEOUT_CODES = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
# How gRPC says that something took the connection, and then did not speak as expected.
_FAILED_GREETING = re.compile(r"last error.*(ssl|tls|socket closed|reset|end of)", re.IGNORECASE)
# Details travel as a header, percent-encoded, and gRPC drops headers beyond 8 KiB.
_DETAIL_BYTES = 2_000
_OWN_ERROR_HEADER = "policyfuzz-error"

_log = logging.getLogger(__name__)

Request = TypeVar("Request")
Response = TypeVar("Response")

# Read when gRPC first starts; otherwise its own remarks would come between our sentences.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

CALL_SECONDS = 30.0
"""The deadline of a call, or of one message of a stream, that does little work."""
SLOW_CALL_SECONDS = 600.0
"""The deadline of a call that loads, trains or moves a model."""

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


class Alarm:
    """A timer that calls `cancel` if it is still set when its time is up.

    gRPC has deadlines only for whole calls, so alarms cancel the streams that fall silent. One
    thread serves them all.
    """

    _all: ClassVar["weakref.WeakSet[Alarm]"] = weakref.WeakSet()
    _lock = threading.Lock()
    _watchdog: threading.Thread | None = None

    def __init__(self, cancel: Callable[[], object]) -> None:
        """Registers an unset alarm, and starts the shared thread if this is the first."""
        self._cancel = cancel
        self._deadline = math.inf
        with Alarm._lock:
            Alarm._all.add(self)
            if Alarm._watchdog is None:
                Alarm._watchdog = threading.Thread(target=Alarm._cancel_overdue, daemon=True)
                Alarm._watchdog.start()

    def set(self, seconds: float) -> None:
        """Makes the alarm go off in `seconds`."""
        self._deadline = time.monotonic() + seconds

    def clear(self) -> None:
        """Switches the alarm off."""
        self._deadline = math.inf

    @classmethod
    def _cancel_overdue(cls) -> None:
        """Checks all alarms for ever, and calls `cancel` on those whose time is up."""
        while True:
            time.sleep(_ALARM_CHECK_SECONDS)
            with cls._lock:
                late = [alarm for alarm in cls._all if alarm._deadline < time.monotonic()]
            while late:
                late.pop()._cancel()


@contextmanager
def errors_as_status(context: grpc.ServicerContext, method: str) -> Iterator[None]:
    """Returns a server's context manager, which ends a call with the gRPC status for any error."""
    try:
        yield
    except grpc.RpcError:
        # Reading a request raises this when the caller has gone, and then nobody is listening.
        context.abort(grpc.StatusCode.CANCELLED, "The call was cancelled.")
    except Exception as error:
        codes = (code for kind, code in _STATUS_OF_ERROR.items() if isinstance(error, kind))
        code = next(codes, None)
        if code is None:
            _log.exception("%s broke", method)
        elif not isinstance(error, OverloadedError):
            events.info("%s ended with %s: %r", method, code.name, f"{error!s:.300}")
        detail = str(error) if code else f"The service broke: {errors.describe(error)}."
        context.set_trailing_metadata(((_OWN_ERROR_HEADER, "1"),))
        short_detail = detail.encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
        context.abort(code or grpc.StatusCode.INTERNAL, short_detail)


class Connection:
    """Channels to all the replicas of one service, which gRPC takes in turn."""

    def __init__(self, service: str, address: str) -> None:
        """Connects lazily to a HOST:PORT to look up in DNS, or to IPv4 addresses with commas."""
        target, credentials = _grpc_target(address), security.channel_credentials()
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
        """Returns the headers of a call: the token, and the name of the current campaign."""
        headers: dict[str, str | bytes | None] = {
            "authorization": self._authorization,
            CAMPAIGN_HEADER: current_campaign.get().encode(errors="replace"),
        }
        return [(key, value) for key, value in headers.items() if value]

    def call(self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS) -> Any:
        """Makes a call with one response; `request` is an iterator if the method takes a stream."""
        try:
            return method(request, timeout=seconds, metadata=self.metadata())
        except grpc.RpcError as status:
            raise _error_from_status(status, self.peer) from status

    def responses(
        self, method: Callable[..., Any], request: Any, seconds: float = CALL_SECONDS
    ) -> Iterator[Any]:
        """Makes a streaming call, and yields its responses, each of which may take `seconds`."""
        with closing(_ResponseStream[Any](self, method, request)) as stream:
            while (response := stream.receive_or_end(seconds)) is not None:
                yield response

    def close(self) -> None:
        """Closes the channels."""
        self.channel.close()
        self.session_channel.close()


class _ResponseStream(Generic[Response]):
    """The responses of a streaming call, with a deadline for each."""

    def __init__(self, connection: Connection, method: Callable[..., Any], request: Any) -> None:
        """Starts the streaming call, with an alarm that can cancel it."""
        self._call, self._peer = method(request, metadata=connection.metadata()), connection.peer
        self._alarm = Alarm(self._call.cancel)

    def receive_or_end(self, seconds: float) -> Response | None:
        """Returns the next response within `seconds`; None if the server has ended the stream."""
        self._alarm.set(seconds)
        try:
            return next(self._call, None)
        except BaseException as error:
            # Otherwise gRPC's thread would wait for the next request for ever.
            self.close()
            if isinstance(error, grpc.RpcError):
                raise _error_from_status(error, self._peer) from error
            raise
        finally:
            self._alarm.clear()

    def close(self) -> None:
        """Cancels the call."""
        self._call.cancel()


class BidirectionalStream(_ResponseStream[Response], Generic[Request, Response]):
    """A bidirectional call with a deadline for each response. One thread uses it at a time."""

    def __init__(
        self, connection: Connection, method: Callable[..., Any], heartbeat: Request | None = None
    ) -> None:
        """Opens the call. `heartbeat` is sent in long pauses, so that the server keeps it open."""
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        super().__init__(connection, method, _requests_with_heartbeats(self._requests, heartbeat))

    def send(self, request: Request) -> None:
        """Queues a request for the server."""
        self._requests.put(request)

    def receive(self, seconds: float) -> Response:
        """Returns the next response within `seconds`, and raises if the stream has ended."""
        if (response := self.receive_or_end(seconds)) is None:
            self.close()
            raise UnavailableError(f"The stream from {self._peer} ended early.")
        return response

    def exchange(self, request: Request, seconds: float) -> Response:
        """Sends a request, and returns the response to it."""
        self.send(request)
        return self.receive(seconds)

    def close(self) -> None:
        """Ends the requests and cancels the call."""
        self._requests.put(None)
        super().close()


def _error_from_status(status: grpc.RpcError, peer: str) -> errors.PolicyfuzzError:
    """Returns the policyfuzz error for a failed call, with advice if the connection failed."""
    code, detail = status.code(), status.details() or ""
    trailers: Any = status.trailing_metadata() or ()
    is_from_service = any(key == _OWN_ERROR_HEADER for key, _ in trailers)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return errors.SetupError(
            f"The token for {peer} is missing or wrong; set {security.TOKEN} to the server's."
        )
    if code == grpc.StatusCode.UNAVAILABLE and not is_from_service:
        advice = "check the address, and that it is running"
        if _FAILED_GREETING.search(detail):
            advice = f"set {security.AUTHORITY} to its authority if it uses TLS, and only then"
        return errors.UnavailableError(f"Cannot reach {peer}; {advice}.")
    if code in _TIMEOUT_CODES and not is_from_service:
        return errors.UnavailableError(f"There was no answer in time from {peer}.")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.SetupError(
            f"What answers is not {peer}, or is a release without this call, as for jobs; "
            "check the address, or upgrade the server."
        )
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and not is_from_service:
        kind = errors.LimitError if "larger than max" in detail else errors.UnavailableError
        return kind(f"The call to {peer} was refused: {detail}.")
    return _ERROR_OF_STATUS.get(code, errors.InfrastructureError)(detail)


def _grpc_target(address: str) -> str:
    """Returns gRPC's target name for one address, or for a list of IPv4 replicas."""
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


def _requests_with_heartbeats(
    requests: queue.SimpleQueue[Request | None], heartbeat: Request | None
) -> Iterator[Request]:
    """Yields queued requests until a None comes, and the heartbeat during long pauses."""
    while True:
        try:
            request = requests.get(timeout=None if heartbeat is None else quotas.IDLE_SECONDS / 10)
        except queue.Empty:
            request = heartbeat
        if request is None:
            return
        yield request
