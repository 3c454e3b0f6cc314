"""What is said about a campaign. spec.proto specifies each field."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import model_validator

from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.gates import CrashGate, Gate, decide
from policyfuzz_services.domain.identity import Identity
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.notices.notice import UNCLASSIFIED, Notice, Noticed
from policyfuzz_services.domain.notices.sampling import ONE_ENV_SEED
from policyfuzz_services.domain.robot_requirements import with_stored_requirements
from policyfuzz_services.domain.spec import ResolvedSpec

FORMAT = 1

# The findings that a campaign's own episodes can refute.
CRASH_RULE, INFO_KEY = "crash rule", "info key"

Status = Literal["queued", "running", "finished", "interrupted", "failed"]


class Summary(Noticed):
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
        return decide(self.evidence(fail_on), self.under_gate().notices)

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
