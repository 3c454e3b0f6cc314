"""Commands for a decision: estimate, envelope, compare and signoff."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options, summaries
from policyfuzz.cli.command import Output, command, say
from policyfuzz_services.reporting.phrases import shell_quote

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request

_at_most = click.option(
    "--at-most", metavar="RATE", help="Exit with 1 unless the rate is shown to be below this."
)
_junit = click.option(
    "--junit", metavar="FILE.xml", type=options.PATH, help="With --at-most: write JUnit XML."
)
_tolerate = click.option(
    "--tolerate", metavar="RATE", help="The failure rate for which limits hold.  [default: 5%]"
)
_out = click.option(
    "--out", metavar="DIR", type=options.PATH, help="For the results.  [default: in campaigns/]"
)


@command()
@options.subject
@click.option(
    "--tests",
    metavar="N",
    help="The most episodes.  [default: 1000, and up to 20000 if failures are rare]",
)
@click.option(
    "--method",
    type=click.Choice(["auto", "monte-carlo", "subset"]),
    help="auto takes subset simulation if random cases fail too rarely.  [default: auto]",
)
@_at_most
@options.accept
@_junit
@click.option(
    "--out", "folder", metavar="DIR", type=options.PATH, help="Store it, and resume if stopped."
)
@job_output.job
def estimate(file: Path | None, **given: Any) -> "Request":
    """Measure how often an agent fails, with a 95% interval.

    FILE may be a campaign's folder, whose report then shows the result.
    """
    from policyfuzz import measurement_requests

    return measurement_requests.estimate(file, **given)


@command()
@options.subject
@click.option("--tests", metavar="N", help="The most episodes.  [default: 240 or more a side]")
@_tolerate
@options.accept
@_out
@options.optional_server
@options.detach
def envelope(file: Path | None, server: str | None, detach: bool, **given: Any) -> Output:
    """Find how much of each disturbance an agent tolerates.

    FILE may be a campaign's folder, whose report then shows the result.
    """
    from policyfuzz import measurement_requests

    return _resumable(measurement_requests.envelope(file, **given), server, detach)


@command()
@options.subject_without_agent
@click.option(
    "--agent",
    "agents",
    metavar="SOURCE",
    multiple=True,
    help="A checkpoint, as for run, or a folder of them; repeat it for more.",
)
@click.option(
    "--tests", metavar="N", help="Cases for each agent.  [default: by the environment's speed]"
)
@_out
@options.optional_server
@options.detach
def compare(file: Path | None, server: str | None, detach: bool, **given: Any) -> Output:
    """Rank checkpoints by their failures on the same cases."""
    from policyfuzz import measurement_requests

    return _resumable(measurement_requests.compare(file, **given), server, detach)


@command()
@options.subject
@options.validator
@options.strategy
@click.option("--tests", metavar="N", help="The budget of all the stages, in tests.")
@click.option("--time", metavar="8m", help="Or in time.  [default: the file's, or up to 8m]")
@_tolerate
@_at_most
@_junit
@_out
@options.optional_server
@options.detach
@options.gate
def signoff(
    file: Path | None, server: str | None, detach: bool, gate: summaries.GateFlags, **given: Any
) -> Output:
    """Run a campaign, its triage, the envelope and the estimate, and write one report.

    FILE may be the folder of a finished campaign, or of a sign-off to continue.
    """
    from policyfuzz import measurement_requests

    given |= {"fail_on": gate.fail_on, "accept": list(gate.accept)}
    return _resumable(measurement_requests.signoff(file, **given), server, detach)


def _resumable(request: "Request", server: str | None, detach: bool) -> Output:
    try:
        return job_output.output_of(request, server, detach)
    except KeyboardInterrupt:
        if not server:
            out = f" with --out {shell_quote(Path(request.out))}" if request.out else ""
            say(f"To continue, repeat the command{out}.")
        raise
