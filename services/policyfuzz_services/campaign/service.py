"""The campaign service, in the caller's process: a campaign runs on a thread of its own.

The campaign service on a server: checks uploads, and restores campaigns after a restart.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.checkpointer import lasting_notices
from policyfuzz_services.campaign.engine import Control, failure, run_campaign
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import (
    InfrastructureError,
    LimitError,
    PolicyfuzzError,
    UnavailableError,
    describe,
)
from policyfuzz_services.domain.notices.campaigns import RESUMED_WITH_CHANGES
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.services import FileChunk
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Finding, Manifest, Status, Summary
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.identity import changed_dependencies
from policyfuzz_services.runtime.logs import current_campaign, events
from policyfuzz_services.runtime.retries import make_retrier

T = TypeVar("T")

MOST_WAITING = 256
_WATCH_SECONDS = 0.2
# While a caller waits for the answer; less than the deadline of its call.
_BRIEF_PATIENCE_SECONDS = 20.0
_log = logging.getLogger(__name__)


@dataclass
class _Run(Control):
    turn: Future[None] = field(default_factory=Future)
    ended: threading.Event = field(default_factory=threading.Event)


class LocalCampaigns:
    def __init__(self, backends: Backends, at_once: int = 4, has_gate: bool = False) -> None:
        """Campaigns beyond `at_once` wait their turn, in the order of their arrival.

        `has_gate` says that they are part of a verdict, which a hopeless agent gets too.
        """
        self._refuse_implausible = partial(preflight.run_preflight, has_gate=has_gate)
        self._backends = backends
        self._metrics = backends.metrics
        self._patience = min(backends.patience, _BRIEF_PATIENCE_SECONDS)
        self._turns = ThreadPoolExecutor(at_once, thread_name_prefix="campaign")
        self._runs: dict[str, _Run] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def upload(self, bundle: bytes) -> str:
        return self._patiently(self._metrics.put_policy, bundle)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        return self._patiently(self._backends.simulation.describe, env)

    def check(self, spec: CampaignSpec) -> list[Finding]:
        return self._patiently(lambda: self._preflight(spec, preflight.examine))

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        self._refuse_crowding()
        manifest = self._patiently(self._preflight, spec, self._refuse_implausible)
        strategy = manifest.spec.strategy
        name = campaign or generate_name(spec.env.name, strategy)
        summary = Summary(id=name, status="queued", env=spec.env.name, strategy=strategy)
        with self._lock:
            self._get_ready()
            self._metrics.create(manifest, summary)
            return self._start(summary, Resources())

    def resume(self, campaign: str, resources: Resources) -> Summary:
        return self._patiently(self._resume, campaign, resources)

    def watch(self, campaign: str) -> Iterator[Summary]:
        run = self._patiently(self._runs.get, campaign)
        while run and not run.ended.is_set():
            yield run.summary
            run.ended.wait(_WATCH_SECONDS)
        yield run.summary if run else self._patiently(self._current, campaign)

    def cancel(self, campaign: str) -> Summary:
        if not (run := self._patiently(self._runs.get, campaign)):
            return self._patiently(self._current, campaign)
        self._stop([run], "cancelled")
        return run.summary

    def summaries(self) -> list[Summary]:
        return self._patiently(
            lambda: [self._current(stored.id, stored) for stored in self._metrics.summarise_all()]
        )

    def download(self, campaign: str) -> Iterator[FileChunk]:
        return self._metrics.read_files(campaign)

    def count(self, status: str) -> int:
        """Counts the campaigns that are queued, or running."""
        return sum(run.summary.status == status for run in list(self._runs.values()))

    def close(self) -> None:
        """Stops every campaign at a checkpoint."""
        with self._lock:
            self._closed.set()
        self._stop(list(self._runs.values()), "shutdown")
        self._turns.shutdown()

    def _get_ready(self) -> None:
        if self._closed.is_set():
            raise UnavailableError("The campaign service is stopping.")

    def _patiently(self, work: Callable[..., T], *arguments: Any) -> T:
        """Does a caller's work, again if a service that it needs is restarting."""

        def attempt() -> T:
            self._get_ready()
            return work(*arguments)

        def pause(seconds: float) -> None:
            if self._closed.wait(seconds):
                self._get_ready()

        return make_retrier(self._patience, pause)(attempt)

    def _refuse_crowding(self) -> None:
        if self.count("queued") >= MOST_WAITING:
            raise LimitError(f"{MOST_WAITING} campaigns are waiting already; try again later.")

    def _preflight(self, spec: CampaignSpec, examine: Callable[[Manifest, Runner], T]) -> T:
        manifest = resolve(spec, self._backends)
        with Runner(self._backends.simulation, spec.workers or self._backends.workers) as runner:
            return examine(manifest, runner)

    def _resume(self, campaign: str, resources: Resources) -> Summary:
        with self._lock:
            self._get_ready()
            summary = self._current(campaign)
            if summary.active or summary.status == "finished":
                return summary
            self._refuse_crowding()
            # A campaign that cannot go on is refused here, and stays as it is.
            manifest, checkpoint = self._metrics.reopen(campaign)
            try:
                for policy in manifest.spec.policies:
                    self._backends.simulation.describe(manifest.spec.env.seen_by(policy))
            except PolicyfuzzError:
                self._metrics.commit(replace(checkpoint, summary=summary))
                raise
            if checkpoint.summary.status != "finished":
                # Stored, so that a restart does not forget it while it waits.
                queued = checkpoint.summary.replace(status="queued", reason="")
                self._metrics.commit(replace(checkpoint, summary=queued))
            return self._start(summary.replace(status="queued", reason=""), resources)

    def _current(self, campaign: str, stored: Summary | None = None) -> Summary:
        if run := self._runs.get(campaign):
            return run.summary
        if stored and not stored.active:
            return stored
        # Under the lock, since a campaign is stored a moment before it is started.
        with self._lock:
            if run := self._runs.get(campaign):
                return run.summary
            stored = self._metrics.summarise(campaign)
        # The metrics service may still hold the lock for a campaign service that has died.
        return stored.killed() if stored.active else stored

    def _start(self, summary: Summary, resources: Resources) -> Summary:
        run = _Run(summary)
        run.turn = self._turns.submit(copy_context().run, self._run, run, resources)
        self._runs[summary.id] = run
        return summary

    def _stop(self, runs: list[_Run], reason: str) -> None:
        with self._lock:
            waiting = [run for run in runs if not run.turn.cancelled() and run.turn.cancel()]
            for run in runs:
                run.stop_reason = run.stop_reason or reason
        for run in waiting:
            # It only has to be marked as stopped, and that need not wait for a turn.
            copy_context().run(self._run, run, Resources())
        for run in runs:
            run.ended.wait()

    def _run(self, run: _Run, resources: Resources) -> None:
        campaign = run.summary.id
        current_campaign.set(campaign)
        try:
            retry = make_retrier(self._backends.patience, progress=lambda: run.checkpointed)
            run.summary = retry(self._attempt, run, resources)
        except Exception as error:
            _log.debug("The campaign %s failed", campaign, exc_info=error)
            known = error if isinstance(error, PolicyfuzzError) else None
            cause = known or InfrastructureError(f"The campaign broke: {describe(error)}.")
            run.summary = self._end(run.summary, *failure(cause))
        finally:
            end = run.summary
            outcome = f"{end.status} ({end.reason}) after {end.tests} tests, {end.crashes} crashes"
            events.info("Ended: %s. %s", outcome, " ".join(end.remarks))
            with self._lock:
                # The store may have been what failed, and then only this record tells of it.
                if run.summary.reason != "failure" and self._runs[campaign] is run:
                    del self._runs[campaign]
            run.ended.set()

    def _attempt(self, run: _Run, resources: Resources) -> Summary:
        if run.stop_reason:
            return self._end(run.summary, "interrupted", run.stop_reason)
        manifest, checkpoint = self._metrics.reopen(run.summary.id)
        # The last attempt may have finished, and lost only the answer to its commit.
        if checkpoint.summary.status == "finished":
            self._metrics.commit(checkpoint)
            return checkpoint.summary
        if changed := changed_dependencies(manifest, self._backends.code):
            noted = checkpoint.summary.with_notices([RESUMED_WITH_CHANGES(changed=changed)])
            checkpoint = replace(checkpoint, summary=noted)
        running = checkpoint.summary.replace(status="running", reason="")
        self._metrics.commit(replace(checkpoint, summary=running))
        run.summary, run.checkpointed = running, running.tests
        events.info("Running from test %d.", running.tests)
        spec = manifest.spec.replace(**resources.model_dump(exclude_none=True))
        return run_campaign(manifest.replace(spec=spec), checkpoint, self._backends, run)

    def _end(self, latest: Summary, status: Status, reason: str, *notices: Notice) -> Summary:
        """Gives the last checkpoint a final status, as far as the store allows."""
        ending: dict[str, Any] = {"status": status, "reason": reason, "notices": list(notices)}
        try:
            _, checkpoint = self._metrics.reopen(latest.id)
            ending["notices"] += lasting_notices(checkpoint.summary)
            if checkpoint.summary.status == "finished":
                ending = {}
            latest = checkpoint.summary.replace(**ending)
            self._metrics.commit(replace(checkpoint, summary=latest))
        except PolicyfuzzError as error:
            _log.debug("Cannot store how %s ended", latest.id, exc_info=error)
        return latest.replace(**ending)


_RETRY_SECONDS = 1.0


class RecoveringCampaigns(LocalCampaigns):
    """Carries on with the campaigns that the last server on this store left unfinished."""

    def __init__(self, backends: Backends, at_once: int, vet: Callable[[bytes], None]) -> None:
        """`vet` raises for an upload that is not to be stored."""
        super().__init__(backends, at_once)
        self._vet = vet
        self._recovered = False

    def carry_on(self) -> None:
        """Starts the unfinished campaigns as soon as the metrics service answers."""
        threading.Thread(target=self._recover_soon, daemon=True).start()

    def upload(self, bundle: bytes) -> str:
        self._vet(bundle)
        return super().upload(bundle)

    def watch(self, campaign: str) -> Iterator[Summary]:
        for summary in super().watch(campaign):
            if summary.reason == "shutdown":
                raise UnavailableError(
                    "The campaign service has stopped; the campaign goes on when it is back."
                )
            yield summary

    def _get_ready(self) -> None:
        # Before any answer, or a campaign that is about to go on would be reported as killed.
        if not self._recovered:
            self._recover()
        super()._get_ready()

    def _recover(self) -> None:
        with self._lock:
            if self._recovered or self._closed.is_set():
                return
            for stored in self._metrics.summarise_all():
                if stored.active or stored.reason in ("killed", "shutdown"):
                    self._start(stored.replace(status="queued", reason=""), Resources())
            self._recovered = True

    def _recover_soon(self) -> None:
        while not self._closed.is_set():
            try:
                self._get_ready()
            except UnavailableError:
                self._closed.wait(_RETRY_SECONDS)
                continue
            except PolicyfuzzError as error:
                events.error("Cannot look for unfinished campaigns. %s", error)
            return
