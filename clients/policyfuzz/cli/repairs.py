"""The command that repairs an agent."""

from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options
from policyfuzz.cli.command import Output, command
from policyfuzz.cli.progress import progress_bar
from policyfuzz.cli.summaries import quoted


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
def repair(directory: Path, **given: Any) -> Output:
    """Train a copy of the agent on a campaign's crashes, and measure whether it got better."""
    from policyfuzz_services.jobs.repair import job
    from policyfuzz_services.reporting.repair_section import matrix

    with progress_bar() as progress:
        done = job.repair(directory, progress=progress, **given)
    lines = list(done.finding)
    if len(done.agents) > 1 and (table := matrix(done, "matrix")):
        lines += ["", table.to_text(), ""]
    files = [file for agent in done.agents for file in (agent.file, agent.statistics) if file]
    lines += [f"Wrote {quoted(Path(file))}." for file in files]
    return Output(done.model_dump(mode="json"), "\n".join(lines))
