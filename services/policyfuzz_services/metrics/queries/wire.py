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
        """Replies with an entry for each stored campaign."""
        return pack(pb.ListStoredResponse, campaigns=self._queries.listing())

    def ReadOverview(
        self, request: pb.ReadOverviewRequest, _: ServicerContext
    ) -> pb.ReadOverviewResponse:
        """Replies with a campaign's manifest, summary and trend."""
        return pack(pb.ReadOverviewResponse, overview=self._queries.overview(request.campaign))

    def QueryTests(
        self, request: pb.QueryTestsRequest, _: ServicerContext
    ) -> pb.QueryTestsResponse:
        """Replies with one page of the tests that match the query."""
        return pack(pb.QueryTestsResponse, page=self._queries.tests(unpack(Query, request.query)))

    def MapOutcomes(
        self, request: pb.MapOutcomesRequest, _: ServicerContext
    ) -> pb.MapOutcomesResponse:
        """Replies with counts of tests and crashes in bins of two coordinates."""
        outcomes = self._queries.outcomes(request.campaign, request.x or None, request.y or None)
        return pack(pb.MapOutcomesResponse, outcomes=outcomes)

    def ListArtifacts(
        self, request: pb.ListArtifactsRequest, _: ServicerContext
    ) -> pb.ListArtifactsResponse:
        """Replies with the list of a campaign's policy and result files."""
        return pack(pb.ListArtifactsResponse, artifacts=self._queries.artifacts(request.campaign))

    def FetchArtifact(
        self, request: pb.FetchArtifactRequest, _: ServicerContext
    ) -> Iterator[pb.FetchArtifactResponse]:
        """Streams one of a campaign's policy or result files, in chunks."""
        for data in self._queries.artifact(request.campaign, request.path):
            yield pb.FetchArtifactResponse(data=data)

    def ExportTests(
        self, request: pb.ExportTestsRequest, _: ServicerContext
    ) -> Iterator[pb.ExportTestsResponse]:
        """Streams a campaign's tests, or only its crashes, as a file of the named format."""
        for part in self._queries.export(request.campaign, request.format, request.crashes):
            yield from (pb.ExportTestsResponse(data=data) for data in split_into_chunks(part))


class RemoteQueries:
    """Implements `Queries` over gRPC. Most calls get a long deadline, as they read all tests."""

    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self._responses = connection.responses
        self._stub = pb_grpc.QueryServiceStub(connection.channel)

    def listing(self) -> list[Listing]:
        """Asks the service for an entry for each stored campaign."""
        response = self._call(self._stub.ListStored, pb.ListStoredRequest())
        return [unpack(Listing, entry) for entry in response.campaigns]

    def overview(self, campaign: str) -> Overview:
        """Asks the service for a campaign's manifest, summary and trend."""
        request = pack(pb.ReadOverviewRequest, campaign=campaign)
        response = self._call(self._stub.ReadOverview, request, SLOW_CALL_SECONDS)
        return unpack(Overview, response.overview)

    def tests(self, query: Query) -> QueryPage:
        """Asks the service for one page of the tests that match the query."""
        request = pack(pb.QueryTestsRequest, query=query)
        return unpack(QueryPage, self._call(self._stub.QueryTests, request, SLOW_CALL_SECONDS).page)

    def outcomes(self, campaign: str, x: str | None = None, y: str | None = None) -> OutcomeMap:
        """Asks the service for counts of tests and crashes in bins of `x` and `y`."""
        request = pack(pb.MapOutcomesRequest, campaign=campaign, x=x, y=y)
        response = self._call(self._stub.MapOutcomes, request, SLOW_CALL_SECONDS)
        return unpack(OutcomeMap, response.outcomes)

    def artifacts(self, campaign: str) -> list[Artifact]:
        """Asks the service for the list of a campaign's policy and result files."""
        request = pack(pb.ListArtifactsRequest, campaign=campaign)
        response = self._call(self._stub.ListArtifacts, request)
        return [unpack(Artifact, artifact) for artifact in response.artifacts]

    def artifact(self, campaign: str, path: str) -> Iterator[bytes]:
        """Downloads one of a campaign's policy or result files, and yields it in chunks."""
        request = pack(pb.FetchArtifactRequest, campaign=campaign, path=path)
        for response in self._responses(self._stub.FetchArtifact, request):
            yield response.data

    def export(self, campaign: str, format_name: str, crashes: bool = False) -> Iterator[bytes]:
        """Downloads a campaign's tests, or only its crashes, as chunks of a file."""
        request = pack(
            pb.ExportTestsRequest, campaign=campaign, format=format_name, crashes=crashes
        )
        for response in self._responses(self._stub.ExportTests, request, SLOW_CALL_SECONDS):
            yield response.data
