"""Sends each environment to the simulation service that the operator has named for it."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo, Episodes, Footage, Shots
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import Rollout, Simulation
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.tasks import Task
from policyfuzz_services.runtime.retries import retrying

T = TypeVar("T")


class RoutedSimulation:
    def __init__(
        self, usual: Simulation, by_name: Mapping[str, Simulation], retrying_for: float = 0.0
    ) -> None:
        """`retrying_for` is in seconds, and holds for the calls that no runner retries."""
        self._patience = retrying_for
        self._usual = usual
        self._by_name = by_name

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        return self._retried(self._of(env).describe, env)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        return self._retried(self._of(env).examine, env, afterwards)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        return self._retried(self._of(env).sample, env, count, seed)

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        return self._retried(self._of(env).reset, env, cases)

    def rollout(self, rollout: Rollout) -> Task[Results]:
        return self._of(rollout.env).rollout(rollout)

    def film(self, env: EnvironmentSpec, case: Cases, actions: Array, shots: Shots) -> Footage:
        return self._retried(self._of(env).film, env, case, actions, shots)

    def _of(self, env: EnvironmentSpec) -> Simulation:
        return self._by_name.get(env.name, self._usual)

    def _retried(self, call: Callable[..., T], *arguments: object) -> T:
        return retrying(self._patience)(call, *arguments) if self._patience else call(*arguments)
