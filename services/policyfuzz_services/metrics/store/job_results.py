"""Where a campaign or a study keeps what jobs have found. A result is added, never replaced.

Where a new report goes, so that it destroys neither an earlier one nor a user's file.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from policyfuzz_services.domain.errors import ConflictError, InfrastructureError
from policyfuzz_services.runtime.files import (
    ModelT,
    read_document,
    write_atomically,
)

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
            if content_digest(file.read_bytes()) == digest:
                return self._read(file)
        return None

    def add(self, folder: Path, result: ModelT) -> str:
        """Stores a result beside the earlier ones, and returns its digest."""
        data = result.model_dump_json(exclude=_LOCAL).encode()
        self.add_bytes(folder, data)
        return content_digest(data)

    def add_bytes(self, folder: Path, data: bytes) -> Path:
        files = self.files(folder)
        if files and files[-1].read_bytes() == data:
            return files[-1]
        number = 1 + max(map(number_in_series, files), default=0)
        stem = f"{self.name}-{number}-{content_digest(data)}" if files else self.name
        write_atomically(file := folder / self.within / f"{stem}.json", data)
        return file

    def _read(self, file: Path) -> ModelT:
        return read_document(file, self.model, self.remedy)

    @property
    def remedy(self) -> str:
        return f"remove it, and run policyfuzz {self.command} again"


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def number_in_series(file: Path) -> int:
    """Returns the place of a result among those of its kind, from 1."""
    numbered = re.fullmatch(r"[a-z]+-(\d+)-[0-9a-f]+\.json", file.name)
    return int(numbered[1]) if numbered else 1


REPORT = "report.html"
_SIGNATURE = b"<footer>Made by policyfuzz "


def tables_folder(report: Path) -> Path:
    return report.with_name(f"{report.stem}-tables")


def default_report_path(folder: Path, is_signoffs: bool = False) -> Path:
    """Returns the file for a report that the user has not named.

    That is report.html, unless it is a user's own file, or a sign-off's report that only another
    sign-off may succeed. The new report then gets the next free number.
    """
    file = folder / REPORT
    is_evidence = not is_signoffs and (folder / PLAN_FILE).exists()
    if not file.exists() or (_is_report(file) and not is_evidence):
        return file
    return next(_free_names(file, "{stem}-{number}.html", 2))


def refuse_non_report_file(file: Path) -> None:
    if file.is_file() and not _is_report(file):
        raise ConflictError(
            f"{file} is no report of policyfuzz, and is not replaced; choose another --out."
        )


def keep_earlier_report(file: Path, successor: bytes) -> None:
    """Renames the report in `file` and its tables, unless its successor is just the same."""
    if not file.is_file() or file.read_bytes() == successor:
        return
    kept = next(_free_names(file, "{stem}-earlier-{number}.html", 1))
    try:
        if tables_folder(file).is_dir():
            tables_folder(file).rename(tables_folder(kept))
        file.rename(kept)
    except OSError as error:
        raise InfrastructureError(f"Cannot keep the earlier {file}: {error.strerror}.") from error


def _is_report(file: Path) -> bool:
    return file.is_file() and _SIGNATURE in file.read_bytes()


def _free_names(file: Path, pattern: str, first: int) -> Iterator[Path]:
    for number in itertools.count(first):
        name = file.with_name(pattern.format(stem=file.stem, number=number))
        if not (name.exists() or tables_folder(name).exists()):
            yield name
