"""The interface through which jobs keep results and files in a folder, and read them again.

The folder is a campaign's, a study's, or one that the user has named with `--out`. A job declares
what it keeps as a `ResultSeries`, as `Records` or as `Attachments`, and builds no path itself.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from policyfuzz_services.domain.errors import ConflictError, InfrastructureError
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.runtime.files import (
    ModelT,
    damaged_file_error,
    read_document,
    refuse_unwritable,
    write_atomically,
)
from policyfuzz_services.runtime.upgrade import upgrade_document

MANIFEST_FILE, STUDY_FILE = "manifest.json", "study.json"
RESULTS, TRIAGE, SIGNOFF, REPAIRS, MONITORS = "results", "triage", "signoff", "repairs", "monitors"
RESULT_FOLDERS = (RESULTS, TRIAGE, SIGNOFF, REPAIRS, MONITORS)
"""The subfolders that jobs write to, which travel with a campaign. A new job uses `RESULTS`."""
PLAN_FILE = f"{SIGNOFF}/plan.json"
REPORT = "report.html"
_SERIES_FOLDERS = (RESULTS, TRIAGE, SIGNOFF)
_SERIES_FILE = re.compile(r"(?P<name>\w+)(-(?P<number>\d+)-[0-9a-f]+)?\.json")
_DIGEST_LENGTH = 12
_REPORT_SIGNATURE = b"<footer>Made by policyfuzz "


@dataclass(frozen=True)
class Subfolder:
    """One of the `RESULT_FOLDERS`, in whichever folder a method is given."""

    within: str

    def reference(self, name: str) -> str:
        """Returns the path of a file relative to the folder, as a result stores it."""
        return f"{self.within}/{name}"

    def path(self, folder: Path, name: str) -> Path:
        """Returns the place of a file on this machine, for code that opens it by itself."""
        return folder / self.within / name

    def refuse_unwritable(self, folder: Path) -> None:
        """Raises SetupError if nothing can be stored here. Jobs call this before their work."""
        refuse_unwritable(self.path(folder, "result.json"))

    def _file_names(self, folder: Path, suffix: str) -> list[str]:
        """Returns the sorted names of the files with this suffix, without hidden ones."""
        return sorted(file.name for file in (folder / self.within).glob(f"[!.]*{suffix}"))


@dataclass(frozen=True)
class SeriesFiles(Subfolder):
    """The files of a series of results: `NAME.json`, then `NAME-2-DIGEST.json` and so on.

    The digest in a name keeps apart the results of two jobs that run at once.
    """

    name: str

    def select_paths(self, paths: Iterable[str]) -> list[str]:
        """Returns those of the folder-relative paths that belong to the series, oldest first."""
        pattern = re.compile(rf"{self.within}/{self.name}(-\d+-[0-9a-f]+)?\.json")
        members = sorted(filter(pattern.fullmatch, paths))
        return sorted(members, key=lambda path: number_in_series(Path(path)))

    def files(self, folder: Path) -> list[Path]:
        """Returns the series' files in a folder, oldest first."""
        paths = map(self.reference, self._file_names(folder, ".json"))
        return [folder / path for path in self.select_paths(paths)]

    def add_bytes(self, folder: Path, data: bytes) -> Path:
        """Stores an encoded result as the latest, unless it is that already; returns its file."""
        files = self.files(folder)
        if files and files[-1].read_bytes() == data:
            return files[-1]
        upgrade_folder(folder)
        number = 1 + max(map(number_in_series, files), default=0)
        stem = f"{self.name}-{number}-{content_digest(data)}" if files else self.name
        write_atomically(file := self.path(folder, f"{stem}.json"), data)
        return file


@dataclass(frozen=True)
class ResultSeries(SeriesFiles, Generic[ModelT]):
    """The results of one kind of job in a folder. A result is added, and never replaced."""

    model: type[ModelT]
    command: str
    """The command that makes such a result, which a message about damage names."""
    unstored: Any = field(default_factory=lambda: {"folder", "report"}, compare=False)
    """The fields that are shown but not stored, such as local paths, as pydantic's `exclude`."""

    def __post_init__(self) -> None:
        """Refuses a series whose files would not be recognised as results."""
        # Otherwise no stored result would be found again, and each would overwrite the last.
        if not series_for_file(Path(self.within, f"{self.name}.json")):
            raise ValueError(f"A series cannot be {self.within}/{self.name}; put it in {RESULTS}.")

    @property
    def remedy(self) -> str:
        """The advice for a damaged file of the series."""
        return f"remove it, and run policyfuzz {self.command} again"

    def add(self, folder: Path, result: ModelT) -> str:
        """Stores a result beside the earlier ones, and returns its digest."""
        data = result.model_dump_json(exclude=self.unstored).encode()
        self.add_bytes(folder, data)
        return content_digest(data)

    def latest(self, folder: Path) -> ModelT | None:
        """Returns the result that was added last, or None if there is none."""
        files = self.files(folder)
        return read_document(files[-1], self.model, self.remedy) if files else None

    def find(self, folder: Path, digest: str | None) -> ModelT | None:
        """Returns the result for which `add` has returned this digest, or None."""
        for file in self.files(folder):
            if content_digest(file.read_bytes()) == digest:
                return read_document(file, self.model, self.remedy)
        return None


@dataclass(frozen=True)
class Records(Subfolder, Generic[ModelT]):
    """Named JSON documents of one kind that a job may replace, such as its progress."""

    model: type[ModelT]
    remedy: str
    """The advice for a damaged record."""

    def names(self, folder: Path) -> list[str]:
        """Returns the sorted names of all JSON documents in the subfolder, without `.json`."""
        return [name.removesuffix(".json") for name in self._file_names(folder, ".json")]

    def read(self, folder: Path, name: str) -> ModelT | None:
        """Returns the record of this name, or None if there is none."""
        file = self.path(folder, f"{name}.json")
        return read_document(file, self.model, self.remedy) if file.exists() else None

    def write(self, folder: Path, name: str, record: ModelT) -> None:
        """Stores a record, in place of any that has the name."""
        data = record.model_dump_json(indent=2).encode()
        upgrade_folder(folder)
        write_atomically(self.path(folder, f"{name}.json"), data)


@dataclass(frozen=True)
class Attachments(Subfolder):
    """The files that results refer to, such as pictures, monitors and repaired agents."""

    remedy: str
    """The advice for a file that is missing."""

    def names(self, folder: Path, suffix: str) -> list[str]:
        """Returns the sorted names of the files that have this suffix."""
        return self._file_names(folder, suffix)

    def add(self, folder: Path, name: str, data: bytes) -> str:
        """Stores a file, and returns its path relative to the folder."""
        write_atomically(self.path(folder, name), data)
        return self.reference(name)

    def read(self, folder: Path, name: str) -> bytes:
        """Returns the content of a file, or raises SetupError if it cannot be read."""
        try:
            return self.path(folder, name).read_bytes()
        except OSError as error:
            raise damaged_file_error(self.path(folder, name), error, self.remedy) from error


def holds_campaign_or_study(folder: Path) -> bool:
    """Returns whether the folder has the manifest of a campaign or of a study."""
    return (folder / MANIFEST_FILE).is_file() or (folder / STUDY_FILE).is_file()


def cache_folder(folder: Path, name: str) -> Path:
    """Returns the hidden subfolder in which a job keeps its episodes until it has finished."""
    return folder / f".episodes-{name}"


def upgrade_folder(folder: Path) -> None:
    """Rewrites the manifest of a campaign or a study in today's format, if it has an older one.

    This comes before anything is added to the folder. An older release then refuses the folder,
    where it would otherwise overlook the new files and present a stale result.
    """
    for file in (folder / MANIFEST_FILE, folder / STUDY_FILE):
        # A manifest that is missing or damaged is reported by whoever reads it.
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads(file.read_bytes())
            if manifest["format"] < FORMAT and "spec" in manifest:
                upgrade_document(manifest)
                write_atomically(file, json.dumps(manifest, indent=2).encode())


def content_digest(data: bytes) -> str:
    """Returns the start of the SHA-256 of a file's content, in hex."""
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def series_for_file(file: Path) -> SeriesFiles | None:
    """Returns the series that a file belongs to by its subfolder and its name, or None."""
    within, parts = file.parent.name, _SERIES_FILE.fullmatch(file.name)
    if not parts or within not in _SERIES_FOLDERS or f"{within}/{file.name}" == PLAN_FILE:
        return None
    return SeriesFiles(within, parts["name"])


def number_in_series(file: Path) -> int:
    """Returns the place of a result's file in its series, from 1. Any other file gives 1."""
    parts = _SERIES_FILE.fullmatch(file.name)
    return int(parts["number"]) if parts and parts["number"] else 1


def tables_folder(report: Path) -> Path:
    """Returns the folder beside a report that holds its tables as CSV and LaTeX."""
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
    return _free_report_path(file, "{stem}-{number}.html", 2)


def refuse_non_report_file(file: Path) -> None:
    """Raises ConflictError if a report would overwrite a file that policyfuzz did not write."""
    if file.is_file() and not _is_report(file):
        raise ConflictError(
            f"{file} is no report of policyfuzz, and is not replaced; choose another --out."
        )


def keep_earlier_report(file: Path, successor: bytes) -> None:
    """Renames the report in `file` and its tables, unless its successor has the same content."""
    if not file.is_file() or file.read_bytes() == successor:
        return
    kept = _free_report_path(file, "{stem}-earlier-{number}.html", 1)
    try:
        if tables_folder(file).is_dir():
            tables_folder(file).rename(tables_folder(kept))
        file.rename(kept)
    except OSError as error:
        raise InfrastructureError(f"Cannot keep the earlier {file}: {error.strerror}.") from error


def _is_report(file: Path) -> bool:
    """Returns whether the file is an HTML report that policyfuzz wrote."""
    return file.is_file() and _REPORT_SIGNATURE in file.read_bytes()


def _free_report_path(file: Path, pattern: str, first_number: int) -> Path:
    """Returns the first numbered path beside `file` that no report or folder of tables uses."""
    names = (pattern.format(stem=file.stem, number=n) for n in itertools.count(first_number))
    paths = map(file.with_name, names)
    return next(path for path in paths if not (path.exists() or tables_folder(path).exists()))
