"""Runs campaigns and jobs in this process, and follows campaigns here or on a server."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from policyfuzz.job_requests import Request
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.notices.campaigns import STALE_CAMPAIGN
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.store.creation import refuse_occupied
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.identity import changed_dependencies
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.wiring.embedded import EmbeddedJobs, embedded_campaigns

Progress: TypeAlias = Callable[[Summary], None] | None


def destination(setup: Setup) -> Path:
    """Returns the folder for a new campaign, and refuses one that is in use before any work."""
    stated = setup.stated
    out = Path(stated.out or Path("campaigns", generate_name(stated.env.name, stated.strategy)))
    refuse_occupied(CampaignDirectory(out))
    return out


def run_here(setup: Setup, out: Path, progress: Progress) -> Summary:
    """Returns once the campaign has stopped; Ctrl-C stops it at a checkpoint."""
    folder = out.resolve()
    with embedded_campaigns(folder.parent, setup.code, setup.stated.workers) as campaigns:
        started = campaigns.submit(setup.spec(campaigns.upload, campaigns.describe), folder.name)
        return _see_through(campaigns, started.id, folder, progress)


def resume_here(path: Path, resources: Resources, code: CodeAccess, progress: Progress) -> Summary:
    directory = CampaignDirectory(path)
    if (summary := directory.summary()).status == "finished":
        directory.verify()
        changed = changed_dependencies(directory.manifest, code)
        return summary.with_notices([STALE_CAMPAIGN(changed=changed)] if changed else [])
    folder, workers = path.resolve(), resources.workers or directory.manifest.spec.workers
    with embedded_campaigns(folder.parent, code, workers) as campaigns:
        return _see_through(
            campaigns, campaigns.resume(folder.name, resources).id, folder, progress
        )


def check_here(setup: Setup) -> list[Finding]:
    with embedded_campaigns(Path(), setup.code, setup.stated.workers) as campaigns:
        return campaigns.check(setup.spec(campaigns.upload, campaigns.describe))


def run_job_here(request: Request, listener: Callable[[JobProgress], None]) -> Any:
    with closing(EmbeddedJobs(request.code, request.workers)) as here:
        return here.run(JobSpec.model_validate({request.kind: request.build(here)}), listener)


def follow(campaigns: Campaigns, campaign: str, progress: Progress) -> Summary:
    for summary in campaigns.watch(campaign):
        if progress:
            progress(summary)
    return summary


def _see_through(campaigns: Campaigns, campaign: str, folder: Path, progress: Progress) -> Summary:
    request = CampaignDirectory(folder).stop_file
    request.unlink(missing_ok=True)

    def report(summary: Summary) -> None:
        if request.exists():
            request.unlink(missing_ok=True)
            campaigns.cancel(campaign)
        if progress:
            progress(summary)

    try:
        return follow(campaigns, campaign, report)
    except KeyboardInterrupt:
        return campaigns.cancel(campaign)
