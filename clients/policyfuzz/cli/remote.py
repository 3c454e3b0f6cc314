"""Commands for campaigns and jobs on a server: submit, watch, cancel, list and download."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import policyfuzz
from policyfuzz.cli import jobs, options, summaries
from policyfuzz.cli.command import Output, command
from policyfuzz_services.domain.errors import NotFoundError, SetupError, suggest
from policyfuzz_services.domain.exit_status import INTERRUPTED, GateFlags, campaign_exit_status
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.jobs.registry import JOBS

if TYPE_CHECKING:
    from policyfuzz.server import Server

_campaign = click.argument("campaign", metavar="ID")


def watch_campaign(remote: "Server", campaign: str, gate: GateFlags) -> tuple[Summary, int]:
    """Follows a served campaign until it stops, and returns its summary and the exit status.

    Ctrl-C ends the watching, and not the campaign.
    """
    latest: list[Summary] = []
    try:
        with summaries.live_progress() as show:

            def progress(summary: Summary) -> None:
                """Shows a summary, and keeps it as the latest."""
                latest[:] = [summary]
                show(summary)

            summary = remote.watch(campaign, progress)
    except KeyboardInterrupt:
        if not latest:
            raise
        return latest[0], INTERRUPTED
    return summary, campaign_exit_status(summary, gate)


def job_kind(remote: "Server", name: str) -> str | None:
    """Returns the kind of the server's job with this id, or None if a campaign has the id."""
    kinds = {job.id: job.kind for job in remote.jobs()}
    if kinds and name not in kinds and name not in (ids := [s.id for s in remote.summaries()]):
        advice = suggest(name, [*ids, *kinds])
        raise NotFoundError(f"There is no campaign or job {name!r}; {advice}")
    return kinds.get(name)


def is_job(remote: "Server", name: str, gate: GateFlags) -> bool:
    """Returns whether an id names a job, and refuses a crash gate if that kind of job has none."""
    kind = job_kind(remote, name)
    if gate.fail_on and kind and not JOBS[kind].has_crash_gate:
        raise SetupError(
            f"A gate on crashes needs a campaign, a study or a sign-off, but {name!r} is a job of "
            f"the kind {kind}; leave the flag out."
        )
    return kind is not None


def watch_job(remote: "Server", server: str, job: str, gate: GateFlags) -> Output:
    """Follows a job that has been submitted before, and returns its result without its files."""
    from policyfuzz.served_jobs import LocalPaths

    return jobs.watch_served_job(remote, server, job, LocalPaths.for_download(job), gate)


@command()
@options.setup
@click.option("--name", metavar="ID", help="The campaign's id.  [default: a new one]")
@options.server
def submit(file: Path | None, server: str, **given: Any) -> Output:
    """Start a campaign on a server and return at once."""
    with policyfuzz.Server(server) as remote:
        return summaries.output_for_server(remote.submit(file, **given), server)


@command()
@_campaign
@options.server
@options.gate
def watch(campaign: str, server: str, gate: GateFlags) -> Output:
    """Follow a campaign or a job on a server until it stops."""
    with policyfuzz.Server(server) as remote:
        try:
            summary, status = watch_campaign(remote, campaign, gate)
        except NotFoundError:
            if not is_job(remote, campaign, gate):
                raise
            return watch_job(remote, server, campaign, gate)
    return summaries.output_for_server(summary, server, status, gate)


@command()
@_campaign
@options.server
def cancel(campaign: str, server: str) -> Output:
    """Stop a campaign or a job on a server; it can be resumed."""
    with policyfuzz.Server(server) as remote:
        try:
            return summaries.output_for_server(remote.cancel(campaign), server)
        except NotFoundError:
            if not job_kind(remote, campaign):
                raise

            return jobs.summary_output(remote.cancel_job(campaign), server)


@command("list")
@options.server
def list_campaigns(server: str) -> Output:
    """List the campaigns and the jobs on a server."""
    with policyfuzz.Server(server) as remote:
        campaigns, job_summaries = remote.summaries(), remote.jobs()
    width = max(map(len, [s.id for s in campaigns] + [job.id for job in job_summaries]), default=0)
    lines = [
        f"{s.id:<{width}}  {s.status:<11}  {s.tests:>11,} tests  {s.crashes:>9,} crashes"
        for s in campaigns
    ]
    lines += [f"{job.id:<{width}}  {job.status:<11}  {job.kind} job" for job in job_summaries]
    document = {
        "campaigns": [summary.model_dump() for summary in campaigns],
        "jobs": [job.model_dump() for job in job_summaries],
    }
    return Output(document, "\n".join(lines) or "The server has no campaigns.")


@command()
@_campaign
@click.option("--out", metavar="DIR", type=options.PATH, help="[default: campaigns/ID, or jobs/ID]")
@options.server
def download(campaign: str, out: Path | None, server: str) -> Output:
    """Copy a campaign's directory from a server, also while it runs, or a finished job's files."""
    with policyfuzz.Server(server) as remote:
        if kind := job_kind(remote, campaign):
            output = jobs.result_output(kind, remote.download_job(campaign, out))
            return Output(output.document, output.text)
        copy = remote.download(campaign, out or Path("campaigns", campaign))
    return summaries.output_for_directory(copy.summary, copy.path)
