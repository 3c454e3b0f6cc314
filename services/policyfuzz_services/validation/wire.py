"""The validation service over gRPC: its servicer and its client."""

from collections.abc import Iterator
from contextlib import closing

import grpc

from policyfuzz_protos.v1 import validation_pb2 as pb
from policyfuzz_protos.v1 import validation_pb2_grpc as pb_grpc
from policyfuzz_services.domain.errors import UnavailableError
from policyfuzz_services.domain.records import Verdicts
from policyfuzz_services.domain.services import CrashClaim, Task, Validation, throttle_heartbeats
from policyfuzz_services.runtime.rpc.channels import CALL_SECONDS, Connection
from policyfuzz_services.runtime.rpc.messages import pack, unpack
from policyfuzz_services.runtime.rpc.serving import HEARTBEAT_SECONDS, Service


def service(validation: Validation) -> Service:
    """Returns the gRPC service that serves a validation service."""
    add = pb_grpc.add_ValidationServiceServicer_to_server
    return Service(_Servicer(validation), add, pb.DESCRIPTOR)


class _Servicer(pb_grpc.ValidationServiceServicer):
    """Answers gRPC calls with a validation service."""

    def __init__(self, validation: Validation) -> None:
        self._validation = validation

    def Validate(
        self, request: pb.ValidateRequest, _: grpc.ServicerContext
    ) -> Iterator[pb.ValidateResponse]:
        """Streams heartbeats while the validator runs, and then the verdicts."""
        task = self._validation.validate(unpack(CrashClaim, request.claim))
        with closing(throttle_heartbeats(task, HEARTBEAT_SECONDS)) as paced:
            while True:
                try:
                    next(paced)
                except StopIteration as end:
                    yield pack(pb.ValidateResponse, verdicts=end.value)
                    return
                yield pack(pb.ValidateResponse, heartbeat={})


class RemoteValidation:
    """The gRPC client of a validation service."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.ValidationServiceStub(connection.channel)

    def validate(self, claim: CrashClaim) -> Task[Verdicts]:
        """Sends crashes to the service, yields its heartbeats, and returns the verdicts."""
        request = pack(pb.ValidateRequest, claim=claim)
        # Longer than the service's own wait for a silent simulation replica.
        for response in self._connection.responses(self._stub.Validate, request, 2 * CALL_SECONDS):
            if response.HasField("verdicts"):
                return unpack(Verdicts, response.verdicts)
            yield None
        raise UnavailableError(f"There came no verdicts from {self._connection.peer}.")
