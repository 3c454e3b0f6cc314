"""What is stored and reported about a campaign, and the queries that ask for it.

spec.proto and queries.proto specify each field.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.gates import CrashGate, Gate, decide_gate
from policyfuzz_services.domain.model import Count, Model, Real, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.campaigns import ONE_ENV_SEED
from policyfuzz_services.domain.notices.notice import UNCLASSIFIED, Notice, WithNotices
from policyfuzz_services.domain.spec import ResolvedSpec

FORMAT = 2
"""The format of stored campaigns, studies, jobs and results. docs/format.md describes it."""

# The findings that a campaign's own episodes can refute.
CRASH_RULE, INFO_KEY = "crash rule", "info key"

Status = Literal["queued", "running", "finished", "interrupted", "failed"]


class Identity(Model):
    """What a result was measured on. A stored result is reused only under the same identity."""

    spec: str
    """A hash of the environment, the agent's bundle and the rule for environment seeds."""
    versions: dict[str, str]
    code: dict[str, str] = omitted_unless_set({})
    """A hash for each module and live object of the user's."""

    @classmethod
    def of(cls, spec: ResolvedSpec, versions: dict[str, str], code: dict[str, str]) -> "Identity":
        """Returns the identity of a spec that runs with these library versions and code hashes."""
        subject = spec.model_dump_json(
            include={"env", "agent", "env_seed", "vary_env_seed"},
            exclude={"agent": {"source", "notices"}},
        )
        digest = hashlib.sha256(subject.encode()).hexdigest()[:16]
        return cls(spec=digest, versions=versions, code=code)

    def has_same_code_as(self, other: "Identity") -> bool:
        """Returns whether the code and the libraries that both identities record are the same."""
        mine, theirs = self.versions | self.code, other.versions | other.code
        return all(mine[name] == theirs[name] for name in mine.keys() & theirs.keys())


class Summary(WithNotices):
    """A campaign's status and totals."""

    id: str
    status: Status
    reason: str = ""
    env: str
    strategy: str
    tests: int = 0
    crashes: int = 0
    valid: int = 0
    unconfirmed: int = 0
    unique_crashes: int = 0
    distinct_crashes: int = 0
    stopped: int = 0
    invalid: int = 0
    errors: int = 0
    seconds: float = 0.0
    progress: float = 0.0
    digest: str = ""
    broken: dict[str, int] = omitted_unless_set({})
    least_margins: dict[str, float] = omitted_unless_set({})
    tests_since_new_kind: int | None = omitted_unless_set(None)

    @property
    def active(self) -> bool:
        """Whether the campaign is queued or running."""
        return self.status in ("queued", "running")

    def gate(self, fail_on: CrashGate = "any") -> Gate:
        """Returns the gate that fails on a crash, as `--fail-on-crash` does."""
        return decide_gate(self.evidence(fail_on), self.with_gate_severities().notices)

    def with_gate_severities(self) -> "Summary":
        """Returns the summary as a gate weighs it: a single environment seed then blocks a pass."""
        code, severity = ONE_ENV_SEED.code, ONE_ENV_SEED.severity
        notices = [n.replace(severity=severity) if n.code == code else n for n in self.notices]
        return self.replace(notices=notices)

    def evidence(self, fail_on: CrashGate) -> Gate:
        """Returns the gate by the tests alone, without notices. Only a finished campaign passes."""
        counted_crashes = self.crashes if fail_on == "any" else self.unique_crashes
        if counted_crashes:
            return "fail"
        is_judged = self.tests > self.invalid + self.stopped and not self.errors
        return "pass" if self.status == "finished" and is_judged else "inconclusive"

    def killed(self) -> "Summary":
        """Returns the summary of an active campaign whose process has gone: it is interrupted."""
        return self.replace(status="interrupted", reason="killed")


class Manifest(Model):
    """The record of how a campaign was set up: its spec, environment, libraries and code."""

    format: int = FORMAT
    spec: ResolvedSpec
    environment: EnvironmentInfo
    versions: dict[str, str]
    code: dict[str, str] = Field(default_factory=dict)
    created: str
    status: Status

    def with_spec(self, **changes: object) -> Self:
        """Returns the manifest with these fields of its spec replaced."""
        return self.replace(spec=self.spec.replace(**changes))

    @property
    def identity(self) -> Identity:
        """The hashes and library versions that identify what the campaign measures."""
        return Identity.of(self.spec, self.versions, self.code)


class Finding(Model):
    """One thing that the preflight examined."""

    name: str
    passed: bool
    detail: str
    infrastructure: bool = False
    caution: bool = False
    notice: Notice | None = omitted_unless_set(None)

    @classmethod
    def of(cls, name: str, notice: Notice) -> "Finding":
        """Returns a finding that lets the work go on, and adds the notice to its result."""
        return cls(
            name=name, passed=True, caution=notice.is_caution, detail=notice.text, notice=notice
        )

    @property
    def notices(self) -> list[Notice]:
        """The notices that a result must carry for this finding, if the work goes on."""
        if self.notice:
            return [self.notice]
        return [UNCLASSIFIED(text=self.detail)] if self.caution or not self.passed else []


@dataclass(frozen=True)
class Checkpoint:
    """A campaign's summary, with the saved state from which it can resume."""

    summary: Summary
    state: bytes = b""


class Listing(Model):
    """One campaign in a list of campaigns, or the error that keeps it from being read."""

    id: str
    summary: Summary | None = None
    spec: ResolvedSpec | None = None
    created: str = ""
    error: str = ""


class Trend(Model):
    """A campaign's progress, sampled along its tests."""

    tests: list[int]
    seconds: list[float]
    distinct_crashes: list[int]
    least_margins: list[float]


class Overview(Model):
    """What the first page about a campaign shows."""

    manifest: Manifest
    summary: Summary
    trend: Trend
    met_crash_rule: int
    first_crash: int | None = None


class ColumnRange(Model):
    """A filter that keeps the tests whose value in a column lies within bounds."""

    column: str
    low: Real | None = None
    high: Real | None = None


class Query(Model):
    """A request for one page of a campaign's tests, filtered and sorted."""

    campaign: str
    outcome: Literal["pass", "crash", "stopped", "invalid", "error"] | None = None
    verdict: Literal["valid", "unconfirmed", "unchecked"] | None = None
    broken: str | None = None
    ranges: list[ColumnRange] = Field(default_factory=list, max_length=limits.COORDINATES)
    sort: str = "id"
    descending: bool = False
    after: Whole | None = None
    limit: Count = Field(default=50, le=limits.PAGE_TESTS)


class QueryPage(Model):
    """One page of the tests that match a query."""

    tests: list[dict[str, Any]]
    total: int
    skipped: int
    next_after: int | None = None


class MapAxis(Model):
    """One axis of an outcome map: a coordinate, and the edges of its bins."""

    coordinate: str
    edges: list[float]


class OutcomeMap(Model):
    """The numbers of tests and of crashes in each bin of one or two coordinates."""

    x: MapAxis
    y: MapAxis | None = None
    tests: list[int]
    crashes: list[int]


class Artifact(Model):
    """A file that a job has stored beside a campaign."""

    path: str
    size: int
    version: str
