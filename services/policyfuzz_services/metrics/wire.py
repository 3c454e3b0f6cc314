"""The metrics service over gRPC: its servicer, its client, and the leases that guard writes."""

import itertools
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from grpc import ServicerContext
from prometheus_client import Counter

from policyfuzz_protos.v1 import metrics_pb2 as pb
from policyfuzz_protos.v1 import metrics_pb2_grpc as pb_grpc
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import UnavailableError
from policyfuzz_services.domain.records import Tests
from policyfuzz_services.domain.services import FileChunk, Metrics
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.runtime.logs import current_campaign, events
from policyfuzz_services.runtime.rpc import quotas
from policyfuzz_services.runtime.rpc.channels import SLOW_CALL_SECONDS, Connection
from policyfuzz_services.runtime.rpc.messages import (
    bundle_messages,
    check_stream_complete,
    check_upload_size,
    join_parts,
    pack,
    receive_bundle,
    split_into_chunks,
    unpack,
)
from policyfuzz_services.runtime.rpc.serving import Service, first_request

_TESTS = Counter("policyfuzz_tests", "Tests committed.", ["env", "strategy"])
_CRASHES = Counter("policyfuzz_crashes", "Crashes committed, of any verdict.", ["env", "strategy"])


class Leases:
    """Refuses a write that arrives after its sender has given up on it and reopened the campaign.

    Each campaign has one valid lease, and one writer at a time.
    """

    def __init__(self) -> None:
        self._valid: dict[str, str] = {}
        self._semaphores = weakref.WeakValueDictionary[str, threading.Semaphore]()
        self._lock = threading.Lock()

    @contextmanager
    def grant(self, campaign: str) -> Iterator[str]:
        """Yields a new lease, which voids the campaign's earlier one if the block succeeds."""
        with self._semaphore_for(campaign):
            yield (lease := secrets.token_hex(8))
            self._valid[campaign] = lease

    @contextmanager
    def guard_write(self, campaign: str, lease: str) -> Iterator[None]:
        """Runs the block as the campaign's only writer, and refuses a void lease."""
        with self._semaphore_for(campaign):
            if lease and lease != self._valid.get(campaign):
                raise UnavailableError(f"The lease on {campaign!r} is void; reopen the campaign.")
            yield

    def _semaphore_for(self, campaign: str) -> threading.Semaphore:
        """Returns the semaphore that lets one call at a time write to this campaign."""
        with self._lock:
            return self._semaphores.setdefault(campaign, threading.Semaphore())


def service(metrics: Metrics) -> Service:
    """Returns the gRPC service that offers `metrics`, ready to be added to a server."""
    return Service(_Servicer(metrics), pb_grpc.add_MetricsServiceServicer_to_server, pb.DESCRIPTOR)


class _Servicer(pb_grpc.MetricsServiceServicer):
    """Answers the calls of metrics.proto from a `Metrics` object."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._leases = Leases()

    def PutPolicy(
        self, requests: Iterator[pb.PutPolicyRequest], _: ServicerContext
    ) -> pb.PutPolicyResponse:
        """Stores a streamed policy bundle, and replies with its hash."""
        return pb.PutPolicyResponse(policy=self._metrics.put_policy(receive_bundle(requests)))

    def GetPolicy(
        self, request: pb.GetPolicyRequest, _: ServicerContext
    ) -> Iterator[pb.GetPolicyResponse]:
        """Streams the policy bundle that has the given hash, in chunks."""
        for chunk in split_into_chunks(self._metrics.get_policy(request.policy)):
            yield pb.GetPolicyResponse(data=chunk)

    def Create(self, request: pb.CreateRequest, _: ServicerContext) -> pb.CreateResponse:
        """Creates a campaign, and returns the lease that its writes must carry."""
        summary = unpack(Summary, request.summary)
        current_campaign.set(summary.id)
        with self._leases.grant(summary.id) as lease:
            self._metrics.create(unpack(Manifest, request.manifest), summary)
        events.info("Created.")
        return pb.CreateResponse(lease=lease)

    def Reopen(self, request: pb.ReopenRequest, _: ServicerContext) -> Iterator[pb.ReopenResponse]:
        """Streams the manifest, the summary and a new lease, and then the saved state in chunks."""
        with self._leases.grant(request.id) as lease:
            manifest, checkpoint = self._metrics.reopen(request.id)
        yield pack(pb.ReopenResponse, manifest=manifest, summary=checkpoint.summary, lease=lease)
        for chunk in split_into_chunks(checkpoint.state):
            yield pb.ReopenResponse(state=chunk)

    def Record(self, requests: Iterator[pb.RecordRequest], _: ServicerContext) -> pb.RecordResponse:
        """Joins the streamed tests, and records them if the sender's lease is still valid."""
        head, parts, size = first_request(requests, "tests"), [], 0
        for request in itertools.chain([head], requests):
            parts.append(unpack(Tests, request.tests))
            check_upload_size(quotas.JOINED_BYTES, size := size + request.ByteSize())
        check_stream_complete(sum(map(len, parts)), head.count, "tests")
        with self._leases.guard_write(head.id, head.lease):
            self._metrics.record(head.id, Tests.concatenate(parts))
        return pb.RecordResponse()

    def Commit(self, requests: Iterator[pb.CommitRequest], _: ServicerContext) -> pb.CommitResponse:
        """Joins the streamed checkpoint, commits it, and updates the Prometheus counters."""
        head = first_request(requests, "summary")
        summary = unpack(Summary, head.summary)
        parts = (part.state for part in itertools.chain([head], requests))
        state = join_parts(parts, head.size, quotas.JOINED_BYTES)
        with self._leases.guard_write(summary.id, head.lease):
            before = self._metrics.summarise(summary.id)
            self._metrics.commit(Checkpoint(summary, state))
        _TESTS.labels(before.env, before.strategy).inc(max(0, summary.tests - before.tests))
        _CRASHES.labels(before.env, before.strategy).inc(max(0, summary.crashes - before.crashes))
        return pb.CommitResponse()

    def Summarise(self, request: pb.SummariseRequest, _: ServicerContext) -> pb.SummariseResponse:
        """Replies with a campaign's last committed summary."""
        return pack(pb.SummariseResponse, summary=self._metrics.summarise(request.id))

    def SummariseAll(
        self, request: pb.SummariseAllRequest, _: ServicerContext
    ) -> pb.SummariseAllResponse:
        """Replies with the summaries of all stored campaigns."""
        return pack(pb.SummariseAllResponse, summaries=self._metrics.summarise_all())

    def ReadFiles(
        self, request: pb.ReadFilesRequest, _: ServicerContext
    ) -> Iterator[pb.ReadFilesResponse]:
        """Streams the files of a campaign's directory, in chunks."""
        for chunk in self._metrics.read_files(request.id):
            yield pack(pb.ReadFilesResponse, chunk=chunk)


class RemoteMetrics:
    """Implements `Metrics` by calling a metrics service over gRPC."""

    def __init__(self, connection: Connection) -> None:
        self._call = connection.call
        self._responses = connection.responses
        self._stub = pb_grpc.MetricsServiceStub(connection.channel)
        self._leases: dict[str, str] = {}

    def put_policy(self, bundle: bytes) -> str:
        """Streams a policy bundle to the service, and returns its hash."""
        requests = bundle_messages(pb.PutPolicyRequest, bundle)
        return str(self._call(self._stub.PutPolicy, requests, SLOW_CALL_SECONDS).policy)

    def get_policy(self, policy: str) -> bytes:
        """Downloads the policy bundle that has this hash."""
        responses = self._responses(self._stub.GetPolicy, pb.GetPolicyRequest(policy=policy))
        return b"".join(response.data for response in responses)

    def create(self, manifest: Manifest, summary: Summary) -> None:
        """Creates a campaign on the service, and keeps the lease that permits writing to it."""
        request = pack(pb.CreateRequest, manifest=manifest, summary=summary)
        self._leases[summary.id] = self._call(self._stub.Create, request).lease

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        """Takes a new lease on a campaign, and returns its manifest and last checkpoint."""
        # It reads every segment before it answers.
        request = pb.ReopenRequest(id=campaign)
        parts = list(self._responses(self._stub.Reopen, request, SLOW_CALL_SECONDS))
        self._leases[campaign] = parts[0].lease
        state = b"".join(part.state for part in parts)
        summary = unpack(Summary, parts[0].summary)
        return unpack(Manifest, parts[0].manifest), Checkpoint(summary, state)

    def record(self, campaign: str, tests: Tests) -> None:
        """Streams tests to a campaign under its lease. They are durable after `commit`."""
        parts = tests.split(limits.CHUNK_BYTES)
        requests = [pack(pb.RecordRequest, id=campaign, tests=part) for part in parts]
        requests[0].count, requests[0].lease = len(tests), self._leases.get(campaign, "")
        self._call(self._stub.Record, iter(requests))

    def commit(self, checkpoint: Checkpoint) -> None:
        """Streams a checkpoint to the service, which makes it durable with the recorded tests."""
        head = pack(pb.CommitRequest, summary=checkpoint.summary, size=len(checkpoint.state))
        head.lease = self._leases.get(checkpoint.summary.id, "")
        state = (pb.CommitRequest(state=chunk) for chunk in split_into_chunks(checkpoint.state))
        self._call(self._stub.Commit, itertools.chain([head], state), SLOW_CALL_SECONDS)

    def summarise(self, campaign: str) -> Summary:
        """Asks the service for a campaign's last committed summary."""
        response = self._call(self._stub.Summarise, pb.SummariseRequest(id=campaign))
        return unpack(Summary, response.summary)

    def summarise_all(self) -> list[Summary]:
        """Asks the service for the summaries of all stored campaigns."""
        response = self._call(self._stub.SummariseAll, pb.SummariseAllRequest())
        return [unpack(Summary, summary) for summary in response.summaries]

    def read_files(self, campaign: str) -> Iterator[FileChunk]:
        """Downloads the files of a campaign's directory, and yields them in chunks."""
        for response in self._responses(self._stub.ReadFiles, pb.ReadFilesRequest(id=campaign)):
            yield unpack(FileChunk, response.chunk)
