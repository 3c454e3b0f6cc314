"""What a repair was asked and what it measured, as stored under DIR/repairs."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import FileReference, JobParameters, refuse_existing_file
from policyfuzz_services.jobs.options import Option, Options, StoredFolder
from policyfuzz_services.metrics.store.job_results import REPAIRS, Attachments, Records

CONTROL = "control"
SIGNIFICANCE = 0.05
RETURN_TOLERANCE = 0.05
DEFAULT_EPISODES = {"practice": 40_000, "imitate": 4_000}
DEFAULT_UPDATES = 50_000


def keeps_return(before: float, after: float) -> bool:
    """Returns whether a mean return has fallen by no more than the tolerated 5%."""
    return after >= before - RETURN_TOLERANCE * abs(before)


class RepairOptions(Options):
    """The options of a repair."""

    method: Annotated[Literal["practice", "replay", "imitate"], Option()] = "practice"
    """How to train; replay is the published recipe."""
    episodes: Annotated[
        Count | None,
        Option("N", default="{practice}; imitate: {imitate}".format(**DEFAULT_EPISODES)),
    ] = None
    """Episodes to train on."""
    updates: Annotated[Count | None, Option("N", default=DEFAULT_UPDATES)] = None
    """Gradient steps of the method replay."""
    held_out: Annotated[Count, Field(le=50_000), Option("N")] = 2_000
    """Cases on which the result is measured."""
    fuzz_tests: Annotated[Whole | None, Option("N", default="up to a minute's")] = None
    """The size of the fresh campaigns; 0 for none."""
    control: Annotated[bool, Option()] = False
    """Also train a copy without the crashes."""
    seed: Annotated[Whole, Option("S")] = 0
    """Seeds the cases and the training."""


class RepairSpec(JobParameters):
    """What a repair is asked to do."""

    outputs, replaces_files = ("out",), False

    campaign: StoredFolder
    """A campaign, or a study, each of whose strategies then supplies one repair."""
    out: Annotated[
        str | None, Option("FILE.zip", default="in DIR/repairs", python="positional")
    ] = None
    """The new checkpoint; for a study, a folder."""
    options: RepairOptions = RepairOptions()

    def refuse_existing_output(self, out: Path) -> None:
        """Raises `ConflictError` if the output exists, or the wanted control's file does."""
        refuse_existing_file(out)
        if self.options.control:
            refuse_existing_file(control_file(out))


def control_file(out: Path) -> Path:
    """Returns the file of the control agent, beside the repaired agent's file `out`."""
    return out.parent / f"{out.stem}-{CONTROL}{out.suffix}"


class Change(Model):
    """A figure before the repair and after it."""

    before: float
    after: float


class Fuzzed(Model):
    """The crashes in two new campaigns that differ only in the agent."""

    tests: int
    crashes: Change
    unique_crashes: Change
    distinct_crashes: Change


class RepairedAgent(Model):
    """One repaired agent, and how it compares with the original."""

    source: str
    """The strategy whose crashes it learned from, or "control"."""
    file: FileReference
    """The checkpoint. A stored record has its path within the campaign, or else only its name."""
    sha256: str = omitted_unless_set("")
    """The hash of that file."""
    statistics: FileReference | None
    """The VecNormalize file, if the agent normalises its observations."""
    crash_cases: int
    """How many stored crashes it learned from."""
    seconds: float
    """The time that its training took."""
    failures: PairedOutcomes
    """The failures of both agents on the held-out cases."""
    mean_return: Change
    action_shift: float | None
    """How far its actions lie from the original's on passing episodes; None if none passed."""
    fuzzed: dict[str, Fuzzed]
    """The new campaigns, by their strategy."""
    better: bool
    worse_on: list[str] = omitted_unless_set([])
    """The checks, as `regress` has them, on which it fails more often than the original."""


class Repair(WithNotices):
    """The result of a repair: an agent for each source of crashes, and the finding in sentences."""

    format: int = FORMAT
    settings: RepairOptions
    discrete_actions: bool
    validator_shift: float | None
    """The validator's `action_shift`, for scale."""
    agents: list[RepairedAgent]
    finding: list[str] = Field(default_factory=list)
    endings: list[str] | None = omitted_unless_set(None)
    """The endings that make up the check "crash rule", such as `fall`, if they have names."""


REPAIR_RECORDS = Records(REPAIRS, Repair, "remove it")
REPAIRED_AGENTS = Attachments(REPAIRS, "run policyfuzz repair again")
