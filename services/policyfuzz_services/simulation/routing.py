"""Sends each environment to the simulation service that the operator has named for it."""

from collections.abc import Mapping

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo, Episodes
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import Rollout, Simulation
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.tasks import Task


class RoutedSimulation:
    def __init__(self, usual: Simulation, by_name: Mapping[str, Simulation]) -> None:
        self._usual = usual
        self._by_name = by_name

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        return self._of(env).describe(env)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        return self._of(env).examine(env, afterwards)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        return self._of(env).sample(env, count, seed)

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        return self._of(env).reset(env, cases)

    def rollout(self, job: Rollout) -> Task[Results]:
        return self._of(job.env).rollout(job)

    def _of(self, env: EnvironmentSpec) -> Simulation:
        return self._by_name.get(env.name, self._usual)
