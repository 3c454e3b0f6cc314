"""Keeps a stored campaign of a robot on the default requirements that it ran with."""

from typing import Any

from policyfuzz_services.domain.notices.robots import EARLIER_REQUIREMENTS

STEADY_AHEAD = "steady_ahead"
"""A named signal of every robot, which the first release's manifests lack."""
_ADDED_SINCE = ("no_hopping", "no_body_contact")


def with_stored_requirements(manifest: Any) -> Any:
    """Returns a stored manifest of the first release with its formulas declared in its spec.

    The spec would otherwise get today's defaults, and its tests would replay differently. Since
    those of then are laxer, a notice keeps them from passing a gate.
    """
    info = manifest.get("environment") if isinstance(manifest, dict) else None
    if not (isinstance(info, dict) and info.get("robot")):
        return manifest
    stored, spec = info.get("requirements"), manifest.get("spec")
    if not (stored and isinstance(stored, dict)) or STEADY_AHEAD in info.get("signals", {}):
        return manifest
    if not (isinstance(spec, dict) and isinstance(env := spec.get("env"), dict)):
        return manifest
    own = env.get("requirements") or {}
    declared = dict.fromkeys(_ADDED_SINCE) | own | stored
    defaults = [name for name in stored if name not in own]
    if defaults and isinstance(agent := spec.get("agent"), dict):
        notices = [*agent.get("notices", []), EARLIER_REQUIREMENTS(requirements=defaults)]
        spec = spec | {"agent": agent | {"notices": notices}}
    return manifest | {"spec": spec | {"env": env | {"requirements": declared}}}
