"""Turns a spec's suite into plain disturbances, with the user's changes.

The simulation service works the entries out, since only it has the robot. The spec that is stored
and run then holds them, so that a campaign never depends on the suite's code again.
"""

from collections.abc import Callable

from policyfuzz_services.domain.environment import Environment, EnvironmentInfo
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.model import is_off
from policyfuzz_services.domain.spec import CampaignSpec, DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.domain.suite import Entry, SuiteSpec
from policyfuzz_services.robot.suite import hardware_v1
from policyfuzz_services.robot.suite.profile import Profile
from policyfuzz_services.rollout.disturbances.declared import find_disturbance_kind

VERSIONS = {1: hardware_v1.entries}


def make_with_suite(
    env: EnvironmentSpec, profile: Profile, make: Callable[[EnvironmentSpec], Environment]
) -> Environment:
    """Returns the environment with its suite, whose description has the resolved entries.

    An entry that its kind refuses for this robot is left out, unless the user has changed it.
    """
    assert env.suite
    planned = VERSIONS[env.suite.version](profile)
    stated = {*env.disturbances, *(name for name, keys in env.suite.overrides.items() if keys)}
    while True:
        suite = env.suite.replace(
            entries={name: keys for name, keys in planned.items() if isinstance(keys, dict)},
            left_out={name: why for name, why in planned.items() if isinstance(why, str)},
            scales={"mass": profile.mass, "size": profile.size},
        )
        resolved = _apply(env, suite)
        try:
            environment = make(resolved)
        except SetupError as error:
            unchanged = resolved.disturbances.keys() - stated
            refused = [n for n in unchanged if str(error).startswith(f"The disturbance {n!r} ")]
            if not refused:
                raise
            planned[refused[0]] = str(error).partition(" is refused. ")[2] or str(error)
        else:
            environment.info = environment.info.replace(suite=suite)
            return environment


def with_resolved_suite(
    spec: CampaignSpec, describe: Callable[[EnvironmentSpec], EnvironmentInfo]
) -> CampaignSpec:
    """Returns a campaign's spec with the entries of any suite as plain disturbances."""
    if not spec.env.has_unresolved_suite:
        return spec
    suite = describe(spec.agent_env).suite
    assert suite
    return spec.replace(env=_apply(spec.env, suite))


def _apply(env: EnvironmentSpec, suite: SuiteSpec) -> EnvironmentSpec:
    """Returns the spec with the suite's entries, as overridden, before its other disturbances."""
    assert suite.entries is not None
    known = [*suite.entries, *suite.left_out]
    for name, keys in suite.overrides.items():
        if name not in known:
            raise SetupError(
                f"The disturbance {name!r:.80} has no kind, and is no entry of the suite "
                f"{suite.label}; {suggest(name, known)}"
            )
        if keys and name in suite.left_out:
            raise SetupError(
                f"The suite leaves its entry {name!r} out here, so it cannot be changed. "
                f"{suite.left_out[name]} To declare your own, give it a kind."
            )
    disturbances = {
        name: _overridden(entry, keys)
        for name, entry in suite.entries.items()
        if (keys := suite.overrides.get(name, {})) is not None
    }
    return env.replace(
        disturbances=disturbances | env.disturbances, suite=suite.replace(overrides={})
    )


def _overridden(entry: Entry, changes: Entry) -> DisturbanceSpec:
    """Returns an entry with some keys replaced, and without those that are switched off."""
    standard = DisturbanceSpec.model_validate(entry)
    # A key also replaces the other way of saying the same thing, as `scale` does `add`.
    groups = [find_disturbance_kind(standard.kind).alternatives, ("gap", "every"), ("at", "after")]
    given = {key for key, value in changes.items() if not is_off(value)}
    replaced = {key for group in groups if given & set(group) for key in group} - given
    parameters = {
        key: value
        for key, value in (standard.parameters | changes).items()
        # An unknown key stays, so that the kind refuses it by name.
        if key not in replaced and not (key in standard.parameters and is_off(value))
    }
    return standard.replace(parameters=parameters)
