"""Runs jobs on a server: sends the user's folders there, and brings the job's files back."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    NotFoundError,
    SetupError,
    UnavailableError,
)
from policyfuzz_services.domain.services import Campaigns, FileChunk
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.declaration import ANY_FOLDER, OUTPUT, JobParameters, input_folder
from policyfuzz_services.jobs.registry import JOBS, JobSpec
from policyfuzz_services.jobs.request import Request, upload_environment_files
from policyfuzz_services.jobs.service import Jobs
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.store import transfer
from policyfuzz_services.metrics.store.job_results import (
    REPORT,
    RESULT_FOLDERS,
    default_report_path,
    holds_campaign_or_study,
    keep_earlier_report,
    refuse_non_report_file,
    series_for_file,
    tables_folder,
    upgrade_folder,
)
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import atomic_path, refuse_unwritable
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS, make_retrier
from policyfuzz_services.runtime.user_code import CodeAccess

T = TypeVar("T")


class RestartTolerance:
    """Repeats calls while a server restarts, provided that the server has answered before.

    A server that has never answered may just be a wrong address, so that error comes at once.
    """

    def __init__(self) -> None:
        self._answers = 0

    def note_answer(self, answer: T) -> T:
        """Records that the server has answered, and returns the answer."""
        self._answers += 1
        return answer

    def call(self, work: Callable[[], T]) -> T:
        """Returns what `work` returns, calling it again for as long as the server is away."""
        try:
            return work()
        except UnavailableError:
            if not self._answers:
                raise
        return make_retrier(PATIENCE_SECONDS, progress=lambda: self._answers)(work)


@dataclass
class LocalPaths:
    """Says where the files that a server names for a job lie on this machine."""

    default_folder: Path
    """Takes the place of `{output}` and `{input-N}` where `known` says nothing."""
    known: dict[str, Path] = field(default_factory=dict)
    """The local path of each reference that stands for one of the user's own paths."""
    replaces_files: bool = False

    @classmethod
    def for_download(cls, job: str, folder: Path | None = None) -> "LocalPaths":
        """Returns the paths that put all of a job's files into `folder`, by default jobs/ID."""
        return cls(folder or Path("jobs", job))

    def resolve(self, reference: str) -> Path:
        """Returns the local path for a reference such as `{input-1}/car/triage`."""
        remote = PurePosixPath(reference)
        for prefix in (remote, *remote.parents):
            if str(prefix) in self.known:
                return self.known[str(prefix)] / remote.relative_to(prefix)
        if re.fullmatch(ANY_FOLDER, remote.parts[0]):
            return self.default_folder.joinpath(*remote.parts[1:])
        return Path(reference)

    def resolve_in_error(self, message: str) -> str:
        """Returns a job's error message with the user's own names for the job's folders."""
        for reference in sorted(self.known, key=len, reverse=True):
            message = message.replace(reference, str(self.known[reference]))
        return re.sub(ANY_FOLDER, lambda _: str(self.default_folder), message)


class ServedJobs:
    """Submits requests to one server and fetches their results. It is the requests' `Host`."""

    def __init__(
        self, address: str, campaigns: Campaigns, jobs: Jobs, restarts: RestartTolerance
    ) -> None:
        self.upload = campaigns.upload
        self.describe = campaigns.describe
        self._address, self._jobs, self._restarts = address, jobs, restarts

    def manifest(self, campaign: str) -> Manifest:
        """Returns the manifest of a local campaign, or else of the server's with that id."""
        if _is_local_input(campaign):
            return upload_environment_files(campaign, self)
        return self._jobs.manifest(campaign)

    def submit(self, request: Request, name: str | None = None) -> tuple[JobSummary, LocalPaths]:
        """Starts a job, and returns its summary and where its files belong on this machine.

        An input is uploaded if it is a folder or a file here, and is else a name on the server.
        """
        refuse_live_objects(request.code)
        work = request.build(self)
        known: dict[str, Path] = {}
        input_numbers = itertools.count(1)

        def note_input(path: str) -> str:
            """Remembers which local path a server's input stands for, and returns the path."""
            folder = input_folder(next(input_numbers))
            if _is_local_input(path):
                known[f"{folder}/{_upload_name(Path(path))}"] = Path(path)
            return path

        def note_output(path: str) -> str:
            """Remembers where an output belongs locally, and returns its bare name."""
            out = _checked_output(Path(path), work)
            known[OUTPUT] = out.parent
            # Two outputs may lie in different folders.
            known[f"{OUTPUT}/{out.name}"] = out
            return out.name

        sent = work.relocated(note_input, note_output)
        summary = None
        if request.served_name and not name:
            name = request.served_name(work)
            summary = self._resume_if_known(name)
        if summary is None:
            sent = sent.relocated(self._upload_input, str)
            summary = self._jobs.submit(JobSpec.of(sent, request.workers), name)
        paths = LocalPaths(Path("jobs", summary.id), known, work.replaces_files)
        return self._restarts.note_answer(summary), paths

    def fetch(self, summary: JobSummary, paths: LocalPaths, with_files: bool) -> Any:
        """Returns a finished job's result, with local paths. Raises the error of any other job."""
        if summary.status == "failed":
            error = SetupError if summary.reason == "setup" else InfrastructureError
            raise error(paths.resolve_in_error(summary.error))
        job = JOBS[summary.kind]
        document = self._restarts.call(lambda: self._jobs.result(summary.id))
        if with_files:
            # This comes before the paths are resolved, since a report may get another name here.
            self._restarts.call(lambda: self._download(summary.id, paths, job.supersedes_report))

        def name_campaign(folder: Path) -> str:
            """Returns the arguments by which a command names this campaign on the server."""
            campaign = folder if folder in paths.known.values() else folder.name
            return f"{shell_quote(campaign)} --server {shell_quote(self._address)}"

        result = job.result.model_validate_json(document, context=paths.resolve)
        return job.with_commands(result, name_campaign)

    def _upload_input(self, path: str) -> str:
        """Uploads a local input and returns its name on the server; any other name stays."""
        return self._jobs.upload_files(_read_input(Path(path))) if _is_local_input(path) else path

    def _resume_if_known(self, job: str) -> JobSummary | None:
        """Resumes the server's job with this id; returns None if there is none."""
        try:
            return self._jobs.resume(job)
        except NotFoundError:
            return None

    def _download(self, job: str, paths: LocalPaths, supersedes_report: bool) -> None:
        """Writes a finished job's files where they would be if the job had run here."""
        for reference, chunks in itertools.groupby(self._jobs.files(job), lambda c: c.path):
            if not re.match(f"{ANY_FOLDER}/", str(transfer.check_relative_path(reference))):
                raise InfrastructureError(
                    f"The server sent a file outside the job: {reference!r:.80}."
                )
            file = paths.resolve(reference)
            data: Iterator[bytes] = (chunk.data for chunk in chunks)
            is_record = file.suffix == ".json" and file.parent.name in RESULT_FOLDERS
            if series := series_for_file(file):
                series.add_bytes(file.parents[1], b"".join(data))
                continue
            if is_record:
                upgrade_folder(file.parents[1])
            elif file.suffix.lower() in (".html", ".htm"):
                report = b"".join(data)
                file = _make_room_for_report(reference, report, paths, supersedes_report)
                data = iter([report])
            elif file.exists() and not paths.replaces_files:
                if file.read_bytes() == b"".join(data):
                    continue
                raise ConflictError(
                    f"{file} exists, and is not replaced; fetch the job's files with "
                    f"policyfuzz download {job} --out DIR."
                )
            with atomic_path(file) as partial, partial.open("wb") as opened:
                opened.writelines(data)


def refuse_live_objects(code: CodeAccess) -> None:
    """Raises `SetupError` if work for a server needs Python objects of this process."""
    if code.live:
        raise SetupError("A server runs no Python objects of its clients; run this embedded.")


def _checked_output(path: Path, work: JobParameters) -> Path:
    """Returns an output's path, resolved if it is "." or ends in "..". Refuses it if unwritable."""
    out = path.resolve() if path.name in ("", "..") else path
    work.refuse_existing_output(out)
    # The output may be a folder, and the job may write more beside it.
    refuse_unwritable(out.parent / f"{out.name}.part")
    return out


def _make_room_for_report(
    reference: str, report: bytes, paths: LocalPaths, supersedes_report: bool
) -> Path:
    """Returns the file for a downloaded report, after setting an earlier report there aside."""
    file = paths.resolve(reference)
    if reference not in paths.known and not (file.is_file() and file.read_bytes() == report):
        if file.name == REPORT:
            file = default_report_path(file.parent, supersedes_report)
        paths.known[reference] = file
        paths.known[tables_folder(Path(reference)).as_posix()] = tables_folder(file)
    refuse_non_report_file(file)
    keep_earlier_report(file, report)
    return file


def _is_local_input(name: str) -> bool:
    """Returns whether a name is a file, a campaign or a study on this machine."""
    path = Path(name)
    return path.is_file() or holds_campaign_or_study(path)


def _upload_name(path: Path) -> str:
    """Returns the name under which an input is uploaded, which any system accepts."""
    return re.sub(r"[\\:]", "_", path.resolve().name)


def _read_input(path: Path) -> Iterator[FileChunk]:
    """Yields the chunks of a file, or of all the stored files in a folder."""
    files = [path] if path.is_file() else transfer.stored_files(path)
    for file in transfer.sort_for_reading(files):
        name = _upload_name(path) / file.relative_to(path)
        yield from transfer.read_chunks(file, name.as_posix())
