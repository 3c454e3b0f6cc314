"""The campaign service, in the caller's process: each campaign runs on a thread of its own."""

import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from policyfuzz_services.campaign import preflight
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.crew import Crew, retrying
from policyfuzz_services.campaign.engine import Control, failure, run_campaign
from policyfuzz_services.campaign.resolve import library_versions, resolve
from policyfuzz_services.core.errors import InfrastructureError, PolicyfuzzError, describe
from policyfuzz_services.core.services import FileChunk
from policyfuzz_services.core.spec import CampaignSpec, Resources
from policyfuzz_services.core.summary import Finding, Manifest, Status, Summary

_WATCH_SECONDS = 0.2
_log = logging.getLogger(__name__)


@dataclass
class _Run(Control):
    ended: threading.Event = field(default_factory=threading.Event)


class LocalCampaigns:
    def __init__(self, backends: Backends, at_once: int = 4) -> None:
        """Campaigns beyond `at_once` wait their turn."""
        self._backends = backends
        self._metrics = backends.metrics
        self._turns = threading.Semaphore(at_once)
        self._runs: dict[str, _Run] = {}
        self._lock = threading.Lock()

    def upload(self, bundle: bytes) -> str:
        return self._metrics.put_policy(bundle)

    def check(self, spec: CampaignSpec) -> list[Finding]:
        with self._crew(spec) as crew:
            return preflight.examine(resolve(spec, self._backends), crew)

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        manifest = resolve(spec, self._backends)
        with self._crew(spec) as crew:
            preflight.refuse_implausible(manifest, crew)
        strategy = manifest.spec.strategy
        name = campaign or new_name(spec.env.name, strategy)
        summary = Summary(id=name, status="queued", env=spec.env.name, strategy=strategy)
        with self._lock:
            self._metrics.create(manifest, summary)
            return self._start(summary, Resources())

    def resume(self, campaign: str, resources: Resources) -> Summary:
        with self._lock:
            summary = self._current(campaign)
            if summary.active or summary.status == "finished":
                return summary
            # A campaign that cannot go on is refused here, and stays as it is.
            manifest, checkpoint = self._metrics.reopen(campaign)
            try:
                for policy in manifest.spec.policies:
                    self._backends.simulation.describe(manifest.spec.env.seen_by(policy))
            except PolicyfuzzError:
                self._metrics.commit(replace(checkpoint, summary=summary))
                raise
            return self._start(summary.replace(status="queued", reason=""), resources)

    def watch(self, campaign: str) -> Iterator[Summary]:
        run = self._runs.get(campaign)
        while run and not run.ended.is_set():
            yield run.summary
            run.ended.wait(_WATCH_SECONDS)
        yield run.summary if run else self._current(campaign)

    def cancel(self, campaign: str) -> Summary:
        if not (run := self._runs.get(campaign)):
            return self._current(campaign)
        run.stop_reason = "cancelled"
        run.ended.wait()
        return run.summary

    def summaries(self) -> list[Summary]:
        return [self._current(stored.id, stored) for stored in self._metrics.summarise_all()]

    def download(self, campaign: str) -> Iterator[FileChunk]:
        return self._metrics.read_files(campaign)

    def close(self) -> None:
        """Stops every campaign at a checkpoint."""
        runs = list(self._runs.values())
        for run in runs:
            run.stop_reason = run.stop_reason or "shutdown"
        for run in runs:
            run.ended.wait()

    def _crew(self, spec: CampaignSpec) -> Crew:
        return Crew(self._backends.simulation, spec.workers or self._backends.workers)

    def _current(self, campaign: str, stored: Summary | None = None) -> Summary:
        if run := self._runs.get(campaign):
            return run.summary
        if stored is None or stored.active:
            stored = self._metrics.summarise(campaign)
        # The metrics service may still hold the lock for a campaign service that has died.
        return stored.killed() if stored.active else stored

    def _start(self, summary: Summary, resources: Resources) -> Summary:
        run = self._runs[summary.id] = _Run(summary)
        threading.Thread(target=self._run, args=(run, resources), daemon=True).start()
        return summary

    def _run(self, run: _Run, resources: Resources) -> None:
        campaign = run.summary.id
        try:
            run.summary = self._run_in_turn(run, resources)
        except Exception as error:
            _log.debug("The campaign %s failed", campaign, exc_info=error)
            known = error if isinstance(error, PolicyfuzzError) else None
            cause = known or InfrastructureError(f"The campaign broke: {describe(error)}.")
            run.summary = self._end(run.summary, *failure(cause))
        finally:
            with self._lock:
                # The store may have been what failed, and then only this record tells of it.
                if run.summary.reason != "failure" and self._runs[campaign] is run:
                    del self._runs[campaign]
            run.ended.set()

    def _run_in_turn(self, run: _Run, resources: Resources) -> Summary:
        while not self._turns.acquire(timeout=_WATCH_SECONDS):
            if run.stop_reason:
                return self._end(run.summary, "interrupted", run.stop_reason)
        try:
            retry = retrying(self._backends.patience, time.sleep, sessions=True)
            return retry(self._attempt, run, resources)
        finally:
            self._turns.release()

    def _attempt(self, run: _Run, resources: Resources) -> Summary:
        if run.stop_reason:
            return self._end(run.summary, "interrupted", run.stop_reason)
        manifest, checkpoint = self._metrics.reopen(run.summary.id)
        # The last attempt may have finished, and lost only the answer to its commit.
        if checkpoint.summary.status == "finished":
            self._metrics.commit(checkpoint)
            return checkpoint.summary
        _warn_of_other_libraries(manifest)
        running = checkpoint.summary.replace(status="running", reason="")
        self._metrics.commit(replace(checkpoint, summary=running))
        spec = manifest.spec.replace(**resources.model_dump(exclude_none=True))
        return run_campaign(manifest.replace(spec=spec), checkpoint, self._backends, run)

    def _end(self, latest: Summary, status: Status, reason: str, *remarks: str) -> Summary:
        """Gives the last checkpoint a final status, as far as the store allows."""
        ending = {"status": status, "reason": reason, "remarks": list(remarks)}
        try:
            _, checkpoint = self._metrics.reopen(latest.id)
            latest = checkpoint.summary.replace(**ending)
            self._metrics.commit(replace(checkpoint, summary=latest))
        except PolicyfuzzError as error:
            _log.debug("Cannot store how %s ended", latest.id, exc_info=error)
        return latest.replace(**ending)


def new_name(env: str, strategy: str | None) -> str:
    words = [
        env.rpartition(":")[2],
        strategy,
        f"{datetime.now():%Y%m%d-%H%M%S}",
        secrets.token_hex(2),
    ]
    return re.sub(r"[^\w.-]+", "_", "-".join(word[:60] for word in words if word))


def _warn_of_other_libraries(manifest: Manifest) -> None:
    now = library_versions()
    changed = [name for name, then in manifest.versions.items() if now.get(name, then) != then]
    if changed:
        _log.warning(
            "The campaign began with other versions of %s, so its digest may differ from that of "
            "an unbroken run.",
            ", ".join(changed),
        )
