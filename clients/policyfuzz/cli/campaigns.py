"""The commands that set up, run and read a campaign: init, check, run, resume, show and export."""

from pathlib import Path
from typing import Any

import click

from policyfuzz.cli import options, summaries
from policyfuzz.cli.command import Output, command, terminal
from policyfuzz.cli.progress import step_progress
from policyfuzz.cli.remote import is_job, watch_campaign, watch_job
from policyfuzz.cli.standard_streams import checked_writes
from policyfuzz_services.domain.errors import NotFoundError, SetupError
from policyfuzz_services.domain.exit_status import (
    BROKEN,
    WRONG_INPUT,
    GateFlags,
    campaign_exit_status,
)
from policyfuzz_services.domain.spec import Resources
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import expand_user_path

_CRASHES_SHOWN = 5
_STANDARD_OUTPUT = (Path("/dev/stdout"), Path("/dev/fd/1"))


@command()
@options.setup
@click.option(
    "--out", metavar="DIR", help="A new folder for the results.  [default: in campaigns/]"
)
@options.optional_server
@options.gate
def run(
    file: Path | None, server: str | None, gate: GateFlags, trust_code: bool, **given: Any
) -> Output:
    """Search for an agent's failures. Options override the campaign FILE."""
    from policyfuzz import embedded
    from policyfuzz_services.campaign_file.setup import Setup

    given["accept"] = list(gate.accept) or None
    setup = Setup.of(file, given, trust_code)
    if gate.fail_on and not setup.states_env_seed:
        # A pass under one environment seed would say nothing of the others.
        given["env_seed"] = "vary"
        setup = Setup.of(file, given, trust_code)
    out = embedded.choose_campaign_folder(setup)
    if server:
        from policyfuzz.server import Server

        with Server(server) as remote:
            started = remote.submit(file, trust_code=trust_code, **given)
            summary, status = watch_campaign(remote, started.id, gate)
            if summary.status != "finished":
                return summaries.output_for_server(summary, server, status, gate)
            remote.download(summary.id, out)
    else:
        with summaries.live_progress() as progress:
            summary = embedded.run_campaign(setup, out, progress)
        status = campaign_exit_status(summary, gate)
    return summaries.output_for_directory(summary, out, status, gate)


@command()
@click.argument("campaign", metavar="DIR")
@options.workers
@options.site
@click.option("--memory-gigabytes", metavar="GIB", help="Another limit for the campaign's state.")
@options.trust_code
@options.optional_server
@options.gate
def resume(
    campaign: str, server: str | None, gate: GateFlags, trust_code: bool, **given: Any
) -> Output:
    """Continue a campaign from its checkpoint. With --server, DIR is its id, or a job's."""
    from policyfuzz import embedded
    from policyfuzz_services.runtime.user_code import CodeAccess

    if server:
        from policyfuzz.server import Server

        with Server(server) as remote:
            try:
                resumed = remote.resume(campaign, **given)
            except NotFoundError:
                if not is_job(remote, campaign, gate):
                    raise
                return watch_job(remote, server, remote.resume_job(campaign).id, gate)
            summary, status = watch_campaign(remote, resumed.id, gate)
        return summaries.output_for_server(summary, server, status, gate)
    path, resources = expand_user_path(campaign), Resources.parse(given, "Invalid option")
    with summaries.live_progress() as progress:
        summary = embedded.resume_campaign(path, resources, CodeAccess(trust_code), progress)
    return summaries.output_for_directory(summary, path, campaign_exit_status(summary, gate), gate)


@command()
@click.argument("source")
@click.option(
    "--out", metavar="FILE", type=options.PATH, default="campaign.yaml", show_default=True
)
@click.option("--agent", metavar="SOURCE", help="The policy, where SOURCE names none or another.")
@click.option(
    "--scene", metavar="FILE", type=options.PATH, help="The same for a robot's MJCF or URDF file."
)
@click.option(
    "--motion", metavar="FILE", type=options.PATH, help="The same for a tracking policy's motion."
)
@options.script
@click.option("--keep-script", is_flag=True, help="Run the script itself, and derive no adapter.")
@click.option("--trust-code", is_flag=True, help="Let the script run.")
def init(source: str, out: Path, **given: Any) -> Output:
    """Write a campaign file for a sim2sim script, a deployment file, a policy or an environment.

    A script runs from the current directory, with ARGS as its arguments.
    """
    from policyfuzz import api
    from policyfuzz_services.agent.conversion.formats import holds_code

    with step_progress("Finding") as progress:
        written = api.init(source, out, progress=progress, **given)
    if not written.agent:
        more = " --agent FILE"
    else:
        runs_code = written.adapter == "script" or holds_code(Path(written.agent))
        more = " --trust-code" if runs_code else ""
    lines = [
        f"Wrote {out}.",
        *notice_text.format_notices(written.notices),
        f"Next: policyfuzz check {shell_quote(out)}{more}",
    ]
    return Output(written.model_dump(), "\n".join(lines))


@command()
@options.setup
@click.option(
    "--against",
    metavar="SCRIPT.py|LOG",
    type=options.PATH,
    help="Compare the file's robot with a sim2sim script, or with a log as an .npz or a CSV.",
)
@options.script
@options.optional_server
def check(file: Path | None, server: str | None, **given: Any) -> Output:
    """Examine a set-up without starting a campaign, or compare it with a script or a log.

    A script runs from the current directory, with ARGS as its arguments.
    """
    from policyfuzz import api

    with step_progress("Checking") as progress:
        if server:
            from policyfuzz.server import Server

            local = [given.pop(key) for key in ("against", "args", "command", "unneeded")]
            if any(local):
                raise SetupError("--against and a script's options work here; leave out --server.")
            with Server(server) as remote:
                findings = remote.check(file, progress=progress, **given)
        else:
            findings = api.check(file, progress=progress, **given)
    failed = [finding for finding in findings if not finding.passed]
    lines = [_finding_line(finding) for finding in findings]
    document = {
        "passed": not failed,
        "findings": [finding.model_dump() for finding in findings],
        "cautions": [finding.detail for finding in findings if finding.caution],
        "notices": [finding.notice.model_dump() for finding in findings if finding.notice],
    }
    if given.get("against"):
        document["differences"] = [
            {"part": finding.name, "harmless": finding.passed, **notice.facts}
            for finding in findings
            if (notice := finding.notice) and "key" in notice.facts
        ]
    if any(finding.infrastructure for finding in failed):
        return Output(document, "\n".join(lines), BROKEN)
    return Output(document, "\n".join(lines), WRONG_INPUT if failed else 0)


def _finding_line(finding: Finding) -> str:
    """Returns a finding of the preflight as a line that begins with ok, WARN or FAIL."""
    mark = "FAIL" if not finding.passed else "WARN" if finding.caution else "ok  "
    line = f"{mark}  {finding.name}: {finding.detail}"
    if not (finding.caution and (notice := finding.notice)):
        return line
    return f"{line} [{notice.code}{'; no gate passes with it' if notice.is_blocking else ''}]"


@command()
@click.argument("directory", metavar="DIR", type=options.PATH)
def show(directory: Path) -> Output:
    """Summarise a campaign, also while it runs, and list its first crashes."""
    from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
    from policyfuzz_services.metrics.store.segments import cases_from_table

    stored = CampaignDirectory(directory)
    output, info = (
        summaries.output_for_directory(stored.summary(), directory),
        stored.manifest.environment,
    )
    lines: list[str] = []
    for table in stored.tables(["id", "input", "env_seed", "verdict", "steps"], IS_CRASH):
        first = table.slice(0, _CRASHES_SHOWN - len(lines))
        lines += [
            f"  {row['id']:>8}  {row['verdict']:<11}  {row['steps']:>4} steps  "
            f"{info.show_case(cases_from_table(first, info), index)}"
            for index, row in enumerate(first.to_pylist())
        ]
        if len(lines) == _CRASHES_SHOWN:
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
    with checked_writes(terminal().stdout) as stdout:
        if format_name == "parquet" and stdout.isatty():
            raise SetupError("Parquet is not text; name a file with --out.")
        exporting.write_tables(tables, format_name or "jsonl", stdout.buffer)
    return Output(None, "")
