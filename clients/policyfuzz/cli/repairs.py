"""The command that repairs an agent."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options
from policyfuzz.cli.command import command

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option(
    "--out",
    metavar="FILE.zip",
    type=options.PATH,
    help="The new checkpoint; for a study, a folder.  [default: in DIR/repairs]",
)
@click.option(
    "--method",
    metavar="NAME",
    help="practice, replay (the published recipe) or imitate.  [default: practice]",
)
@click.option("--episodes", metavar="N", help="To train on.  [default: 40000; imitate: 4000]")
@click.option("--updates", metavar="N", help="For replay.  [default: 50000]")
@click.option("--held-out", metavar="N", help="Cases on which it is measured.  [default: 2000]")
@click.option(
    "--fuzz-tests",
    metavar="N",
    help="The size of the fresh campaigns; 0 for none.  [default: up to a minute's]",
)
@click.option("--control", is_flag=True, help="Also train a copy without the crashes.")
@click.option("--seed", metavar="S", help="Seeds the cases and the training.  [default: 0]")
@options.workers
@options.site
@options.trust_code
@job_output.job
def repair(directory: Path, **given: Any) -> "Request":
    """Train a copy of the agent on a campaign's crashes, and measure whether it got better."""
    from policyfuzz import job_requests

    return job_requests.repair(directory, **given)
