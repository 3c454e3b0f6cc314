"""Runs campaigns and jobs in this process and its workers."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeAlias

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.notices.campaigns import STALE_CAMPAIGN
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding, Summary
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.request import Request
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.store.creation import refuse_occupied
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import generate_name
from policyfuzz_services.runtime.identity import changed_dependencies
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.wiring.embedded import EmbeddedJobs, embedded_campaigns

Progress: TypeAlias = Callable[[Summary], None] | None


def choose_campaign_folder(setup: Setup) -> Path:
    """Returns the folder for a new campaign, and refuses one that is in use before any work."""
    stated = setup.stated
    out = Path(stated.out or Path("campaigns", generate_name(stated.env.name, stated.strategy)))
    refuse_occupied(CampaignDirectory(out))
    return out


def run_campaign(setup: Setup, out: Path, progress: Progress) -> Summary:
    """Runs a new campaign in `out` until it ends or Ctrl-C stops it, and returns its summary."""
    folder = out.resolve()
    with embedded_campaigns(folder.parent, setup.code, setup.stated.workers) as campaigns:
        started = campaigns.submit(setup.spec(campaigns.upload, campaigns.describe), folder.name)
        return _watch_until_stopped(campaigns, started.id, folder, progress)


def resume_campaign(
    path: Path, resources: Resources, code: CodeAccess, progress: Progress
) -> Summary:
    """Continues a stored campaign, and returns its summary. A finished one is only verified."""
    directory = CampaignDirectory(path)
    if (summary := directory.summary()).status == "finished":
        directory.verify()
        changed = changed_dependencies(directory.manifest, code)
        return summary.with_notices([STALE_CAMPAIGN(changed=changed)] if changed else [])
    folder, workers = path.resolve(), resources.workers or directory.manifest.spec.workers
    with embedded_campaigns(folder.parent, code, workers) as campaigns:
        resumed = campaigns.resume(folder.name, resources)
        return _watch_until_stopped(campaigns, resumed.id, folder, progress)


def check_setup(setup: Setup, progress: Callable[[str], None]) -> list[Finding]:
    """Runs the preflight of a set-up, and returns its findings."""
    progress("environment and agent")
    with embedded_campaigns(Path(), setup.code, setup.stated.workers) as campaigns:
        return campaigns.check(setup.spec(campaigns.upload, campaigns.describe), progress)


def run_job(request: Request, listener: Callable[[JobProgress], None]) -> Any:
    """Runs a job on the calling thread, and returns its result."""
    with closing(EmbeddedJobs(request.code, request.workers)) as host:
        return host.run(JobSpec.of(request.build(host)), listener)


def _watch_until_stopped(
    campaigns: Campaigns, campaign: str, folder: Path, progress: Progress
) -> Summary:
    """Returns a campaign's last summary. Ctrl-C or a stop file in its folder cancels it."""
    stop_file = CampaignDirectory(folder).stop_file
    stop_file.unlink(missing_ok=True)
    try:
        for summary in campaigns.watch(campaign):
            if stop_file.exists():
                stop_file.unlink(missing_ok=True)
                campaigns.cancel(campaign)
            if progress:
                progress(summary)
    except KeyboardInterrupt:
        return campaigns.cancel(campaign)
    return summary
