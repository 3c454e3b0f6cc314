"""A client of a running campaign service."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from policyfuzz import job_requests, measurement_requests
from policyfuzz.campaign import Campaign
from policyfuzz.job_requests import Request
from policyfuzz.running import Progress, follow
from policyfuzz.served_jobs import Places, ServedJobs
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import (
    NewerFormatError,
    SetupError,
    UnavailableError,
    suggest,
)
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.jobs.registry import KINDS
from policyfuzz_services.jobs.signoff.models import Signoff
from policyfuzz_services.jobs.study import request as study_plans
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.jobs.triage.models import Triage
from policyfuzz_services.jobs.triage.report import with_replay_commands
from policyfuzz_services.metrics.store.creation import stage_new_campaign
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.transfer import check_relative_path
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import atomic_path, expand_user_path
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS, make_retrier
from policyfuzz_services.wiring.remote import remote_services

T = TypeVar("T")


class Server:
    """The deployment at HOST:PORT. Its campaigns and jobs go on without their client.

    The token and the certificate authority come from POLICYFUZZ_TOKEN and POLICYFUZZ_TLS_CA.
    """

    def __init__(self, address: str) -> None:
        self._opened = ExitStack()
        self._address = address
        self._campaigns, self._jobs = self._opened.enter_context(remote_services(address))
        self._served = ServedJobs(self._campaigns, self._jobs)
        self._answers = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened.close()

    def check(
        self, file: Path | str | None = None, *, trust_code: bool = False, **options: Any
    ) -> list[Finding]:
        """As `policyfuzz.check`."""
        return self._campaigns.check(self._spec(Setup.of(file, options, trust_code)))

    def submit(
        self,
        file: Path | str | None = None,
        *,
        name: str | None = None,
        trust_code: bool = False,
        **options: Any,
    ) -> Summary:
        """Uploads the policies and starts a campaign; the options are those of `policyfuzz.run`."""
        spec = self._spec(Setup.of(file, options, trust_code))
        return self._heard(self._campaigns.submit(spec, name))

    def resume(
        self, campaign: str, *, workers: int | None = None, memory_gigabytes: float | None = None
    ) -> Summary:
        given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
        resources = Resources.parse(given, "Invalid option")
        return self._heard(self._campaigns.resume(campaign, resources))

    def watch(self, campaign: str, progress: Progress = None) -> Summary:
        """Waits until the campaign stops, calling `progress` several times a second."""

        def report(summary: Summary) -> None:
            self._heard(summary)
            if progress:
                progress(summary)

        return self._through_restarts(lambda: follow(self._campaigns, campaign, report))

    def cancel(self, campaign: str) -> Summary:
        return self._campaigns.cancel(campaign)

    def summaries(self) -> list[Summary]:
        return self._campaigns.summaries()

    def download(self, campaign: str, out: Path | str) -> Campaign:
        """Copies the campaign's directory to the new or empty folder `out`, whole or not at all."""
        return self._through_restarts(lambda: self._download(campaign, expand_user_path(out)))

    def submit_job(
        self, kind: str, /, *arguments: Any, name: str | None = None, **options: Any
    ) -> JobSummary:
        """Starts a job and returns at once.

        Args:
            kind: The name of a function, such as "triage"; the other arguments are its own.
        """
        if kind not in KINDS:
            raise SetupError(f"There is no kind of job {kind!r}; {suggest(kind, KINDS)}")
        if kind == "study":
            request, _ = study_plans.study(*arguments, server=self._address, **options)
        else:
            build = getattr(measurement_requests, kind, None) or getattr(job_requests, kind)
            request = build(*arguments, **options)
        return self._submit(request, name)[0]

    def watch_job(
        self, job: str, progress: Callable[[JobSummary], None] | None = None
    ) -> JobSummary:
        """Waits until the job stops, calling `progress` several times a second."""

        def follow_job() -> JobSummary:
            for summary in map(self._heard, self._jobs.watch(job)):
                if progress:
                    progress(summary)
            return summary

        return self._through_restarts(follow_job)

    def cancel_job(self, job: str) -> JobSummary:
        return self._jobs.cancel(job)

    def resume_job(self, job: str) -> JobSummary:
        return self._heard(self._jobs.resume(job))

    def jobs(self) -> list[JobSummary]:
        return self._heard(self._jobs.summaries())

    def download_job(self, job: str, out: Path | str | None = None) -> Any:
        """Copies a finished job's files to `out`, by default jobs/ID, and returns its result."""
        summary = next(self._jobs.watch(job))
        return self._fetch(summary, Places.of(job, expand_user_path(out) if out else None), True)

    def _submit(self, request: Request, name: str | None = None) -> tuple[JobSummary, Places]:
        summary, places = self._served.submit(request, name)
        return self._heard(summary), places

    def _fetch(self, summary: JobSummary, places: Places, with_files: bool) -> Any:
        result = self._through_restarts(lambda: self._served.result(summary, places))
        if with_files:
            self._through_restarts(lambda: self._served.download(summary.id, summary.kind, places))
            # Again, since a report may have had to take another name here.
            result = self._through_restarts(lambda: self._served.result(summary, places))
        if isinstance(result, Signoff):
            triage = with_replay_commands(
                result.triage, shell_quote(Path(result.directory)), names_code=False
            )
            result = result.replace(triage=triage)
        if isinstance(result, Triage) and result.modes:
            folder = Path(result.folder).parent
            campaign = folder if folder in places.known.values() else folder.name
            named = f"{shell_quote(campaign)} --server {shell_quote(self._address)}"
            result = with_replay_commands(result, named, names_code=False)
        return result

    def _heard(self, summary: T) -> T:
        self._answers += 1
        return summary

    def _through_restarts(self, work: Callable[[], T]) -> T:
        """Waits for a server that has answered before; any other may just be a wrong address."""
        try:
            return work()
        except UnavailableError:
            if not self._answers:
                raise
        return make_retrier(PATIENCE_SECONDS, progress=lambda: self._answers)(work)

    def _download(self, campaign: str, out: Path) -> Campaign:
        with stage_new_campaign(CampaignDirectory(out)) as (staging, lock):
            by_file = itertools.groupby(self._campaigns.download(campaign), lambda c: c.path)
            for name, chunks in by_file:
                with (
                    atomic_path(staging.path / check_relative_path(name)) as path,
                    path.open("wb") as file,
                ):
                    file.writelines(chunk.data for chunk in chunks)
            _refuse_damaged(staging, campaign)
        lock.release()
        return Campaign(out)

    def _spec(self, setup: Setup) -> CampaignSpec:
        if setup.code.live:
            raise SetupError("A server runs no Python objects of its clients; run this embedded.")
        return setup.spec(self._campaigns.upload, self._campaigns.describe)


def _refuse_damaged(copy: CampaignDirectory, campaign: str) -> None:
    try:
        copy.verify()
        for stored in copy.manifest.spec.stored_files:
            copy.policies.get_policy(stored)
    except NewerFormatError:
        # Kept as it came, for the release that can read it.
        return
    except SetupError as error:
        cause = str(error).replace(str(copy.path), campaign)
        raise SetupError(f"The server's campaign cannot be used: {cause}") from error
