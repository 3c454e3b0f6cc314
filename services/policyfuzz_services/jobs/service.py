"""The job service, beside the store. Each job runs in a process of its own.

That lets one be cancelled at any point, and keeps the global state of torch and Matplotlib apart.
"""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Protocol

from policyfuzz_services.domain.errors import (
    ConflictError,
    InfrastructureError,
    LimitError,
    PolicyfuzzError,
    SetupError,
    UnavailableError,
    describe,
)
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.store import JobStore, StoredJob
from policyfuzz_services.jobs.summary import JobProgress, JobSummary
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.child import ChildProcess, ChildProgram
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.logs import current_campaign, events


class Jobs(Protocol):
    def upload_files(self, chunks: Iterable[FileChunk]) -> str: ...

    def manifest(self, campaign: str) -> Manifest: ...

    def submit(self, spec: JobSpec, job: str | None = None) -> JobSummary: ...

    def resume(self, job: str) -> JobSummary: ...

    def watch(self, job: str) -> Iterator[JobSummary]: ...

    def cancel(self, job: str) -> JobSummary: ...

    def summaries(self) -> list[JobSummary]: ...

    def result(self, job: str) -> str:
        """As JSON."""

    def files(self, job: str) -> Iterator[FileChunk]: ...


MOST_WAITING = 256
_WATCH_SECONDS = 0.2
_log = logging.getLogger(__name__)


@dataclass
class _Run:
    summary: JobSummary
    turn: Future[None] = field(default_factory=Future)
    ended: threading.Event = field(default_factory=threading.Event)
    process: ChildProcess | None = None
    stop_reason: str = ""


class LocalJobs:
    def __init__(self, store: JobStore, module: str, settings: object, at_once: int = 2) -> None:
        """Takes up the jobs that the last server on this store left unfinished.

        `module` is a child program. It receives `settings` and a `JobSpec`, runs the job in its
        working folder, sends `JobProgress`, and at last the result as JSON, or an error.
        """
        self._store = store
        self._module, self._settings = module, settings
        self._turns = ThreadPoolExecutor(at_once, thread_name_prefix="job")
        self._runs: dict[str, _Run] = {}
        self._lock = threading.RLock()
        self._is_closed = False
        for summary in sorted(self.summaries(), key=lambda own: own.created):
            if summary.active:
                self._start(summary)

    def upload_files(self, chunks: Iterable[FileChunk]) -> str:
        return self._store.upload(chunks)

    def manifest(self, campaign: str) -> Manifest:
        return CampaignDirectory(self._store.find(campaign)).manifest

    def submit(self, spec: JobSpec, job: str | None = None) -> JobSummary:
        summary = JobSummary(
            id=job or generate_name(spec.kind),
            kind=spec.kind,
            status="queued",
            created=datetime.now(timezone.utc).isoformat(),
        )
        with self._lock:
            self._refuse_unless_ready()
            self._store.create(summary, spec)
            return self._start(summary)

    def resume(self, job: str) -> JobSummary:
        with self._lock:
            if (summary := self._current(job)).active or summary.status == "finished":
                return summary
            self._refuse_unless_ready()
            queued = summary.replace(status="queued", reason="", error="")
            self._store.write(self._store.read(job).replace(summary=queued))
            return self._start(queued)

    def watch(self, job: str) -> Iterator[JobSummary]:
        run = self._runs.get(job)
        while run and not run.ended.is_set():
            yield run.summary
            run.ended.wait(_WATCH_SECONDS)
        if (summary := run.summary if run else self._current(job)).active:
            raise UnavailableError("The job service has stopped; the job goes on when it is back.")
        yield summary

    def cancel(self, job: str) -> JobSummary:
        if run := self._runs.get(job):
            self._stop([run], "cancelled")
        return self._current(job)

    def summaries(self) -> list[JobSummary]:
        summaries = []
        for job in self._store.ids():
            try:
                summaries.append(self._current(job))
            except SetupError as error:
                # One damaged job must not keep the others from being listed or taken up.
                _log.warning("%s", error)
        return summaries

    def result(self, job: str) -> str:
        return self._finished(job).result

    def files(self, job: str) -> Iterator[FileChunk]:
        return self._store.chunks(self._finished(job))

    def close(self) -> None:
        """Its jobs stay stored as unfinished."""
        with self._lock:
            self._is_closed = True
        self._stop(list(self._runs.values()), "shutdown")
        self._turns.shutdown()

    def _finished(self, job: str) -> StoredJob:
        if (stored := self._store.read(job)).summary.status != "finished":
            raise ConflictError(
                f"The job {job!r} has no result; it is {self._current(job).status}."
            )
        return stored

    def _current(self, job: str) -> JobSummary:
        return run.summary if (run := self._runs.get(job)) else self._store.read(job).summary

    def _refuse_unless_ready(self) -> None:
        if self._is_closed:
            raise UnavailableError("The job service is stopping.")
        if sum(run.summary.status == "queued" for run in self._runs.values()) >= MOST_WAITING:
            raise LimitError(f"{MOST_WAITING} jobs are waiting already; try again later.")

    def _start(self, summary: JobSummary) -> JobSummary:
        queued = summary.replace(status="queued")
        with self._lock:
            self._runs[summary.id] = run = _Run(queued)
            run.turn = self._turns.submit(copy_context().run, self._run, run)
        return queued

    def _stop(self, runs: list[_Run], reason: str) -> None:
        with self._lock:
            waiting = [run for run in runs if not run.turn.cancelled() and run.turn.cancel()]
            for run in runs:
                run.stop_reason = run.stop_reason or reason
                if run.process:
                    run.process.kill()
        for run in waiting:
            copy_context().run(self._run, run)
        for run in runs:
            run.ended.wait()

    def _run(self, run: _Run) -> None:
        name = run.summary.id
        current_campaign.set(name)
        is_stored = False
        try:
            try:
                job = self._attempt(run)
            except Exception as error:
                _log.debug("The job %s failed", name, exc_info=error)
                if run.stop_reason == "shutdown":
                    return
                run.summary = _ended_by(error, run)
                job = self._store.read(name).replace(summary=run.summary)
            self._store.write(job)
            run.summary, is_stored = job.summary, True
            if job.summary.status == "finished":
                self._store.tidy(job)
        except (PolicyfuzzError, OSError) as error:
            if not is_stored:
                run.summary = _ended_by(error, run)
        finally:
            events.info(
                "The %s job is %s. %s", run.summary.kind, run.summary.status, run.summary.error
            )
            with self._lock:
                # If the store has failed, only this record tells of it.
                if is_stored and self._runs.get(name) is run:
                    del self._runs[name]
            run.ended.set()

    def _attempt(self, run: _Run) -> StoredJob:
        name = run.summary.id
        _refuse_if_stopped(run)
        job = self._store.stage(self._store.read(name))
        run.summary = run.summary.replace(status="running")
        with self._lock:
            _refuse_if_stopped(run)
            run.process = child = ChildProcess(
                ChildProgram(module=self._module, folder=self._store.folder(name))
            )
        try:
            with self._store.locked_like_sources(job):
                child.send((self._settings, job.spec))
                result = _follow(child, run)
        finally:
            child.kill()
        summary = run.summary.replace(status="finished", progress=JobProgress(share=1))
        return self._store.collect(job).replace(summary=summary, result=result)


def _follow(child: ChildProcess, run: _Run) -> str:
    try:
        while isinstance(message := child.receive(), JobProgress):
            run.summary = run.summary.replace(progress=message)
    except EOFError:
        raise InfrastructureError(
            f"The job's process died ({child.cause_of_death()}); it may have run out of memory."
        ) from None
    if isinstance(message, Exception):
        raise message
    return str(message)


def _refuse_if_stopped(run: _Run) -> None:
    if run.stop_reason:
        raise UnavailableError("The job was stopped.")


def _ended_by(error: Exception, run: _Run) -> JobSummary:
    if run.stop_reason:
        return run.summary.replace(status="interrupted", reason=run.stop_reason)
    known = isinstance(error, PolicyfuzzError)
    return run.summary.replace(
        status="failed",
        reason="setup" if isinstance(error, SetupError) else "failure",
        error=str(error) if known else f"The job broke: {describe(error)}.",
    )
