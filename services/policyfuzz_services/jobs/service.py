"""The job service, which runs where the store is and has the supervisor run each job.

`runtime/supervisor.py` queues, cancels and resumes jobs, also after a server's restart.

A job runs in a process of its own. That lets it be cancelled at any point, and keeps the global
state of torch and Matplotlib apart.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Protocol

from policyfuzz_services.domain import errors
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.summary import Manifest, Status
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.store import JobStore, StoredJob
from policyfuzz_services.jobs.summary import JobProgress, JobSummary
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.supervisor import Run, Supervisor, was_cut_off

_log = logging.getLogger(__name__)


class Jobs(Protocol):
    """The job service, in this process or over gRPC. jobs.proto is its specification."""

    def upload_files(self, chunks: Iterable[FileChunk]) -> str:
        """Stores a folder or a file as the input of one job, and returns its name as an input."""

    def manifest(self, campaign: str) -> Manifest:
        """Returns the manifest of a stored or uploaded campaign."""

    def submit(self, spec: JobSpec, job: str | None = None) -> JobSummary:
        """Queues a new job under the id `job`, or under one that is made up."""

    def resume(self, job: str) -> JobSummary:
        """Queues an interrupted or failed job again, and leaves any other as it is."""

    def watch(self, job: str) -> Iterator[JobSummary]:
        """Yields a job's summary several times a second, until and including the final one."""

    def cancel(self, job: str) -> JobSummary:
        """Stops a job, and returns its summary once it has stopped."""

    def summaries(self) -> list[JobSummary]:
        """Returns the summary of every job, in the order of their ids."""

    def result(self, job: str) -> str:
        """Returns the result of a finished job, as JSON."""

    def files(self, job: str) -> Iterator[FileChunk]:
        """Yields the files that a finished job wrote, each before those that refer to it."""


class LocalJobs:
    """The `Jobs` service in this process."""

    def __init__(self, store: JobStore, module: str, settings: object, at_once: int = 2) -> None:
        """Creates the service, and queues the jobs that the last server left unfinished.

        `module` is the child program of a job. It receives `settings` and a `JobSpec`, runs the job
        in its working folder, sends `JobProgress`, and at last the result as JSON, or an error.
        """
        self._store = store
        self._module, self._settings = module, settings
        self._supervisor = Supervisor(
            "job", at_once, lambda job: store.read(job).summary, self._unfinished_runs
        )
        self._supervisor.ensure_ready()

    def upload_files(self, chunks: Iterable[FileChunk]) -> str:
        """Stores a folder or a file as the input of one job, and returns its name."""
        return self._store.upload(chunks)

    def manifest(self, campaign: str) -> Manifest:
        """Returns the manifest of a stored or uploaded campaign."""
        return CampaignDirectory(self._store.find(campaign)).manifest

    def submit(self, spec: JobSpec, job: str | None = None) -> JobSummary:
        """Stores and queues a job, under the given name or a new one; returns its summary."""
        summary = JobSummary(
            id=job or generate_name(spec.kind),
            kind=spec.kind,
            status="queued",
            created=datetime.now(timezone.utc).isoformat(),
        )
        create = partial(self._store.create, summary, spec)
        return self._supervisor.submit(lambda: self._new_run(create().summary))

    def resume(self, job: str) -> JobSummary:
        """Queues an interrupted job again, and returns its summary."""
        return self._supervisor.resume(job, self._reopen)

    def watch(self, job: str) -> Iterator[JobSummary]:
        """Yields a job's summaries until it has ended."""
        return self._supervisor.watch(job)

    def cancel(self, job: str) -> JobSummary:
        """Interrupts a job, and returns its summary."""
        return self._supervisor.cancel(job)

    def summaries(self) -> list[JobSummary]:
        """Returns the summaries of all jobs. One that cannot be read is logged and left out."""
        summaries = []
        for job in self._store.ids():
            try:
                summaries.append(self._supervisor.summary(job))
            except errors.SetupError as error:
                # One damaged job must not keep the others from being listed or taken up.
                _log.warning("%s", error)
        return summaries

    def result(self, job: str) -> str:
        """Returns the result of a finished job, as JSON."""
        return self._read_finished(job).result

    def files(self, job: str) -> Iterator[FileChunk]:
        """Yields the files that a finished job wrote, in chunks."""
        return self._store.read_files(self._read_finished(job))

    def close(self) -> None:
        """Stops every job. The next service on this store goes on with them."""
        self._supervisor.close()

    def _read_finished(self, job: str) -> StoredJob:
        """Returns a stored job, and raises `ConflictError` if it has not finished."""
        if (stored := self._store.read(job)).summary.status != "finished":
            status = self._supervisor.summary(job).status
            raise errors.ConflictError(f"The job {job!r} has no result; it is {status}.")
        return stored

    def _new_run(self, summary: JobSummary) -> "_JobRun":
        """Returns a queued run of a stored job."""
        queued = summary.replace(status="queued", reason="", error="")
        return _JobRun(queued, self._store, self._module, self._settings)

    def _reopen(self, summary: JobSummary) -> "_JobRun":
        """Stores a stopped job as queued, and returns the run that continues it."""
        run = self._new_run(summary)
        self._store.write_summary(run.summary)
        return run

    def _unfinished_runs(self) -> list["_JobRun"]:
        """Returns a run for each job that the last server left unfinished, oldest first."""
        unfinished = sorted(filter(was_cut_off, self.summaries()), key=lambda job: job.created)
        return list(map(self._new_run, unfinished))


class _JobRun(Run[JobSummary]):
    """A job under the supervisor. It runs in a child process, which a request to stop kills."""

    def __init__(self, summary: JobSummary, store: JobStore, module: str, settings: object) -> None:
        super().__init__(summary)
        self._store = store
        self._module, self._settings = module, settings
        self._process: ChildProcess | None = None

    def execute(self) -> None:
        """Copies the inputs, runs the job in a child process, and stores its result and files."""
        job = self._store.stage_inputs(self._store.read(self.summary.id))
        self.summary = self.summary.replace(status="running")
        result = self._run_process(job)
        finished = self.summary.replace(status="finished", progress=JobProgress(share=1))
        job = self._store.collect_outputs(job).replace(summary=finished, result=result)
        self._store.write(job)
        self.summary = finished
        with suppress(OSError):
            self._store.remove_inputs(job)

    def store_ending(
        self, status: Status, reason: str, error: errors.PolicyfuzzError | None
    ) -> None:
        """Writes the final status, its reason and any error to the job's stored summary."""
        ending = self.summary.replace(status=status, reason=reason, error=str(error or ""))
        try:
            self._store.write_summary(ending)
        finally:
            self.summary = ending

    def describe_ending(self) -> str:
        """Returns a line for the log with the job's final status and any error."""
        return f"The {self.summary.kind} job is {self.summary.status}. {self.summary.error}"

    def request_stop(self, reason: str) -> None:
        """Asks the job to stop, and kills its process if it has one."""
        super().request_stop(reason)
        if self._process:
            self._process.kill()

    def _run_process(self, job: StoredJob) -> str:
        """Runs the job in a child process, follows its progress and returns its result as JSON."""
        folder = self._store.working_folder(job.summary.id)
        self._process = process = ChildProcess(ChildProgram(module=self._module, folder=folder))
        try:
            # A request that came before the process was known could not kill it.
            self.raise_if_stop_requested()
            with self._store.lock_copies_of_running_campaigns(job):
                process.send((self._settings, job.spec))
                while isinstance(message := process.receive(), JobProgress):
                    self.summary = self.summary.replace(progress=message)
        except EOFError:
            cause = process.cause_of_death()
            raise errors.InfrastructureError(
                f"The job's process died ({cause}); it may have run out of memory."
            ) from None
        finally:
            process.kill()
        if isinstance(message, Exception):
            raise message
        return str(message)
