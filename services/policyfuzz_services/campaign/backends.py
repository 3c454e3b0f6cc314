"""The services that a campaign runs on."""

from dataclasses import dataclass, field

from policyfuzz_services.domain.services import Fuzzer, Metrics, Simulation, Validation
from policyfuzz_services.runtime.retries import PATIENCE_SECONDS
from policyfuzz_services.runtime.user_code import CodeAccess


@dataclass(frozen=True, kw_only=True)
class Backends:
    """The services that run a campaign's episodes, strategy and store, and how to use them."""

    simulation: Simulation
    validation: Validation
    fuzzer: Fuzzer
    metrics: Metrics
    workers: int
    """How many rollouts run at once, for a spec that does not say."""
    patience: float = PATIENCE_SECONDS
    """Seconds for which a passing failure is retried; enough for a container to restart."""
    code: CodeAccess = field(default_factory=lambda: CodeAccess(on_server=True))
    """The user's code that the workers may run."""
