"""The Protocol of each service, and the tasks in which they do long work.

The .proto file of the same name specifies each service. Each has two implementations that behave
alike and raise the same errors: the logic itself (`service.py`) and a gRPC client (`wire.py`).
Services may be shared by threads; sessions may not, unless they say so.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias, TypeVar, cast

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
from policyfuzz_services.domain.errors import SetupError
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
"""Long work as a generator, so that it crosses a pipe or a gRPC stream without extra threads.

A task yields None as a heartbeat, or `Prefixes`, to which the caller sends back a mask of the
episodes to stop. Closing the generator cancels the work.
"""


def ignore_progress(text: str) -> None:
    """The progress listener of a caller that shows none."""


def never_stop(prefixes: Prefixes) -> Array:
    """Returns a mask that stops none of the paused episodes."""
    return np.zeros(len(prefixes), dtype=bool)


def run_task(
    task: Task[T],
    judge: Callable[[Prefixes], Array] = never_stop,
    on_heartbeat: Callable[[], None] = lambda: None,
) -> T:
    """Runs a task to its end, and returns its result. An exception from a callback cancels it."""
    with closing(task):
        answer = None
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                return cast(T, end.value)
            if event is None:
                on_heartbeat()
            answer = None if event is None else judge(event)


def throttle_heartbeats(task: Task[T], seconds: float) -> Task[T]:
    """Returns the same task, passing on at most one heartbeat in `seconds`."""
    with closing(task):
        answer = None
        last = time.monotonic()
        while True:
            try:
                event = task.send(answer)
            except StopIteration as end:
                return cast(T, end.value)
            answer = None
            if event is not None or time.monotonic() - last >= seconds:
                answer = yield event
                last = time.monotonic()


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """A request to run one policy on a batch of cases."""

    __pydantic_config__ = Batch.__pydantic_config__

    env: EnvironmentSpec
    policy: PolicySpec
    cases: Cases
    needs: Needs = field(default_factory=Needs)
    rerun: int = 0
    action_noise: float = 0.0
    disabled: list[str] = field(default_factory=list)
    stop_on_error: bool = False

    def split_cases(self, size: int) -> list["Rollout"]:
        """Splits the rollout into consecutive rollouts of at most `size` cases."""
        starts = range(0, len(self.cases), size)
        return [replace(self, cases=self.cases[start : start + size]) for start in starts]


class Simulation(Protocol):
    """The service that runs episodes."""

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the environment's spaces, horizon and defaults."""

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        """Tests the environment's declarations, or with `afterwards` what episodes left behind."""

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        """Draws `count` random inputs of the environment."""

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        """Starts one episode for each case, for the caller to step."""

    def rollout(self, job: Rollout) -> Task[Results]:
        """Runs a policy on cases. A case on which something keeps breaking ends as `ERROR`."""

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        """Replays the actions on one case, and returns pictures of the selected steps.

        The call, or its pictures, raise a `PolicyfuzzError` if the environment cannot be drawn.
        """


@dataclass(frozen=True, kw_only=True)
class PolicyStart:
    """A request to open a policy for a batch of episodes, with one noise seed for each."""

    __pydantic_config__ = Batch.__pydantic_config__

    policy: PolicySpec
    spaces: Spaces
    seeds: Array
    worlds: Sequence[World] = ()


class PolicySession(Protocol):
    """A policy that serves one batch of episodes, and keeps their recurrent state."""

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Returns the actions for the observations of the running episodes `rows`."""

    def close(self) -> None:
        """Releases the session."""


class EnvironmentPolicy:
    """The session of a policy that is part of its environment, as a sim2sim script's networks are.

    Whoever runs the episodes takes the actions from `Episodes.own_actions`.
    """

    def open(self, start: PolicyStart) -> "EnvironmentPolicy":
        """Returns this object, which keeps no state."""
        return self

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Raises `SetupError`, since the policy cannot act apart from its episodes."""
        raise SetupError("The agent `script` acts only within the episodes of its script.")

    def close(self) -> None:
        """Does nothing."""


class Agent(Protocol):
    """The service that runs policies."""

    def open(self, start: PolicyStart) -> PolicySession:
        """Loads a policy, and returns its session for one batch of episodes."""


@dataclass(frozen=True, kw_only=True)
class CrashClaim:
    """The agent's crashes, with the validator that is to try the same cases."""

    __pydantic_config__ = Batch.__pydantic_config__

    env: EnvironmentSpec
    validator: PolicySpec
    cases: Cases
    extras: Arrays


class Validation(Protocol):
    """The service that checks whether crashes were avoidable."""

    def validate(self, claim: CrashClaim) -> Task[Verdicts]:
        """Runs the validator on the cases of the crashes, and returns a verdict for each."""


class FuzzerSetup(Model):
    """What a strategy needs to know of its campaign."""

    spec: ResolvedSpec
    environment: EnvironmentInfo


class StrategyPlan(Model):
    """A strategy's resolved settings, and what it needs from each rollout."""

    settings: dict[str, JsonValue]
    needs: Needs


@dataclass(frozen=True)
class Snapshot:
    """A strategy's saved state, with its remarks on the search so far."""

    data: bytes
    remarks: list[str]
    cautions: list[str] = field(default_factory=list)
    """The remarks that say that the strategy could not work as designed."""


class FuzzerSession(Protocol):
    """One campaign's strategy. Threads may share it."""

    restored: list[Proposals]
    """The batches that were in flight in the snapshot from which the session was opened."""

    def ask(self, count: int) -> Proposals:
        """Returns the next batch of at most `count` cases to test."""

    def judge(self, prefixes: Prefixes) -> Array:
        """Returns a mask of the paused episodes that are not worth finishing."""

    def tell(self, results: Results) -> None:
        """Gives the strategy the results of its oldest batch in flight."""

    def snapshot(self) -> Snapshot:
        """Returns the strategy's state, from which `Fuzzer.open` can resume."""

    def close(self) -> None:
        """Releases the session."""


class Fuzzer(Protocol):
    """The service that runs search strategies."""

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        """Checks a strategy's settings, and returns them resolved, with what it needs."""

    def open(self, setup: FuzzerSetup, snapshot: bytes = b"") -> FuzzerSession:
        """Starts a campaign's strategy, or resumes it from a snapshot."""


class PolicyStore(Protocol):
    """The store of policy bundles, by the hashes of their contents."""

    def put_policy(self, bundle: bytes) -> str:
        """Stores a bundle, and returns its hash."""

    def get_policy(self, policy: str) -> bytes:
        """Returns the bundle that has this hash."""


@dataclass(frozen=True, kw_only=True)
class FileChunk:
    """A piece of a file in a stream of files. A file's pieces follow each other."""

    path: str
    data: bytes


class Metrics(PolicyStore, Protocol):
    """The service that stores campaigns."""

    def create(self, manifest: Manifest, summary: Summary) -> None:
        """Creates a new campaign in the store, open for writing."""

    def reopen(self, campaign: str) -> tuple[Manifest, Checkpoint]:
        """Opens a stored campaign for writing, and returns its manifest and its last checkpoint."""

    def record(self, campaign: str, tests: Tests) -> None:
        """Appends tests to a campaign. They are durable after the next `commit`."""

    def commit(self, checkpoint: Checkpoint) -> None:
        """Makes the recorded tests and the checkpoint durable together."""

    def summarise(self, campaign: str) -> Summary:
        """Returns a campaign's last committed summary."""

    def summarise_all(self) -> list[Summary]:
        """Returns the summaries of all stored campaigns."""

    def read_files(self, campaign: str) -> Iterator[FileChunk]:
        """Yields the files of a campaign's directory, in chunks."""


class Campaigns(Protocol):
    """The service that runs campaigns."""

    def upload(self, bundle: bytes) -> str:
        """Stores a policy bundle, and returns its hash."""

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the environment's spaces, horizon and defaults."""

    def check(
        self, spec: CampaignSpec, progress: Callable[[str], None] = ignore_progress
    ) -> list[Finding]:
        """Runs the preflight on a spec, and returns its findings.

        `progress` is told the name of each check as it begins.
        """

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        """Starts a campaign, under the given name or a new one, and returns its first summary."""

    def resume(self, campaign: str, resources: Resources) -> Summary:
        """Continues an interrupted campaign from its last checkpoint."""

    def watch(self, campaign: str) -> Iterator[Summary]:
        """Yields a campaign's summaries until it has ended."""

    def cancel(self, campaign: str) -> Summary:
        """Interrupts a campaign, which can be resumed later, and returns its summary."""

    def summaries(self) -> list[Summary]:
        """Returns the summaries of all campaigns."""

    def download(self, campaign: str) -> Iterator[FileChunk]:
        """Yields the files of a campaign's directory, in chunks."""


class Queries(Protocol):
    """The service that answers questions about stored campaigns."""

    def listing(self) -> list[Listing]:
        """Returns an entry for each stored campaign."""

    def overview(self, campaign: str) -> Overview:
        """Returns a campaign's manifest, summary and trend."""

    def tests(self, query: Query) -> QueryPage:
        """Returns one page of the tests that match the query."""

    def outcomes(self, campaign: str, x: str | None = None, y: str | None = None) -> OutcomeMap:
        """Counts a campaign's tests and crashes in bins of the coordinates `x` and `y`."""

    def artifacts(self, campaign: str) -> list[Artifact]:
        """Lists the files that jobs have stored beside a campaign."""

    def artifact(self, campaign: str, path: str) -> Iterator[bytes]:
        """Yields the contents of one of a campaign's artifacts, in chunks."""

    def export(self, campaign: str, format_name: str, crashes: bool = False) -> Iterator[bytes]:
        """Yields a campaign's tests, or only its crashes, as a file of the named format."""
