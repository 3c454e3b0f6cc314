"""The process of one job on a server: it works in its folder, with the deployment's services."""

import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import IO

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, describe
from policyfuzz_services.domain.jobs.kinds import JobProgress, JobSpec
from policyfuzz_services.domain.model import Model
from policyfuzz_services.fuzzer.wire import RemoteFuzzer
from policyfuzz_services.jobs.context import run_job
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.logs import current_campaign, events, log_as_service
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.scratch import scratch_folder
from policyfuzz_services.simulation.routing import RoutedSimulation
from policyfuzz_services.simulation.wire import RemoteSimulation
from policyfuzz_services.validation.wire import RemoteValidation

_REPORT_SECONDS = 0.1


class JobSettings(Model):
    addresses: Mapping[str, str]
    routes: Mapping[str, str]
    policies: Path
    workers: int
    patience: float

    def command(self) -> list[str]:
        boot = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import main; main()"
        paths = (str(Path(path).absolute()) for path in sys.path)
        return [sys.executable, "-c", boot, self.model_dump_json(), *paths]


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    log_as_service("job")
    current_campaign.set(Path.cwd().parent.name)
    settings = JobSettings.model_validate_json(sys.argv[1])
    try:
        result = _run(JobSpec.model_validate_json(sys.stdin.readline()), settings, answers)
        print(f'{{"result": {result.model_dump_json()}}}', file=answers)
    except Exception as error:
        if not (is_known := isinstance(error, PolicyfuzzError)):
            events.exception("The job broke.")
        message = str(error) if is_known else f"The job broke: {describe(error)}."
        print(json.dumps({"error": message, "setup": isinstance(error, SetupError)}), file=answers)


def _run(spec: JobSpec, settings: JobSettings, answers: IO[str]) -> Model:
    stage, reported = "", 0.0

    def report(progress: JobProgress) -> None:
        nonlocal stage, reported
        if progress.stage != stage or time.monotonic() > reported + _REPORT_SECONDS:
            stage, reported = progress.stage, time.monotonic()
            print(f'{{"progress": {progress.model_dump_json()}}}', file=answers)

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
                fuzzer=RemoteFuzzer(connect("fuzzer")),
                metrics=opened.enter_context(closing(metrics)),
                workers=spec.workers or settings.workers,
                patience=settings.patience,
            )

        result: Model = run_job(spec, backends, CodeAccess(on_server=True), report)
        return result
