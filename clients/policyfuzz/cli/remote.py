"""Commands for campaigns on a server: submit, watch, cancel, list and download."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import policyfuzz
from policyfuzz.cli import options, summaries
from policyfuzz.cli.command import INTERRUPTED, Output, command

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary

_campaign = click.argument("campaign", metavar="ID")


def watched(
    remote: "policyfuzz.Server", campaign: str, gate: summaries.Gate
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
def watch(campaign: str, server: str, gate: summaries.Gate) -> Output:
    """Follow a campaign on a server until it stops."""
    with policyfuzz.Server(server) as remote:
        summary, status = watched(remote, campaign, gate)
    return summaries.of_server(summary, server, status)


@command()
@_campaign
@options.server
def cancel(campaign: str, server: str) -> Output:
    """Stop a campaign on a server at a checkpoint, from which it can be resumed."""
    with policyfuzz.Server(server) as remote:
        return summaries.of_server(remote.cancel(campaign), server)


@command("list")
@options.server
def list_campaigns(server: str) -> Output:
    """List the campaigns on a server."""
    with policyfuzz.Server(server) as remote:
        found = remote.summaries()
    width = max((len(summary.id) for summary in found), default=0)
    lines = [
        f"{s.id:<{width}}  {s.status:<11}  {s.tests:>11,} tests  {s.crashes:>9,} crashes"
        for s in found
    ]
    document = {"campaigns": [summary.model_dump() for summary in found]}
    return Output(document, "\n".join(lines) or "The server has no campaigns.")


@command()
@_campaign
@click.option("--out", metavar="DIR", type=options.PATH, help="[default: campaigns/ID]")
@options.server
def download(campaign: str, out: Path | None, server: str) -> Output:
    """Copy a campaign's directory from a server, also while it runs."""
    with policyfuzz.Server(server) as remote:
        copy = remote.download(campaign, out or Path("campaigns", campaign))
    return summaries.of_directory(copy.summary, copy.path)
