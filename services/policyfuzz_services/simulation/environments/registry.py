"""Builds the environment that a spec names."""

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, describe, too_large
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.plugins import find, registered

_GROUP = "policyfuzz.environments"
_BUILT_IN = {
    "mountain-car": "policyfuzz_services.simulation.environments.mountain_car:MountainCar",
    "bipedal-walker": "policyfuzz_services.simulation.environments.walker:make_walker",
    "carla": "policyfuzz_services.simulation.environments.carla.environment:Carla",
}


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def is_registered(name: str) -> bool:
    return find(name, _GROUP, _BUILT_IN) is not None


def make_environment(spec: EnvironmentSpec, code: CodeAccess) -> Environment:
    entry = find(spec.name, _GROUP, _BUILT_IN)
    try:
        if entry is not None:
            environment: Environment = entry.load()(spec)
        else:
            # Late, so that the vectorised benchmarks start without importing Gymnasium.
            from policyfuzz_services.simulation.environments.gymnasium.environment import (
                GymnasiumEnvironment,
            )

            others = list(registered(_GROUP, _BUILT_IN))
            environment = GymnasiumEnvironment(spec, code, other_names=others)
        if spec.has_scenario or environment.info.requirements:
            from policyfuzz_services.rollout.scenario import Scenario

            environment = Scenario(environment, spec)
    except PolicyfuzzError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"Cannot make the environment {spec.name!r}: {describe(error)}."
        ) from error
    if environment.info.trajectory_bytes > limits.BATCH_BYTES:
        subject, size = (
            f"One episode of {spec.name!r} would record",
            environment.info.trajectory_bytes,
        )
        raise too_large(subject, size, limits.BATCH_BYTES, "set a shorter horizon")
    return environment
