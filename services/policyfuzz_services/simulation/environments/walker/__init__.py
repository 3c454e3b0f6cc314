"""The study's BipedalWalker: Gymnasium's hardcore walker, bit for bit, without its overhead."""

from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import missing_extra_error
from policyfuzz_services.domain.spec import EnvironmentSpec


def make_walker(spec: EnvironmentSpec) -> Environment:
    """Builds the walker environment, or raises `SetupError` if the `walker` extra is missing."""
    try:
        from policyfuzz_services.simulation.environments.walker.environment import BipedalWalker
    except ModuleNotFoundError as error:
        raise missing_extra_error("The benchmark 'bipedal-walker'", "walker") from error
    return BipedalWalker(spec)
