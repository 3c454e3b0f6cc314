"""The child process of one job, which runs it with a deployment's services or with its own."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain import errors
from policyfuzz_services.jobs.context import run_job
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.runtime.child_program import Pipes, pipes_to_parent
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.logs import configure_service_logging, current_campaign, events
from policyfuzz_services.runtime.user_code import CodeAccess

_PROGRESS_SECONDS = 0.1


class JobSettings(NamedTuple):
    """What a job's process needs besides its spec. It is pickled on its way there."""

    code: CodeAccess
    open_backends: Callable[[Path], AbstractContextManager[Backends]]
    """Starts or connects to services that keep their campaigns in the given folder."""


def main() -> None:
    """Receives a job from the parent process, runs it, and sends back its result or its error."""
    pipes = pipes_to_parent(on_close=lambda: None)
    configure_service_logging("job")
    try:
        settings, spec = pipes.receive()
        pipes.send(_run_job(spec, settings, pipes))
    except errors.SetupError as error:
        pipes.send(errors.SetupError(str(error)))
    except errors.PolicyfuzzError as error:
        pipes.send(errors.InfrastructureError(str(error)))
    except Exception as error:
        events.exception("The job broke.")
        pipes.send(errors.InfrastructureError(f"The job broke: {errors.describe(error)}."))


def _run_job(spec: JobSpec, settings: JobSettings, pipes: Pipes) -> str:
    """Runs a job and returns its result as JSON, and meanwhile sends its progress to the parent."""
    # Named by the job's id. It outlasts an attempt, which the working folder does not.
    job_folder = Path.cwd().parent
    current_campaign.set(job_folder.name)
    stage, last_sent = "", 0.0

    def send_progress(progress: JobProgress) -> None:
        """Sends the progress if the stage is new, or if none has been sent for a moment."""
        nonlocal stage, last_sent
        if progress.stage != stage or time.monotonic() > last_sent + _PROGRESS_SECONDS:
            stage, last_sent = progress.stage, time.monotonic()
            pipes.send(progress)

    def open_backends() -> Backends:
        """Returns the job's services, which stay open until it ends."""
        root = opened.enter_context(scratch_folder())
        backends = opened.enter_context(settings.open_backends(root))
        return replace(backends, workers=spec.workers or backends.workers)

    with ExitStack() as opened:
        result = run_job(spec, open_backends, settings.code, send_progress, job_folder)
        return str(result.model_dump_json())
