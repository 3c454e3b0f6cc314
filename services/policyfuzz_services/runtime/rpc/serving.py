"""A gRPC server, with the standard health and reflection services, the token and the quotas."""

import hmac
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Gauge, Histogram

from policyfuzz_services.domain.errors import InfrastructureError, OverloadedError, SetupError
from policyfuzz_services.domain.model import split_address
from policyfuzz_services.runtime.logs import current_campaign, events
from policyfuzz_services.runtime.rpc import channels, quotas, security
from policyfuzz_services.runtime.rpc.channels import Alarm, errors_as_status

_CALL_SECONDS = Histogram(
    "policyfuzz_call_seconds",
    "How long gRPC calls took; for a stream, how long it was open.",
    ["method", "code"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600),
)
_OPEN_CALLS = Gauge("policyfuzz_open_calls", "The gRPC calls that are under way.", ["method"])

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
# Otherwise a second server on the port would silently take half of the calls.
_OWN_PORT = ("grpc.so_reuseport", 0)
_OPTIONS = [
    *channels.SHARED_OPTIONS,
    _OWN_PORT,
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    # A client looks for new replicas only when a connection closes. Calls under way go on for as
    # long as they need: the largest value means no limit.
    ("grpc.max_connection_age_ms", 10_000),
    ("grpc.max_connection_age_grace_ms", 2**31 - 1),
]


class Interceptor(grpc.ServerInterceptor):
    """Checks each call's token and quota, turns its errors into statuses, and measures it."""

    def __init__(self) -> None:
        self._authorization = security.authorization()
        self._streams = _CallQuota(quotas.STREAMS, "streams")
        self._single_calls = _CallQuota(quotas.SINGLE_CALLS, "calls")

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        """Returns the method's handler, wrapped in the checks. Health checks need no token."""
        handler, method = continuation(handler_call_details), handler_call_details.method
        if handler is None or method.startswith(f"/{health.SERVICE_NAME}/"):
            return handler
        headers = dict(handler_call_details.invocation_metadata)
        token = headers.get("authorization", "").encode(errors="replace")
        if self._authorization and not hmac.compare_digest(token, self._authorization.encode()):
            # As a stream, whatever the method is, so that no request is awaited or read.
            return grpc.stream_stream_rpc_method_handler(_refuse_unauthenticated)
        campaign = headers.get(channels.CAMPAIGN_HEADER, b"")[:200].decode(errors="replace")
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        serve = getattr(handler, kind)
        quota = self._streams if any(sides) else self._single_calls

        @contextmanager
        def admit(request: Any, context: grpc.ServicerContext) -> Iterator[tuple[Any, Alarm]]:
            """Takes a place in the quota for one call, and yields its request and idle alarm."""
            current_campaign.set(campaign)
            with _measure_call(method, context), errors_as_status(context, method), quota.occupy():
                idle = Alarm(context.cancel)
                if handler.request_streaming:
                    request = _requests_with_idle_alarm(request, idle)
                yield request, idle

        def unary_handler(request: Any, context: grpc.ServicerContext) -> Any:
            """Serves a call that has one response."""
            with admit(request, context) as (given, _):
                return serve(given, context)

        def streaming_handler(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            """Serves a call with many responses, and cancels it if the client stops reading."""
            with admit(request, context) as (given, idle), closing(serve(given, context)) as stream:
                for response in stream:
                    # Sending blocks once a client has stopped reading.
                    idle.set(quotas.IDLE_SECONDS)
                    yield response
                    idle.clear()

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            streaming_handler if handler.response_streaming else unary_handler,
            handler.request_deserializer,
            handler.response_serializer,
        )


class _CallQuota:
    """A limit on the number of calls of one kind that are open at once."""

    def __init__(self, size: int, what: str) -> None:
        self._places = threading.Semaphore(size)
        self._refusal = f"The service is at its limit of {size} open {what}; try again later."

    @contextmanager
    def occupy(self) -> Iterator[None]:
        """Returns a context that holds one place, or raises `OverloadedError` if none is free."""
        if not self._places.acquire(blocking=False):
            raise OverloadedError(self._refusal)
        try:
            yield
        finally:
            self._places.release()


class Service(NamedTuple):
    """A servicer, the generated function that adds it to a server, and its .proto file."""

    servicer: Any
    add: Callable[[Any, grpc.Server], None]
    file: FileDescriptor


class Server:
    """A running gRPC server for some services."""

    def __init__(self, listen: str, *services: Service) -> None:
        """Starts serving. The port 0 takes any free one."""
        threads = ThreadPoolExecutor(quotas.THREADS, thread_name_prefix="rpc")
        server = grpc.server(threads, interceptors=[Interceptor()], options=_OPTIONS)
        self._health = health.HealthServicer()
        names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
        for servicer, add, file in services:
            add(servicer, server)
            (name,) = (service.full_name for service in file.services_by_name.values())
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
            names.append(name)
        reflection.enable_server_reflection(names, server)
        self._servers: list[grpc.Server] = []
        self.address = self._start(server, listen, security.server_credentials())

    def answer_probes(self, listen: str) -> None:
        """Serves health checks alone on another port, without TLS, which probes do not speak."""
        self._start(grpc.server(ThreadPoolExecutor(4), options=[_OWN_PORT]), listen, None)

    def stop(self, grace_seconds: float = 0.0) -> None:
        """Takes no new calls, and cancels those that are still open after `grace_seconds`."""
        self._health.enter_graceful_shutdown()
        for server in self._servers:
            server.stop(grace_seconds).wait()

    def _start(
        self, server: grpc.Server, listen: str, credentials: grpc.ServerCredentials | None
    ) -> str:
        """Starts a gRPC server with health checks, and returns the address that it listens on."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        host, port = split_address(listen)
        try:
            if credentials:
                port = server.add_secure_port(f"{host}:{port}", credentials)
            else:
                port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError as error:
            raise InfrastructureError(f"Cannot listen on {listen}; is the port in use?") from error
        server.start()
        self._servers.append(server)
        return f"{host}:{port}"


def first_request(requests: Iterator[T], field: str) -> T:
    """Returns the first request of a stream, which must have `field` set."""
    request = next(requests, None)
    if request is None or not request.HasField(field):  # type: ignore[attr-defined]
        raise SetupError(f"The next message of the stream should set {field!r}.")
    return request


def _refuse_unauthenticated(_: Any, context: grpc.ServicerContext) -> Any:
    """Ends a call whose token is missing or wrong."""
    events.info("Refused %s, whose token is missing or wrong.", context.peer())
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")


def _requests_with_idle_alarm(requests: Iterator[Any], idle: Alarm) -> Iterator[Any]:
    """Yields a client's requests, with the idle alarm set while the next one is awaited."""
    idle.set(quotas.IDLE_SECONDS)
    for request in requests:
        idle.clear()
        yield request
        idle.set(quotas.IDLE_SECONDS)
    idle.clear()


@contextmanager
def _measure_call(method: str, context: Any) -> Iterator[None]:
    """Returns a context that records a call's duration and status for Prometheus."""
    name, started, code = method.rpartition(".")[2], time.monotonic(), grpc.StatusCode.CANCELLED
    try:
        with _OPEN_CALLS.labels(name).track_inprogress():
            yield
        code = grpc.StatusCode.OK
    finally:
        status = (context.code() or code).name
        _CALL_SECONDS.labels(name, status).observe(time.monotonic() - started)
