"""Builds the environment that a spec names: a benchmark, a robot, a plug-in or a Gymnasium id."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.errors import (
    PolicyfuzzError,
    SetupError,
    describe,
    size_limit_error,
)
from policyfuzz_services.domain.notices.environments import PLUGIN_SETTING_UNCONFIRMED
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.domain.times import horizon_in_steps
from policyfuzz_services.robot.scripts.spec import SCRIPT
from policyfuzz_services.robot.spec import QUADRUPED, ROBOT
from policyfuzz_services.robot.suite.profile import measure_profile
from policyfuzz_services.robot.suite.resolution import make_with_suite
from policyfuzz_services.runtime.user_code import CodeAccess, find_plugin, list_plugins

_GROUP = "policyfuzz.environments"
_BUILT_IN = {
    "mountain-car": "policyfuzz_services.simulation.environments.mountain_car:MountainCar",
    "bipedal-walker": "policyfuzz_services.simulation.environments.walker:make_walker",
    "carla": "policyfuzz_services.simulation.environments.carla.environment:Carla",
}
Fetch = Callable[[str], bytes]


def is_built_in(name: str) -> bool:
    """Whether the name is that of a benchmark: MountainCar, the walker or CARLA."""
    return name in _BUILT_IN


def is_registered(name: str) -> bool:
    """Whether the name is that of a benchmark or of an installed plug-in environment."""
    return find_plugin(name, _GROUP, _BUILT_IN) is not None


def make_environment(
    spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None = None
) -> Environment:
    """Returns the environment that a spec describes, with its disturbances and requirements.

    `fetch` returns a stored file by its hash.
    """
    try:
        if spec.has_unresolved_suite:
            return _make_with_suite(spec, code, fetch)
        environment, spec = _make_inner(spec, code, fetch)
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
        subject = f"One episode of {spec.name!r} would record"
        size = environment.info.trajectory_bytes
        raise size_limit_error(subject, size, limits.BATCH_BYTES, "set a shorter horizon")
    return environment


def examine_plugin(spec: EnvironmentSpec, environment: Environment) -> Iterator[Finding]:
    """Yields a finding for each setting of the spec that a plug-in environment may have ignored."""
    info = environment.info
    ranges = {c.name: (c.low, c.high) for c in info.input_space.coordinates}
    ignored = ["the horizon"] if spec.horizon not in (None, info.horizon) else []
    ignored += [
        f"the input {name!r}"
        for name, stated in spec.inputs.items()
        if name not in ranges or (stated.range and tuple(stated.range) != ranges[name])
    ]
    if ignored:
        detail = f"The plug-in {spec.name!r} ignores {' and '.join(ignored)}, which you have set."
        yield Finding(name="declarations", passed=False, detail=detail)
    is_applied = environment.rules is not None and environment.rules.crash == spec.crash
    stated_keys = {"crash": spec.crash and not is_applied, "wrappers": spec.wrappers}
    for key, is_stated in stated_keys.items():
        if is_stated:
            yield Finding.of(key, PLUGIN_SETTING_UNCONFIRMED(env=spec.name, key=key))


def _make_inner(
    spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None
) -> tuple[Environment, EnvironmentSpec]:
    """Returns the environment without its scenario, and the spec with its horizon in steps."""
    is_timed = spec.horizon_seconds and not (spec.horizon or spec.is_robot)
    # With one step at first, to learn how long that takes.
    environment = _make_by_name(spec.replace(horizon=1) if is_timed else spec, code, fetch)
    if is_timed and spec.horizon_seconds:
        step_seconds = spec.step_seconds or environment.step_seconds
        spec = spec.replace(horizon=horizon_in_steps(spec.horizon_seconds, step_seconds))
        environment = _make_by_name(spec, code, fetch)
    return environment, spec


def _make_with_suite(spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None) -> Environment:
    """Measures the undisturbed robot, and returns it with the entries of its suite."""
    bare, _ = _make_inner(spec.replace(disturbances={}), code, fetch)
    with closing(bare):
        profile = measure_profile(bare, spec)
        return make_with_suite(spec, profile, partial(make_environment, code=code, fetch=fetch))


def _make_by_name(spec: EnvironmentSpec, code: CodeAccess, fetch: Fetch | None) -> Environment:
    """Returns the bare robot, benchmark, plug-in or Gymnasium environment that a spec names."""
    # Late, so that the vectorised benchmarks start without importing Gymnasium or MuJoCo.
    if spec.is_robot:
        from policyfuzz_services.robot.loading import load_robot

        return load_robot(spec, code, fetch)
    if entry := find_plugin(spec.name, _GROUP, _BUILT_IN):
        environment: Environment = entry.load()(spec)
        return environment
    from policyfuzz_services.simulation.environments.gymnasium.environment import (
        GymnasiumEnvironment,
    )

    others = [*list_plugins(_GROUP, _BUILT_IN), ROBOT, QUADRUPED, SCRIPT]
    return GymnasiumEnvironment(spec, code, other_names=others)
