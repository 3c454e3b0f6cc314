"""Moves the files of campaigns, studies and jobs between machines."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.metrics.store.job_results import (
    MANIFEST_FILE,
    RESULT_FOLDERS,
    STUDY_FILE,
    number_in_series,
)
from policyfuzz_services.runtime.files import is_partial

_INDEX_FILES = ("checkpoint.safetensors", MANIFEST_FILE, STUDY_FILE)


def stored_files(folder: Path) -> list[Path]:
    """Returns the files of a campaign or a study, without what else a user keeps there."""
    return [file for file in _stored_paths(folder) if file.is_file() and not is_partial(file)]


def artifact_files(campaign: Path) -> list[Path]:
    """Returns a campaign's policy files, and the files that jobs have added to it."""
    files = (f for name in ("policies", *RESULT_FOLDERS) for f in (campaign / name).rglob("*"))
    return sorted(file for file in files if file.is_file() and not is_partial(file))


def sort_for_reading(files: Iterable[Path]) -> list[Path]:
    """Returns the files with checkpoints and manifests first, for copying a running campaign.

    The segments that a checkpoint commits stay as they are while more are added.
    """
    return sorted(files, key=lambda file: file.name not in _INDEX_FILES)


def sort_for_writing(files: Iterable[Path]) -> list[Path]:
    """Returns the files in an order that is safe to write: each after those that it refers to.

    Reports are the exception, and come before their tables.
    """

    def writing_rank(file: Path) -> tuple[bool | int, ...]:
        """Returns the key by which a file is sorted for writing."""
        refers = file.name in _INDEX_FILES or file.name.startswith(("plan.", "verdict"))
        return file.suffix != ".html", file.suffix == ".json", refers, number_in_series(file)

    return sorted(files, key=writing_rank)


def read_chunks(file: Path, name: str) -> Iterator[FileChunk]:
    """Yields a file's content in chunks labelled `name`; an empty file gives one empty chunk."""
    with file.open("rb") as opened:
        yield FileChunk(path=name, data=opened.read(limits.CHUNK_BYTES))
        while data := opened.read(limits.CHUNK_BYTES):
            yield FileChunk(path=name, data=data)


def check_relative_path(name: str) -> PurePosixPath:
    """Returns a path from another machine, or raises SetupError if it could leave its folder."""
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or set("\\:\0") & set(name):
        raise SetupError(f"The path {name!r:.80} should be relative, and stay within its folder.")
    return path


def _stored_paths(folder: Path) -> Iterator[Path]:
    """Yields every path that may belong to a campaign or a study, whether or not it exists."""
    yield from (folder / name for name in _INDEX_FILES)
    for name in ("policies", "tests", *RESULT_FOLDERS):
        yield from sorted((folder / name).rglob("*"))
    for campaign in sorted(folder.glob("campaigns/*/")):
        yield from _stored_paths(campaign)
