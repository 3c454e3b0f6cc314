"""Commands that compare and present: study and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import policyfuzz
from policyfuzz.cli import options, summaries
from policyfuzz.cli.command import Output, command, say

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Summary
    from policyfuzz_services.jobs.report import Report
    from policyfuzz_services.metrics.store.studies import Slot


@command()
@options.setup
@click.option("--strategies", metavar="A,B", help="The strategies to compare; random always joins.")
@click.option("--repeats", metavar="R", help="Campaigns of each strategy.  [default: 10]")
@click.option("--out", metavar="DIR", help="The study's folder.  [default: in campaigns/]")
@options.optional_server
@options.gate
def study(
    file: Path | None, server: str | None, gate: summaries.Gate, trust_code: bool, **given: Any
) -> Output:
    """Compare strategies under one budget, and write the report.

    Options override the study FILE. To continue a study, or to add repeats or strategies, give its
    folder as FILE or repeat the command with the same --out.
    """
    from policyfuzz.study_plans import Plan
    from policyfuzz_services.jobs import study

    plan = Plan.of(file, given, server, trust_code)
    folder = plan.directory.path
    begun: list[Slot] = []

    @contextmanager
    def watcher(slot: "Slot", number: int, total: int) -> Iterator[Callable[["Summary"], None]]:
        begun.append(slot)
        say(f"Campaign {number} of {total}: {slot.name}")
        with summaries.live_progress() as progress:
            yield progress

    try:
        finished = study.run_study(plan, watcher)
    except BaseException:
        if begun and (server or plan.directory.has_begun):
            where = f" --server {summaries.quoted(server)}" if server else ""
            trust = " --trust-code" * (".py:" in plan.manifest.spec.model_dump_json())
            say(f"To continue: policyfuzz study {summaries.quoted(folder)}{where}{trust}")
        raise
    statuses = [summaries.exit_status(summary, gate) for summary in finished]
    say("Writing the report.")
    return _output(policyfuzz.report(folder), max(statuses))


@command()
@click.argument("directories", metavar="DIR...", type=options.PATH, nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", type=options.PATH, help="[default: DIR/report.html]")
@click.option("--exact", is_flag=True, help="Cluster every crash, not at most 5,000; slow.")
def report(directories: tuple[Path, ...], out: Path | None, exact: bool) -> Output:
    """Write an HTML report of a campaign, a study, or several studies pooled."""
    return _output(policyfuzz.report(*directories, out=out, exact=exact))


def _output(made: "Report", status: int = 0) -> Output:
    from policyfuzz_services.domain.model import marked

    files = [
        f"Report: {summaries.quoted(Path(made.file))}",
        f"Tables: {summaries.quoted(Path(made.tables))} (CSV and LaTeX)",
    ]
    return Output(
        made.model_dump(), "\n".join([*made.finding, *marked(made.cautions), *files]), status
    )
