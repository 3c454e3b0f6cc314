"""Commands that explain crashes and check for their return: triage and regress."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options
from policyfuzz.cli.command import command
from policyfuzz_services.domain.errors import SetupError

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request

_seed = click.option("--seed", metavar="S", help="Seeds the fresh cases.  [default: 0]")


def _values(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> Any:
    for pair in (pair for pair in pairs if "=" not in pair):
        raise click.BadParameter(f"{pair!r} should be NAME=VALUE, such as wind=0.")
    return dict(pair.split("=", 1) for pair in pairs) or None


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option(
    "--cases",
    metavar="N",
    help="Fresh cases for each rule; the search for causes gets up to 30 times as many.  "
    "[default: by the environment's speed]",
)
@click.option("--reruns", metavar="N", help="Reruns of a crash with action noise.  [default: 4]")
@click.option(
    "--noise",
    metavar="X",
    help="A share of a real action's range, or the chance of a random discrete action.  "
    "[default: 0.001, or 0.01]",
)
@click.option(
    "--nominal",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_values,
    help="The value toward which one coordinate is shrunk.  [default: its nominal value]",
)
@_seed
@click.option("--replay", "mode", metavar="MODE", type=int, help="Only run a mode's example again.")
@click.option("--video", metavar="FILE", type=options.PATH, help="With --replay: a .gif or .mp4.")
@click.option("--plot", metavar="FILE", type=options.PATH, help="With --replay: a .png.")
@options.workers
@options.site
@options.trust_code
@job_output.job
def triage(
    directory: Path,
    mode: int | None,
    video: Path | None,
    plot: Path | None,
    trust_code: bool,
    **given: Any,
) -> "Request":
    """Group a campaign's crashes into failure modes by cause, each with a rule and an example."""
    from policyfuzz import job_requests

    if mode is not None:
        for name in (name for name, value in given.items() if value and name != "workers"):
            raise SetupError(f"--replay runs a stored example, so it does not go with --{name}.")
        return job_requests.replay_mode(
            directory, mode, video=video, plot=plot, trust_code=trust_code
        )
    if video or plot:
        verb = "--video films" if video else "--plot shows"
        raise SetupError(f"{verb} the example of one mode; name that with --replay.")
    return job_requests.triage(directory, trust_code=trust_code, **given)


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option("--agent", metavar="SOURCE", required=True, help="The new agent, as for run.")
@click.option("--statistics", metavar="FILE", help="The new agent's vecnormalize.pkl.")
@click.option("--junit", metavar="FILE.xml", type=options.PATH, help="Write JUnit XML.")
@click.option("--strict", is_flag=True, help="Also exit with 1 if any stored case crashes.")
@click.option(
    "--cases", metavar="N", help="Fresh cases for the gate.  [default: by the environment's speed]"
)
@click.option("--crashes", metavar="N", help="Stored crashes to run.  [default: all]")
@click.option("--passes", metavar="N", help="Stored passes to run.  [default: up to 1000]")
@click.option(
    "--margin",
    metavar="RATE",
    help="The rise of each failure rate that a pass rules out.  [default: 5%]",
)
@click.option("--alpha", metavar="P", help="The gate's rate of false alarms.  [default: 0.05]")
@click.option(
    "--env-seed",
    metavar="S|vary",
    help="For the fresh cases.  [default: vary, or the campaign's if that is not 0]",
)
@_seed
@options.accept
@options.workers
@options.site
@options.trust_code
@job_output.job
def regress(directory: Path, **given: Any) -> "Request":
    """Run a new agent against a campaign's own; exit with 1 unless it is shown to be no worse."""
    from policyfuzz import job_requests

    return job_requests.regress(directory, **given)
