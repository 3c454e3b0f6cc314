"""Runs a job for a command, here or on a server, and shows its progress and its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from policyfuzz.cli import summaries
from policyfuzz.cli.command import Output, say
from policyfuzz.cli.progress import progress_bar
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.exit_status import INTERRUPTED, NO_GATE, GateFlags
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.jobs.summary import JobProgress, JobSummary
from policyfuzz_services.reporting import notice_text
from policyfuzz_services.reporting.phrases import shell_quote
from policyfuzz_services.runtime.files import expand_user_path

if TYPE_CHECKING:
    from policyfuzz.served_jobs import LocalPaths
    from policyfuzz.server import Server
    from policyfuzz_services.jobs.request import Request


def run_request(request: "Request", server: str | None, detach: bool, gate: GateFlags) -> Output:
    """Runs a job and returns the command's output. If it stops short, says how to continue."""
    if detach and not server:
        raise SetupError("--detach leaves a job on a server; name that with --server.")
    for line in notice_text.format_notices(request.notices):
        say(line)
    has_begun_campaign = False
    try:
        if server:
            return _run_on_server(request, server, detach, gate)
        from policyfuzz import embedded

        with _job_progress() as show:

            def listener(progress: JobProgress) -> None:
                """Shows the progress, and notes whether the job has begun a campaign."""
                nonlocal has_begun_campaign
                has_begun_campaign |= progress.campaign is not None
                show(progress)

            result = embedded.run_job(request, listener)
    except BaseException as error:
        has_work_to_keep = has_begun_campaign or isinstance(error, KeyboardInterrupt)
        if has_work_to_keep and (advice := request.how_to_continue()):
            say(advice)
        raise
    return result_output(request.job.name, result, gate)


def watch_served_job(
    remote: "Server",
    server: str,
    job: str,
    paths: "LocalPaths",
    gate: GateFlags,
    download: bool = False,
) -> Output:
    """Follows a job until it stops, and returns its output. Ctrl-C ends only the watching."""
    job_on_server = f"{shell_quote(job)} --server {shell_quote(server)}"
    try:
        with _job_progress() as show:
            summary = remote.watch_job(job, lambda summary: show(summary.progress))
    except KeyboardInterrupt:
        say(f"The job goes on: policyfuzz watch {job_on_server}")
        raise
    if summary.status == "interrupted":
        return summary_output(summary, server, INTERRUPTED)
    if summary.reason == "failure":
        say(f"To try again: policyfuzz resume {job_on_server}")
    output = result_output(summary.kind, remote.served_jobs.fetch(summary, paths, download), gate)
    if download:
        return output
    text = (
        f"{output.text}\nTo fetch its files, if it wrote any: policyfuzz download {job_on_server}"
    )
    return Output(output.document, text, output.status)


def summary_output(summary: JobSummary, server: str, status: int = 0) -> Output:
    """Returns the output for a job without a result: its state, and the next command."""
    lines = [f"{summary.kind} job {summary.id}: {summary.status}"]
    if summary.error:
        lines.append(summary.error)
    lines.append(f"Next: policyfuzz {summaries.next_server_command(summary, server)}")
    return Output(summary.model_dump(), "\n".join(lines), status)


def result_output(kind: str, result: Any, gate: GateFlags = NO_GATE) -> Output:
    """Returns the JSON document, the text and the exit status of a job's result."""
    job = JOBS[kind]
    result = job.apply_gate(result, gate)
    return Output(job.document(result, gate), job.format(result), job.exit_status(result, gate))


def view_test(arguments: dict[str, Any], server: str | None) -> Output:
    """Plays one stored test in MuJoCo's viewer, which needs this process's main thread."""
    from policyfuzz_services.runtime.user_code import CodeAccess
    from policyfuzz_services.wiring.viewer import view_episode

    if server or arguments.keys() & {"every_crash", "video", "plot"}:
        raise SetupError("--view goes with none of --all, --video, --plot and --server.")
    spec = JOBS["replay"].spec.parse({"campaign": "", "ids": arguments["ids"]}, "Invalid option")
    code = CodeAccess(arguments["trust_code"])
    test = view_episode(expand_user_path(arguments["campaign"]), spec.ids, code)
    return Output({"viewed": test}, f"Showed test {test}.")


def _run_on_server(request: "Request", server: str, detach: bool, gate: GateFlags) -> Output:
    """Submits a job, and unless `detach` is set, waits for its result and downloads its files."""
    from policyfuzz.server import Server

    with Server(server) as remote:
        summary, paths = remote.served_jobs.submit(request)
        if detach:
            return summary_output(summary, server)
        return watch_served_job(remote, server, summary.id, paths, gate, download=True)


@contextmanager
def _job_progress() -> Iterator[Callable[[JobProgress], None]]:
    """Yields a function that shows a job's stage, or the totals of the campaign that it runs."""
    announced_stage = ""
    with progress_bar() as show:

        def show_progress(progress: JobProgress) -> None:
            """Shows the running campaign's totals, or else the stage and the time left."""
            nonlocal announced_stage
            if progress.campaign:
                if progress.stage != announced_stage:
                    say(announced_stage := progress.stage)
                text = summaries.progress_text(progress.campaign)
            else:
                text = progress.stage or "starting"
                if progress.seconds_left is not None:
                    text += f", {timedelta(seconds=round(progress.seconds_left))} left"
            show(text, progress.share)

        yield show_progress
