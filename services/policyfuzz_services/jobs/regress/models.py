"""What a regression gate is asked, and what it finds."""

from typing import Any, Literal

from pydantic import Field, TypeAdapter, field_validator

from policyfuzz_services.domain.gates import Gate
from policyfuzz_services.domain.model import (
    Count,
    Model,
    Rate,
    Real,
    Whole,
    omitted_unless_set,
)
from policyfuzz_services.domain.notices.notice import Codes, WithNotices
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.domain.statistics import Difference, PairedOutcomes
from policyfuzz_services.jobs.declaration import JobParameters

DEFAULT_MARGIN = 0.05
"""The rise of a failure rate that a pass rules out, unless the user states a margin."""
ANY_FAILURE = "any failure"
"""The check on failures as a whole. No requirement can have this name."""


class RegressOptions(Model):
    seed: Whole = 0
    cases: Count | None = None
    crashes: Whole | None = None
    passes: Whole | None = None
    alpha: Real = Field(default=0.05, gt=0, lt=1)
    strict: bool = False
    env_seed: str | None = None
    """A whole number, or "vary"."""
    margin: Rate | None = omitted_unless_set(None)
    accept: Codes = omitted_unless_set([])
    """The codes of the notices to waive, besides those that the spec names."""

    @field_validator("env_seed", mode="before")
    @classmethod
    def _seed_or_vary(cls, value: Any) -> Any:
        if value is None or str(value).strip().lower() == "vary":
            return value and "vary"
        try:
            return str(TypeAdapter(Whole).validate_python(value))
        except ValueError:
            raise ValueError(f"should be a whole number or vary, not {value!r:.60}") from None


class RegressSpec(JobParameters):
    outputs = ("junit",)

    campaign: str
    agent: PolicySpec
    stated: list[Literal["wrappers", "stochastic", "frame_stack", "statistics"]] = Field(
        default_factory=list
    )
    options: RegressOptions = RegressOptions()
    junit: str | None = None


class ModeChange(Model):
    mode: int
    rule: str | None
    fixed: int
    still_failing: int


class RateChange(Model):
    paired: PairedOutcomes
    difference: Difference


class ReturnChange(Model):
    before: float
    after: float
    difference: Difference


class Regression(WithNotices):
    gate: Gate
    evidence: Gate
    """What the episodes show, before the notices have their say."""
    passed: bool
    """Whether the gate is "pass"."""
    worse: bool
    """Whether the paired tests on fresh cases found the new agent worse on any check."""
    paired: PairedOutcomes
    """The failures of any kind on the fresh cases."""
    checks: dict[str, Gate] = omitted_unless_set({})
    """The evidence on "any failure", and on each of `requirements`."""
    distinct_episodes: int | None = omitted_unless_set(None)
    """The fresh cases, with those counted once on which both agents repeat an episode."""
    alpha: float
    strict: bool
    fixed: int
    still_failing: int
    newly_failing: int
    still_passing: int
    unreproduced: int
    """Stored cases on which the campaign's own agent no longer does what it did."""
    errors: int
    failing_tests: dict[str, list[int]]
    """The ids behind `still_failing` and `newly_failing`."""
    modes: list[ModeChange]
    difference: Difference | None = None
    """The new agent's failure rate minus the old one's, with an interval of 95% or more."""
    smallest_visible_loss: float | None = None
    """The rise of the rate that the test finds four times in five; None if there is none."""
    returns: ReturnChange | None = None
    requirements: dict[str, RateChange] = Field(default_factory=dict)
    """For "crash rule" too, if there are any."""
    margin: float | None = None

    def checks_with(self, evidence: Gate) -> list[str]:
        return [name for name, found in self.checks.items() if found == evidence]
