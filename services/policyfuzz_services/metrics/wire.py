"""The metrics service over gRPC: its servicer and its client."""

import itertools
from collections.abc import Iterator

import grpc

from policyfuzz_protos.v1 import metrics_pb2 as pb
from policyfuzz_protos.v1 import metrics_pb2_grpc as pb_grpc
from policyfuzz_services.core import limits
from policyfuzz_services.core.records import Tests
from policyfuzz_services.core.services import FileChunk, Metrics
from policyfuzz_services.core.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.rpc.channels import SLOW_CALL_SECONDS, Connection
from policyfuzz_services.rpc.messages import chunks, join, pack, unpack
from policyfuzz_services.rpc.serving import Server, first


def serve(metrics: Metrics, listen: str) -> Server:
    servicer = _Servicer(metrics)
    return Server(
        "policyfuzz.v1.MetricsService",
        lambda server: pb_grpc.add_MetricsServiceServicer_to_server(servicer, server),
        listen,
    )


class _Servicer(pb_grpc.MetricsServiceServicer):
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def PutPolicy(
        self, requests: Iterator[pb.PutPolicyRequest], _: grpc.ServicerContext
    ) -> pb.PutPolicyResponse:
        bundle = join((request.data for request in requests), limits.BUNDLE_BYTES)
        return pb.PutPolicyResponse(policy=self._metrics.put_policy(bundle))

    def GetPolicy(
        self, request: pb.GetPolicyRequest, _: grpc.ServicerContext
    ) -> Iterator[pb.GetPolicyResponse]:
        for chunk in chunks(self._metrics.get_policy(request.policy)):
            yield pb.GetPolicyResponse(data=chunk)

    def Create(self, request: pb.CreateRequest, _: grpc.ServicerContext) -> pb.CreateResponse:
        self._metrics.create(unpack(Manifest, request.manifest), unpack(Summary, request.summary))
        return pb.CreateResponse()

    def Reopen(
        self, request: pb.ReopenRequest, _: grpc.ServicerContext
    ) -> Iterator[pb.ReopenResponse]:
        manifest, checkpoint = self._metrics.reopen(request.id)
        yield pack(pb.ReopenResponse, manifest=manifest, summary=checkpoint.summary)
        for chunk in chunks(checkpoint.state):
            yield pb.ReopenResponse(state=chunk)

    def Record(
        self, requests: Iterator[pb.RecordRequest], context: grpc.ServicerContext
    ) -> pb.RecordResponse:
        parts = [first(requests, "tests"), *requests]
        # A stream that broke off also ends, and half a segment must not be written.
        if context.is_active():
            tests = Tests.concatenate([unpack(Tests, part.tests) for part in parts])
            self._metrics.record(parts[0].id, tests)
        return pb.RecordResponse()

    def Commit(
        self, requests: Iterator[pb.CommitRequest], context: grpc.ServicerContext
    ) -> pb.CommitResponse:
        head = first(requests, "summary")
        state = b"".join(part.state for part in itertools.chain([head], requests))
        if context.is_active():
            self._metrics.commit(Checkpoint(unpack(Summary, head.summary), state))
        return pb.CommitResponse()

    def Summarise(
        self, request: pb.SummariseRequest, _: grpc.ServicerContext
    ) -> pb.SummariseResponse:
        return pack(pb.SummariseResponse, summary=self._metrics.summarise(request.id))

    def SummariseAll(
        self, request: pb.SummariseAllRequest, _: grpc.ServicerContext
    ) -> pb.SummariseAllResponse:
        return pack(pb.SummariseAllResponse, summaries=self._metrics.summarise_all())

    def ReadFiles(
        self, request: pb.ReadFilesRequest, _: grpc.ServicerContext
    ) -> Iterator[pb.ReadFilesResponse]:
        for chunk in self._metrics.read_files(request.id):
            yield pack(pb.ReadFilesResponse, chunk=chunk)


class RemoteMetrics:
    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self._responses = connection.responses
        self._stub = pb_grpc.MetricsServiceStub(connection.channel)

    def put_policy(self, bundle: bytes) -> str:
        requests = (pb.PutPolicyRequest(data=chunk) for chunk in chunks(bundle))
        return str(self._call(self._stub.PutPolicy, requests, SLOW_CALL_SECONDS).policy)

    def get_policy(self, policy: str) -> bytes:
        responses = self._responses(self._stub.GetPolicy, pb.GetPolicyRequest(policy=policy))
        return b"".join(response.data for response in responses)

    def create(self, manifest: Manifest, summary: Summary) -> None:
        self._call(self._stub.Create, pack(pb.CreateRequest, manifest=manifest, summary=summary))

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        parts = list(self._responses(self._stub.Reopen, pb.ReopenRequest(id=campaign)))
        state = b"".join(part.state for part in parts)
        summary = unpack(Summary, parts[0].summary)
        return unpack(Manifest, parts[0].manifest), Checkpoint(summary, state)

    def record(self, campaign: str, tests: Tests) -> None:
        parts = tests.split(limits.CHUNK_BYTES)
        requests = [pack(pb.RecordRequest, id=campaign, tests=part) for part in parts]
        self._call(self._stub.Record, iter(requests))

    def commit(self, checkpoint: Checkpoint) -> None:
        head = pack(pb.CommitRequest, summary=checkpoint.summary)
        state = (pb.CommitRequest(state=chunk) for chunk in chunks(checkpoint.state))
        self._call(self._stub.Commit, itertools.chain([head], state), SLOW_CALL_SECONDS)

    def summarise(self, campaign: str) -> Summary:
        response = self._call(self._stub.Summarise, pb.SummariseRequest(id=campaign))
        return unpack(Summary, response.summary)

    def summarise_all(self) -> list[Summary]:
        response = self._call(self._stub.SummariseAll, pb.SummariseAllRequest())
        return [unpack(Summary, summary) for summary in response.summaries]

    def read_files(self, campaign: str) -> Iterator[FileChunk]:
        for response in self._responses(self._stub.ReadFiles, pb.ReadFilesRequest(id=campaign)):
            yield unpack(FileChunk, response.chunk)
