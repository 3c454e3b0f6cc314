"""What the commands that run a job share: where it runs, its progress, and how it is shown."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from policyfuzz.cli import options, summaries
from policyfuzz.cli.command import BROKEN, GATE_FAILED, INTERRUPTED, Output, say
from policyfuzz.cli.progress import progress_bar
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.reporting.phrases import shell_quote

if TYPE_CHECKING:
    from policyfuzz.job_requests import Request
    from policyfuzz.served_jobs import Places
    from policyfuzz.server import Server
    from policyfuzz_services.jobs.signoff.models import Signoff
    from policyfuzz_services.jobs.summary import JobProgress, JobSummary


def job(function: Callable[..., "Request | Output"]) -> Callable[..., Output]:
    """Makes a command of a function that returns a request, with --server and --detach."""

    @options.optional_server
    @options.detach
    @functools.wraps(function)
    def run(server: str | None, detach: bool, **arguments: Any) -> Output:
        made = function(**arguments)
        return made if isinstance(made, Output) else output_of(made, server, detach)

    return run


def output_of(
    request: "Request",
    server: str | None,
    detach: bool,
    gate: summaries.GateFlags = summaries.NO_GATE,
    on_progress: Callable[["JobProgress"], None] = lambda _: None,
) -> Output:
    from policyfuzz_services.reporting import notice_text

    for line in notice_text.lines(request.notices):
        say(line)
    if not server:
        from policyfuzz import running

        if detach:
            raise SetupError("--detach leaves a job on a server; name that with --server.")
        with _live_progress(on_progress) as listener:
            return shown(request.kind, running.run_job_here(request, listener), gate)
    from policyfuzz.server import Server

    with Server(server) as remote:
        summary, places = remote._submit(request)
        if detach:
            return of_summary(summary, server)
        return watched(remote, server, summary.id, places, gate, download=True)


def watched(
    remote: "Server",
    server: str,
    job: str,
    places: "Places",
    gate: summaries.GateFlags = summaries.NO_GATE,
    download: bool = False,
) -> Output:
    """Ctrl-C ends the watching, not the job."""
    try:
        with _live_progress(lambda _: None) as listener:
            summary = remote.watch_job(job, lambda now: listener(now.progress))
    except KeyboardInterrupt:
        say(f"The job goes on: policyfuzz watch {shell_quote(job)} --server {shell_quote(server)}")
        raise
    if summary.status == "interrupted":
        return of_summary(summary, server, INTERRUPTED)
    if summary.reason == "failure":
        say(f"To try again: policyfuzz resume {shell_quote(job)} --server {shell_quote(server)}")
    output = shown(summary.kind, remote._fetch(summary, places, download), gate)
    if download or (summary.kind == "estimate" and not output.document.get("folder")):
        return output
    step = f"Its files: policyfuzz download {shell_quote(job)} --server {shell_quote(server)}"
    return Output(output.document, f"{output.text}\n{step}", output.status)


def of_summary(summary: "JobSummary", server: str, status: int = 0) -> Output:
    verb = "watch" if summary.active else "download" if summary.status == "finished" else "resume"
    lines = [
        f"{summary.kind} job {summary.id}: {summary.status}",
        *filter(None, [summary.error]),
        f"Next: policyfuzz {verb} {shell_quote(summary.id)} --server {shell_quote(server)}",
    ]
    return Output(summary.model_dump(), "\n".join(lines), status)


def shown(kind: str, result: Any, gate: summaries.GateFlags = summaries.NO_GATE) -> Output:
    from policyfuzz_services.domain.gates import decide_gate, worst_gate
    from policyfuzz_services.reporting.job_text import text_of

    if kind == "signoff":
        result = _under_flags(result, gate)
    elif kind in ("estimate", "regress") and gate.accept and result.gate:
        notices = gate.with_waivers(result.notices)
        decided = decide_gate(result.evidence, notices)
        result = result.replace(notices=notices, gate=decided, passed=decided == "pass")
    document, status = result.model_dump(mode="json"), 0
    match kind:
        case "replay":
            status = GATE_FAILED if result.differing and result.repeatable else 0
        case "replay_mode":
            status = GATE_FAILED if result.repeatable and not result.identical else 0
        case "triage":
            status = BROKEN if result.errors else 0
        case "regress":
            status = BROKEN if result.errors else 0 if result.passed else GATE_FAILED
        case "estimate":
            status = summaries.gate_status(result.gate)
        case "signoff":
            parts = (
                document[part] or {} for part in ("campaign", "triage", "envelope", "estimate")
            )
            document = {key: value for part in parts for key, value in part.items()} | document
            broken = BROKEN if result.triage.errors else summaries.exit_status(result.campaign)
            status = broken or summaries.gate_status(result.gate)
        case "study":
            document = document["report"]
            status = max(summaries.exit_status(summary, gate) for summary in result.campaigns)
            document["gate"] = worst_gate(map(gate.gate_of, result.campaigns))
        case "train_monitor" | "evaluate_monitor":
            document = document["evaluations"]
    return Output(document, text_of(result), status)


def _under_flags(done: "Signoff", gate: summaries.GateFlags) -> "Signoff":
    """Returns a sign-off's result under the flags of a command that only watches its job."""
    done = done.replace(notices=gate.with_waivers(done.notices))
    return done.decided(gate.fail_on or done.fail_on, done.campaign, done.envelope, done.estimate)


@contextmanager
def _live_progress(
    also: Callable[["JobProgress"], None],
) -> Iterator[Callable[["JobProgress"], None]]:
    announced = ""
    with progress_bar() as show:

        def listener(now: "JobProgress") -> None:
            nonlocal announced
            also(now)
            if not now.campaign:
                left = now.seconds_left
                suffix = "" if left is None else f", {timedelta(seconds=round(left))} left"
                show(f"{now.stage or 'starting'}{suffix}", now.share)
                return
            if now.stage != announced:
                say(announced := now.stage)
            show(summaries.progress_text(now.campaign), now.share)

        yield listener
