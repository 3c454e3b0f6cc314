"""The process of one job: it works in its folder, with a deployment's services or its own."""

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

_REPORT_SECONDS = 0.1


class JobSettings(Model):
    addresses: Mapping[str, str]
    routes: Mapping[str, str]
    policies: Path
    workers: int
    patience: float


class EmbeddedSettings(NamedTuple):
    code: CodeAccess
    workers: int | None
    policies: Path


def main() -> None:
    pipes = pipes_to_parent(on_close=lambda: None)
    configure_service_logging("job")
    current_campaign.set(Path.cwd().parent.name)
    try:
        settings, spec = pipes.receive()
        pipes.send(_run(spec, settings, pipes).model_dump_json())
    except SetupError as error:
        pipes.send(SetupError(str(error)))
    except PolicyfuzzError as error:
        pipes.send(InfrastructureError(str(error)))
    except Exception as error:
        events.exception("The job broke.")
        pipes.send(InfrastructureError(f"The job broke: {describe(error)}."))


class _PatientFuzzer(RemoteFuzzer):
    """A job that is taken up after a restart may be running before the fuzzer is."""

    def __init__(self, connection: Connection, patience: float) -> None:
        super().__init__(connection)
        self._patience = patience

    def plan(self, setup: FuzzerSetup) -> StrategyPlan:
        return make_retrier(self._patience)(super().plan, setup)


def _run(spec: JobSpec, settings: JobSettings | EmbeddedSettings, pipes: Pipes) -> Model:
    stage, reported = "", 0.0

    def report(progress: JobProgress) -> None:
        nonlocal stage, reported
        if progress.stage != stage or time.monotonic() > reported + _REPORT_SECONDS:
            stage, reported = progress.stage, time.monotonic()
            pipes.send(progress)

    if isinstance(settings, EmbeddedSettings):
        # Late, since a server's jobs need no simulator of their own.
        from policyfuzz_services.wiring.embedded import EmbeddedJobs

        with closing(EmbeddedJobs(*settings)) as here:
            own: Model = here.run(spec, report)
            return own
    return _run_served(spec, settings, report)


def _run_served(
    spec: JobSpec, settings: JobSettings, report: Callable[[JobProgress], None]
) -> Model:
    with ExitStack() as opened:

        def connect(service: str, address: str | None = None) -> Connection:
            connection = Connection(service, address or settings.addresses[service])
            return opened.enter_context(closing(connection))

        def backends() -> Backends:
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
                fuzzer=_PatientFuzzer(connect("fuzzer"), settings.patience),
                metrics=opened.enter_context(closing(metrics)),
                workers=spec.workers or settings.workers,
                patience=settings.patience,
            )

        code = CodeAccess(on_server=True)
        result: Model = run_job(spec, backends, code, report, Path.cwd().parent)
        return result
