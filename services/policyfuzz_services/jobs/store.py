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

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    LimitError,
    NotFoundError,
    SetupError,
    suggest,
)
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.registry import OUTPUT, JobSpec, input_folder
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.store import transfer
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import RESULT_FOLDERS, series_for_file
from policyfuzz_services.metrics.store.tree import CampaignTree
from policyfuzz_services.runtime.files import (
    atomic_path,
    is_partial,
    read_document,
    write_atomically,
)

UPLOAD = "upload:"
_UPLOAD_SECONDS = 24 * 3_600
_NEW_STUDY = "study"


class StoredJob(Model):
    format: int = FORMAT
    summary: JobSummary
    spec: JobSpec
    """Its paths are relative to the job's working folder."""
    sources: dict[str, str]
    """For each input, where it is copied from: relative to the store, if it lies there."""
    staged: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """The inode and the time of each copied file, by which the job's own are told apart."""
    files: list[str] = Field(default_factory=list)
    result: str = ""


class JobStore:
    def __init__(self, store: Path, elsewhere: CampaignTree | None = None) -> None:
        """The campaigns lie in the store, unless they are `elsewhere`."""
        self._store, self._elsewhere = store.absolute(), elsewhere

    def campaigns(self) -> list[str]:
        """The stored campaigns, and the jobs that have made one."""
        stored = [file.parent.name for file in self._store.glob("campaigns/*/manifest.json")]
        made = self._store.glob(f"jobs/*/work/{OUTPUT}/*/manifest.json")
        return sorted({*stored, *(file.parents[3].name for file in made)})

    def folder(self, job: str) -> Path:
        """The working folder, in which the job has its inputs to itself."""
        return self._own(job) / "work"

    def upload(self, chunks: Iterable[FileChunk]) -> str:
        self._remove_unused_uploads()
        token = secrets.token_hex(16)
        partial = self._store / "uploads" / f"{token}-partial"
        try:
            _write_all(chunks, partial)
            if not partial.exists() or len(list(partial.iterdir())) != 1:
                raise SetupError("An upload should hold one file, or the files of one folder.")
            partial.rename(partial.with_name(token))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return UPLOAD + token

    def find(self, name: str) -> Path:
        """Returns an upload, a stored campaign, or the study or campaign that a job has made."""
        if self._elsewhere:
            return self._elsewhere.find(name)
        if re.fullmatch(rf"{UPLOAD}[0-9a-f]{{32}}", name):
            for entry in self._store.glob(f"uploads/{name.removeprefix(UPLOAD)}/*"):
                return entry
        elif _is_plain(name):
            if (self._store / "campaigns" / name / "manifest.json").is_file():
                return self._store / "campaigns" / name
            spec = self.read(name).spec if name in self.ids() else None
            if made := spec and (
                spec.study.folder if spec.study else spec.signoff and spec.signoff.out
            ):
                return self.folder(name) / made
        known = [file.parent.name for file in self._store.glob("campaigns/*/manifest.json")]
        advice = suggest(name, known) if known else "none has been started."
        raise NotFoundError(f"The server has no campaign or study {name!r:.80}; {advice}")

    def create(self, summary: JobSummary, spec: JobSpec) -> StoredJob:
        campaign = self._store / "campaigns" / summary.id
        for kind, taken in (("job", self._own(summary.id) / "job.json"), ("campaign", campaign)):
            if taken.exists():
                raise ConflictError(
                    f"There is a {kind} {summary.id!r} already; choose another name."
                )
        sources: dict[str, str] = {}

        def of_input(name: str) -> str:
            source = self.find(name)
            place = f"{input_folder(len(sources) + 1)}/{source.name}"
            sources[place] = (
                source if self._elsewhere else source.relative_to(self._store)
            ).as_posix()
            return place

        def of_output(name: str) -> str:
            if not _is_plain(name):
                raise SetupError(f"An output should be a plain file name, not {name!r:.80}.")
            return f"{OUTPUT}/{name}"

        spec = spec.with_work(spec.work.relocated(of_input, of_output))
        if spec.study and not spec.study.folder:
            spec = spec.with_work(spec.study.replace(folder=f"{input_folder(1)}/{_NEW_STUDY}"))
        if spec.signoff and spec.signoff.spec and not spec.signoff.out:
            spec = spec.with_work(spec.signoff.replace(out=of_output(spec.kind)))
        self.write(job := StoredJob(summary=summary, spec=spec, sources=sources))
        return job

    def ids(self) -> list[str]:
        return sorted(file.parent.name for file in self._store.glob("jobs/*/job.json"))

    def read(self, job: str) -> StoredJob:
        if not (file := self._own(job) / "job.json").is_file():
            advice = suggest(job, known) if (known := self.ids()) else "none has been started."
            raise NotFoundError(f"There is no job {job!r}; {advice}")
        return read_document(file, StoredJob, "submit the job again")

    def write(self, job: StoredJob) -> None:
        write_atomically(self._own(job.summary.id) / "job.json", job.model_dump_json().encode())

    def stage(self, job: StoredJob) -> StoredJob:
        """Lays out the inputs anew. Only some kinds go on from an earlier attempt's files."""
        folder = self.folder(job.summary.id)
        if job.spec.work.resumes and (job.staged or not job.sources):
            folder.mkdir(exist_ok=True)
            return job
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for place, name in job.sources.items():
            if not (source := self._store / name).exists():
                raise NotFoundError(f"The job's input {source.name!r} is gone; submit it again.")
            files = [source] if source.is_file() else transfer.stored_files(source)
            for file in transfer.sort_for_reading(files):
                _link(file, folder / place / file.relative_to(source))
        self.write(job := job.replace(staged=_identities(folder)))
        return job

    @contextmanager
    def locked_like_sources(self, job: StoredJob) -> Iterator[None]:
        """Without its lock, the copy of a running campaign would read as one that was killed."""
        with ExitStack() as held:
            for place, source in job.sources.items():
                original = CampaignDirectory(self._store / source)
                is_locked = original.manifest_file.exists() and original.lock_file.exists()
                if is_locked and original.summary().reason != "killed":
                    copy = CampaignDirectory(self.folder(job.summary.id) / place)
                    if copy.summary().reason == "killed":
                        held.enter_context(FileLock(copy.lock_file))
            yield

    def collect(self, job: StoredJob) -> StoredJob:
        """Lists the files that the job wrote, and adds its results to the stored campaigns."""
        folder = self.folder(job.summary.id)
        now = _identities(folder)
        new = [folder / name for name in now if now[name] != job.staged.get(name)]
        files = transfer.sort_for_writing(new)
        for (place, source), file in itertools.product(job.sources.items(), files):
            if not source.startswith("uploads/") and file.is_relative_to(folder / place):
                within = file.relative_to(folder / place)
                if series := series_for_file(file):
                    # Another job may have added one under the same name meanwhile.
                    series.add_bytes(self._store / source / within.parents[1], file.read_bytes())
                elif within.parts[0] in RESULT_FOLDERS:
                    with atomic_path(self._store / source / within) as partial:
                        _link(file, partial)
        return job.replace(files=[file.relative_to(folder).as_posix() for file in files])

    def tidy(self, job: StoredJob) -> None:
        """Frees what a finished job no longer needs."""
        for source in job.sources.values():
            if source.startswith("uploads/"):
                shutil.rmtree((self._store / source).parent, ignore_errors=True)
        for name in () if job.spec.study else job.staged.keys() - job.files:
            (self.folder(job.summary.id) / name).unlink(missing_ok=True)

    def chunks(self, job: StoredJob) -> Iterator[FileChunk]:
        for name in job.files:
            yield from transfer.read_chunks(self.folder(job.summary.id) / name, name)

    def _own(self, job: str) -> Path:
        if not _is_plain(job):
            raise SetupError(f"{job!r:.80} cannot name a job; use a plain folder name.")
        return self._store / "jobs" / job

    def _remove_unused_uploads(self) -> None:
        old = [
            folder
            for folder in self._store.glob("uploads/*")
            if folder.stat().st_mtime < time.time() - _UPLOAD_SECONDS
        ]
        if old:
            used = json.dumps([self.read(job).sources for job in self.ids()])
            for folder in (folder for folder in old if folder.name not in used):
                shutil.rmtree(folder, ignore_errors=True)


def _is_plain(name: str) -> bool:
    is_short = len(name.encode(errors="replace")) <= 240
    return is_short and name not in ("", ".", "..") and not re.search(r"[/\\\0]", name)


def _write_all(chunks: Iterable[FileChunk], folder: Path) -> None:
    size = 0
    try:
        for count, (name, parts) in enumerate(itertools.groupby(chunks, lambda c: c.path), 1):
            (file := folder / transfer.check_relative_path(name)).parent.mkdir(
                parents=True, exist_ok=True
            )
            with file.open("wb") as opened:
                for part in parts:
                    size += opened.write(part.data)
                    if size > limits.UPLOAD_BYTES or count > limits.UPLOAD_FILES:
                        raise LimitError(
                            f"An upload holds at most {limits.UPLOAD_FILES:,} files and "
                            f"{limits.UPLOAD_BYTES // limits.MIB:,} MiB."
                        )
    except OSError as error:
        raise InfrastructureError(f"Cannot store the upload: {error.strerror}.") from error


def _link(source: Path, target: Path) -> None:
    """Stored files are only ever replaced, never changed, so a link is as good as a copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        os.link(source, target)
        return
    shutil.copyfile(source, target)


def _identities(folder: Path) -> dict[str, tuple[int, int]]:
    files = (f for f in sorted(folder.rglob("*")) if f.name != ".lock" and not is_partial(f))
    stats = {file: file.stat() for file in files if file.is_file()}
    return {f.relative_to(folder).as_posix(): (s.st_ino, s.st_mtime_ns) for f, s in stats.items()}
