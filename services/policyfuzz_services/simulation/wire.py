"""The simulation service over gRPC: its servicer, its client, and routing between servers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import TypeVar

import grpc
import numpy as np
from prometheus_client import Counter

from policyfuzz_protos.v1 import simulation_pb2 as pb
from policyfuzz_protos.v1 import simulation_pb2_grpc as pb_grpc
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import (
    EnvironmentInfo,
    Episodes,
    Footage,
    FrameSelection,
    Step,
)
from policyfuzz_services.domain.errors import SetupError, UnavailableError
from policyfuzz_services.domain.records import Cases, Prefixes, Results
from policyfuzz_services.domain.services import Rollout, Simulation, Task, throttle_heartbeats
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.runtime.retries import make_retrier
from policyfuzz_services.runtime.rpc.channels import (
    CALL_SECONDS,
    SLOW_CALL_SECONDS,
    BidirectionalStream,
    Connection,
)
from policyfuzz_services.runtime.rpc.messages import (
    pack,
    tensor_to_array,
    tensors_to_arrays,
    unpack,
)
from policyfuzz_services.runtime.rpc.serving import HEARTBEAT_SECONDS, Service, first_request
from policyfuzz_services.simulation.service import ForwardingSimulation

_EPISODES = Counter("policyfuzz_episodes", "Episodes of the rollouts that ended here.", ["env"])
T = TypeVar("T")
_PlayStream = BidirectionalStream[pb.PlayRequest, pb.PlayResponse]


def service(simulation: Simulation) -> Service:
    """Returns the gRPC service that answers calls with `simulation`."""
    return Service(
        _Servicer(simulation), pb_grpc.add_SimulationServiceServicer_to_server, pb.DESCRIPTOR
    )


class RemoteSimulation:
    """The client of a simulation service that runs in another process."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = pb_grpc.SimulationServiceStub(connection.channel)
        self._sessions = pb_grpc.SimulationServiceStub(connection.session_channel)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Asks the service for an environment's spaces, horizon and defaults."""
        response = self._connection.call(self._stub.Describe, pack(pb.DescribeRequest, env=env))
        return unpack(EnvironmentInfo, response.info)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        """Has the service test an environment, and returns the findings."""
        request = pack(pb.ExamineRequest, env=env, afterwards=afterwards)
        response = self._connection.call(self._stub.Examine, request, SLOW_CALL_SECONDS)
        return [unpack(Finding, finding) for finding in response.findings]

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        """Has the service draw `count` random inputs of an environment."""
        request = pack(pb.SampleRequest, env=env, count=count, seed=seed)
        # An external simulator may have to load its map first.
        response = self._connection.call(self._stub.Sample, request, SLOW_CALL_SECONDS)
        return tensor_to_array(response.inputs, "inputs")

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        """Starts episodes on the service, which the caller steps over a stream."""
        stream: _PlayStream = BidirectionalStream(self._connection, self._sessions.Play)
        return _RemoteEpisodes(stream, env, cases)

    def rollout(self, job: Rollout) -> Task[Results]:
        """Runs a rollout over one stream, and yields heartbeats and paused episodes' states."""
        stream: BidirectionalStream[pb.RolloutRequest, pb.RolloutResponse]
        with closing(stream := BidirectionalStream(self._connection, self._sessions.Rollout)):
            stream.send(pack(pb.RolloutRequest, job=job))
            parts: list[Results] = []
            while (response := stream.receive_or_end(CALL_SECONDS)) is not None:
                if response.HasField("results"):
                    parts.append(unpack(Results, response.results))
                elif response.HasField("prefixes"):
                    stop = yield unpack(Prefixes, response.prefixes)
                    stream.send(pack(pb.RolloutRequest, stop=stop))
                else:
                    yield None
        if sum(map(len, parts)) != len(job.cases):
            raise UnavailableError(f"The results from {self._connection.peer} are incomplete.")
        return Results.concatenate(parts)

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """Has the service replay the actions on a case, and streams the pictures back."""
        request = pack(pb.FilmRequest, env=env, cases=case, actions=actions, shots=shots)
        responses = self._connection.responses(self._stub.Film, request, SLOW_CALL_SECONDS)
        speed = next(responses).steps_per_second
        return Footage(speed, (tensor_to_array(part.picture, "picture") for part in responses))


class RoutedSimulation(ForwardingSimulation):
    """Sends each call to the simulation service that the operator has named for its environment."""

    def __init__(
        self, default: Simulation, by_name: Mapping[str, Simulation], retrying_for: float = 0.0
    ) -> None:
        """Routes by environment name, and retries failed calls for `retrying_for` seconds.

        Rollouts are not retried here, since runners retry them.
        """
        self._retry_seconds = retrying_for
        self._default = default
        self._by_name = by_name

    def _service_for(self, env: EnvironmentSpec) -> Simulation:
        """Returns the service that is routed for the environment's name, or the default one."""
        return self._by_name.get(env.name, self._default)

    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        """Calls the method, and retries while the service is unavailable if that is set up."""
        if self._retry_seconds:
            return make_retrier(self._retry_seconds)(method, *arguments)
        return method(*arguments)


class _Servicer(pb_grpc.SimulationServiceServicer):
    """Unpacks gRPC requests, calls the simulation service and packs its answers."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    def Describe(self, request: pb.DescribeRequest, _: grpc.ServicerContext) -> pb.DescribeResponse:
        """Replies with an environment's spaces, horizon and defaults."""
        env = unpack(EnvironmentSpec, request.env)
        return pack(pb.DescribeResponse, info=self._simulation.describe(env))

    def Examine(self, request: pb.ExamineRequest, _: grpc.ServicerContext) -> pb.ExamineResponse:
        """Tests an environment, and replies with the findings."""
        env = unpack(EnvironmentSpec, request.env)
        return pack(pb.ExamineResponse, findings=self._simulation.examine(env, request.afterwards))

    def Sample(self, request: pb.SampleRequest, _: grpc.ServicerContext) -> pb.SampleResponse:
        """Replies with random inputs of an environment, drawn from the given seed."""
        env = unpack(EnvironmentSpec, request.env)
        inputs = self._simulation.sample(env, request.count, request.seed)
        return pack(pb.SampleResponse, inputs=inputs)

    def Play(
        self, requests: Iterator[pb.PlayRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.PlayResponse]:
        """Resets and steps episodes, with one response for each request of the stream."""
        episodes = None
        with ExitStack() as opened:
            for request in requests:
                if request.HasField("reset"):
                    opened.close()
                    env = unpack(EnvironmentSpec, request.reset.env)
                    started = self._simulation.reset(env, unpack(Cases, request.reset.cases))
                    episodes = opened.enter_context(closing(started))
                    step = episodes.first
                elif episodes is None:
                    raise SetupError("The first message of the stream should set 'reset'.")
                else:
                    rows = tensor_to_array(request.advance.rows, "rows")
                    step = episodes.step(rows, tensor_to_array(request.advance.actions, "actions"))
                yield pack(pb.PlayResponse, step=step, extras=episodes.extras())

    def Rollout(
        self, requests: Iterator[pb.RolloutRequest], _: grpc.ServicerContext
    ) -> Iterator[pb.RolloutResponse]:
        """Runs a rollout, and streams heartbeats, paused episodes' first states and the results."""
        job = unpack(Rollout, first_request(requests, "job").job)
        with closing(throttle_heartbeats(self._simulation.rollout(job), HEARTBEAT_SECONDS)) as task:
            stop = None
            while True:
                try:
                    prefixes = task.send(stop)
                except StopIteration as end:
                    results: Results = end.value
                    break
                if prefixes is None:
                    yield pack(pb.RolloutResponse, heartbeat={})
                    stop = None
                else:
                    stops = []
                    for part in prefixes.split(limits.CHUNK_BYTES):
                        yield pack(pb.RolloutResponse, prefixes=part)
                        answer = first_request(requests, "stop")
                        stops.append(tensor_to_array(answer.stop, "stop").ravel())
                    stop = np.concatenate(stops)
        _EPISODES.labels(job.env.name).inc(len(results))
        for results_part in results.split(limits.CHUNK_BYTES):
            yield pack(pb.RolloutResponse, results=results_part)

    def Film(self, request: pb.FilmRequest, _: grpc.ServicerContext) -> Iterator[pb.FilmResponse]:
        """Streams the frame rate of an episode's video, and then its pictures."""
        footage = self._simulation.film(
            unpack(EnvironmentSpec, request.env),
            unpack(Cases, request.cases),
            tensor_to_array(request.actions, "actions"),
            unpack(FrameSelection, request.shots),
        )
        with closing(footage.pictures):
            yield pb.FilmResponse(steps_per_second=footage.frames_per_second)
            yield from (pack(pb.FilmResponse, picture=picture) for picture in footage.pictures)


class _RemoteEpisodes(Episodes):
    """A batch of episodes that a remote simulation service steps, over one stream."""

    def __init__(self, stream: _PlayStream, env: EnvironmentSpec, cases: Cases) -> None:
        """Has the service reset the episodes, and keeps their first step."""
        self._stream = stream
        self._seconds = CALL_SECONDS + env.step_timeout
        self.first = self._exchange(pack(pb.PlayRequest, reset={"env": env, "cases": cases}))

    def step(self, rows: Array, actions: Array) -> Step:
        """Sends the actions of the episodes `rows`, and returns their new states."""
        return self._exchange(pack(pb.PlayRequest, advance={"rows": rows, "actions": actions}))

    def extras(self) -> Arrays:
        """Returns the extra columns that came with the latest step."""
        return self._extras

    def close(self) -> None:
        self._stream.close()

    def _exchange(self, request: pb.PlayRequest) -> Step:
        """Sends one request, keeps the extras of the response, and returns its step."""
        response = self._stream.exchange(request, self._seconds)
        self._extras = tensors_to_arrays(response.extras)
        return unpack(Step, response.step)
