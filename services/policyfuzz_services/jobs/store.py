"""A server's jobs: a folder for each, with its spec, its state and the files that it wrote."""

import itertools
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import Field

from policyfuzz_services.domain import errors, limits
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.declaration import OUTPUT, input_folder
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.store import transfer
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import (
    RESULT_FOLDERS,
    series_for_file,
    upgrade_folder,
)
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.runtime.files import (
    atomic_path,
    is_partial,
    read_document,
    write_atomically,
)

_UPLOAD_PREFIX = "upload:"
_UPLOAD_LIFETIME_SECONDS = 24 * 3_600


class StoredJob(Model):
    """The content of a job's job.json."""

    format: int = FORMAT
    summary: JobSummary
    spec: JobSpec
    """The job's spec, with paths that are relative to its working folder."""
    sources: dict[str, str]
    """The origin of each input, by its path in the working folder.

    An origin is relative to the store if it lies there.
    """
    staged: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The inode and the time of each copied input file, which tell the job's own files apart."""
    files: list[str] = Field(default_factory=list)
    """The files that the finished job wrote, relative to its working folder."""
    result: str = ""
    """The result of the finished job, as JSON."""


class JobStore:
    """Stores jobs and their uploads, and finds the campaigns that jobs and queries name."""

    def __init__(self, store: Path, tree: CampaignTree | None = None) -> None:
        """Opens the folder `store`. Campaigns lie in it too, unless a `tree` is given."""
        self._store, self._tree = store.absolute(), tree

    def campaigns(self) -> list[str]:
        """Returns the ids of the stored campaigns, and of the jobs that have made a campaign."""
        manifests = self._store.glob(f"jobs/*/work/{OUTPUT}/*/manifest.json")
        return sorted({*self._stored_campaigns(), *(file.parents[3].name for file in manifests)})

    def working_folder(self, job: str) -> Path:
        """Returns the folder in which a job runs, and has copies of its inputs to itself."""
        return self._job_folder(job) / "work"

    def upload(self, chunks: Iterable[FileChunk]) -> str:
        """Stores one file or one folder, and returns the name by which a job can take it."""
        self._remove_unused_uploads()
        token = secrets.token_hex(16)
        partial = self._store / "uploads" / f"{token}-partial"
        try:
            _write_upload(chunks, partial)
            if not partial.exists() or len(list(partial.iterdir())) != 1:
                raise errors.SetupError(
                    "An upload should hold one file, or the files of one folder."
                )
            partial.rename(partial.with_name(token))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return _UPLOAD_PREFIX + token

    def find(self, name: str) -> Path:
        """Returns the path of an upload, a stored campaign, or the folder that a job has made."""
        if self._tree:
            return self._tree.find(name)
        if re.fullmatch(rf"{_UPLOAD_PREFIX}[0-9a-f]{{32}}", name):
            token = name.removeprefix(_UPLOAD_PREFIX)
            if upload := next(self._store.glob(f"uploads/{token}/*"), None):
                return upload
        elif _is_plain_name(name):
            if (self._store / "campaigns" / name / "manifest.json").is_file():
                return self._store / "campaigns" / name
            if name in self.ids() and (created := self.read(name).spec.work.created_folder):
                return self.working_folder(name) / created
        known = self._stored_campaigns()
        advice = errors.suggest(name, known) if known else "none has been started."
        raise errors.NotFoundError(f"The server has no campaign or study {name!r:.80}; {advice}")

    def create(self, summary: JobSummary, spec: JobSpec) -> StoredJob:
        """Stores a new job, with the paths of its spec moved into its working folder."""
        self._refuse_taken_id(summary.id)
        sources: dict[str, str] = {}
        input_names: list[str] = []

        def place_input(name: str) -> str:
            """Records an input's origin, and returns its path within the working folder."""
            source = self.find(name)
            input_names.append(name)
            place = f"{input_folder(len(input_names))}/{source.name}"
            sources[place] = (source if self._tree else source.relative_to(self._store)).as_posix()
            return place

        spec = spec.with_work(spec.work.relocated(place_input, _place_output).with_default_output())
        if input_names and not input_names[0].startswith(_UPLOAD_PREFIX):
            summary = summary.replace(campaign=input_names[0])
        elif spec.work.created_folder:
            summary = summary.replace(campaign=summary.id)
        self.write(job := StoredJob(summary=summary, spec=spec, sources=sources))
        return job

    def ids(self) -> list[str]:
        """Returns the ids of all stored jobs, in order."""
        return sorted(file.parent.name for file in self._store.glob("jobs/*/job.json"))

    def read(self, job: str) -> StoredJob:
        """Returns the stored job with this id."""
        if not (file := self._job_file(job)).is_file():
            advice = (
                errors.suggest(job, known) if (known := self.ids()) else "none has been started."
            )
            raise errors.NotFoundError(f"There is no job {job!r}; {advice}")
        return read_document(file, StoredJob, "submit the job again")

    def write(self, job: StoredJob) -> None:
        """Writes a job's job.json, atomically."""
        write_atomically(self._job_file(job.summary.id), job.model_dump_json().encode())

    def write_summary(self, summary: JobSummary) -> None:
        """Replaces the summary of a stored job."""
        self.write(self.read(summary.id).replace(summary=summary))

    def stage_inputs(self, job: StoredJob) -> StoredJob:
        """Copies a job's inputs into an empty working folder, and records the copies.

        A kind of job that resumes keeps the working folder of its earlier attempt instead.
        """
        folder = self.working_folder(job.summary.id)
        if job.spec.work.resumes and (job.staged or not job.sources):
            folder.mkdir(exist_ok=True)
            return job
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for place, name in job.sources.items():
            if not (source := self._store / name).exists():
                raise errors.NotFoundError(
                    f"The job's input {source.name!r} is gone; submit it again."
                )
            files = [source] if source.is_file() else transfer.stored_files(source)
            for file in transfer.sort_for_reading(files):
                _link_or_copy(file, folder / place / file.relative_to(source))
            # Now, or the upgraded manifest would count as a file that the job wrote.
            upgrade_folder(folder / place)
        self.write(job := job.replace(staged=_file_versions(folder)))
        return job

    @contextmanager
    def lock_copies_of_running_campaigns(self, job: StoredJob) -> Iterator[None]:
        """Holds the lock of each copied input whose original campaign is still running.

        Without its lock, such a copy would read as a campaign that was killed.
        """
        with ExitStack() as locks:
            for place, source in job.sources.items():
                original = CampaignDirectory(self._store / source)
                has_lock = original.manifest_file.exists() and original.lock_file.exists()
                if has_lock and original.summary().reason != "killed":
                    copy = CampaignDirectory(self.working_folder(job.summary.id) / place)
                    if copy.summary().reason == "killed":
                        locks.enter_context(FileLock(copy.lock_file))
            yield

    def collect_outputs(self, job: StoredJob) -> StoredJob:
        """Lists the files that a job wrote, and adds its results to the stored campaigns."""
        folder = self.working_folder(job.summary.id)
        versions = _file_versions(folder)
        written = [folder / name for name in versions if versions[name] != job.staged.get(name)]
        files = transfer.sort_for_writing(written)
        for (place, source), file in itertools.product(job.sources.items(), files):
            if not source.startswith("uploads/") and file.is_relative_to(folder / place):
                _add_result(file, file.relative_to(folder / place), self._store / source)
        return job.replace(files=[file.relative_to(folder).as_posix() for file in files])

    def remove_inputs(self, job: StoredJob) -> None:
        """Deletes a finished job's uploads, and the copies of its inputs that nothing needs."""
        for source in job.sources.values():
            if source.startswith("uploads/"):
                shutil.rmtree((self._store / source).parent, ignore_errors=True)
        # The folder that a job has made is read under the job's id, and may hold its input.
        if not job.spec.work.created_folder:
            for name in job.staged.keys() - job.files:
                (self.working_folder(job.summary.id) / name).unlink(missing_ok=True)

    def read_files(self, job: StoredJob) -> Iterator[FileChunk]:
        """Yields the content of the files that a finished job wrote."""
        for name in job.files:
            yield from transfer.read_chunks(self.working_folder(job.summary.id) / name, name)

    def _job_folder(self, job: str) -> Path:
        """Returns the folder that holds everything of one job. Refuses an id that is a path."""
        if not _is_plain_name(job):
            raise errors.SetupError(f"{job!r:.80} cannot name a job; use a plain folder name.")
        return self._store / "jobs" / job

    def _job_file(self, job: str) -> Path:
        """Returns the path of a job's job.json."""
        return self._job_folder(job) / "job.json"

    def _stored_campaigns(self) -> list[str]:
        """Returns the ids of the campaigns that the campaign service has stored."""
        return [file.parent.name for file in self._store.glob("campaigns/*/manifest.json")]

    def _refuse_taken_id(self, name: str) -> None:
        """Raises `ConflictError` if a job or a campaign has this id already."""
        paths = {"job": self._job_file(name), "campaign": self._store / "campaigns" / name}
        for noun, path in paths.items():
            if path.exists():
                raise errors.ConflictError(
                    f"There is a {noun} {name!r} already; choose another name."
                )

    def _remove_unused_uploads(self) -> None:
        """Deletes the uploads that are older than a day and that no job has taken."""
        expired = [
            folder
            for folder in self._store.glob("uploads/*")
            if folder.stat().st_mtime < time.time() - _UPLOAD_LIFETIME_SECONDS
        ]
        if expired:
            all_sources = json.dumps([self.read(job).sources for job in self.ids()])
            for folder in expired:
                if folder.name not in all_sources:
                    shutil.rmtree(folder, ignore_errors=True)


def _is_plain_name(name: str) -> bool:
    """Returns whether `name` can name a file or a folder, and is no path."""
    is_short = len(name.encode(errors="replace")) <= 240
    return is_short and name not in ("", ".", "..") and not re.search(r"[/\\\0]", name)


def _place_output(name: str) -> str:
    """Returns the path, within a job's working folder, of the output with this file name."""
    if not _is_plain_name(name):
        raise errors.SetupError(f"An output should be a plain file name, not {name!r:.80}.")
    return f"{OUTPUT}/{name}"


def _add_result(file: Path, relative: Path, original: Path) -> None:
    """Adds a file that a job wrote in its copy of a campaign to the original, if it is a result."""
    if series := series_for_file(file):
        # Another job may have added one under the same name meanwhile.
        series.add_bytes(original / relative.parents[1], file.read_bytes())
    elif relative.parts[0] in RESULT_FOLDERS:
        upgrade_folder(original)
        with atomic_path(original / relative) as partial:
            _link_or_copy(file, partial)


def _write_upload(chunks: Iterable[FileChunk], folder: Path) -> None:
    """Writes uploaded files into `folder`, and refuses too many files or bytes."""
    size = 0
    try:
        for count, (name, parts) in enumerate(itertools.groupby(chunks, lambda c: c.path), 1):
            file = folder / transfer.check_relative_path(name)
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as opened:
                for part in parts:
                    size += opened.write(part.data)
                    if size > limits.UPLOAD_BYTES or count > limits.UPLOAD_FILES:
                        raise errors.LimitError(
                            f"An upload holds at most {limits.UPLOAD_FILES:,} files and "
                            f"{limits.UPLOAD_BYTES // limits.MIB:,} MiB."
                        )
    except OSError as error:
        raise errors.InfrastructureError(f"Cannot store the upload: {error.strerror}.") from error


def _link_or_copy(source: Path, target: Path) -> None:
    """Makes `target` a hard link to `source`, or a copy where links do not work.

    Stored files are only ever replaced, never changed, so a link is as good as a copy.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        os.link(source, target)
        return
    shutil.copyfile(source, target)


def _file_versions(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the inode and the modification time of each file under `folder`, by its path."""
    files = (f for f in sorted(folder.rglob("*")) if f.name != ".lock" and not is_partial(f))
    stats = {file: file.stat() for file in files if file.is_file()}
    return {f.relative_to(folder).as_posix(): (s.st_ino, s.st_mtime_ns) for f, s in stats.items()}
