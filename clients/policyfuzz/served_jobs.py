"""Jobs on a server, with the user's folders sent there and the job's files brought back."""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from policyfuzz.job_requests import Request
from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    NotFoundError,
    SetupError,
)
from policyfuzz_services.domain.services import Campaigns, FileChunk
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.registry import ANY_FOLDER, KINDS, OUTPUT, JobSpec, input_folder
from policyfuzz_services.jobs.repair.models import record_file
from policyfuzz_services.jobs.report.models import ReportSpec
from policyfuzz_services.jobs.service import Jobs
from policyfuzz_services.jobs.study.models import StudySpec
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.store import transfer
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import (
    MONITORS,
    REPAIRS,
    REPORT,
    default_report_path,
    keep_earlier_report,
    refuse_non_report_file,
    series_for_file,
    tables_folder,
)
from policyfuzz_services.metrics.store.studies import StudyDirectory
from policyfuzz_services.runtime.files import atomic_path, refuse_unwritable


@dataclass(frozen=True)
class Places:
    """Where the paths that a server gives for a job lie on this machine."""

    usual: Path
    """For all that `known` does not cover."""
    known: dict[str, Path] = field(default_factory=dict)
    replaces_files: bool = False

    @classmethod
    def of(cls, job: str, folder: Path | None = None) -> "Places":
        return cls(folder or Path("jobs", job))

    def local(self, value: Any) -> Any:
        """Rewrites the paths in a text, or in all the texts of a JSON document."""
        if isinstance(value, dict):
            return {key: self.local(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.local, value))
        if not isinstance(value, str):
            return value
        known = [rf"{re.escape(name)}(?![\w-])" for name in sorted(self.known, key=len)[::-1]]
        pattern = "|".join([*known, ANY_FOLDER])
        return re.sub(f"({pattern})(/?)", self._local_folder, value)

    def _local_folder(self, found: re.Match[str]) -> str:
        folder, slash = self.known.get(found[1], self.usual), found[2]
        return "" if slash and folder == Path() else f"{folder}{slash}"


class ServedJobs:
    def __init__(self, campaigns: Campaigns, jobs: Jobs) -> None:
        self.upload = campaigns.upload
        self.describe = campaigns.describe
        self._jobs = jobs

    def manifest(self, campaign: str) -> Manifest:
        if _is_local(campaign):
            return CampaignDirectory(Path(campaign)).manifest
        return self._jobs.manifest(campaign)

    def submit(self, request: Request, name: str | None = None) -> tuple[JobSummary, Places]:
        """An input is a folder or a file here if there is one, and else a name on the server."""
        if request.code.live:
            raise SetupError("A server runs no Python objects of its clients; run this embedded.")
        work = request.build(self)
        known: dict[str, Path] = {}
        numbers, uploads = itertools.count(1), dict[str, Callable[[], str]]()

        def of_input(text: str) -> str:
            folder = input_folder(next(numbers))
            if _is_local(text):
                top = re.sub(r"[\\:]", "_", Path(text).resolve().name)
                known[f"{folder}/{top}"] = Path(text)
                uploads[text] = lambda: self._jobs.upload_files(_chunks(Path(text), top))
            return text

        def of_output(text: str) -> str:
            out = Path(text) if Path(text).name not in ("", "..") else Path(text).resolve()
            for file in filter(Path.is_file, work.protected_files(out)):
                raise ConflictError(f"{file} exists, and is not replaced; choose another --out.")
            if isinstance(work, ReportSpec):
                refuse_non_report_file(out)
            # It may be a folder, and the job may write more beside it.
            refuse_unwritable(out.parent / f"{out.name}.part")
            known[OUTPUT] = out.parent
            # Two outputs may lie in different folders.
            known[f"{OUTPUT}/{out.name}"] = out
            return out.name

        sent = work.relocated(of_input, of_output)
        summary = None
        if isinstance(work, StudySpec) and not name:
            name = _name_of(work)
            summary = self._resumed(name)
        if summary is None:
            sent = sent.relocated(lambda text: uploads.get(text, lambda: text)(), str)
            spec = JobSpec.model_validate({request.kind: sent, "workers": request.workers})
            summary = self._jobs.submit(spec, name)
        return summary, Places(Places.of(summary.id).usual, known, work.replaces_files)

    def result(self, summary: JobSummary, places: Places) -> Any:
        """Raises the error of a job that has not finished."""
        if summary.status == "failed":
            kind = SetupError if summary.reason == "setup" else InfrastructureError
            raise kind(places.local(summary.error))
        document = places.local(json.loads(self._jobs.result(summary.id)))
        return KINDS[summary.kind].result.model_validate(document)

    def download(self, job: str, kind: str, places: Places) -> list[Path]:
        files = []
        for name, chunks in itertools.groupby(self._jobs.files(job), lambda chunk: chunk.path):
            if not re.match(f"{ANY_FOLDER}/", str(transfer.check_relative_path(name))):
                raise InfrastructureError(f"The server sent a file outside the job: {name!r:.80}.")
            file = Path(places.local(name))
            data: Iterator[bytes] = (chunk.data for chunk in chunks)
            if series := series_for_file(file):
                files.append(series.add_bytes(file.parents[1], b"".join(data)))
                continue
            if file.suffix.lower() in (".html", ".htm"):
                report = b"".join(data)
                file, data = _room_for_report(name, report, places, kind), iter([report])
            # These records name the files that were written.
            elif file.suffix == ".json" and file.parent.name in (REPAIRS, MONITORS):
                record = places.local(json.loads(b"".join(data)))
                data = iter([json.dumps(record, indent=2).encode()])
                if file.parent.name == REPAIRS:
                    file = _repair_record(file.parents[1], Path(record["agents"][0]["file"]))
            elif file.exists() and not places.replaces_files:
                if file.read_bytes() == b"".join(data):
                    continue
                raise ConflictError(
                    f"{file} exists, and is not replaced; fetch the job's files with "
                    f"policyfuzz download {job} --out DIR."
                )
            with atomic_path(file) as partial, partial.open("wb") as opened:
                opened.writelines(data)
            files.append(file)
        return files

    def _resumed(self, job: str) -> JobSummary | None:
        try:
            return self._jobs.resume(job)
        except NotFoundError:
            return None


def _room_for_report(name: str, report: bytes, places: Places, kind: str) -> Path:
    """Returns where a job's report goes here, as it would if the job had run here."""
    file = Path(places.local(name))
    if name not in places.known and not (file.is_file() and file.read_bytes() == report):
        file = default_report_path(file.parent, kind == "signoff") if file.name == REPORT else file
        places.known[name] = file
        places.known[tables_folder(Path(name)).as_posix()] = tables_folder(file)
    refuse_non_report_file(file)
    keep_earlier_report(file, report)
    return file


def _repair_record(folder: Path, agent: Path) -> Path:
    """It is named after the output here, so that it replaces an earlier repair's as usual."""
    return record_file(folder, agent.parent if StudyDirectory(folder).exists else agent)


def _is_local(text: str) -> bool:
    path = Path(text)
    return path.is_file() or any(
        (path / name).is_file() for name in ("manifest.json", "study.json")
    )


def _chunks(path: Path, top: str) -> Iterator[FileChunk]:
    files = [path] if path.is_file() else transfer.stored_files(path)
    for file in transfer.sort_for_reading(files):
        yield from transfer.read_chunks(file, (top / file.relative_to(path)).as_posix())


def _name_of(work: StudySpec) -> str:
    """The same until its results have come back, so that repeating the command finds its job."""
    directory = StudyDirectory(Path(work.folder or ""))
    manifest = directory.settled(work)
    done = [summary and summary.tests for summary in (s.summary() for s in directory.slots())]
    # A job's files bear the name that the folder had.
    state = hashlib.sha256(
        f"{manifest.model_dump_json()}{done}{directory.path.resolve().name!a}".encode()
    ).hexdigest()
    return f"{manifest.id}-{state[:8]}"
