"""Follows a campaign that is part of a job."""

from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.errors import InfrastructureError, SetupError
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.context import JobContext


def run_to_end(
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
