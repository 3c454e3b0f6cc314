"""Commands for campaigns and jobs on a server: submit, watch, cancel, list and download."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import policyfuzz
from policyfuzz.cli import job_output, options, summaries
from policyfuzz.cli.command import INTERRUPTED, Output, command
from policyfuzz_services.domain.errors import NotFoundError, SetupError, suggest

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary

_campaign = click.argument("campaign", metavar="ID")


def watched(
    remote: "policyfuzz.Server", campaign: str, gate: summaries.GateFlags
) -> tuple["Summary", int]:
    """Returns the last summary and the exit status. Ctrl-C ends the watching, not the campaign."""
    latest: list[Summary] = []
    try:
        with summaries.live_progress() as show:

            def progress(summary: "Summary") -> None:
                latest[:] = [summary]
                show(summary)

            summary = remote.watch(campaign, progress)
    except KeyboardInterrupt:
        if not latest:
            raise
        return latest[0], INTERRUPTED
    return summary, summaries.exit_status(summary, gate)


def job_kind(remote: "policyfuzz.Server", name: str) -> str | None:
    """Returns None for a campaign's id, and refuses one that is neither's."""
    try:
        kinds = {job.id: job.kind for job in remote.jobs()}
    except SetupError:
        # A server of the first release has none.
        return None
    if kinds and name not in kinds and name not in (ids := [s.id for s in remote.summaries()]):
        advice = suggest(name, [*ids, *kinds])
        raise NotFoundError(f"There is no campaign or job {name!r}; {advice}")
    return kinds.get(name)


def is_job(remote: "policyfuzz.Server", name: str, gate: summaries.GateFlags) -> bool:
    """Returns whether it names a job, and refuses a gate that the job would leave unanswered."""
    kind = job_kind(remote, name)
    if gate.fail_on and kind not in (None, "signoff", "study"):
        raise SetupError(
            f"A gate on crashes needs a campaign, a study or a sign-off, but {name!r} is a job of "
            f"the kind {kind}; leave the flag out."
        )
    return kind is not None


def watched_job(
    remote: "policyfuzz.Server", server: str, job: str, gate: summaries.GateFlags
) -> Output:
    from policyfuzz.served_jobs import Places

    return job_output.watched(remote, server, job, Places.of(job), gate)


@command()
@options.setup
@click.option("--name", metavar="ID", help="The campaign's id.  [default: a new one]")
@options.server
def submit(file: Path | None, server: str, **given: Any) -> Output:
    """Start a campaign on a server and return at once."""
    with policyfuzz.Server(server) as remote:
        return summaries.of_server(remote.submit(file, **given), server)


@command()
@_campaign
@options.server
@options.gate
def watch(campaign: str, server: str, gate: summaries.GateFlags) -> Output:
    """Follow a campaign or a job on a server until it stops."""
    with policyfuzz.Server(server) as remote:
        try:
            summary, status = watched(remote, campaign, gate)
        except NotFoundError:
            if not is_job(remote, campaign, gate):
                raise
            return watched_job(remote, server, campaign, gate)
    return summaries.of_server(summary, server, status, gate)


@command()
@_campaign
@options.server
def cancel(campaign: str, server: str) -> Output:
    """Stop a campaign or a job on a server; it can be resumed."""
    with policyfuzz.Server(server) as remote:
        try:
            return summaries.of_server(remote.cancel(campaign), server)
        except NotFoundError:
            if not job_kind(remote, campaign):
                raise
            return job_output.of_summary(remote.cancel_job(campaign), server)


@command("list")
@options.server
def list_campaigns(server: str) -> Output:
    """List the campaigns and the jobs on a server."""
    with policyfuzz.Server(server) as remote:
        found, own_jobs = remote.summaries(), []
        # A server of the first release has none.
        with suppress(SetupError):
            own_jobs = remote.jobs()
    width = max(map(len, [s.id for s in found] + [job.id for job in own_jobs]), default=0)
    lines = [
        f"{s.id:<{width}}  {s.status:<11}  {s.tests:>11,} tests  {s.crashes:>9,} crashes"
        for s in found
    ]
    lines += [f"{job.id:<{width}}  {job.status:<11}  {job.kind} job" for job in own_jobs]
    document = {
        "campaigns": [summary.model_dump() for summary in found],
        "jobs": [job.model_dump() for job in own_jobs],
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
            output = job_output.shown(kind, remote.download_job(campaign, out))
            return Output(output.document, output.text)
        copy = remote.download(campaign, out or Path("campaigns", campaign))
    return summaries.of_directory(copy.summary, copy.path)
