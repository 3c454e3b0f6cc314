"""The services that a campaign runs on."""

from dataclasses import dataclass

from policyfuzz_services.core.retries import PATIENCE_SECONDS
from policyfuzz_services.core.services import Fuzzer, Metrics, Simulation, Validation


@dataclass(frozen=True, kw_only=True)
class Backends:
    simulation: Simulation
    validation: Validation
    fuzzer: Fuzzer
    metrics: Metrics
    workers: int
    """Rollouts at once, for a spec that does not say."""
    patience: float = PATIENCE_SECONDS
    """Seconds for which a passing failure is retried; enough for a container to restart."""
