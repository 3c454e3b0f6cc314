"""What a sign-off is asked, and what it finds. See docs/signoff.md."""

from pathlib import Path

from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.measurement import FORMAT, MeasurementSpec
from policyfuzz_services.domain.jobs.report import Report
from policyfuzz_services.domain.jobs.triage import Triage
from policyfuzz_services.domain.model import Count, Model, Rate, Seconds, omitted_unless_set
from policyfuzz_services.domain.notices.catalogue import Codes
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.domain.summary import Summary


class SignoffOptions(Model):
    at_most: Rate | None = None
    tolerate: Rate | None = None
    tests: Count | None = None
    time: Seconds | None = None
    """With `tests`, the budget of all the stages, in place of the spec's."""
    accept: Codes = omitted_unless_set([])
    """The codes of the notices to waive, besides those that the spec names."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.tests and self.time:
            raise ValueError("give the budget in tests or in time, not both")
        return self


class SignoffSpec(MeasurementSpec):
    outputs, resumes = ("out", "junit"), True

    junit: str | None = None
    options: SignoffOptions = SignoffOptions()

    def protected_files(self, out: Path) -> list[Path]:
        return [out / "manifest.json"]


class Spent(Model):
    episodes: int
    seconds: float


class SignoffPlan(Model):
    """What a sign-off has settled and done, so that it can go on."""

    format: int = FORMAT
    spec: CampaignSpec | None
    """As it was asked for; None if the campaign had run before."""
    options: SignoffOptions = SignoffOptions()
    fix_env_seed: bool = False
    episodes: dict[str, int] = {}  # noqa: RUF012 (pydantic copies it)
    """The budget of each stage that has begun."""
    spent: dict[str, Spent] = {}  # noqa: RUF012
    """By each stage that has ended."""

    @property
    def total(self) -> Spent:
        each = self.spent.values()
        return Spent(episodes=sum(s.episodes for s in each), seconds=sum(s.seconds for s in each))


class Signoff(Model):
    directory: str
    campaign: Summary
    triage: Triage
    envelope: Envelope | None
    """None if nothing has a range to sweep."""
    estimate: Estimate
    report: Report
    passed: bool | None
    """The estimate's, if there is a rate to stay below."""
    spent: dict[str, Spent]
    cautions: list[str]
