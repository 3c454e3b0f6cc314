"""Tests whether a plug-in environment has taken up what its spec declares."""

from collections.abc import Iterator

from policyfuzz_services.domain.environment import Environment
from policyfuzz_services.domain.notices.environments import PLUGIN_SETTING_UNCONFIRMED
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.domain.summary import Finding


def examine_plugin(spec: EnvironmentSpec, environment: Environment) -> Iterator[Finding]:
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
    for key in (key for key, is_stated in stated_keys.items() if is_stated):
        yield Finding.of(key, PLUGIN_SETTING_UNCONFIRMED(env=spec.name, key=key))
