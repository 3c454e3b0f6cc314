"""The supervisor, which queues, runs, watches, cancels, resumes and shuts down all long work.

A *run* is one campaign or one job. Each kind subclasses `Run`, which says how to do the work and
how to store its ending. Everything about threads, turns and stopping is in `Supervisor`.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Generic, Protocol, TypeVar

from policyfuzz_services.domain.errors import (
    InfrastructureError,
    LimitError,
    PolicyfuzzError,
    SetupError,
    UnavailableError,
    describe,
)
from policyfuzz_services.domain.summary import Status
from policyfuzz_services.runtime.logs import current_campaign, events

MAX_QUEUED = 256
_WATCH_SECONDS = 0.2
_RECOVERY_RETRY_SECONDS = 1.0
_log = logging.getLogger(__name__)


class RunSummary(Protocol):
    """The fields that the supervisor reads in the summary of a campaign or of a job."""

    @property
    def id(self) -> str:
        """The name of the campaign or the job."""

    @property
    def status(self) -> Status:
        """The state of the run, such as "queued", "running" or "finished"."""

    @property
    def reason(self) -> str:
        """Why the run ended; empty until then."""

    @property
    def active(self) -> bool:
        """Whether the run is queued or running."""


SummaryT = TypeVar("SummaryT", bound=RunSummary)


def was_cut_off(summary: RunSummary) -> bool:
    """Returns whether a stored run is unfinished only because its server died or shut down."""
    return summary.active or summary.reason in ("killed", "shutdown")


def failure_reason(error: Exception) -> str:
    """Returns the `reason` of a run that failed with `error`: "setup" or "failure"."""
    return "setup" if isinstance(error, SetupError) else "failure"


class Run(ABC, Generic[SummaryT]):
    """One campaign or job, from the moment that it is queued until it ends.

    Other threads read `summary` at any time. A run gives it a final status only after it has tried
    to store that status, since from then on the work may be resumed.
    """

    def __init__(self, summary: SummaryT) -> None:
        self.summary = summary
        self.stop_reason = ""
        """Why the run has been asked to stop: "cancelled" or "shutdown". Empty until then."""
        self.turn: Future[None] = Future()
        """The run's place in the supervisor's queue."""
        self.ended = threading.Event()

    @abstractmethod
    def execute(self) -> None:
        """Does the work and stores how it ended, keeping `summary` up to date meanwhile.

        If this raises, the supervisor calls `store_ending`.
        """

    @abstractmethod
    def store_ending(self, status: Status, reason: str, error: PolicyfuzzError | None) -> None:
        """Stores that the run was interrupted or has failed, and says so in `summary`.

        `summary` gets the status even if the store fails and this raises.
        """

    @abstractmethod
    def describe_ending(self) -> str:
        """Returns the line for the server's log that says how the run ended."""

    def request_stop(self, reason: str) -> None:
        """Asks the run to stop, without waiting for it. The first reason given is kept."""
        self.stop_reason = self.stop_reason or reason

    def raise_if_stop_requested(self) -> None:
        """Ends `execute` with an exception if the run has been asked to stop."""
        if self.stop_reason:
            raise InfrastructureError("The run was stopped.")


class Supervisor(Generic[SummaryT]):
    """Runs a limited number of runs at once, each on a thread, in the order of their arrival.

    All methods may be called from any thread.
    """

    def __init__(
        self,
        noun: str,
        at_once: int,
        read_summary: Callable[[str], SummaryT],
        recover: Callable[[], Iterable[Run[SummaryT]]] | None = None,
    ) -> None:
        """Creates a supervisor with an empty queue.

        Args:
            noun: What messages call a run: "campaign" or "job".
            at_once: How many runs execute while the others wait.
            read_summary: Returns the stored summary of a run that is not queued or running here.
            recover: Returns the runs that the last server on this store left unfinished.
        """
        self._noun = noun
        self._read_summary = read_summary
        self._recover = recover
        self._threads = ThreadPoolExecutor(at_once, thread_name_prefix=noun)
        self._runs: dict[str, Run[SummaryT]] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def submit(self, create: Callable[[], Run[SummaryT]]) -> SummaryT:
        """Queues a new run and returns its summary. `create` stores the run and returns it."""
        with self._lock:
            self.ensure_ready()
            self.refuse_if_queue_is_full()
            return self._enqueue(create())

    def resume(self, name: str, reopen: Callable[[SummaryT], Run[SummaryT]]) -> SummaryT:
        """Queues an interrupted or failed run again, and leaves any other as it is.

        `reopen` takes the present summary, stores the run as queued and returns it.
        """
        with self._lock:
            self.ensure_ready()
            summary = self.summary(name)
            if summary.active or summary.status == "finished":
                return summary
            return self.submit(lambda: reopen(summary))

    def summary(self, name: str) -> SummaryT:
        """Returns a run's present summary: the live one if it runs here, or else the stored one."""
        if run := self._runs.get(name):
            return run.summary
        # Under the lock, since a run is stored a moment before it is queued.
        with self._lock:
            run = self._runs.get(name)
            return run.summary if run else self._read_summary(name)

    def refresh(self, stored: SummaryT) -> SummaryT:
        """Returns the present summary of a run whose stored summary has just been read."""
        return self.summary(stored.id) if stored.active or stored.id in self._runs else stored

    def watch(self, name: str) -> Iterator[SummaryT]:
        """Yields a run's summary several times a second, until and including the final one.

        Raises `UnavailableError` if the supervisor shuts down before the run has ended.
        """
        if not (run := self._runs.get(name)):
            # Under the lock, since a run is stored a moment before it is queued.
            with self._lock:
                run = self._runs.get(name)
                summary = run.summary if run else self._read_summary(name)
        while run and not run.ended.is_set():
            if (summary := run.summary).active:
                yield summary
            run.ended.wait(_WATCH_SECONDS)
        if run:
            summary = run.summary
        if summary.reason == "shutdown" and self._closed.is_set():
            raise UnavailableError(
                f"The {self._noun} service has stopped; the {self._noun} goes on when it is back."
            )
        yield summary

    def cancel(self, name: str) -> SummaryT:
        """Stops a queued or running run, and returns its summary once it has stopped."""
        self.ensure_ready()
        with self._lock:
            run = self._runs.get(name)
            if not run:
                return self._read_summary(name)
        self._stop([run], "cancelled")
        return run.summary

    def count(self, status: str) -> int:
        """Returns how many runs here have the status "queued", or "running"."""
        return sum(run.summary.status == status for run in list(self._runs.values()))

    def refuse_if_queue_is_full(self) -> None:
        """Raises `LimitError` if no more runs may wait."""
        if self.count("queued") >= MAX_QUEUED:
            raise LimitError(f"{MAX_QUEUED} {self._noun}s are waiting already; try again later.")

    def ensure_ready(self) -> None:
        """Queues the last server's unfinished runs, once. Raises if this one is shutting down."""
        if self._recover is not None:
            with self._lock:
                if self._recover is not None and not self._closed.is_set():
                    for run in list(self._recover()):
                        self._enqueue(run)
                    self._recover = None
        if self._closed.is_set():
            raise UnavailableError(f"The {self._noun} service is stopping.")

    def recover_in_background(self) -> None:
        """Queues the last server's unfinished runs as soon as their store can be reached."""
        threading.Thread(target=self._retry_recovery, daemon=True).start()

    def sleep(self, seconds: float) -> None:
        """Waits for `seconds`, but raises `UnavailableError` as soon as a shutdown begins."""
        if self._closed.wait(seconds):
            self.ensure_ready()

    def close(self) -> None:
        """Refuses new runs, and stops all others with the reason "shutdown"."""
        with self._lock:
            self._closed.set()
        self._stop(list(self._runs.values()), "shutdown")
        self._threads.shutdown()

    def _enqueue(self, run: Run[SummaryT]) -> SummaryT:
        """Gives a run its place in the queue, and returns its summary as of now."""
        queued = run.summary
        run.turn = self._threads.submit(copy_context().run, self._supervise, run)
        self._runs[queued.id] = run
        return queued

    def _stop(self, runs: list[Run[SummaryT]], reason: str) -> None:
        """Asks the runs to stop, and waits until all have ended."""
        with self._lock:
            dequeued = [run for run in runs if not run.turn.cancelled() and run.turn.cancel()]
            for run in runs:
                run.request_stop(reason)
        for run in dequeued:
            # It only has to be marked as stopped, and that need not wait for a turn.
            copy_context().run(self._supervise, run)
        for run in runs:
            run.ended.wait()

    def _supervise(self, run: Run[SummaryT]) -> None:
        """Executes a run on this thread, logs its ending and wakes those who wait for it."""
        name = run.summary.id
        current_campaign.set(name)
        is_stored = False
        try:
            self._execute(run)
            is_stored = True
        except (PolicyfuzzError, OSError) as error:
            _log.debug("Cannot store how %s ended", name, exc_info=error)
        finally:
            events.info("%s", run.describe_ending())
            with self._lock:
                # If the store has failed, only the run in memory tells how it ended.
                if is_stored and self._runs.get(name) is run:
                    del self._runs[name]
            run.ended.set()

    def _execute(self, run: Run[SummaryT]) -> None:
        """Executes a run, and stores an exception from it as an interruption or a failure."""
        try:
            run.raise_if_stop_requested()
            run.execute()
        except Exception as error:
            _log.debug("The %s %s stopped", self._noun, run.summary.id, exc_info=error)
            if run.stop_reason:
                run.store_ending("interrupted", run.stop_reason, None)
            elif isinstance(error, PolicyfuzzError):
                run.store_ending("failed", failure_reason(error), error)
            else:
                cause = InfrastructureError(f"The {self._noun} broke: {describe(error)}.")
                run.store_ending("failed", failure_reason(cause), cause)

    def _retry_recovery(self) -> None:
        """Tries to queue the unfinished runs until their store answers or a shutdown begins."""
        while not self._closed.is_set():
            try:
                self.ensure_ready()
                return
            except UnavailableError:
                self._closed.wait(_RECOVERY_RETRY_SECONDS)
            except PolicyfuzzError as error:
                events.error("Cannot look for unfinished %ss. %s", self._noun, error)
                return
