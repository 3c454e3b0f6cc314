"""The monitor service over gRPC: its servicer and its client."""

from collections.abc import Iterator
from contextlib import closing
from typing import TypeAlias

import grpc

from policyfuzz_protos.v1 import monitor_pb2 as pb
from policyfuzz_protos.v1 import monitor_pb2_grpc as pb_grpc
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.monitor.service import Assessments, MonitorInfo, Monitoring, MonitorSession
from policyfuzz_services.runtime.rpc import messages
from policyfuzz_services.runtime.rpc.channels import CALL_SECONDS, BidirectionalStream, Connection
from policyfuzz_services.runtime.rpc.serving import Service, first_request

_Stream: TypeAlias = BidirectionalStream[pb.AssessRequest, pb.AssessResponse]


def service(monitoring: Monitoring) -> Service:
    """Returns the gRPC service that serves a `Monitoring`."""
    return Service(
        _Servicer(monitoring), pb_grpc.add_MonitorServiceServicer_to_server, pb.DESCRIPTOR
    )


class _Servicer(pb_grpc.MonitorServiceServicer):
    """Answers gRPC calls by a `Monitoring`."""

    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring

    def DescribeMonitor(
        self, request: pb.DescribeMonitorRequest, _: grpc.ServicerContext
    ) -> pb.DescribeMonitorResponse:
        """Returns the description of the served monitor."""
        return messages.pack(pb.DescribeMonitorResponse, monitor=self._monitoring.describe())

    def Assess(
        self, requests: Iterator[pb.AssessRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.AssessResponse]:
        """Opens a session at the first request, and answers each later one with risks."""
        episodes = first_request(requests, "start").start.episodes
        with closing(self._monitoring.open(episodes)) as session:
            yield pb.AssessResponse()
            for request in requests:
                if request.HasField("heartbeat"):
                    continue
                observe = request.observe
                rows, actions = messages.tensor_to_array(observe.rows, "rows"), None
                if observe.HasField("actions"):
                    actions = messages.tensor_to_array(observe.actions, "actions")
                answer = session.assess(
                    rows, messages.tensors_to_arrays(observe.observations), actions
                )
                yield messages.pack(pb.AssessResponse, **answer.columns())


class RemoteMonitoring:
    """The client of a monitor service in another process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.MonitorServiceStub(connection.channel)

    def describe(self) -> MonitorInfo:
        """Asks the service for the description of its monitor."""
        response = self._connection.call(self._stub.DescribeMonitor, pb.DescribeMonitorRequest())
        return messages.unpack(MonitorInfo, response.monitor)

    def open(self, episodes: int) -> MonitorSession:
        """Opens a stream on which the service follows this many episodes."""
        heartbeat = messages.pack(pb.AssessRequest, heartbeat={})
        stream: _Stream = BidirectionalStream(self._connection, self._stub.Assess, heartbeat)
        return _RemoteSession(stream, episodes)


class _RemoteSession:
    """A monitor session over one gRPC stream."""

    def __init__(self, stream: _Stream, episodes: int) -> None:
        """Tells the service how many episodes to follow, and waits for its answer."""
        self._stream = stream
        stream.exchange(messages.pack(pb.AssessRequest, start={"episodes": episodes}), CALL_SECONDS)

    def assess(self, rows: Array, observations: Arrays, actions: Array | None) -> Assessments:
        """Sends one step of the episodes `rows`, and returns the service's risks for them."""
        observe = {"rows": rows, "observations": observations, "actions": actions}
        request = messages.pack(pb.AssessRequest, observe=observe)
        response = self._stream.exchange(request, CALL_SECONDS)
        return messages.unpack(Assessments, response)

    def close(self) -> None:
        self._stream.close()
