"""The commands that make and judge a safety monitor."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options
from policyfuzz.cli.command import command

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request


_episodes = click.option(
    "--episodes",
    metavar="N",
    help="Held-out crashes, and as many passes, to follow whole.  [default: 2000; todynet: 0]",
)


@command("train")
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option("--model", metavar="NAME", help="early, or the study's todynet.  [default: early]")
@click.option(
    "--out", metavar="FILE.safetensors", type=options.PATH, help="[default: in DIR/monitors]"
)
@click.option("--lead", metavar="STEPS", help="The warning time to aim at.  [default: 20]")
@click.option(
    "--false-alarms",
    metavar="SHARE",
    help="Early: passing episodes that may have an alarm.  [default: 0.02]",
)
@click.option("--strategy", metavar="NAME", help="Learn from this strategy of a study alone.")
@click.option("--matrix", is_flag=True, help="Train one monitor for each strategy of a study.")
@click.option("--epochs", metavar="N", help="[default: 20; todynet: 100]")
@click.option("--batch-size", metavar="N", help="TodyNet.  [default: 512]")
@click.option("--learning-rate", metavar="X", help="TodyNet.  [default: 1e-4]")
@click.option("--seed", metavar="S", help="Seeds the training.  [default: 0; todynet: 42]")
@_episodes
@options.workers
@options.site
@options.trust_code
@job_output.job
def _train(directory: Path, **given: Any) -> "Request":
    """Train a monitor on a campaign or a study, and score it on held-out episodes."""
    from policyfuzz import job_requests

    return job_requests.train_monitor(directory, **given)


@command("evaluate")
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.argument("files", metavar="[MONITOR]...", type=options.PATH, nargs=-1)
@_episodes
@options.workers
@options.site
@options.trust_code
@job_output.job
def _evaluate(directory: Path, files: tuple[Path, ...], **given: Any) -> "Request":
    """Score monitors, by default those in DIR, on episodes that they have never seen."""
    from policyfuzz import job_requests

    return job_requests.evaluate_monitor(directory, *files, **given)


monitor = click.Group(
    "monitor", [_train, _evaluate], help="Train and evaluate monitors that warn of a crash."
)
