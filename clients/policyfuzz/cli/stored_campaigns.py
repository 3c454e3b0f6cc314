"""Commands on a campaign directory: show, export and replay."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import job_output, options, summaries
from policyfuzz.cli.command import Output, command, terminal
from policyfuzz.cli.standard_streams import answering
from policyfuzz_services.domain.errors import SetupError

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request

_SHOWN = 5
_STANDARD_OUTPUT = (Path("/dev/stdout"), Path("/dev/fd/1"))


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
def show(directory: Path) -> Output:
    """Summarise a campaign, also while it runs, and list its first crashes."""
    from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
    from policyfuzz_services.metrics.store.segments import cases_from_table

    stored = CampaignDirectory(directory)
    output, info = summaries.of_directory(stored.summary(), directory), stored.manifest.environment
    lines: list[str] = []
    for table in stored.tables(["id", "input", "env_seed", "verdict", "steps"], IS_CRASH):
        first = table.slice(0, _SHOWN - len(lines))
        lines += [
            f"  {row['id']:>8}  {row['verdict']:<11}  {row['steps']:>4} steps  "
            f"{info.show_case(cases_from_table(first, info), index)}"
            for index, row in enumerate(first.to_pylist())
        ]
        if len(lines) == _SHOWN:
            break
    body, _, step = output.text.rpartition("\n")
    text = "\n".join([body, *(["First crashes:", *lines] if lines else []), step])
    return Output(output.document, text)


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["jsonl", "csv", "parquet"], case_sensitive=False),
    help="[default: the suffix of --out, or jsonl]",
)
@click.option("--crashes", is_flag=True, help="Only the crashes.")
@click.option("--actions", is_flag=True, help="Add the actions, which are stored for crashes.")
@click.option("--out", metavar="FILE", type=options.PATH, help="[default: standard output]")
def export(
    directory: Path, format_name: str | None, crashes: bool, actions: bool, out: Path | None
) -> Output:
    """Write a campaign's tests as a table."""
    from policyfuzz.campaign import Campaign
    from policyfuzz_services.metrics.store import export as exporting
    from policyfuzz_services.metrics.store.directory import CampaignDirectory

    if out and out not in _STANDARD_OUTPUT:
        rows = Campaign(directory).export(out, format=format_name, crashes=crashes, actions=actions)
        return Output({"rows": rows, "file": str(out)}, f"Wrote {rows:,} rows to {out}.")
    tables = exporting.export_tables(CampaignDirectory(directory), crashes, actions)
    if terminal().as_json:
        return Output({"tests": [row for table in tables for row in table.to_pylist()]}, "")
    stdout: Any
    with answering(terminal().stdout) as stdout:
        if format_name == "parquet" and stdout.isatty():
            raise SetupError("Parquet is not text; name a file with --out.")
        exporting.write(tables, format_name or "jsonl", stdout.buffer)
    return Output(None, "")


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
@click.argument("ids", metavar="[ID]...", type=int, nargs=-1)
@click.option("--all", "every", is_flag=True, help="Every crash.")
@click.option(
    "--video",
    metavar="FILE",
    type=options.PATH,
    help="Film one test: .gif, .mp4, or .zip for frames.",
)
@click.option("--plot", metavar="FILE", type=options.PATH, help="Plot one test's signals, as .png.")
@click.option("--view", is_flag=True, help="Play one test of a robot in MuJoCo's viewer.")
@click.option(
    "--reruns",
    metavar="N",
    type=click.IntRange(0, 10_000),
    default=0,
    help="For a stochastic agent, also run each test N times with other noise.",
)
@options.workers
@options.site
@options.trust_code
@job_output.job
def replay(
    directory: Path, ids: tuple[int, ...], every: bool, view: bool, **given: Any
) -> "Request | Output":
    """Run stored tests again and compare them with their record; by default the first crash."""
    from policyfuzz import job_requests

    if view:
        from policyfuzz_services.campaign_file.setup import stored_code
        from policyfuzz_services.wiring import viewer

        if every or given["video"] or given["plot"] or click.get_current_context().params["server"]:
            raise SetupError("--view goes with none of --all, --video, --plot and --server.")
        test = viewer.view_episode(directory, ids, stored_code(given["trust_code"], {}))
        return Output({"viewed": test}, f"Showed test {test}.")
    if every and (ids or given["video"] or given["plot"]):
        raise SetupError(
            "--all replays every crash, so it goes with neither ids nor --video or --plot."
        )
    return job_requests.replay(directory, None if every else ids, **given)
