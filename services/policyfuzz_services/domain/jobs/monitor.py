"""What is said about a monitor, and where a campaign or a study keeps it."""

from pathlib import Path
from typing import Literal

from policyfuzz_services.domain.model import Model, Remarked
from policyfuzz_services.runtime.documents import read_document
from policyfuzz_services.runtime.files import PARTIAL, write_atomically

FORMAT = 1
FOLDER = "monitors"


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


class Evaluation(Remarked):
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

    def store(self, folder: Path) -> None:
        file = folder / FOLDER / f"{self.name}.json"
        write_atomically(file, self.model_dump_json(indent=2).encode())


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The monitors or the evaluations of a campaign or a study."""
    files = sorted((folder / FOLDER).glob(f"*{suffix}"))
    return [file for file in files if not file.name.startswith(PARTIAL)]


def read_evaluation(file: Path) -> Evaluation:
    return read_document(file, Evaluation, "policyfuzz monitor evaluate writes it anew")
