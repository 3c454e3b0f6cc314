"""What the training and the evaluation of a monitor are asked, and what they find."""

from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count, Model, Positive, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import FileReference, JobParameters
from policyfuzz_services.jobs.options import Option, Options, StoredFolder
from policyfuzz_services.metrics.store.job_results import MONITORS, Attachments, Records

MonitorKind: TypeAlias = Literal["early", "todynet"]

_DEFAULTS = {
    "early": {"epochs": 20, "false_alarms": 0.02, "seed": 0},
    "todynet": {"epochs": 100, "batch_size": 512, "learning_rate": 1e-4, "seed": 42},
}
_DEFAULT_EARLY_EPISODES = 2_000


def _default_text(option: str) -> str:
    """Returns an option's default for the help: that of its first model, then any other's."""
    (_, first), *others = (
        (kind, defaults[option]) for kind, defaults in _DEFAULTS.items() if option in defaults
    )
    return "; ".join([str(first), *(f"{kind}: {value}" for kind, value in others)])


class EvaluationOptions(Options):
    """The options for scoring a monitor."""

    episodes: Annotated[
        Whole | None, Option("N", default=f"{_DEFAULT_EARLY_EPISODES}; todynet: 0")
    ] = None
    """Held-out crashes, and as many passes, to follow from start to end."""

    def episodes_for(self, model: MonitorKind) -> int:
        """Returns on how many held-out crashes, and as many passes, such a monitor is scored."""
        # TodyNet takes seconds for one episode.
        default = _DEFAULT_EARLY_EPISODES if model == "early" else 0
        if self.episodes == 0 and default:
            raise SetupError("An early monitor is scored on episodes alone; raise --episodes.")
        return default if self.episodes is None else self.episodes


class TrainingOptions(EvaluationOptions):
    """The options for training a monitor, and for scoring it afterwards."""

    model: Annotated[MonitorKind, Option()] = "early"
    """The kind of monitor; todynet is the study's."""
    lead: Annotated[Count, Field(le=1_000_000), Option("STEPS")] = 20
    """The warning time to aim at."""
    false_alarms: Annotated[
        Annotated[Positive, Field(lt=1)] | None, Option("SHARE", _default_text("false_alarms"))
    ] = None
    """For early: the share of passing episodes that may have an alarm."""
    strategy: Annotated[str | None, Option("NAME")] = None
    """Learn from this strategy of a study alone."""
    matrix: Annotated[bool, Option()] = False
    """Train one monitor for each strategy of a study."""
    epochs: Annotated[Count | None, Option("N", _default_text("epochs"))] = None
    """Passes over the training data."""
    batch_size: Annotated[
        Annotated[Count, Field(le=1_024)] | None, Option("N", _default_text("batch_size"))
    ] = None
    """For todynet: windows in one gradient step."""
    learning_rate: Annotated[
        Annotated[Positive, Field(le=1)] | None, Option("X", _default_text("learning_rate"))
    ] = None
    """For todynet: the optimiser's learning rate."""
    seed: Annotated[Whole | None, Option("S", _default_text("seed"))] = None
    """Seeds the training."""

    def with_defaults(self) -> "TrainingOptions":
        """Returns the options with the model's defaults; refuses those of another model."""
        if self.matrix and self.strategy:
            raise SetupError("--matrix trains on each strategy in turn; leave out --strategy.")
        self.episodes_for(self.model)
        stated, defaults = self.model_dump(exclude_none=True), _DEFAULTS[self.model]
        for other, other_defaults in _DEFAULTS.items():
            if misplaced := stated.keys() & other_defaults.keys() - defaults.keys():
                flag = min(misplaced).replace("_", "-")
                raise SetupError(f"--{flag} goes only with --model {other}.")
        return self.replace(**defaults | stated)


class MonitorTrainingSpec(JobParameters):
    """What the training of a monitor is asked to do."""

    outputs, replaces_files = ("out",), False

    campaign: StoredFolder
    """A campaign or a study."""
    out: Annotated[
        str | None, Option("FILE.safetensors", default="in DIR/monitors", python="positional")
    ] = None
    """The new monitor."""
    options: TrainingOptions = TrainingOptions()


class MonitorEvaluationSpec(JobParameters):
    """What the evaluation of monitors is asked to do."""

    inputs = ("campaign", "monitors")

    campaign: StoredFolder
    """A campaign or a study."""
    monitors: Annotated[list[str], Option("MONITOR", command="argument", python="variadic")] = (
        Field(default_factory=list)
    )
    """The monitors' files; by default the folder's own."""
    options: EvaluationOptions = EvaluationOptions()


class EpisodeScores(Model):
    """A monitor's scores on whole episodes. A share is None where there was nothing to count."""

    crashes: int
    passes: int
    recall: float | None
    """The share of crashes whose first alarm came at least the lead before their end."""
    false_alarms: float | None
    """The share of passing episodes with an alarm."""
    median_warning: float | None
    """The median steps from the first alarm to the end, among the crashes that had an alarm."""


class Warnings(Model):
    """A monitor's scores on whole episodes: overall, and broken down."""

    overall: EpisodeScores
    by_verdict: dict[str, EpisodeScores]
    """The scores on confirmed and on unconfirmed crashes; empty if none is unconfirmed."""
    by_strategy: dict[str, EpisodeScores]
    recall_by_lead: dict[int, float]
    """The share of crashes with at least so many steps of warning, by that number of steps."""


class WindowScores(Model):
    """A monitor's scores as a classifier of one window of each episode."""

    crashes: int
    passes: int
    accuracy: float | None
    false_positive_rate: float | None


class Windows(Model):
    """A monitor's scores on windows: overall, and by the strategy that found the episodes."""

    overall: WindowScores
    by_strategy: dict[str, WindowScores]


class Baseline(Model):
    """The best plain threshold on one number of the observation, and its scores."""

    rule: str
    episodes: Warnings


class Evaluation(WithNotices):
    """One monitor's description, and its scores on held-out episodes."""

    format: int = FORMAT
    name: str
    file: FileReference
    """The monitor's file. A stored record has its path within the folder, or else only its name."""
    sha256: str = omitted_unless_set("")
    """The hash of that file."""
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
    """The evaluations of all the monitors that a job has trained or scored."""

    evaluations: list[Evaluation]


EVALUATIONS = Records(MONITORS, Evaluation, "policyfuzz monitor evaluate writes it anew")
MONITOR_FILES = Attachments(MONITORS, "run policyfuzz monitor train again")
