"""The agent service over gRPC: its servicer and its client."""

from collections.abc import Iterator
from contextlib import closing, suppress

import grpc

from policyfuzz_protos.v1 import agent_pb2 as pb
from policyfuzz_protos.v1 import agent_pb2_grpc as pb_grpc
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError
from policyfuzz_services.domain.services import Agent, PolicySession, PolicyStart
from policyfuzz_services.domain.spaces import ACTION_MASK, check_rows
from policyfuzz_services.runtime.rpc import messages
from policyfuzz_services.runtime.rpc.channels import BidirectionalStream, Connection
from policyfuzz_services.runtime.rpc.messages import pack, unpack
from policyfuzz_services.runtime.rpc.serving import Service, first_request

# Below an environment's usual step timeout, so that a silent replica is not taken for a hang.
_ACT_SECONDS = 20.0
_OPEN_SECONDS = 40.0
# A policy that reads a world loads its weights for each episode, under deadlines of its own.
_WORLD_SECONDS = 600.0


def service(agent: Agent) -> Service:
    """Returns the gRPC service that exposes `agent`."""
    return Service(_Servicer(agent), pb_grpc.add_AgentServiceServicer_to_server, pb.DESCRIPTOR)


class _Servicer(pb_grpc.AgentServiceServicer):
    """Answers the agent service's gRPC calls with a local agent."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def Act(
        self, requests: Iterator[pb.ActRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.ActResponse]:
        """Runs one policy session: opens it, then answers each observation with actions."""
        start = unpack(PolicyStart, first_request(requests, "start").start)
        with closing(self._agent.open(start)) as session:
            yield pb.ActResponse()
            for request in requests:
                if request.HasField("end"):
                    break
                rows = messages.tensor_to_array(request.observe.rows, "rows")
                observations = messages.tensors_to_arrays(request.observe.observations)
                _check_observations(start, rows, observations)
                yield pack(pb.ActResponse, actions=session.act(rows, observations))


def _check_observations(start: PolicyStart, rows: Array, observations: Arrays) -> None:
    """Refuses rows or observations that do not fit the session that `start` opened."""
    check_rows(rows, len(start.seeds))
    spaces = start.spaces
    spaces.check(observations, len(rows))
    if spaces.action_mask and len(observations.get(ACTION_MASK, ())) != len(rows):
        raise SetupError(f"The tensor {ACTION_MASK!r} should have {len(rows)} rows.")


class RemoteAgent:
    """The gRPC client of the agent service."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.AgentServiceStub(connection.channel)

    def open(self, start: PolicyStart) -> PolicySession:
        """Opens a policy on the agent service, with a stream for one batch of episodes."""
        return _RemoteSession(BidirectionalStream(self._connection, self._stub.Act), start)


class _RemoteSession:
    """A policy session on a remote agent service, carried by one gRPC stream."""

    def __init__(
        self, stream: BidirectionalStream[pb.ActRequest, pb.ActResponse], start: PolicyStart
    ) -> None:
        """Sends the start request, and waits until the service has opened the policy."""
        self._stream = stream
        self._in_world = bool(start.worlds)
        self._exchange(pack(pb.ActRequest, start=start), _OPEN_SECONDS)

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Sends the observations of the episodes `rows`, and returns the service's actions."""
        request = pack(pb.ActRequest, observe={"rows": rows, "observations": observations})
        return messages.tensor_to_array(self._exchange(request, _ACT_SECONDS).actions, "actions")

    def close(self) -> None:
        """Closes the stream. A policy in an external simulator first gets time to leave it."""
        with closing(self._stream), suppress(PolicyfuzzError):
            if self._in_world:
                # The policy must have left the world before the next episode begins in it.
                self._stream.send(pack(pb.ActRequest, end={}))
                self._stream.receive_or_end(_WORLD_SECONDS)

    def _exchange(self, request: pb.ActRequest, seconds: float) -> pb.ActResponse:
        """Sends a request and waits for its response, longer if the policy reads a CARLA world."""
        return self._stream.exchange(request, _WORLD_SECONDS if self._in_world else seconds)
