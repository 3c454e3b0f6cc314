"""The kinds of job, and what is said about one while it runs."""

from typing import Any, NamedTuple

from pydantic import Field, model_validator
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.jobs.compare.models import CompareSpec, Ranking
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.jobs.envelope.models import Envelope, EnvelopeSpec
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateSpec
from policyfuzz_services.jobs.monitor.models import (
    Evaluations,
    MonitorEvaluationSpec,
    MonitorTrainingSpec,
)
from policyfuzz_services.jobs.regress.models import Regression, RegressSpec
from policyfuzz_services.jobs.repair.models import Repair, RepairSpec
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec
from policyfuzz_services.jobs.report.models import Report, ReportSpec
from policyfuzz_services.jobs.signoff.models import Signoff, SignoffSpec
from policyfuzz_services.jobs.study.models import Study, StudySpec
from policyfuzz_services.jobs.triage.models import ExampleReplay, ExampleSpec, Triage, TriageSpec

OUTPUT = "{output}"
"""In what a server says of a job, this folder holds its outputs, and {input-N} its Nth input."""
ANY_FOLDER = r"\{(?:output|input-\d+)\}"


def input_folder(number: int) -> str:
    return f"{{input-{number}}}"


class Kind(NamedTuple):
    result: type[Model]
    function: str
    """Within the package `jobs`; it takes the spec and a `JobContext`."""


KINDS = {
    "estimate": Kind(Estimate, "estimate.job:estimate"),
    "envelope": Kind(Envelope, "envelope.job:envelope"),
    "compare": Kind(Ranking, "compare.job:compare"),
    "signoff": Kind(Signoff, "signoff.job:signoff"),
    "replay": Kind(Replay, "replay:replay"),
    "triage": Kind(Triage, "triage.job:triage"),
    "replay_mode": Kind(ExampleReplay, "triage.job:replay_mode"),
    "regress": Kind(Regression, "regress.job:regress"),
    "study": Kind(Study, "study:study"),
    "report": Kind(Report, "report:report"),
    "repair": Kind(Repair, "repair.job:repair"),
    "train_monitor": Kind(Evaluations, "monitor.job:train_monitor"),
    "evaluate_monitor": Kind(Evaluations, "monitor.job:evaluate_monitor"),
}


class JobSpec(Model):
    estimate: EstimateSpec | None = None
    envelope: EnvelopeSpec | None = None
    compare: CompareSpec | None = None
    signoff: SignoffSpec | None = None
    replay: ReplaySpec | None = None
    triage: TriageSpec | None = None
    replay_mode: ExampleSpec | None = None
    regress: RegressSpec | None = None
    study: StudySpec | None = None
    report: ReportSpec | None = None
    repair: RepairSpec | None = None
    train_monitor: MonitorTrainingSpec | None = None
    evaluate_monitor: MonitorEvaluationSpec | None = None
    workers: Count | None = Field(default=None, le=limits.WORKERS)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"should set exactly one of {', '.join(KINDS)}")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @property
    def work(self) -> JobParameters:
        work: JobParameters = getattr(self, self.kind)
        return work

    def with_work(self, work: JobParameters) -> Self:
        changes: dict[str, Any] = {self.kind: work}
        return self.replace(**changes)
