"""What every call to a server passes through: the token, the quotas, statuses and measurements."""

import hmac
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import grpc
from grpc_health.v1 import health
from prometheus_client import Gauge, Histogram

from policyfuzz_services.domain.errors import OverloadedError
from policyfuzz_services.runtime.logs import current_campaign, events
from policyfuzz_services.runtime.rpc import quotas, security
from policyfuzz_services.runtime.rpc.channels import CAMPAIGN_HEADER
from policyfuzz_services.runtime.rpc.statuses import as_status
from policyfuzz_services.runtime.rpc.watchdog import Alarm

_SECONDS = Histogram(
    "policyfuzz_call_seconds",
    "How long gRPC calls took; for a stream, how long it was open.",
    ["method", "code"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 600),
)
_OPEN = Gauge("policyfuzz_open_calls", "The gRPC calls that are under way.", ["method"])


class Interceptor(grpc.ServerInterceptor):
    def __init__(self) -> None:
        self._authorization = security.authorization()
        self._streams = _Room(quotas.STREAMS, "streams")
        self._single_calls = _Room(quotas.SINGLE_CALLS, "calls")

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = continuation(handler_call_details), handler_call_details.method
        if handler is None or method.startswith(f"/{health.SERVICE_NAME}/"):
            return handler
        headers = dict(handler_call_details.invocation_metadata)
        given = headers.get("authorization", "").encode(errors="replace")
        if self._authorization and not hmac.compare_digest(given, self._authorization.encode()):
            # As a stream, whatever the method is, so that no request is awaited or read.
            return grpc.stream_stream_rpc_method_handler(_refuse_stranger)
        campaign = headers.get(CAMPAIGN_HEADER, b"")[:200].decode(errors="replace")
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        behaviour = getattr(handler, kind)
        room = self._streams if any(sides) else self._single_calls

        @contextmanager
        def admitted(request: Any, context: grpc.ServicerContext) -> Iterator[tuple[Any, Alarm]]:
            current_campaign.set(campaign)
            with _measured(method, context), as_status(context, method), room.place():
                idle = Alarm(context.cancel)
                yield (_awaited(request, idle) if handler.request_streaming else request), idle

        def single(request: Any, context: grpc.ServicerContext) -> Any:
            with admitted(request, context) as (given, _):
                return behaviour(given, context)

        def many(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with (
                admitted(request, context) as (given, idle),
                closing(behaviour(given, context)) as responses,
            ):
                for response in responses:
                    # Sending blocks once a client has stopped reading.
                    idle.set(quotas.IDLE_SECONDS)
                    yield response
                    idle.clear()

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            many if handler.response_streaming else single,
            handler.request_deserializer,
            handler.response_serializer,
        )


class _Room:
    def __init__(self, size: int, what: str) -> None:
        self._places = threading.Semaphore(size)
        self._refusal = f"The service is at its limit of {size} open {what}; try again later."

    @contextmanager
    def place(self) -> Iterator[None]:
        if not self._places.acquire(blocking=False):
            raise OverloadedError(self._refusal)
        try:
            yield
        finally:
            self._places.release()


def _refuse_stranger(_: Any, context: grpc.ServicerContext) -> Any:
    events.info("Refused %s, whose token is missing or wrong.", context.peer())
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong.")


def _awaited(requests: Iterator[Any], idle: Alarm) -> Iterator[Any]:
    idle.set(quotas.IDLE_SECONDS)
    for request in requests:
        idle.clear()
        yield request
        idle.set(quotas.IDLE_SECONDS)
    idle.clear()


@contextmanager
def _measured(method: str, context: Any) -> Iterator[None]:
    name, started, code = method.rpartition(".")[2], time.monotonic(), grpc.StatusCode.CANCELLED
    try:
        with _OPEN.labels(name).track_inprogress():
            yield
        code = grpc.StatusCode.OK
    finally:
        _SECONDS.labels(name, (context.code() or code).name).observe(time.monotonic() - started)
