"""What a repair was asked and what it measured, as stored under DIR/repairs."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from policyfuzz_services.domain.model import Count, Model, Whole, omitted_unless_set
from policyfuzz_services.domain.notices.notice import WithNotices
from policyfuzz_services.domain.statistics import PairedOutcomes
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import JobParameters
from policyfuzz_services.metrics.store.job_results import REPAIRS
from policyfuzz_services.runtime.files import read_document

CONTROL = "control"
SIGNIFICANCE = 0.05
RETURN_TOLERANCE = 0.05


def keeps_return(before: float, after: float) -> bool:
    return after >= before - RETURN_TOLERANCE * abs(before)


class RepairOptions(Model):
    method: Literal["practice", "replay", "imitate"] = "practice"
    episodes: Count | None = None
    updates: Count | None = None
    held_out: Annotated[Count, Field(le=50_000)] = 2_000
    fuzz_tests: Whole | None = None
    control: bool = False
    seed: Whole = 0


class RepairSpec(JobParameters):
    outputs, replaces_files = ("out",), False

    campaign: str
    out: str | None = None
    options: RepairOptions = RepairOptions()

    def protected_files(self, out: Path) -> list[Path]:
        return [out, *[control_file(out)] * self.options.control]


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
    file: str
    statistics: str | None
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
