"""A client of a running campaign service."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self

from policyfuzz import signatures
from policyfuzz.campaign import Campaign
from policyfuzz.served_jobs import LocalPaths, RestartTolerance, ServedJobs, refuse_live_objects
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import (
    NewerFormatError,
    SetupError,
    suggest,
)
from policyfuzz_services.domain.services import ignore_progress
from policyfuzz_services.domain.spec import CampaignSpec, Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.summary import JobSummary
from policyfuzz_services.metrics.store.creation import stage_new_campaign
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.transfer import check_relative_path
from policyfuzz_services.runtime.files import atomic_path, expand_user_path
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
        self._restarts = RestartTolerance()
        self.served_jobs = ServedJobs(address, self._campaigns, self._jobs, self._restarts)
        """Internal: the part of the client that the commands and the job functions use."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The server's work goes on."""
        self._opened.close()

    @signatures.takes_setup_options
    def check(
        self,
        file: Path | str | None = None,
        *,
        trust_code: bool = False,
        progress: Callable[[str], None] | None = None,
        **options: object,
    ) -> list[Finding]:
        """Examines a set-up on the server, and returns the findings, as `policyfuzz.check` does
        here.
        """
        setup, progress = Setup.of(file, options, trust_code), progress or ignore_progress
        progress("environment and agent")
        return self._campaigns.check(self._upload_setup(setup), progress)

    @signatures.takes_setup_options
    def submit(
        self,
        file: Path | str | None = None,
        *,
        name: str | None = None,
        trust_code: bool = False,
        **options: object,
    ) -> Summary:
        """Uploads the policies and starts a campaign; the options are those of `policyfuzz.run`."""
        spec = self._upload_setup(Setup.of(file, options, trust_code))
        return self._restarts.note_answer(self._campaigns.submit(spec, name))

    def resume(
        self, campaign: str, *, workers: int | None = None, memory_gigabytes: float | None = None
    ) -> Summary:
        """Continues a stopped campaign on the server, and returns its summary at once."""
        given = {"workers": workers, "memory_gigabytes": memory_gigabytes}
        resources = Resources.parse(given, "Invalid option")
        return self._restarts.note_answer(self._campaigns.resume(campaign, resources))

    def watch(self, campaign: str, progress: Callable[[Summary], None] | None = None) -> Summary:
        """Waits until the campaign stops, calling `progress` several times a second."""
        return self._follow(lambda: self._campaigns.watch(campaign), progress)

    def cancel(self, campaign: str) -> Summary:
        """Stops a campaign at a checkpoint, and returns its summary."""
        return self._campaigns.cancel(campaign)

    def summaries(self) -> list[Summary]:
        """Returns the summary of every campaign on the server."""
        return self._campaigns.summaries()

    def download(self, campaign: str, out: Path | str) -> Campaign:
        """Copies the campaign's directory to the new or empty folder `out`, whole or not at all."""
        return self._restarts.call(lambda: self._download(campaign, expand_user_path(out)))

    def submit_job(
        self, kind: str, /, *arguments: Any, name: str | None = None, **options: Any
    ) -> JobSummary:
        """Starts a job and returns at once.

        Args:
            kind: The name of a function, such as "triage"; the other arguments are its own.
        """
        if kind not in JOBS:
            raise SetupError(f"There is no kind of job {kind!r}; {suggest(kind, JOBS)}")
        parameters = signatures.job_parameters(JOBS[kind])
        parameters = [p for p in parameters if p.name not in ("server", "progress")]
        given = signatures.bind_arguments(parameters, arguments, options)
        return self.served_jobs.submit(JOBS[kind].request(given, self._address), name)[0]

    def watch_job(
        self, job: str, progress: Callable[[JobSummary], None] | None = None
    ) -> JobSummary:
        """Waits until the job stops, calling `progress` several times a second."""
        return self._follow(lambda: self._jobs.watch(job), progress)

    def cancel_job(self, job: str) -> JobSummary:
        """Stops a job, and returns its summary."""
        return self._jobs.cancel(job)

    def resume_job(self, job: str) -> JobSummary:
        """Queues an interrupted or failed job again, and returns its summary at once."""
        return self._restarts.note_answer(self._jobs.resume(job))

    def jobs(self) -> list[JobSummary]:
        """Returns the summary of every job on the server."""
        return self._restarts.note_answer(self._jobs.summaries())

    def download_job(self, job: str, out: Path | str | None = None) -> Any:
        """Copies a finished job's files to `out`, by default jobs/ID, and returns its result."""
        summary = next(self._jobs.watch(job))
        paths = LocalPaths.for_download(job, expand_user_path(out) if out else None)
        return self.served_jobs.fetch(summary, paths, with_files=True)

    def _follow(self, watch: Callable[[], Iterator[T]], progress: Callable[[T], None] | None) -> T:
        """Returns the last summary of a stream, which is opened again if the server restarts."""

        def read_stream() -> T:
            for summary in map(self._restarts.note_answer, watch()):
                if progress:
                    progress(summary)
            return summary

        return self._restarts.call(read_stream)

    def _download(self, campaign: str, out: Path) -> Campaign:
        """Copies a campaign into a staging folder, verifies it, and renames that to `out`."""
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

    def _upload_setup(self, setup: Setup) -> CampaignSpec:
        """Converts and uploads a set-up's policies, and returns its spec."""
        refuse_live_objects(setup.code)
        return setup.spec(self._campaigns.upload, self._campaigns.describe)


def _refuse_damaged(copy: CampaignDirectory, campaign: str) -> None:
    """Raises `SetupError` if a downloaded campaign fails its checksums or lacks a policy."""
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
