"""What the operator lets a server's clients ask of an environment.

Naming code is refused elsewhere, by `CodeAccess`. But an environment may take text for a path or a
class, and which text it does is not known here, so it gets none that the operator has not allowed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from pydantic import JsonValue

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.spec import DisturbanceSpec, EnvironmentSpec
from policyfuzz_services.physics.attributes import parse_path
from policyfuzz_services.rollout.disturbances.declared import (
    find_disturbance_kind,
    is_built_in_disturbance,
)
from policyfuzz_services.simulation.service import ForwardingSimulation


@dataclass(frozen=True, kw_only=True)
class Allowlist:
    """The environments and the text settings that a server accepts, as shell-style patterns."""

    environments: Sequence[str] = ("*",)
    text: Sequence[str] = ()
    """Arguments, options and attributes that may hold text; nested keys are joined by dots."""

    def check(self, env: EnvironmentSpec) -> None:
        """Raises `SetupError` if the spec's environment or any of its text is not allowed."""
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


class GuardedSimulation(ForwardingSimulation):
    """A simulation service that checks every request against an allowlist before passing it on."""

    def __init__(self, simulation: Simulation, allowlist: Allowlist) -> None:
        self._simulation, self._allowlist = simulation, allowlist

    def _service_for(self, env: EnvironmentSpec) -> Simulation:
        """Returns the wrapped service, or raises if the allowlist refuses the environment."""
        self._allowlist.check(env)
        return self._simulation


def _free_text_settings(disturbance: DisturbanceSpec) -> list[tuple[str, JsonValue]]:
    """Returns the settings of a disturbance that could pass text to an environment, by key.

    Apart from `attribute`, the built-in kinds use text only to look up a body, a joint or a unit.
    """
    parameters = disturbance.parameters
    if disturbance.kind == "attribute" and isinstance(path := parameters.get("path"), str):
        value = parameters.get("value")
        choices = value.get("choices") if isinstance(value, dict) else value
        return [(_normalise_public_path(path), choices)]
    if is_built_in_disturbance(disturbance.kind):
        return []
    kind = find_disturbance_kind(disturbance.kind)
    untyped = [key for key, parameter in kind.parameters.items() if parameter.takes_any]
    return [
        (f"{disturbance.kind}.{key}", parameters.get(key)) for key in [*kind.settings, *untyped]
    ]


def _normalise_public_path(path: str) -> str:
    """Returns an attribute path in dotted form, and refuses one with a private name.

    With one spelling, `a["b"]` is allowed exactly where `a.b` is.
    """
    dotted = ".".join(step.text for step in parse_path(path))
    if "._" in f".{dotted}":
        raise SetupError(f"A server sets no private attribute: {path!r:.80}.")
    return dotted


def _matches_any(name: str, patterns: Sequence[str]) -> bool:
    """Whether the name matches one of the shell-style patterns."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _keys_holding_text(place: str, value: JsonValue) -> Iterator[str]:
    """Yields the dotted key of every string within a JSON value."""
    if isinstance(value, str):
        yield place
    elif isinstance(value, list):
        for item in value:
            yield from _keys_holding_text(place, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _keys_holding_text(f"{place}.{key}", item)
