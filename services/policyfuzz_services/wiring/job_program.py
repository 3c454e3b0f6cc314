"""The child process of one job, which runs it with a deployment's services or with its own."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.errors import (
    InfrastructureError,
    PolicyfuzzError,
    SetupError,
    describe,
)
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.services import FuzzerSetup, StrategyPlan
from policyfuzz_services.fuzzer.wire import RemoteFuzzer
from policyfuzz_services.jobs.context import run_job
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.child_program import Pipes, pipes_to_parent
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.logs import configure_service_logging, current_campaign, events
from policyfuzz_services.runtime.retries import make_retrier
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.wire import RemoteSimulation, RoutedSimulation
from policyfuzz_services.validation.wire import RemoteValidation

_PROGRESS_SECONDS = 0.1


class ServerSettings(Model):
    """What a job on a server needs to reach the deployment's services and policies."""

    addresses: Mapping[str, str]
    routes: Mapping[str, str]
    policies: Path
    workers: int
    patience: float


class EmbeddedSettings(NamedTuple):
    """What a job needs to start services of its own, as under a dashboard on a folder."""

    code: CodeAccess
    workers: int | None
    policies: Path


def main() -> None:
    """Receives a job from the parent process, runs it, and sends back its result or its error."""
    pipes = pipes_to_parent(on_close=lambda: None)
    configure_service_logging("job")
    current_campaign.set(_job_folder().name)
    try:
        settings, spec = pipes.receive()
        pipes.send(_run_job(spec, settings, pipes).model_dump_json())
    except SetupError as error:
        pipes.send(SetupError(str(error)))
    except PolicyfuzzError as error:
        pipes.send(InfrastructureError(str(error)))
    except Exception as error:
        events.exception("The job broke.")
        pipes.send(InfrastructureError(f"The job broke: {describe(error)}."))


class _RetryingFuzzer(RemoteFuzzer):
    """A client of the fuzzer service that retries `plan` until that service is up.

    A job that is taken up after a restart may be running before the fuzzer is.
    """

    def __init__(self, connection: Connection, patience: float) -> None:
        super().__init__(connection)
        self._patience = patience

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        return make_retrier(self._patience)(super().plan, setup)


def _job_folder() -> Path:
    """Returns the folder named by the job's id, which outlasts the attempt's working folder."""
    return Path.cwd().parent


def _run_job(spec: JobSpec, settings: ServerSettings | EmbeddedSettings, pipes: Pipes) -> Model:
    """Runs a job and returns its result, and meanwhile sends its progress to the parent."""
    stage, last_sent = "", 0.0

    def send_progress(progress: JobProgress) -> None:
        """Sends the progress if the stage is new, or if none has been sent for a moment."""
        nonlocal stage, last_sent
        if progress.stage != stage or time.monotonic() > last_sent + _PROGRESS_SECONDS:
            stage, last_sent = progress.stage, time.monotonic()
            pipes.send(progress)

    if isinstance(settings, EmbeddedSettings):
        # Late, since a server's jobs need no simulator of their own.
        from policyfuzz_services.wiring.embedded import EmbeddedJobs

        with closing(EmbeddedJobs(*settings)) as jobs:
            result: Model = jobs.run(spec, send_progress, _job_folder())
            return result
    return _run_served(spec, settings, send_progress)


def _run_served(
    spec: JobSpec, settings: ServerSettings, send_progress: Callable[[JobProgress], None]
) -> Model:
    """Runs a job on a deployment's services, and returns its result."""
    with ExitStack() as opened:

        def connect(service: str, address: str | None = None) -> Connection:
            """Opens a connection to a service, which stays open until the job ends."""
            connection = Connection(service, address or settings.addresses[service])
            return opened.enter_context(closing(connection))

        def connect_backends() -> Backends:
            """Returns clients of the deployment's services, with a temporary store of campaigns."""
            routes = settings.routes.items()
            simulation = RoutedSimulation(
                RemoteSimulation(connect("simulation")),
                {env: RemoteSimulation(connect("simulation", to)) for env, to in routes},
                retrying_for=settings.patience,
            )
            scratch = opened.enter_context(scratch_folder())
            metrics = LocalMetrics(scratch, PolicyFolder(settings.policies))
            return Backends(
                simulation=simulation,
                validation=RemoteValidation(connect("validation")),
                fuzzer=_RetryingFuzzer(connect("fuzzer"), settings.patience),
                metrics=opened.enter_context(closing(metrics)),
                workers=spec.workers or settings.workers,
                patience=settings.patience,
            )

        code = CodeAccess(on_server=True)
        result: Model = run_job(spec, connect_backends, code, send_progress, _job_folder())
        return result
