"""Commands that compare and present: study and report."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options, summaries
from policyfuzz.cli.command import Output, command, say
from policyfuzz_services.reporting.phrases import shell_quote

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request


@command()
@options.setup
@click.option("--strategies", metavar="A,B", help="The strategies to compare; random always joins.")
@click.option("--repeats", metavar="R", help="Campaigns of each strategy.  [default: 10]")
@click.option("--out", metavar="DIR", help="The study's folder.  [default: in campaigns/]")
@options.optional_server
@options.detach
@options.gate
def study(
    file: Path | None,
    server: str | None,
    detach: bool,
    gate: summaries.GateFlags,
    trust_code: bool,
    **given: Any,
) -> Output:
    """Compare strategies under one budget, and write the report.

    Options override the study FILE. To continue a study, or to add repeats or strategies, give its
    folder as FILE or repeat the command with the same --out.
    """
    from policyfuzz_services.jobs.study import request as study_plans

    request, directory = study_plans.study(
        file, server=server, trust_code=trust_code, has_gate=bool(gate.fail_on), **given
    )
    begun: set[bool] = set()
    try:
        return job_output.output_of(
            request, server, detach, gate, lambda now: begun.add(bool(now.campaign))
        )
    except BaseException as error:
        is_left = isinstance(error, KeyboardInterrupt) and directory.exists
        if is_left if server else (True in begun and directory.has_begun):
            where = f" --server {shell_quote(server)}" if server else ""
            trust = " --trust-code" * (".py:" in directory.read().spec.model_dump_json())
            say(f"To continue: policyfuzz study {shell_quote(directory.path)}{where}{trust}")
        raise


@command()
@click.argument("directories", metavar="DIR...", type=options.PATH, nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", type=options.PATH, help="[default: DIR/report.html]")
@click.option("--exact", is_flag=True, help="Cluster every crash, not at most 5,000; slow.")
@job_output.job
def report(directories: tuple[Path, ...], out: Path | None, exact: bool) -> "Request":
    """Write an HTML report of a campaign, a study, or several studies pooled."""
    from policyfuzz import job_requests

    return job_requests.report(*directories, out=out, exact=exact)
