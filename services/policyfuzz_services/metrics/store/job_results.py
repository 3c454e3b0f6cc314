"""Where a campaign or a study keeps what jobs have found. A result is added, never replaced."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from policyfuzz_services.domain.jobs.compare import Ranking
from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.monitor import Evaluation
from policyfuzz_services.domain.jobs.repair import Repair
from policyfuzz_services.domain.jobs.signoff import SignoffPlan, Verdict
from policyfuzz_services.domain.jobs.triage import Triage
from policyfuzz_services.runtime.documents import ModelT, damaged, read_document
from policyfuzz_services.runtime.files import PARTIAL, write_atomically

TRIAGE, REPAIRS, MONITORS, SIGNOFF = RESULT_FOLDERS = ("triage", "repairs", "monitors", "signoff")
PLAN_FILE = f"{SIGNOFF}/plan.json"
_DIGEST_LENGTH = 12
# What a result is given when it is shown, since a stored one holds no local path.
_LOCAL: dict[str, Any] = {
    "folder": True,
    "report": True,
    "campaign_arguments": True,
    "modes": {"__all__": {"replay"}},
}


@dataclass(frozen=True)
class ResultSeries(Generic[ModelT]):
    """The results of one kind in a folder: `NAME.json`, then `NAME-2-DIGEST.json` and so on.

    The digest in a name keeps apart the results of two jobs that run at once.
    """

    within: str
    name: str
    model: type[ModelT]
    command: str

    def among(self, paths: Iterable[str]) -> list[str]:
        """Returns the series' own among paths relative to the folder, oldest first."""
        pattern = re.compile(rf"{self.within}/{self.name}(-\d+-[0-9a-f]+)?\.json")
        own = sorted(filter(pattern.fullmatch, paths))
        return sorted(own, key=lambda path: number_in_series(Path(path)))

    def files(self, folder: Path) -> list[Path]:
        paths = (f"{self.within}/{file.name}" for file in (folder / self.within).glob("*.json"))
        return [folder / path for path in self.among(paths)]

    def latest(self, folder: Path) -> ModelT | None:
        files = self.files(folder)
        return self._read(files[-1]) if files else None

    def find(self, folder: Path, digest: str | None) -> ModelT | None:
        """Returns the result for which `add` has returned this digest."""
        for file in self.files(folder):
            if digest_of(file.read_bytes()) == digest:
                return self._read(file)
        return None

    def add(self, folder: Path, result: ModelT) -> str:
        """Stores a result beside the earlier ones, and returns its digest."""
        data = result.model_dump_json(exclude=_LOCAL).encode()
        self.add_bytes(folder, data)
        return digest_of(data)

    def add_bytes(self, folder: Path, data: bytes) -> Path:
        files = self.files(folder)
        if files and files[-1].read_bytes() == data:
            return files[-1]
        number = 1 + max(map(number_in_series, files), default=0)
        stem = f"{self.name}-{number}-{digest_of(data)}" if files else self.name
        write_atomically(file := folder / self.within / f"{stem}.json", data)
        return file

    def _read(self, file: Path) -> ModelT:
        return read_document(file, self.model, self.remedy)

    @property
    def remedy(self) -> str:
        return f"remove it, and run policyfuzz {self.command} again"


ESTIMATES = ResultSeries(SIGNOFF, "estimate", Estimate, "estimate")
ENVELOPES = ResultSeries(SIGNOFF, "envelope", Envelope, "envelope")
RANKINGS = ResultSeries(SIGNOFF, "ranking", Ranking, "compare")
VERDICTS = ResultSeries(SIGNOFF, "verdict", Verdict, "signoff")
TRIAGES = ResultSeries(TRIAGE, "triage", Triage, "triage")


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def series_of(file: Path) -> ResultSeries[Any] | None:
    """Returns the series that a file's place and name belong to, if any."""
    path = f"{file.parent.name}/{file.name}"
    each: list[ResultSeries[Any]] = [ESTIMATES, ENVELOPES, RANKINGS, VERDICTS, TRIAGES]
    return next((series for series in each if series.among([path])), None)


def number_in_series(file: Path) -> int:
    """Returns the place of a result among those of its kind, from 1."""
    numbered = re.fullmatch(r"[a-z]+-(\d+)-[0-9a-f]+\.json", file.name)
    return int(numbered[1]) if numbered else 1


def read_plan(folder: Path) -> SignoffPlan | None:
    file = folder / PLAN_FILE
    return read_document(file, SignoffPlan, VERDICTS.remedy) if file.exists() else None


def write_plan(folder: Path, plan: SignoffPlan) -> None:
    write_atomically(folder / PLAN_FILE, plan.model_dump_json().encode())


class TriageFolder:
    def __init__(self, campaign: Path) -> None:
        self._campaign, self.path = campaign, campaign / TRIAGE

    def read(self) -> Triage | None:
        """Returns the latest triage."""
        return TRIAGES.latest(self._campaign)

    def picture(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise damaged(self.path / name, error, "run policyfuzz triage again") from error

    def add_pictures(self, pictures: Mapping[str, bytes]) -> None:
        for name, data in pictures.items():
            write_atomically(self.path / name, data)


def picture_name(data: bytes, suffix: str) -> str:
    return f"mode-{digest_of(data)}{suffix}"


def record_file(folder: Path, out: Path) -> Path:
    return folder / REPAIRS / f"{hashlib.sha256(bytes(out.absolute())).hexdigest()[:12]}.json"


def stored_repairs(folder: Path) -> list[Repair]:
    files = (folder / REPAIRS).glob("[!.]*.json")
    repairs = [read_document(file, Repair, "remove it") for file in files]
    return sorted(repairs, key=lambda repair: [agent.file for agent in repair.agents])


def write_evaluation(folder: Path, evaluation: Evaluation) -> None:
    file = folder / MONITORS / f"{evaluation.name}.json"
    write_atomically(file, evaluation.model_dump_json(indent=2).encode())


def monitor_files(folder: Path, suffix: str) -> list[Path]:
    """The monitors or the evaluations of a campaign or a study."""
    files = sorted((folder / MONITORS).glob(f"*{suffix}"))
    return [file for file in files if not file.name.startswith(PARTIAL)]


def read_evaluation(file: Path) -> Evaluation:
    return read_document(file, Evaluation, "policyfuzz monitor evaluate writes it anew")
