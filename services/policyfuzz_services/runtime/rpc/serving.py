"""The server's side: services, with the standard health and reflection services beside them."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import grpc
from google.protobuf.descriptor import FileDescriptor
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.runtime.addresses import split_address
from policyfuzz_services.runtime.rpc import quotas, security
from policyfuzz_services.runtime.rpc.channels import SHARED_OPTIONS
from policyfuzz_services.runtime.rpc.interceptor import Interceptor

T = TypeVar("T")

HEARTBEAT_SECONDS = 1.0
# Otherwise a second server on the port would silently take half of the calls.
_OWN_PORT = ("grpc.so_reuseport", 0)
_OPTIONS = [
    *SHARED_OPTIONS,
    _OWN_PORT,
    ("grpc.http2.min_ping_interval_without_data_ms", 1_000),
    ("grpc.http2.max_ping_strikes", 0),
    # A client looks for new replicas only when a connection closes. Calls under way go on for as
    # long as they need: the largest value means no limit.
    ("grpc.max_connection_age_ms", 10_000),
    ("grpc.max_connection_age_grace_ms", 2**31 - 1),
]


class Service(NamedTuple):
    """A servicer, the generated function that adds it to a server, and its .proto file."""

    servicer: Any
    add: Callable[[Any, grpc.Server], None]
    file: FileDescriptor


class Server:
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


def first(requests: Iterator[T], field: str) -> T:
    """Returns the first request of a stream, which must have `field` set."""
    request = next(requests, None)
    if request is None or not request.HasField(field):  # type: ignore[attr-defined]
        raise SetupError(f"The next message of the stream should set {field!r}.")
    return request
