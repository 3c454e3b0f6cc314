"""Where a campaign or a study keeps what jobs have found."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from policyfuzz_services.domain.jobs.compare import Ranking
from policyfuzz_services.domain.jobs.envelope import Envelope
from policyfuzz_services.domain.jobs.estimate import Estimate
from policyfuzz_services.domain.jobs.monitor import Evaluation
from policyfuzz_services.domain.jobs.repair import Repair
from policyfuzz_services.domain.jobs.signoff import SignoffPlan
from policyfuzz_services.domain.jobs.triage import Triage
from policyfuzz_services.runtime.documents import ModelT, damaged, read_document
from policyfuzz_services.runtime.files import PARTIAL, write_atomically

TRIAGE, REPAIRS, MONITORS, SIGNOFF = RESULT_FOLDERS = ("triage", "repairs", "monitors", "signoff")
TRIAGE_FILE = f"{TRIAGE}/triage.json"
_PICTURES = "mode-*"
_REMEDY = "run policyfuzz triage again"


@dataclass(frozen=True)
class ResultFile(Generic[ModelT]):
    """One document in the folder signoff, of a campaign or of a command's own output."""

    name: str
    model: type[ModelT]
    command: str

    @property
    def within(self) -> str:
        return f"{SIGNOFF}/{self.name}.json"

    def path(self, folder: Path) -> Path:
        return folder / self.within

    def read(self, folder: Path) -> ModelT | None:
        remedy = f"remove it, and run policyfuzz {self.command} again"
        file = self.path(folder)
        return read_document(file, self.model, remedy) if file.exists() else None

    def write(self, folder: Path, result: ModelT) -> None:
        text = result.model_dump_json(exclude={"folder", "report"})
        write_atomically(self.path(folder), text.encode())


ESTIMATE = ResultFile("estimate", Estimate, "estimate")
ENVELOPE = ResultFile("envelope", Envelope, "envelope")
RANKING = ResultFile("ranking", Ranking, "compare")
SIGNOFF_PLAN = ResultFile("plan", SignoffPlan, "signoff")


class TriageFolder:
    def __init__(self, campaign: Path) -> None:
        self.path = campaign / TRIAGE
        self.file = campaign / TRIAGE_FILE

    def read(self) -> Triage | None:
        return read_document(self.file, Triage, _REMEDY) if self.file.exists() else None

    def picture(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise damaged(self.path / name, error, _REMEDY) from error

    def write(self, triage: Triage, pictures: Mapping[str, bytes]) -> None:
        """The earlier triage stays whole until the new JSON replaces it."""
        for name, data in pictures.items():
            write_atomically(self.path / name, data)
        text = triage.model_dump_json(
            exclude={"modes": {"__all__": {"replay"}}, "folder": True, "campaign_arguments": True}
        )
        write_atomically(self.file, text.encode())
        remove_superseded(self.file)


def remove_superseded(written: Path) -> None:
    """If the file is a triage's, removes the pictures of the triage that it has replaced."""
    folder = TriageFolder(written.parent.parent)
    if written == folder.file and (triage := folder.read()):
        for file in folder.path.glob(_PICTURES):
            if file.name not in {
                name for mode in triage.modes for name in (mode.picture, mode.plot)
            }:
                file.unlink(missing_ok=True)


def picture_name(data: bytes, suffix: str) -> str:
    return _PICTURES.replace("*", hashlib.sha256(data).hexdigest()[:12]) + suffix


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
