"""What a running job is given: services, evaluators with their cache, and progress reports."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.notices.notice import unknown_code_message
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.jobs.registry import JOBS, JobSpec
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.job_results import cache_folder
from policyfuzz_services.rollout.episode_cache import EpisodeCache, claim_cache
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.random_cases import held_out_spec
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.user_code import CodeAccess

# Before this much of a stage is done, its pace says little.
_MIN_SHARE, _MIN_SECONDS = 0.01, 0.5


class JobContext:
    """The resources of one attempt at a job. They close with the `ExitStack` that it is given."""

    def __init__(
        self,
        kind: str,
        backends: Callable[[], Backends],
        code: CodeAccess,
        listener: Callable[[JobProgress], None],
        opened: ExitStack,
        lasting_folder: Path | None = None,
    ) -> None:
        """Makes the context of a job of the kind `kind`, without starting any service.

        Args:
            backends: Starts the services. Only a job that runs episodes calls it.
            lasting_folder: On a server, the folder for the cache. It outlasts an attempt, which
                the job's working folder does not.
        """
        self.code, self.lasting_folder, self._kind = code, lasting_folder, kind
        self.sensitivity: float | None = None
        """The `sensitivity` for all evaluators, of which only the first checks a shared cache."""
        self._caches: dict[Path, EpisodeCache | None] = {}
        # Entered first, so that the caches close after everything that writes to them.
        self._cache_claims = opened.enter_context(ExitStack())
        self._backends, self._listener, self._opened = backends, listener, opened
        self._stage, self._began = "", 0.0

    @cached_property
    def backends(self) -> Backends:
        """The services, which start on first use."""
        return self._backends()

    @cached_property
    def runner(self) -> Runner:
        """The threads on which all of the job's rollouts run."""
        backends = self.backends
        runner = Runner(backends.simulation, backends.workers, backends.patience)
        return self._opened.enter_context(runner)

    def evaluator(
        self,
        manifest: Manifest,
        folder: Path | None,
        *,
        keep_errors: bool = False,
        cached: bool = True,
        sensitivity: float | None = None,
    ) -> Evaluator:
        """Returns an evaluator for a manifest, with its cache in the job's results `folder`.

        A job with no folder has a cache only on a server. `Evaluator` explains the other options.
        """
        return Evaluator(
            manifest,
            self.runner,
            validation=self.backends.validation,
            cache=self.cache_in(folder) if cached else None,
            keep_errors=keep_errors,
            sensitivity=min(filter(None, [sensitivity, self.sensitivity]), default=None),
        )

    def campaign_evaluator(
        self,
        campaign: CampaignDirectory,
        *,
        seed: int = 0,
        folder: Path | None = None,
        keep_errors: bool = False,
        cached: bool = True,
    ) -> Evaluator:
        """Returns an evaluator for a stored campaign, which draws held-out cases from `seed`.

        The cache lies in `folder`, by default the campaign's own.
        """
        self.load_campaign(campaign)
        spec = held_out_spec(campaign.manifest.spec).replace(seed=seed)
        manifest, folder = campaign.manifest.replace(spec=spec), folder or campaign.path
        return self.evaluator(manifest, folder, keep_errors=keep_errors, cached=cached)

    def cache_in(self, folder: Path | None) -> EpisodeCache | None:
        """Returns the job's cache in a results folder, which is removed when the job succeeds.

        It returns None if there is no folder, or a job of the same kind is running in it.
        """
        if not (place := self.lasting_folder or folder):
            return None
        path = cache_folder(place.resolve(), self._kind)
        if path not in self._caches:
            self._caches[path] = self._cache_claims.enter_context(claim_cache(path, self.code))
        return self._caches[path]

    def discard_cache(self) -> None:
        """Removes the cache that the job has opened. Later evaluators get an empty one."""
        self._cache_claims.close()
        self._caches.clear()

    def checkpoint_folder(self, evaluator: Evaluator, name: str) -> Path:
        """Returns a folder for the job's checkpoints; a temporary one if nothing is cached."""
        if folder := evaluator.checkpoint_folder(name):
            return folder
        return Path(self._opened.enter_context(tempfile.TemporaryDirectory()))

    def load_campaign(self, campaign: CampaignDirectory) -> None:
        """Verifies a stored campaign, and makes its policies available to the workers."""
        campaign.verify()
        for stored in campaign.manifest.spec.stored_files:
            self.backends.metrics.put_policy(campaign.policies.get_policy(stored))

    def campaigns(self, root: Path | None = None, has_gate: bool = False) -> LocalCampaigns:
        """Returns a service that runs campaigns one at a time, in `root` or a temporary folder."""
        backends = self.backends
        if root:
            metrics = self._opened.enter_context(closing(LocalMetrics(root, backends.metrics)))
            backends = replace(backends, metrics=metrics)
        return self._opened.enter_context(closing(LocalCampaigns(backends, 1, has_gate)))

    def progress(self, stage: str, share: float = 0.0, campaign: Summary | None = None) -> None:
        """Reports the share of a stage that is done."""
        now = time.monotonic()
        if stage != self._stage:
            self._stage, self._began = stage, now
        spent = campaign.seconds if campaign else now - self._began
        is_known = share >= _MIN_SHARE and spent >= _MIN_SECONDS
        left = spent * (1 / share - 1) if is_known else None
        self._listener(JobProgress(stage=stage, share=share, seconds_left=left, campaign=campaign))

    @contextmanager
    def counting(self, stage: str, episodes: int | Callable[[], int]) -> Iterator[None]:
        """Reports a stage's progress as the share of the expected `episodes` that have ended."""
        finished = 0

        def count(shard_size: int) -> None:
            """Adds a finished shard to the stage's progress."""
            nonlocal finished
            finished += shard_size
            expected = episodes() if callable(episodes) else episodes
            self.progress(stage, min(finished / max(expected, 1), 1))

        self.progress(stage)
        self.runner.on_results = count
        try:
            yield
        finally:
            self.runner.on_results = None


def run_job(
    spec: JobSpec,
    backends: Callable[[], Backends],
    code: CodeAccess,
    listener: Callable[[JobProgress], None],
    lasting_folder: Path | None = None,
) -> Any:
    """Runs one attempt at a job in a new `JobContext`, and returns its result."""
    options = getattr(spec.work, "options", None)
    if complaint := unknown_code_message(getattr(options, "accept", [])):
        raise SetupError(complaint)
    with ExitStack() as opened:
        context = JobContext(spec.kind, backends, code, listener, opened, lasting_folder)
        return JOBS[spec.kind].run(spec.work, context)


def wait_for_campaign(
    campaigns: LocalCampaigns, name: str, stage: str, context: JobContext, job: str
) -> Summary:
    """Reports a started campaign's progress as `stage`, and returns its summary once it finishes.

    If the campaign stops unfinished, the error names `job` as the work that it was part of.
    """
    try:
        for summary in campaigns.watch(name):
            context.progress(stage, summary.progress, summary)
    except KeyboardInterrupt:
        campaigns.cancel(name)
        raise
    if summary.status != "finished":
        error = SetupError if summary.reason == "setup" else InfrastructureError
        cause = " ".join(summary.remarks) or f"It was {summary.status} ({summary.reason})."
        raise error(f"The {job} stopped at its campaign {name}. {cause}")
    return summary
