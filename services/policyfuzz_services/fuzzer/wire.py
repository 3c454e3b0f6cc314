"""The fuzzer service over gRPC: its servicer and its client."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import grpc

from policyfuzz_protos.v1 import fuzzer_pb2 as pb
from policyfuzz_protos.v1 import fuzzer_pb2_grpc as pb_grpc
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SessionLostError, SetupError, UnavailableError
from policyfuzz_services.domain.records import Prefixes, Proposals, Results
from policyfuzz_services.domain.services import (
    Fuzzer,
    FuzzerSession,
    FuzzerSetup,
    Snapshot,
    StrategyPlan,
)
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.rpc import quotas
from policyfuzz_services.runtime.rpc.channels import (
    SLOW_CALL_SECONDS,
    BidirectionalStream,
    Connection,
)
from policyfuzz_services.runtime.rpc.messages import (
    check_upload_size,
    pack,
    split_into_chunks,
    tensor_to_array,
    unpack,
)
from policyfuzz_services.runtime.rpc.serving import Service

_FuzzStream = BidirectionalStream[pb.FuzzRequest, pb.FuzzResponse]
Part = TypeVar("Part", pb.FuzzRequest, pb.FuzzResponse)


def service(fuzzer: Fuzzer) -> Service:
    """Wraps a fuzzer as a gRPC service that a server can host."""
    return Service(_Servicer(fuzzer), pb_grpc.add_FuzzerServiceServicer_to_server, pb.DESCRIPTOR)


def _pack_parts(kind: type[Part], contents: Iterable[dict[str, Any]]) -> Iterator[Part]:
    """Packs the contents into at least one message, with `more` set on all but the last."""
    remaining = iter(contents)
    content = next(remaining, {})
    for following in remaining:
        yield pack(kind, **content, more=True)
        content = following
    yield pack(kind, **content)


def _join_request_parts(requests: Iterator[pb.FuzzRequest]) -> Iterator[list[pb.FuzzRequest]]:
    """Groups a stream's messages into the parts of each whole request, and skips heartbeats."""
    parts: list[pb.FuzzRequest] = []
    size = 0
    for request in requests:
        if request.HasField("heartbeat"):
            continue
        check_upload_size(quotas.JOINED_BYTES, size := size + request.ByteSize())
        parts.append(request)
        if request.WhichOneof("request") != parts[0].WhichOneof("request"):
            raise SetupError("The parts of a request should all be of one kind.")
        if not request.more:
            yield parts
            parts, size = [], 0


class _Servicer(pb_grpc.FuzzerServiceServicer):
    """Answers gRPC calls with a fuzzer."""

    def __init__(self, fuzzer: Fuzzer) -> None:
        self._fuzzer = fuzzer

    def Plan(self, request: pb.PlanRequest, _: grpc.ServicerContext) -> pb.PlanResponse:
        """Returns the resolved settings and the needs of the requested strategy."""
        return pack(pb.PlanResponse, plan=self._fuzzer.plan(unpack(FuzzerSetup, request.setup)))

    def Fuzz(
        self, requests: Iterator[pb.FuzzRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.FuzzResponse]:
        """Runs one session: opens it, sends its restored batches, and then answers each request."""
        whole = _join_request_parts(requests)
        with closing(self._open(next(whole, []))) as session:
            yield from _pack_parts(pb.FuzzResponse, ({"proposals": p} for p in session.restored))
            for parts in whole:
                yield from _pack_parts(pb.FuzzResponse, _answer(session, parts))

    def _open(self, parts: list[pb.FuzzRequest]) -> FuzzerSession:
        """Opens the session that the first request of a stream describes."""
        if not parts or not parts[0].HasField("open"):
            raise SetupError("The first message of the stream should set 'open'.")
        snapshot = b"".join(part.open.snapshot for part in parts)
        setup = unpack(FuzzerSetup, parts[0].open.setup)
        session = self._fuzzer.open(setup, snapshot)
        events.info("%s %s.", "Restored" if snapshot else "Started", setup.spec.strategy)
        return session


def _answer(session: FuzzerSession, parts: list[pb.FuzzRequest]) -> Iterator[dict[str, Any]]:
    """Carries out an ask, judge, tell or save request, and yields the contents of its responses."""
    match parts[0].WhichOneof("request"):
        case "ask":
            yield {"proposals": session.ask(parts[0].ask)}
        case "judge":
            prefixes = Prefixes.concatenate([unpack(Prefixes, part.judge) for part in parts])
            yield {"stop": session.judge(prefixes)}
        case "tell":
            session.tell(Results.concatenate([unpack(Results, part.tell) for part in parts]))
        case "save":
            snapshot = session.snapshot()
            yield {"remarks": snapshot.remarks, "cautions": snapshot.cautions}
            yield from ({"snapshot": chunk} for chunk in split_into_chunks(snapshot.data))
        case _:
            raise SetupError("A request after the first should set ask, judge, tell or save.")


class RemoteFuzzer:
    """Implements the `Fuzzer` Protocol by calling a fuzzer service over gRPC."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.FuzzerServiceStub(connection.channel)
        self._fuzz = pb_grpc.FuzzerServiceStub(connection.session_channel).Fuzz

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        """Asks the service for a strategy's resolved settings and the data that it needs."""
        request = pack(pb.PlanRequest, setup=setup)
        return unpack(StrategyPlan, self._connection.call(self._stub.Plan, request).plan)

    def open(self, setup: FuzzerSetup, snapshot: bytes = b"") -> FuzzerSession:
        """Starts a strategy on the service, or resumes it there from a snapshot."""
        heartbeat = pack(pb.FuzzRequest, heartbeat={})
        stream = _FuzzStream(self._connection, self._fuzz, heartbeat)
        return _RemoteSession(stream, setup, snapshot)


class _RemoteSession:
    """Implements `FuzzerSession` over one gRPC stream."""

    def __init__(self, stream: _FuzzStream, setup: FuzzerSetup, snapshot: bytes) -> None:
        """Sends the set-up and the snapshot, and receives the batches that were in flight."""
        self._stream = stream
        self._lock = threading.Lock()
        parts = [{"setup": setup}, *({"snapshot": chunk} for chunk in split_into_chunks(snapshot))]
        responses = self._send_and_receive({"open": part} for part in parts)
        self.restored = [
            unpack(Proposals, r.proposals) for r in responses if r.HasField("proposals")
        ]

    def ask(self, count: int) -> Proposals:
        """Asks the remote strategy for its next batch of at most `count` cases."""
        responses = self._exchange([{"ask": count}])
        return Proposals.concatenate([unpack(Proposals, part.proposals) for part in responses])

    def judge(self, prefixes: Prefixes) -> Array:
        """Asks the remote strategy for a mask of the paused episodes to stop."""
        responses = self._exchange({"judge": part} for part in prefixes.split(limits.CHUNK_BYTES))
        return tensor_to_array(responses[0].stop, "stop")

    def tell(self, results: Results) -> None:
        """Sends the remote strategy the results of its oldest batch in flight."""
        self._exchange({"tell": part} for part in results.split(limits.CHUNK_BYTES))

    def snapshot(self) -> Snapshot:
        """Fetches the remote strategy's saved state, with its remarks and cautions."""
        responses = self._exchange([{"save": {}}])
        remarks = [remark for part in responses for remark in part.remarks]
        cautions = [caution for part in responses for caution in part.cautions]
        return Snapshot(b"".join(part.snapshot for part in responses), remarks, cautions)

    def close(self) -> None:
        self._stream.close()

    def _exchange(self, contents: Iterable[dict[str, Any]]) -> list[pb.FuzzResponse]:
        """Returns a request's responses, or raises `SessionLostError` if the server is gone."""
        try:
            return self._send_and_receive(contents)
        except UnavailableError as error:
            raise SessionLostError(str(error)) from error

    def _send_and_receive(self, contents: Iterable[dict[str, Any]]) -> list[pb.FuzzResponse]:
        """Sends the parts of one request, and returns all the parts of its response."""
        with self._lock:
            for request in _pack_parts(pb.FuzzRequest, contents):
                self._stream.send(request)
            responses: list[pb.FuzzResponse] = []
            while not responses or responses[-1].more:
                # Long, since a strategy may train; a frozen replica fails its pings much sooner.
                responses.append(self._stream.receive(SLOW_CALL_SECONDS))
            return responses
