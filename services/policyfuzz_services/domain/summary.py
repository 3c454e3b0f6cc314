"""What is said about a campaign. spec.proto specifies each field.

What a result was measured on. A stored result is reused only under the same identity.

Questions about stored campaigns, and their answers. queries.proto specifies each field.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_validator

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.gates import CrashGate, Gate, decide_gate
from policyfuzz_services.domain.model import Count, Model, Real, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.campaigns import ONE_ENV_SEED
from policyfuzz_services.domain.notices.notice import UNCLASSIFIED, Notice, WithNotices
from policyfuzz_services.domain.robot_requirements import with_stored_requirements
from policyfuzz_services.domain.spec import ResolvedSpec


class Identity(Model):
    spec: str
    """A hash of the environment, the agent's bundle and the rule for environment seeds."""
    versions: dict[str, str]
    code: dict[str, str] = omitted_unless_set({})
    """A hash for each module and live object of the user's."""

    @classmethod
    def of(cls, spec: ResolvedSpec, versions: dict[str, str], code: dict[str, str]) -> "Identity":
        subject = spec.model_dump_json(
            include={"env", "agent", "env_seed", "vary_env_seed"},
            exclude={"agent": {"source", "notices"}},
        )
        digest = hashlib.sha256(subject.encode()).hexdigest()[:16]
        return cls(spec=digest, versions=versions, code=code)

    def has_code_of(self, other: "Identity") -> bool:
        """Whether the code and the libraries that both have recorded are the same."""
        own, others = self.versions | self.code, other.versions | other.code
        return all(own[name] == others[name] for name in own.keys() & others.keys())


FORMAT = 1

# The findings that a campaign's own episodes can refute.
CRASH_RULE, INFO_KEY = "crash rule", "info key"

Status = Literal["queued", "running", "finished", "interrupted", "failed"]


class Summary(WithNotices):
    """A campaign's totals."""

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
        return self.status in ("queued", "running")

    def gate(self, fail_on: CrashGate = "any") -> Gate:
        """Returns the gate that fails on a crash, as `--fail-on-crash` does."""
        return decide_gate(self.evidence(fail_on), self.under_gate().notices)

    def under_gate(self) -> "Summary":
        """Returns the summary with the notices as a gate weighs them."""
        notices = [
            own.replace(severity=ONE_ENV_SEED.severity) if own.code == ONE_ENV_SEED.code else own
            for own in self.notices
        ]
        return self.replace(notices=notices)

    def evidence(self, fail_on: CrashGate) -> Gate:
        """Returns what the tests alone show. A campaign passes only once it has finished."""
        if self.crashes if fail_on == "any" else self.unique_crashes:
            return "fail"
        is_judged = self.tests > self.invalid + self.stopped and not self.errors
        return "pass" if self.status == "finished" and is_judged else "inconclusive"

    def killed(self) -> "Summary":
        """What an active summary means once nothing is running its campaign."""
        return self.replace(status="interrupted", reason="killed")


class Manifest(Model):
    format: int = FORMAT
    spec: ResolvedSpec
    environment: EnvironmentInfo
    versions: dict[str, str]
    code: dict[str, str] = omitted_unless_set({})
    created: str
    status: Status

    @model_validator(mode="before")
    @classmethod
    def _upgraded(cls, values: Any) -> Any:
        return with_stored_requirements(values)

    @property
    def identity(self) -> Identity:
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
        """What a result must say of this finding, if the work goes on."""
        if self.notice:
            return [self.notice]
        return [UNCLASSIFIED(text=self.detail)] if self.caution or not self.passed else []


@dataclass(frozen=True)
class Checkpoint:
    summary: Summary
    state: bytes = b""


class Listing(Model):
    id: str
    summary: Summary | None = None
    spec: ResolvedSpec | None = None
    created: str = ""
    error: str = ""


class Trend(Model):
    tests: list[int]
    seconds: list[float]
    distinct_crashes: list[int]
    least_margins: list[float]


class Overview(Model):
    manifest: Manifest
    summary: Summary
    trend: Trend
    met_crash_rule: int
    first_crash: int | None = None


class ColumnRange(Model):
    column: str
    low: Real | None = None
    high: Real | None = None


class Query(Model):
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
    tests: list[dict[str, Any]]
    total: int
    skipped: int
    next_after: int | None = None


class MapAxis(Model):
    coordinate: str
    edges: list[float]


class OutcomeMap(Model):
    x: MapAxis
    y: MapAxis | None = None
    tests: list[int]
    crashes: list[int]


class Artifact(Model):
    path: str
    size: int
    version: str
