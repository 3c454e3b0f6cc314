"""What a repair was asked and what it measured, as stored under DIR/repairs."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import (
    FileReference,
    JobParameters,
    refuse_existing_file,
)
from policyfuzz_services.jobs.options import Option, Options, StoredFolder
from policyfuzz_services.metrics.store.job_results import REPAIRS
from policyfuzz_services.runtime.files import read_document

CONTROL = "control"
SIGNIFICANCE = 0.05
RETURN_TOLERANCE = 0.05


def keeps_return(before: float, after: float) -> bool:
    return after >= before - RETURN_TOLERANCE * abs(before)


DEFAULT_EPISODES = {"practice": 40_000, "imitate": 4_000}
DEFAULT_UPDATES = 50_000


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
        refuse_existing_file(out)
        if self.options.control:
            refuse_existing_file(control_file(out))


def control_file(out: Path) -> Path:
    return out.parent / f"{out.stem}-{CONTROL}{out.suffix}"


class Change(Model):
    before: float
    after: float

    @property
    def cut(self) -> float:
        """The share by which it fell; NaN if it was 0."""
        return 1 - self.after / self.before if self.before else float("nan")


class Fuzzed(Model):
    """Two new campaigns that differ only in the agent."""

    tests: int
    crashes: Change
    unique_crashes: Change
    distinct_crashes: Change


class RepairedAgent(Model):
    source: str
    """The strategy whose crashes it learned from, or "control"."""
    file: FileReference
    statistics: FileReference | None
    crash_cases: int
    seconds: float
    failures: PairedOutcomes
    mean_return: Change
    action_shift: float | None
    """How far its actions lie from the original's on passing episodes; None if none passed."""
    fuzzed: dict[str, Fuzzed]
    better: bool
    worse_on: list[str] = omitted_unless_set([])
    """The checks, as `regress` has them, on which it fails more often than the original."""


class Repair(WithNotices):
    format: int = FORMAT
    settings: RepairOptions
    discrete_actions: bool
    validator_shift: float | None
    """The validator's `action_shift`, for scale."""
    agents: list[RepairedAgent]
    finding: list[str] = Field(default_factory=list)


def record_file(folder: Path, out: Path) -> Path:
    return folder / REPAIRS / f"{hashlib.sha256(bytes(out.absolute())).hexdigest()[:12]}.json"


def stored_repairs(folder: Path) -> list[Repair]:
    files = (folder / REPAIRS).glob("[!.]*.json")
    repairs = [read_document(file, Repair, "remove it") for file in files]
    return sorted(repairs, key=lambda repair: [agent.file for agent in repair.agents])
