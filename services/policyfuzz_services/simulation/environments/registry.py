"""Builds the environment that a spec names."""

from collections.abc import Callable

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import PolicyfuzzError, SetupError, describe, too_large
from policyfuzz_services.domain.robot import QUADRUPED, ROBOT
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.times import horizon_of
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.plugins import find, registered

_GROUP = "policyfuzz.environments"
_BUILT_IN = {
    "mountain-car": "policyfuzz_services.simulation.environments.mountain_car:MountainCar",
    "bipedal-walker": "policyfuzz_services.simulation.environments.walker:make_walker",
    "carla": "policyfuzz_services.simulation.environments.carla.environment:Carla",
}


Fetch = Callable[[str], bytes]


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def is_registered(name: str) -> bool:
    return find(name, _GROUP, _BUILT_IN) is not None


def make_environment(
    spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None = None
) -> Environment:
    """`fetch` returns a stored file by its hash."""
    try:
        is_timed = spec.horizon_seconds and not (spec.horizon or spec.is_robot)
        # With one step at first, to learn how long that takes.
        environment = _make(spec.replace(horizon=1) if is_timed else spec, code, fetch)
        if is_timed and spec.horizon_seconds:
            horizon = horizon_of(
                spec.horizon_seconds, spec.step_seconds or environment.step_seconds
            )
            environment = _make(spec := spec.replace(horizon=horizon), code, fetch)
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


def _make(spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None) -> Environment:
    # Late, so that the vectorised benchmarks start without importing Gymnasium or MuJoCo.
    if spec.is_robot:
        from policyfuzz_services.simulation.environments.robot.loading import load_robot

        return load_robot(spec, code, fetch)
    if entry := find(spec.name, _GROUP, _BUILT_IN):
        environment: Environment = entry.load()(spec)
        return environment
    from policyfuzz_services.simulation.environments.gymnasium.environment import (
        GymnasiumEnvironment,
    )

    others = [*registered(_GROUP, _BUILT_IN), ROBOT, QUADRUPED]
    return GymnasiumEnvironment(spec, code, other_names=others)
