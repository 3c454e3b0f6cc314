"""Commands that run an agent: run, resume, init and check."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from policyfuzz.cli import options, summaries
from policyfuzz.cli.command import BROKEN, WRONG_INPUT, Output, command
from policyfuzz.cli.remote import is_job, watched, watched_job
from policyfuzz_services.domain.errors import NotFoundError

if TYPE_CHECKING:
    from policyfuzz_services.domain.summary import Finding


@command()
@options.setup
@click.option(
    "--out", metavar="DIR", help="A new folder for the results.  [default: in campaigns/]"
)
@options.optional_server
@options.gate
def run(
    file: Path | None, server: str | None, gate: summaries.GateFlags, trust_code: bool, **given: Any
) -> Output:
    """Search for an agent's failures. Options override the campaign FILE."""
    from policyfuzz import running
    from policyfuzz_services.campaign_file.setup import Setup

    given["accept"] = list(gate.accept) or None
    setup = Setup.of(file, given, trust_code)
    if gate.fail_on and not setup.states_env_seed:
        # A pass under one environment seed would say nothing of the others.
        given["env_seed"] = "vary"
        setup = Setup.of(file, given, trust_code)
    out = running.destination(setup)
    if server:
        from policyfuzz.server import Server

        with Server(server) as remote:
            started = remote.submit(file, trust_code=trust_code, **given)
            summary, status = watched(remote, started.id, gate)
            if summary.status != "finished":
                return summaries.of_server(summary, server, status, gate)
            remote.download(summary.id, out)
    else:
        with summaries.live_progress() as progress:
            summary = running.run_here(setup, out, progress)
        status = summaries.exit_status(summary, gate)
    return summaries.of_directory(summary, out, status, gate)


@command()
@click.argument("campaign", metavar="DIR")
@options.workers
@options.site
@click.option("--memory-gigabytes", metavar="GIB", help="Another limit for the campaign's state.")
@options.trust_code
@options.optional_server
@options.gate
def resume(
    campaign: str, server: str | None, gate: summaries.GateFlags, trust_code: bool, **given: Any
) -> Output:
    """Continue a campaign from its checkpoint. With --server, DIR is its id, or a job's."""
    from policyfuzz import running
    from policyfuzz_services.domain.spec import Resources
    from policyfuzz_services.runtime.files import expand_user_path
    from policyfuzz_services.runtime.user_code import CodeAccess

    if server:
        from policyfuzz.server import Server

        with Server(server) as remote:
            try:
                resumed = remote.resume(campaign, **given)
            except NotFoundError:
                if not is_job(remote, campaign, gate):
                    raise
                return watched_job(remote, server, remote.resume_job(campaign).id, gate)
            summary, status = watched(remote, resumed.id, gate)
        return summaries.of_server(summary, server, status, gate)
    path, resources = expand_user_path(campaign), Resources.parse(given, "Invalid option")
    with summaries.live_progress() as progress:
        summary = running.resume_here(path, resources, CodeAccess(trust_code), progress)
    return summaries.of_directory(summary, path, summaries.exit_status(summary, gate), gate)


@command()
@click.argument("source")
@click.option(
    "--out", metavar="FILE", type=options.PATH, default="campaign.yaml", show_default=True
)
@click.option("--agent", metavar="SOURCE", help="The policy, where SOURCE names none or another.")
@click.option(
    "--scene", metavar="FILE", type=options.PATH, help="The same for a robot's MJCF file."
)
def init(source: str, out: Path, agent: str | None, scene: Path | None) -> Output:
    """Write a campaign file for an environment id, a Zoo or Hub folder, or a deployment file."""
    import policyfuzz
    from policyfuzz_services.agent.conversion.formats import holds_code
    from policyfuzz_services.reporting import notice_text
    from policyfuzz_services.reporting.phrases import shell_quote

    written = policyfuzz.init(source, out, agent=agent, scene=scene)
    more = " --trust-code" * holds_code(Path(written.agent)) if written.agent else " --agent FILE"
    lines = [
        f"Wrote {out}.",
        *notice_text.lines(written.notices),
        f"Next: policyfuzz check {shell_quote(out)}{more}",
    ]
    return Output(written.model_dump(), "\n".join(lines))


@command()
@options.setup
@options.optional_server
def check(file: Path | None, server: str | None, **given: Any) -> Output:
    """Examine a set-up without starting a campaign."""
    import policyfuzz

    if server:
        with policyfuzz.Server(server) as remote:
            findings = remote.check(file, **given)
    else:
        findings = policyfuzz.check(file, **given)
    failed = [finding for finding in findings if not finding.passed]
    lines = [_line_of(finding) for finding in findings]
    document = {
        "passed": not failed,
        "findings": [finding.model_dump() for finding in findings],
        "cautions": [finding.detail for finding in findings if finding.caution],
        "notices": [finding.notice.model_dump() for finding in findings if finding.notice],
    }
    broke = any(finding.infrastructure for finding in failed)
    return Output(document, "\n".join(lines), BROKEN if broke else WRONG_INPUT if failed else 0)


def _line_of(finding: "Finding") -> str:
    mark = "FAIL" if not finding.passed else "WARN" if finding.caution else "ok  "
    line = f"{mark}  {finding.name}: {finding.detail}"
    if not (finding.caution and (notice := finding.notice)):
        return line
    return f"{line} [{notice.code}{'; no gate passes with it' if notice.is_blocking else ''}]"
