"""The campaign service: it checks and stores new campaigns, and has the supervisor run them.

`runtime/supervisor.py` queues, cancels and resumes campaigns, also after a server's restart.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.engine import CampaignRun
from policyfuzz_services.campaign.preflight import run_full_preflight, run_preflight
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.errors import PolicyfuzzError
from policyfuzz_services.domain.services import FileChunk, ignore_progress
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, Resources
from policyfuzz_services.domain.summary import Finding, Manifest, Summary
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.retries import make_retrier
from policyfuzz_services.runtime.supervisor import Supervisor, was_cut_off

T = TypeVar("T")

# While a caller waits for the answer; less than the deadline of its call.
_CALL_PATIENCE_SECONDS = 20.0


class LocalCampaigns:
    """The `Campaigns` service in this process, where each campaign runs on a thread."""

    def __init__(
        self,
        backends: Backends,
        at_once: int = 4,
        has_gate: bool = False,
        *,
        submission_backends: Backends | None = None,
        check_upload: Callable[[bytes], None] | None = None,
        recover: bool = False,
    ) -> None:
        """Creates the service.

        Args:
            backends: The services that campaigns run on.
            at_once: How many campaigns run while the others wait their turn.
            has_gate: Whether the campaigns are part of a verdict. If so, an agent that nearly
                always fails is not refused.
            submission_backends: Used in place of `backends` for new specs, if those deserve less
                trust than stored campaigns. Both must have the same metrics service.
            check_upload: Raises for an uploaded bundle that must not be stored.
            recover: Whether to go on with what the last server on this store left unfinished.
        """
        self._backends = backends
        self._submission_backends = submission_backends or backends
        self._metrics = backends.metrics
        self._has_gate = has_gate
        self._check_upload = check_upload
        self.supervisor = Supervisor(
            "campaign", at_once, self._read_summary, self._unfinished_runs if recover else None
        )

    def upload(self, bundle: bytes) -> str:
        """Stores a policy bundle after the upload check, if any, and returns its hash."""
        if self._check_upload:
            self._check_upload(bundle)
        return self._call_with_retries(self._metrics.put_policy, bundle)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the environment's spaces, horizon and defaults, from the simulation service."""
        return self._call_with_retries(self._submission_backends.simulation.describe, env)

    def check(
        self, spec: CampaignSpec, progress: Callable[[str], None] = ignore_progress
    ) -> list[Finding]:
        """Runs the full preflight on a spec, and returns its findings without starting it."""
        if not (spec.strategy or spec.settings):
            # The default strategy takes seconds to import, and has nothing to check.
            spec = spec.replace(strategy="random")
        preflight = partial(run_full_preflight, progress=progress)
        return self._call_with_retries(self._preflight, spec, preflight)

    def submit(self, spec: CampaignSpec, campaign: str | None = None) -> Summary:
        """Runs the preflight, stores and queues the campaign, and returns its first summary."""
        self.supervisor.refuse_if_queue_is_full()
        preflight = partial(run_preflight, has_gate=self._has_gate)
        manifest = self._call_with_retries(self._preflight, spec, preflight)
        return self.supervisor.submit(partial(self._create, manifest, campaign))

    def resume(self, campaign: str, resources: Resources) -> Summary:
        """Queues an interrupted campaign, to continue from its last checkpoint."""
        reopen = partial(self._reopen, resources=resources)
        return self._call_with_retries(self.supervisor.resume, campaign, reopen)

    def watch(self, campaign: str) -> Iterator[Summary]:
        """Yields a campaign's summaries until it has ended."""
        # This first look waits for a metrics service that is restarting.
        self._call_with_retries(self.supervisor.summary, campaign)
        yield from self.supervisor.watch(campaign)

    def cancel(self, campaign: str) -> Summary:
        """Interrupts a campaign, which can be resumed later, and returns its summary."""
        return self._call_with_retries(self.supervisor.cancel, campaign)

    def summaries(self) -> list[Summary]:
        """Returns the summaries of all stored campaigns, with the running ones up to date."""
        return self._call_with_retries(
            lambda: list(map(self.supervisor.refresh, self._metrics.summarise_all()))
        )

    def download(self, campaign: str) -> Iterator[FileChunk]:
        """Yields the files of a campaign's directory, in chunks."""
        return self._metrics.read_files(campaign)

    def close(self) -> None:
        """Stops every campaign at a checkpoint."""
        self.supervisor.close()

    def _call_with_retries(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls `function`, and calls it again while a service that it needs is restarting."""

        def attempt() -> T:
            """Calls the function once, unless the service is shutting down."""
            # Before any answer, or a campaign that is about to go on would be reported as killed.
            self.supervisor.ensure_ready()
            return function(*arguments)

        patience = min(self._backends.patience, _CALL_PATIENCE_SECONDS)
        return make_retrier(patience, self.supervisor.sleep)(attempt)

    def _preflight(self, spec: CampaignSpec, check: Callable[[Manifest, Runner], T]) -> T:
        """Resolves a spec into a manifest, and returns what `check` makes of that."""
        backends = self._submission_backends
        manifest = resolve(spec, backends)
        with Runner(backends.simulation, spec.workers or backends.workers) as runner:
            return check(manifest, runner)

    def _create(self, manifest: Manifest, name: str | None) -> CampaignRun:
        """Stores a new campaign as queued, and returns its run. Without a name, one is made up."""
        env, strategy = manifest.spec.env.name, manifest.spec.strategy
        name = name or generate_name(env, strategy)
        summary = Summary(id=name, status="queued", env=env, strategy=strategy)
        self._metrics.create(manifest, summary)
        return CampaignRun(summary, self._submission_backends, Resources())

    def _reopen(self, summary: Summary, resources: Resources) -> CampaignRun:
        """Stores a stopped campaign as queued, and returns the run that continues it.

        A campaign that cannot go on is refused here, and stays as it is.
        """
        manifest, checkpoint = self._metrics.reopen(summary.id)
        try:
            for policy in manifest.spec.policies:
                self._backends.simulation.describe(manifest.spec.env.with_wrappers_of(policy))
        except PolicyfuzzError:
            self._metrics.commit(replace(checkpoint, summary=summary))
            raise
        if checkpoint.summary.status != "finished":
            # Stored, so that a restart does not forget it while it waits.
            queued = checkpoint.summary.replace(status="queued", reason="")
            self._metrics.commit(replace(checkpoint, summary=queued))
        return CampaignRun(summary, self._backends, resources)

    def _read_summary(self, campaign: str) -> Summary:
        """Returns the stored summary of a campaign that this service is not running."""
        stored = self._metrics.summarise(campaign)
        # The metrics service may still hold the lock for a campaign service that has died.
        return stored.killed() if stored.active else stored

    def _unfinished_runs(self) -> list[CampaignRun]:
        """Returns a run for each campaign that the last server on this store left unfinished."""
        unfinished = filter(was_cut_off, self._metrics.summarise_all())
        return [CampaignRun(summary, self._backends, Resources()) for summary in unfinished]
