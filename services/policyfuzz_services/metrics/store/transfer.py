"""Moves the files of campaigns, studies and jobs between machines."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.jobs.compare.models import RANKINGS
from policyfuzz_services.jobs.envelope.models import ENVELOPES
from policyfuzz_services.jobs.estimate.models import ESTIMATES
from policyfuzz_services.jobs.signoff.models import VERDICTS
from policyfuzz_services.jobs.triage.models import TRIAGES
from policyfuzz_services.metrics.store.job_results import (
    RESULT_FOLDERS,
    ResultSeries,
    number_in_series,
)
from policyfuzz_services.runtime.files import is_partial


def series_for_file(file: Path) -> ResultSeries[Any] | None:
    """Returns the series that a file's place and name belong to, if any."""
    path = f"{file.parent.name}/{file.name}"
    each: list[ResultSeries[Any]] = [ESTIMATES, ENVELOPES, RANKINGS, VERDICTS, TRIAGES]
    return next((series for series in each if series.among([path])), None)


_INDEXES = ("checkpoint.safetensors", "manifest.json", "study.json")


def stored_files(folder: Path) -> list[Path]:
    """The files of a campaign or a study, without what else a user keeps there."""
    return [file for file in _candidates(folder) if file.is_file() and not is_partial(file)]


def artifact_files(campaign: Path) -> list[Path]:
    """A campaign's policies, and what jobs have added to it."""
    files = (f for name in ("policies", *RESULT_FOLDERS) for f in (campaign / name).rglob("*"))
    return sorted(file for file in files if file.is_file() and not is_partial(file))


def sort_for_reading(files: Iterable[Path]) -> list[Path]:
    """Checkpoints first: the segments that one commits stay as they are while more are added."""
    return sorted(files, key=lambda file: file.name not in _INDEXES)


def sort_for_writing(files: Iterable[Path]) -> list[Path]:
    """Returns reports before their tables, and any other file after those that it refers to."""

    def place(file: Path) -> tuple[bool | int, ...]:
        refers = file.name in _INDEXES or file.name.startswith(("plan.", "verdict"))
        return file.suffix != ".html", file.suffix == ".json", refers, number_in_series(file)

    return sorted(files, key=place)


def read_chunks(file: Path, name: str) -> Iterator[FileChunk]:
    with file.open("rb") as opened:
        yield FileChunk(path=name, data=opened.read(limits.CHUNK_BYTES))
        while data := opened.read(limits.CHUNK_BYTES):
            yield FileChunk(path=name, data=data)


def check_relative_path(name: str) -> PurePosixPath:
    """Refuses a path from another machine that would lead out of its folder."""
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or set("\\:\0") & set(name):
        raise SetupError(f"The path {name!r:.80} should be relative, and stay within its folder.")
    return path


def _candidates(folder: Path) -> Iterator[Path]:
    yield from (folder / name for name in _INDEXES)
    for name in ("policies", "tests", *RESULT_FOLDERS):
        yield from sorted((folder / name).rglob("*"))
    for campaign in sorted(folder.glob("campaigns/*/")):
        yield from _candidates(campaign)
