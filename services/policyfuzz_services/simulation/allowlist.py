"""What the operator lets a server's clients ask of an environment.

Naming code is refused elsewhere, by `CodeAccess`. But an environment may take text for a path or a
class, and which text it does is not known here, so it gets none that the operator has not allowed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydantic import JsonValue

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import (
    EnvironmentInfo,
    Episodes,
    Footage,
    FrameSelection,
)
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.domain.services import Rollout, Simulation, Task
from policyfuzz_services.domain.spec import DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.domain.summary import Finding
from policyfuzz_services.rollout.disturbances.declared import (
    find_disturbance_kind,
    is_built_in_disturbance,
)
from policyfuzz_services.simulation.physics.attributes import parse_path


@dataclass(frozen=True, kw_only=True)
class Allowlist:
    """Shell-style patterns."""

    environments: Sequence[str] = ("*",)
    text: Sequence[str] = ()
    """Arguments, options and attributes that may hold text; nested keys are joined by dots."""

    def check(self, env: EnvironmentSpec) -> None:
        if not _matches_any(env.name, self.environments):
            raise SetupError(
                f"This server does not run {env.name!r:.80}; its operator allows "
                f"{', '.join(self.environments)} (--allow-env)."
            )
        settings = list(env.arguments.items())
        for spec in env.inputs.values():
            for target, place in spec.targets.items():
                is_path = target in ("attribute", "state")
                settings.append((_normalise_public_path(place) if is_path else place, spec.choices))
        for disturbance in env.disturbances.values():
            settings += _free_text_settings(disturbance)
        for key, value in settings:
            for place in _keys_holding_text(key, value):
                if not _matches_any(place, self.text):
                    raise SetupError(
                        f"This server passes no text to an environment as {place!r:.80}, since it "
                        "could name a file or code; its operator can allow it with --allow-text."
                    )


def _free_text_settings(disturbance: DisturbanceSpec) -> list[tuple[str, JsonValue]]:
    """The other built-in kinds use text only to look up a body, a joint or a unit."""
    parameters = disturbance.parameters
    if disturbance.kind == "attribute" and isinstance(path := parameters.get("path"), str):
        value = parameters.get("value")
        return [
            (
                _normalise_public_path(path),
                value.get("choices") if isinstance(value, dict) else value,
            )
        ]
    if is_built_in_disturbance(disturbance.kind):
        return []
    kind = find_disturbance_kind(disturbance.kind)
    free = [*kind.settings, *(key for key, each in kind.parameters.items() if each.takes_any)]
    return [(f"{disturbance.kind}.{key}", parameters.get(key)) for key in free]


def _normalise_public_path(path: str) -> str:
    """Returns the path in one spelling, so that `a["b"]` is allowed just where `a.b` is."""
    dotted = ".".join(step.text for step in parse_path(path))
    if "._" in f".{dotted}":
        raise SetupError(f"A server sets no private attribute: {path!r:.80}.")
    return dotted


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _keys_holding_text(place: str, value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield place
    elif isinstance(value, list):
        for item in value:
            yield from _keys_holding_text(place, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _keys_holding_text(f"{place}.{key}", item)


class GuardedSimulation:
    def __init__(self, simulation: Simulation, allowlist: Allowlist) -> None:
        self._simulation = simulation
        self._check = allowlist.check

    def describe(self, env: EnvironmentSpec) -> EnvironmentInfo:
        self._check(env)
        return self._simulation.describe(env)

    def examine(self, env: EnvironmentSpec, afterwards: bool = False) -> list[Finding]:
        self._check(env)
        return self._simulation.examine(env, afterwards)

    def sample(self, env: EnvironmentSpec, count: int, seed: int) -> Array:
        self._check(env)
        return self._simulation.sample(env, count, seed)

    def reset(self, env: EnvironmentSpec, cases: Cases) -> Episodes:
        self._check(env)
        return self._simulation.reset(env, cases)

    def rollout(self, rollout: Rollout) -> Task[Results]:
        self._check(rollout.env)
        return self._simulation.rollout(rollout)

    def film(
        self, env: EnvironmentSpec, case: Cases, actions: Array, shots: FrameSelection
    ) -> Footage:
        self._check(env)
        return self._simulation.film(env, case, actions, shots)
