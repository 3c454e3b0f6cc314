"""The query service over gRPC: its servicer and its client."""

from collections.abc import Iterator

from grpc import ServicerContext

from policyfuzz_protos.v1 import queries_pb2 as pb
from policyfuzz_protos.v1 import queries_pb2_grpc as pb_grpc
from policyfuzz_services.domain.services import Queries
from policyfuzz_services.domain.summary import (
    Artifact,
    Listing,
    OutcomeMap,
    Overview,
    Query,
    QueryPage,
)
from policyfuzz_services.runtime.rpc.channels import SLOW_CALL_SECONDS, Connection
from policyfuzz_services.runtime.rpc.messages import pack, split_into_chunks, unpack
from policyfuzz_services.runtime.rpc.serving import Service


def service(queries: Queries) -> Service:
    """Returns the gRPC service that offers `queries`, ready to be added to a server."""
    return Service(_Servicer(queries), pb_grpc.add_QueryServiceServicer_to_server, pb.DESCRIPTOR)


class _Servicer(pb_grpc.QueryServiceServicer):
    """Answers the calls of queries.proto from a `Queries` object."""

    def __init__(self, queries: Queries) -> None:
        self._queries = queries

    def ListStored(
        self, request: pb.ListStoredRequest, _: ServicerContext
    ) -> pb.ListStoredResponse:
        return pack(pb.ListStoredResponse, campaigns=self._queries.listing())

    def ReadOverview(
        self, request: pb.ReadOverviewRequest, _: ServicerContext
    ) -> pb.ReadOverviewResponse:
        return pack(pb.ReadOverviewResponse, overview=self._queries.overview(request.campaign))

    def QueryTests(
        self, request: pb.QueryTestsRequest, _: ServicerContext
    ) -> pb.QueryTestsResponse:
        return pack(pb.QueryTestsResponse, page=self._queries.tests(unpack(Query, request.query)))

    def MapOutcomes(
        self, request: pb.MapOutcomesRequest, _: ServicerContext
    ) -> pb.MapOutcomesResponse:
        outcomes = self._queries.outcomes(request.campaign, request.x or None, request.y or None)
        return pack(pb.MapOutcomesResponse, outcomes=outcomes)

    def ListArtifacts(
        self, request: pb.ListArtifactsRequest, _: ServicerContext
    ) -> pb.ListArtifactsResponse:
        return pack(pb.ListArtifactsResponse, artifacts=self._queries.artifacts(request.campaign))

    def FetchArtifact(
        self, request: pb.FetchArtifactRequest, _: ServicerContext
    ) -> Iterator[pb.FetchArtifactResponse]:
        for data in self._queries.artifact(request.campaign, request.path):
            yield pb.FetchArtifactResponse(data=data)

    def ExportTests(
        self, request: pb.ExportTestsRequest, _: ServicerContext
    ) -> Iterator[pb.ExportTestsResponse]:
        for part in self._queries.export(request.campaign, request.format, request.crashes):
            yield from (pb.ExportTestsResponse(data=data) for data in split_into_chunks(part))


class RemoteQueries:
    """Implements `Queries` over gRPC. Most calls get a long deadline, as they read all tests."""

    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self._responses = connection.responses
        self._stub = pb_grpc.QueryServiceStub(connection.channel)

    def listing(self) -> list[Listing]:
        response = self._call(self._stub.ListStored, pb.ListStoredRequest())
        return [unpack(Listing, entry) for entry in response.campaigns]

    def overview(self, campaign: str) -> Overview:
        request = pack(pb.ReadOverviewRequest, campaign=campaign)
        response = self._call(self._stub.ReadOverview, request, SLOW_CALL_SECONDS)
        return unpack(Overview, response.overview)

    def tests(self, query: Query) -> QueryPage:
        request = pack(pb.QueryTestsRequest, query=query)
        return unpack(QueryPage, self._call(self._stub.QueryTests, request, SLOW_CALL_SECONDS).page)

    def outcomes(self, campaign: str, x: str | None = None, y: str | None = None) -> OutcomeMap:
        request = pack(pb.MapOutcomesRequest, campaign=campaign, x=x, y=y)
        response = self._call(self._stub.MapOutcomes, request, SLOW_CALL_SECONDS)
        return unpack(OutcomeMap, response.outcomes)

    def artifacts(self, campaign: str) -> list[Artifact]:
        request = pack(pb.ListArtifactsRequest, campaign=campaign)
        response = self._call(self._stub.ListArtifacts, request)
        return [unpack(Artifact, artifact) for artifact in response.artifacts]

    def artifact(self, campaign: str, path: str) -> Iterator[bytes]:
        request = pack(pb.FetchArtifactRequest, campaign=campaign, path=path)
        for response in self._responses(self._stub.FetchArtifact, request):
            yield response.data

    def export(self, campaign: str, format_name: str, crashes: bool = False) -> Iterator[bytes]:
        request = pack(
            pb.ExportTestsRequest, campaign=campaign, format=format_name, crashes=crashes
        )
        for response in self._responses(self._stub.ExportTests, request, SLOW_CALL_SECONDS):
            yield response.data
