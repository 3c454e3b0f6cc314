"""Runs a job, with the services and the progress reports that it needs.

Follows a campaign that is part of a job.
"""

import pkgutil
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
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.registry import KINDS, JobSpec
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.user_code import CodeAccess

# Before this much of a stage is done, its pace says little.
_LEAST_SHARE, _LEAST_SECONDS = 0.01, 0.5


class JobContext:
    def __init__(
        self,
        backends: Callable[[], Backends],
        code: CodeAccess,
        listener: Callable[[JobProgress], None],
        opened: ExitStack,
        lasting_folder: Path | None = None,
    ) -> None:
        """`backends` is called only by a job that runs episodes.

        On a server, `lasting_folder` outlasts an attempt, which the working folder does not.
        """
        self.code, self.lasting_folder = code, lasting_folder
        self._backends, self._listener, self._opened = backends, listener, opened
        self._stage, self._began = "", 0.0
        self.on_random_cases: Callable[[Cases, Results], None] | None = None
        """While it is set, it is given the cases that a triage draws from the distributions."""

    @cached_property
    def backends(self) -> Backends:
        return self._backends()

    @cached_property
    def runner(self) -> Runner:
        backends = self.backends
        runner = Runner(backends.simulation, backends.workers, backends.patience)
        return self._opened.enter_context(runner)

    def runner_for(self, campaign: CampaignDirectory) -> Runner:
        """Verifies a stored campaign, and makes its policies available to the workers."""
        campaign.verify()
        for stored in campaign.manifest.spec.stored_files:
            self.backends.metrics.put_policy(campaign.policies.get_policy(stored))
        return self.runner

    def campaigns(self, root: Path | None = None, has_gate: bool = False) -> LocalCampaigns:
        """Runs campaigns one at a time, in `root` or else in a temporary folder."""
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
        is_known = share >= _LEAST_SHARE and spent >= _LEAST_SECONDS
        left = spent * (1 / share - 1) if is_known else None
        self._listener(JobProgress(stage=stage, share=share, seconds_left=left, campaign=campaign))

    @contextmanager
    def counting(self, stage: str, episodes: int | Callable[[], int]) -> Iterator[None]:
        """A stage whose progress is the share of about so many episodes that the runner has run."""
        done = 0

        def count(more: int) -> None:
            nonlocal done
            done += more
            expected = episodes() if callable(episodes) else episodes
            self.progress(stage, min(done / max(expected, 1), 1))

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
    """Returns the result that `KINDS` names for it."""
    if complaint := unknown_code_message(
        getattr(getattr(spec.work, "options", None), "accept", [])
    ):
        raise SetupError(complaint)
    # Late, since some kinds need torch or Matplotlib.
    function = pkgutil.resolve_name(f"{__package__}.{KINDS[spec.kind].function}")
    with ExitStack() as opened:
        return function(spec.work, JobContext(backends, code, listener, opened, lasting_folder))


def wait_for_campaign(
    campaigns: LocalCampaigns, name: str, stage: str, context: JobContext, job: str
) -> Summary:
    """Raises an error unless the campaign, which has been started, finishes."""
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
