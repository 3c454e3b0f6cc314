"""The server's side: one service, with the standard health and reflection services beside it."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from policyfuzz_services.core.errors import InfrastructureError, SetupError
from policyfuzz_services.rpc.channels import MESSAGE_OPTIONS, split_address
from policyfuzz_services.rpc.statuses import as_status

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
_THREADS = 256


class Server:
    def __init__(self, name: str, register: Callable[[grpc.Server], None], listen: str) -> None:
        """Starts serving. `name` is the service's full name; the port 0 takes any free one."""
        self._server = grpc.server(
            ThreadPoolExecutor(_THREADS, thread_name_prefix="rpc"),
            interceptors=[_Statuses()],
            # Otherwise a second server on the port would silently take half of the calls.
            options=[*MESSAGE_OPTIONS, ("grpc.so_reuseport", 0)],
        )
        register(self._server)
        self._health = health.HealthServicer()
        self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        host, port = split_address(listen)
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError as error:
            raise InfrastructureError(f"Cannot listen on {listen}; is the port in use?") from error
        self._server.start()

    def stop(self, grace_seconds: float = 0.0) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace_seconds).wait()


def first(requests: Iterator[T], field: str) -> T:
    """Returns the first request of a stream, which must have `field` set."""
    request = next(requests, None)
    if request is None or not request.HasField(field):  # type: ignore[attr-defined]
        raise SetupError(f"The next message of the stream should set {field!r}.")
    return request


class _Statuses(grpc.ServerInterceptor):
    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler, method = continuation(handler_call_details), handler_call_details.method
        if handler is None or not method.startswith("/policyfuzz."):
            return handler
        sides = (handler.request_streaming, handler.response_streaming)
        kind = "_".join("stream" if streaming else "unary" for streaming in sides)
        behaviour = getattr(handler, kind)

        def single(request: Any, context: grpc.ServicerContext) -> Any:
            with as_status(context, method):
                return behaviour(request, context)

        def many(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
            with as_status(context, method):
                yield from behaviour(request, context)

        return getattr(grpc, f"{kind}_rpc_method_handler")(
            many if handler.response_streaming else single,
            handler.request_deserializer,
            handler.response_serializer,
        )
