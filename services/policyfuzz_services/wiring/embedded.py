"""All services in this process, with rollouts in worker processes: no ports, no containers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import joblib

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.service import LocalCampaigns
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.services import Campaigns
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.fuzzer.service import LocalFuzzer
from policyfuzz_services.jobs.context import run_job
from policyfuzz_services.jobs.registry import JobSpec
from policyfuzz_services.jobs.request import upload_environment_files
from policyfuzz_services.jobs.summary import JobProgress
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime.files import scratch_folder
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla import locations
from policyfuzz_services.simulation.workers.pool import PooledSimulation
from policyfuzz_services.validation.service import LocalValidation
from policyfuzz_services.wiring.workers import embedded_worker


def count_cores() -> int:
    """Counts the cores that this process may use, which in a container are not all."""
    return int(joblib.cpu_count())


@contextmanager
def embedded_backends(
    root: Path,
    code: CodeAccess,
    workers: int | None = None,
    policies: Path | None = None,
    eager: bool = True,
) -> Iterator[Backends]:
    """Yields services in this process that keep their campaigns in `root`.

    Uploads are kept in `policies`, or else in a temporary folder. Workers start at once if `eager`,
    and otherwise when they are first needed.
    """
    size = workers or count_cores()
    # A rollout on a CARLA server takes no core here.
    at_once = workers or max(size, len(locations.carla_servers()))
    with nullcontext(policies) if policies else scratch_folder() as folder:
        factory = functools.partial(embedded_worker, folder, code)
        with (
            closing(PooledSimulation(factory, size, eager)) as simulation,
            closing(LocalMetrics(root, PolicyFolder(folder), portable_names=False)) as metrics,
        ):
            yield Backends(
                simulation=simulation,
                validation=LocalValidation(simulation),
                fuzzer=LocalFuzzer(simulation),
                metrics=metrics,
                workers=at_once,
                code=code,
            )


@contextmanager
def embedded_campaigns(root: Path, code: CodeAccess, workers: int | None) -> Iterator[Campaigns]:
    """Yields a campaign service in this process that keeps its campaigns in `root`."""
    with (
        embedded_backends(root, code, workers) as backends,
        closing(LocalCampaigns(backends)) as campaigns,
    ):
        yield campaigns


class EmbeddedJobs:
    """Runs a job on the calling thread. Workers start only once something needs them."""

    def __init__(self, code: CodeAccess, workers: int | None) -> None:
        self._code, self._workers = code, workers
        self._opened = ExitStack()

    def upload(self, bundle: bytes) -> str:
        """Stores a policy bundle for the workers, and returns its hash."""
        return self._backends.metrics.put_policy(bundle)

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        """Returns the spaces and the other properties of an environment."""
        return self._backends.simulation.describe(env)

    def manifest(self, campaign: str) -> Manifest:
        """Returns the manifest of the campaign in the folder `campaign`."""
        return upload_environment_files(campaign, self)

    def run(self, spec: JobSpec, listener: Callable[[JobProgress], None]) -> Any:
        """Runs a job to its end, gives its progress to `listener`, and returns its result."""
        return run_job(spec, lambda: self._backends, self._code, listener)

    def close(self) -> None:
        """Ends the workers and removes the temporary folders."""
        self._opened.close()

    @functools.cached_property
    def _backends(self) -> Backends:
        """The embedded services, which start when this is first read."""
        root = self._opened.enter_context(scratch_folder())
        return self._opened.enter_context(embedded_backends(root, self._code, self._workers))
