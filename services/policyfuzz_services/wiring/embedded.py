"""All services in this process, with rollouts in worker processes: no ports, no containers."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import joblib

from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.domain.services import Camera
from policyfuzz_services.fuzzer.service import LocalFuzzer
from policyfuzz_services.metrics.service import LocalMetrics
from policyfuzz_services.metrics.store.policies import PolicyFolder
from policyfuzz_services.runtime import site
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.scratch import scratch_folder
from policyfuzz_services.simulation.workers.camera import WorkerCamera
from policyfuzz_services.simulation.workers.pool import PooledSimulation
from policyfuzz_services.validation.service import LocalValidation
from policyfuzz_services.wiring.workers import with_own_agent


def cores() -> int:
    """Counts the cores that this process may use, which in a container are not all."""
    return int(joblib.cpu_count())


def camera(code: CodeAccess) -> Camera:
    # Filming runs no policy, so none has to be found.
    return WorkerCamera(functools.partial(with_own_agent, Path(), code), code)


@contextmanager
def embedded(root: Path, code: CodeAccess, workers: int | None = None) -> Iterator[Backends]:
    """Yields services that keep their campaigns in `root`."""
    size = workers or cores()
    # A rollout on a CARLA server takes no core here.
    at_once = workers or max(size, len(site.carla_servers()))
    with scratch_folder() as folder:
        factory = functools.partial(with_own_agent, folder, code)
        with (
            closing(PooledSimulation(factory, size)) as simulation,
            closing(LocalMetrics(root, PolicyFolder(folder), portable_names=False)) as metrics,
        ):
            yield Backends(
                simulation=simulation,
                validation=LocalValidation(simulation),
                fuzzer=LocalFuzzer(simulation),
                metrics=metrics,
                workers=at_once,
            )
