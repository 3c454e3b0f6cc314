"""The Protocol of each service. The .proto file of the same name is its specification.

Each has two implementations that behave alike and raise the same errors: the logic itself
(`service.py`) and a gRPC client (`wire.py`). Services may be shared by threads; sessions may not,
unless they say so.

Long work as a generator, so that it crosses a pipe or a gRPC stream without extra threads.

A task yields None as a sign of life, or `Prefixes`, to which the caller sends back a mask of the
episodes to stop. Closing the generator cancels the work.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from pydantic import JsonValue

from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.environment import (
    EnvironmentInfo,
    Episodes,
    Footage,
    FrameSelection,
    World,
)
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import (
    Cases,
    Needs,
    Prefixes,
    Proposals,
    Results,
    Tests,
    Verdicts,
)
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.domain.spec import (
    CampaignSpec,
    EnvironmentSpec,
    PolicySpec,
    ResolvedSpec,
    Resources,
)
from policyfuzz_services.domain.summary import (
    Artifact,
    Checkpoint,
    Finding,
    Listing,
    Manifest,
    OutcomeMap,
    Overview,
    Query,
    QueryPage,
    Summary,
)

T = TypeVar("T")
Task: TypeAlias = Generator[Prefixes | None, Array | None, T]


def never_stop(prefixes: Prefixes) -> Array:
    return np.zeros(len(prefixes), dtype=bool)


def run_task(
    task: Task[T],
    judge: Callable[[Prefixes], Array] = never_stop,
    on_heartbeat: Callable[[], None] = lambda: None,
) -> T:
    """Runs a task to its end. An exception from either callback cancels it."""
    with closing(task):
        answer = None
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            if event is None:
                answer = None
                on_heartbeat()
            else:
                answer = judge(event)


def throttle_heartbeats(task: Task[T], seconds: float) -> Task[T]:
    """Passes on at most one heartbeat in `seconds`."""
    with closing(task):
        answer = None
        last = time.monotonic()
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                result: T = end.value
                return result
            answer = None
            if event is not None or time.monotonic() - last >= seconds:
                answer = yield event
                last = time.monotonic()


@dataclass(frozen=True, kw_only=True)
class Rollout:
    __pydantic_config__ = Batch.__pydantic_config__

    env: EnvironmentSpec
    policy: PolicySpec
    cases: Cases
    needs: Needs = field(default_factory=Needs)
    rerun: int = 0
    action_noise: float = 0.0
    disabled: list[str] = field(default_factory=list)
    stop_on_error: bool = False

    def in_parts(self, size: int) -> list["Rollout"]:
        starts = range(0, len(self.cases), size)
        return [replace(self, cases=self.cases[start : start + size]) for start in starts]


class Simulation(Protocol):
    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo: ...

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]: ...

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array: ...

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes: ...

    def rollout(self, job: Rollout) -> Task[Results]:
        """A case on which the environment or the policy keeps breaking ends as `ERROR`."""

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """It, or its pictures, raise a `PolicyfuzzError` if the environment cannot be drawn."""


@dataclass(frozen=True, kw_only=True)
class PolicyStart:
    __pydantic_config__ = Batch.__pydantic_config__

    policy: PolicySpec
    spaces: Spaces
    seeds: Array
    worlds: Sequence[World] = ()


class PolicySession(Protocol):
    def act(self, rows: Array, observations: Arrays) -> Array: ...

    def close(self) -> None: ...


class Agent(Protocol):
    def open(self, start: PolicyStart) -> PolicySession: ...


@dataclass(frozen=True, kw_only=True)
class CrashClaim:
    __pydantic_config__ = Batch.__pydantic_config__

    env: EnvironmentSpec
    validator: PolicySpec
    cases: Cases
    extras: Arrays


class Validation(Protocol):
    def validate(self, claim: CrashClaim) -> Task[Verdicts]: ...


class FuzzerSetup(Model):
    spec: ResolvedSpec
    environment: EnvironmentInfo


class StrategyPlan(Model):
    settings: dict[str, JsonValue]
    needs: Needs


@dataclass(frozen=True)
class Snapshot:
    data: bytes
    remarks: list[str]
    cautions: list[str] = field(default_factory=list)
    """Those of the remarks that are no mere information."""


class FuzzerSession(Protocol):
    """One campaign's strategy. Threads may share it."""

    restored: list[Proposals]
    """The batches that were in flight in the snapshot that it was opened with."""

    def ask(self, count: int) -> Proposals: ...

    def judge(self, prefixes: Prefixes) -> Array: ...

    def tell(self, results: Results) -> None: ...

    def snapshot(self) -> Snapshot: ...

    def close(self) -> None: ...


class Fuzzer(Protocol):
    def plan(self, setup: FuzzerSetup) -> StrategyPlan: ...

    def open(self, setup: FuzzerSetup, snapshot: bytes = b"") -> FuzzerSession: ...


class PolicyStore(Protocol):
    def put_policy(self, bundle: bytes) -> str: ...

    def get_policy(self, policy: str) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class FileChunk:
    path: str
    data: bytes


class Metrics(PolicyStore, Protocol):
    def create(self, manifest: Manifest, summary: Summary) -> None: ...

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]: ...

    def record(self, campaign: str, tests: Tests) -> None: ...

    def commit(self, checkpoint: Checkpoint) -> None: ...

    def summarise(self, campaign: str) -> Summary: ...

    def summarise_all(self) -> list[Summary]: ...

    def read_files(self, campaign: str) -> Iterator[FileChunk]: ...


class Campaigns(Protocol):
    def upload(self, bundle: bytes) -> str: ...

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo: ...

    def check(self, spec: CampaignSpec) -> list[Finding]: ...

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary: ...

    def resume(self, campaign: str, resources: Resources) -> Summary: ...

    def watch(self, campaign: str) -> Iterator[Summary]: ...

    def cancel(self, campaign: str) -> Summary: ...

    def summaries(self) -> list[Summary]: ...

    def download(self, campaign: str) -> Iterator[FileChunk]: ...


class Queries(Protocol):
    def listing(self) -> list[Listing]: ...

    def overview(self, campaign: str) -> Overview: ...

    def tests(self, query: Query) -> QueryPage: ...

    def outcomes(self, campaign: str, x: str | None = None, y: str | None = None) -> OutcomeMap: ...

    def artifacts(self, campaign: str) -> list[Artifact]: ...

    def artifact(self, campaign: str, path: str) -> Iterator[bytes]: ...

    def export(self, campaign: str, format_name: str, crashes: bool = False) -> Iterator[bytes]: ...
