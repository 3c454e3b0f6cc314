"""The monitor service over gRPC: its servicer and its client."""

from collections.abc import Iterator
from contextlib import closing

import grpc

from policyfuzz_protos.v1 import monitor_pb2 as pb
from policyfuzz_protos.v1 import monitor_pb2_grpc as pb_grpc
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.monitor.service import Assessments, MonitorInfo, Monitoring, MonitorSession
from policyfuzz_services.runtime.rpc.channels import CALL_SECONDS, BidirectionalStream, Connection
from policyfuzz_services.runtime.rpc.messages import (
    pack,
    tensor_to_array,
    tensors_to_arrays,
    unpack,
)
from policyfuzz_services.runtime.rpc.serving import Service, first_request


def service(monitoring: Monitoring) -> Service:
    return Service(
        _Servicer(monitoring), pb_grpc.add_MonitorServiceServicer_to_server, pb.DESCRIPTOR
    )


class _Servicer(pb_grpc.MonitorServiceServicer):
    def __init__(self, monitoring: Monitoring) -> None:
        self._monitoring = monitoring

    def DescribeMonitor(
        self, request: pb.DescribeMonitorRequest, _: grpc.ServicerContext
    ) -> pb.DescribeMonitorResponse:
        return pack(pb.DescribeMonitorResponse, monitor=self._monitoring.describe())

    def Assess(
        self, requests: Iterator[pb.AssessRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.AssessResponse]:
        episodes = first_request(requests, "start").start.episodes
        with closing(self._monitoring.open(episodes)) as session:
            yield pb.AssessResponse()
            for request in requests:
                if request.HasField("heartbeat"):
                    continue
                seen = request.observe
                actions = (
                    tensor_to_array(seen.actions, "actions") if seen.HasField("actions") else None
                )
                answer = session.assess(
                    tensor_to_array(seen.rows, "rows"),
                    tensors_to_arrays(seen.observations),
                    actions,
                )
                yield pack(pb.AssessResponse, **answer.columns())


class RemoteMonitoring:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.MonitorServiceStub(connection.channel)

    def describe(self) -> MonitorInfo:
        response = self._connection.call(self._stub.DescribeMonitor, pb.DescribeMonitorRequest())
        return unpack(MonitorInfo, response.monitor)

    def open(self, episodes: int) -> MonitorSession:
        heartbeat = pack(pb.AssessRequest, heartbeat={})
        return _RemoteSession(
            BidirectionalStream(self._connection, self._stub.Assess, heartbeat), episodes
        )


class _RemoteSession:
    def __init__(
        self, stream: BidirectionalStream[pb.AssessRequest, pb.AssessResponse], episodes: int
    ) -> None:
        self._stream = stream
        stream.exchange(pack(pb.AssessRequest, start={"episodes": episodes}), CALL_SECONDS)

    def assess(self, rows: Array, observations: Arrays, actions: Array | None) -> Assessments:
        seen = {"rows": rows, "observations": observations, "actions": actions}
        response = self._stream.exchange(pack(pb.AssessRequest, observe=seen), CALL_SECONDS)
        return unpack(Assessments, response)

    def close(self) -> None:
        self._stream.close()
