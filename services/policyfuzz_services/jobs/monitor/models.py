"""What the training and the evaluation of a monitor are asked, and what they find."""

from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, Positive, Whole
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.metrics.store.job_results import MONITORS
from policyfuzz_services.runtime.files import (
    PARTIAL,
    read_document,
    write_atomically,
)

MonitorKind: TypeAlias = Literal["early", "todynet"]

_DEFAULTS = {
    "early": {"epochs": 20, "false_alarms": 0.02, "seed": 0},
    "todynet": {"epochs": 100, "batch_size": 512, "learning_rate": 1e-4, "seed": 42},
}


class EvaluationOptions(Model):
    episodes: Whole | None = None
    """How many held-out crashes, and as many passes, are followed from start to end."""

    def episodes_for(self, model: MonitorKind) -> int:
        # TodyNet takes seconds for one episode.
        default = 2_000 if model == "early" else 0
        if self.episodes == 0 and default:
            raise SetupError("An early monitor is scored on episodes alone; raise --episodes.")
        return default if self.episodes is None else self.episodes


class TrainingOptions(EvaluationOptions):
    model: MonitorKind = "early"
    strategy: str | None = None
    matrix: bool = False
    lead: Annotated[Count, Field(le=1_000_000)] = 20
    false_alarms: Annotated[Positive, Field(lt=1)] | None = None
    epochs: Count | None = None
    batch_size: Annotated[Count, Field(le=1_024)] | None = None
    learning_rate: Annotated[Positive, Field(le=1)] | None = None
    seed: Whole | None = None

    def settled(self) -> "TrainingOptions":
        """With the model's defaults."""
        if self.matrix and self.strategy:
            raise SetupError("--matrix trains on each strategy in turn; leave out --strategy.")
        self.episodes_for(self.model)
        stated, defaults = self.model_dump(exclude_none=True), _DEFAULTS[self.model]
        for other, own in _DEFAULTS.items():
            for name in sorted(stated.keys() & own.keys() - defaults.keys()):
                raise SetupError(f"--{name.replace('_', '-')} goes only with --model {other}.")
        return self.replace(**defaults | stated)


class MonitorTrainingSpec(JobParameters):
    outputs, replaces_files = ("out",), False

    campaign: str
    out: str | None = None
    options: TrainingOptions = TrainingOptions()


class MonitorEvaluationSpec(JobParameters):
    inputs = ("campaign", "monitors")

    campaign: str
    monitors: list[str] = Field(default_factory=list)
    options: EvaluationOptions = EvaluationOptions()


class EpisodeScores(Model):
    """On whole episodes. A share is None where there was nothing to count."""

    crashes: int
    passes: int
    recall: float | None
    """The share of crashes whose first alarm came at least the lead before their end."""
    false_alarms: float | None
    """The share of passing episodes with an alarm."""
    median_warning: float | None
    """In steps, among the crashes that had an alarm at all."""


class Warnings(Model):
    overall: EpisodeScores
    by_verdict: dict[str, EpisodeScores]
    """Empty unless some crashes are unconfirmed."""
    by_strategy: dict[str, EpisodeScores]
    recall_by_lead: dict[int, float]


class WindowScores(Model):
    """The study's scores, on one window of each episode."""

    crashes: int
    passes: int
    accuracy: float | None
    false_positive_rate: float | None


class Windows(Model):
    overall: WindowScores
    by_strategy: dict[str, WindowScores]


class Baseline(Model):
    rule: str
    episodes: Warnings


class Evaluation(WithNotices):
    format: int = FORMAT
    name: str
    file: str
    model: str
    trained_on: str | None
    """The one strategy whose episodes it learned from, if it was only one."""
    training: dict[str, int | float]
    threshold: float
    lead: int
    false_alarms_allowed: float | None
    tested_on: Literal["test part", "all"]
    """The test part, or all of a folder that shares no root with what the monitor saw."""
    episodes: Warnings | None
    baseline: Baseline | None
    windows: Windows | None


class Evaluations(Model):
    evaluations: list[Evaluation]


def write_evaluation(folder: Path, evaluation: Evaluation) -> None:
    file = folder / MONITORS / f"{evaluation.name}.json"
    write_atomically(file, evaluation.model_dump_json(indent=2).encode())


def monitor_files(folder: Path, suffix: str) -> list[Path]:
    """The monitors or the evaluations of a campaign or a study."""
    files = sorted((folder / MONITORS).glob(f"*{suffix}"))
    return [file for file in files if not file.name.startswith(PARTIAL)]


def read_evaluation(file: Path) -> Evaluation:
    return read_document(file, Evaluation, "policyfuzz monitor evaluate writes it anew")
