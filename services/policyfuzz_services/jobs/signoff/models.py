"""The options, the spec, the stored plan and the result of a sign-off."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, computed_field, model_validator
from typing_extensions import Self

from policyfuzz_services.domain.gates import CrashGate, Gate, decide_gate, worst_gate
from policyfuzz_services.domain.model import Count, Model, Rate, Seconds, omitted_unless_set
from policyfuzz_services.domain.notices.notice import Codes, WithNotices
from policyfuzz_services.domain.spec import CampaignSpec
from policyfuzz_services.domain.summary import FORMAT, Identity, Summary
from policyfuzz_services.jobs.declaration import OUTPUT, FileReference, refuse_existing_file
from policyfuzz_services.jobs.envelope.models import Envelope, Tolerate
from policyfuzz_services.jobs.estimate.models import Estimate
from policyfuzz_services.jobs.joints.models import Joints
from policyfuzz_services.jobs.measurement import MeasurementSpec
from policyfuzz_services.jobs.options import Option, Options
from policyfuzz_services.jobs.report.models import Report
from policyfuzz_services.jobs.triage.models import Triage
from policyfuzz_services.metrics.store import job_results
from policyfuzz_services.metrics.store.job_results import Records, ResultSeries

MAX_DEFAULT_SECONDS = 480


class SignoffOptions(Options):
    """The options of a sign-off."""

    tests: Annotated[Count | None, Option("N")] = None
    """The budget of all the stages, in tests."""
    time: Annotated[
        Seconds | None, Option("8m", default=f"the file's, or up to {MAX_DEFAULT_SECONDS // 60}m")
    ] = None
    """The budget of all the stages, in time."""
    tolerate: Tolerate = None
    """The failure rate for which limits hold."""
    at_most: Annotated[Rate | None, Option("RATE")] = None
    """The gate passes only if the failure rate is shown to be below this."""
    fail_on: Annotated[CrashGate | None, Option(command=None)] = omitted_unless_set(None)
    """The kind of failure that fails the gate, in whichever stage it occurs."""
    accept: Annotated[Codes, Option(command=None)] = omitted_unless_set([])
    """The codes of the notices to waive, besides those that the campaign file names."""

    @model_validator(mode="after")
    def _require_one_budget(self) -> Self:
        if self.tests and self.time:
            raise ValueError("give the budget in tests or in time, not both")
        return self


class SignoffSpec(MeasurementSpec):
    """What a sign-off is asked to do."""

    outputs, resumes = ("out", "junit"), True

    out: Annotated[str | None, Option("DIR", default="in campaigns/")] = omitted_unless_set(None)
    """The folder for the results."""
    junit: Annotated[str | None, Option("FILE.xml")] = None
    """Write the gate as JUnit XML."""
    options: SignoffOptions = SignoffOptions()

    @property
    def created_folder(self) -> str | None:
        """The folder `out`, in which the sign-off creates its campaign."""
        return self.out

    def with_default_output(self) -> Self:
        """Returns the spec with a server's folder as `out`, if it has no folder or campaign."""
        return self if self.out or self.campaign else self.replace(out=f"{OUTPUT}/signoff")

    def refuse_existing_output(self, out: Path) -> None:
        """Raises `ConflictError` if the folder `out` holds a manifest already."""
        refuse_existing_file(out / job_results.MANIFEST_FILE)


class Spent(Model):
    """The episodes and the seconds that a stage has taken."""

    episodes: int
    seconds: float


class SignoffPlan(Model):
    """A sign-off's options, budgets and finished stages, which are stored so that it can resume."""

    format: int = FORMAT
    spec: CampaignSpec | None
    """The campaign's spec as it was asked for; None if the campaign had run before."""
    options: SignoffOptions = SignoffOptions()
    fix_env_seed: bool = False
    episodes: dict[str, int] = Field(default_factory=dict)
    """The budget of each stage that has begun."""
    spent: dict[str, Spent] = Field(default_factory=dict)
    """The cost of each stage that has ended."""
    results: dict[str, str] = omitted_unless_set({})
    """The digest of the result of each stage that has ended."""
    identity: Identity | None = omitted_unless_set(None)
    """What the stages' results were measured on."""

    def reset_later_stages(self) -> Self:
        """Returns the plan with every stage after the campaign still to do."""
        spent = {stage: cost for stage, cost in self.spent.items() if stage == "campaign"}
        return self.replace(episodes={}, spent=spent, results={})

    @property
    def total(self) -> Spent:
        """The cost of all the stages that have ended."""
        stages = self.spent.values()
        return Spent(
            episodes=sum(s.episodes for s in stages), seconds=sum(s.seconds for s in stages)
        )


class Decision(WithNotices):
    """The gate of a sign-off. Its fields are None if no gate was asked for."""

    fail_on: CrashGate | None = None
    crash_evidence: Gate | None = None
    """What the stages show about `fail_on`."""
    evidence: Gate | None = None
    """What the stages show about `fail_on` and the rate together, whatever the notices say."""
    gate: Gate | None = None

    def with_gate(
        self,
        fail_on: CrashGate | None,
        campaign: Summary,
        envelope: Envelope | None,
        estimate: Estimate,
    ) -> Self:
        """Returns the decision with the gate that these results and its notices give."""
        crash_evidence = campaign.evidence(fail_on) if fail_on else None
        # No validator has judged the failures of these stages, so they count for either gate.
        if fail_on and (estimate.likeliest or (envelope and any(envelope.broken.values()))):
            crash_evidence = "fail"
        evidence = worst_gate([estimate.evidence, crash_evidence])
        return self.replace(
            fail_on=fail_on,
            crash_evidence=crash_evidence,
            evidence=evidence,
            gate=decide_gate(evidence, self.notices) if evidence else None,
        )


class Verdict(Decision):
    """A finished sign-off as it is stored: its decision, and the digests of its evidence."""

    format: int = FORMAT
    identity: Identity | None = None
    estimate: str
    envelope: str | None = None
    triage: str | None = None


class Signoff(Decision):
    """The result of a sign-off: its decision, each stage's result, and its report."""

    directory: FileReference
    campaign: Summary
    triage: Triage
    envelope: Envelope | None
    """The envelope; None if nothing has a range to sweep."""
    estimate: Estimate
    joints: Joints | None = omitted_unless_set(None)
    """The joint of a robot that runs hottest, and the one that shakes first."""
    report: Report
    spent: dict[str, Spent]

    @model_validator(mode="before")
    @classmethod
    def _drop_passed(cls, values: Any) -> Any:
        """Removes `passed` on reading, since it is derived from the gate."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key != "passed"}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool | None:
        """Whether the gate is `pass`; None if there is no gate."""
        return self.gate == "pass" if self.gate else None


VERDICTS = ResultSeries(job_results.SIGNOFF, "verdict", Verdict, "signoff")
PLANS = Records(job_results.SIGNOFF, SignoffPlan, VERDICTS.remedy)
PLAN = "plan"
"""The name of a folder's one record among `PLANS`."""
