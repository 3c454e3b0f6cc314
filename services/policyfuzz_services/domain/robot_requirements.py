"""Keeps a stored campaign of a robot on the default requirements that it ran with."""

from typing import Any

STEADY_AHEAD = "steady_ahead"
"""A named signal of every robot, which the first release's manifests lack."""
_ADDED_SINCE = ("no_hopping", "no_body_contact")


def with_stored_requirements(manifest: Any) -> Any:
    """Returns a stored manifest of the first release with its formulas declared in its spec.

    The spec would otherwise get today's defaults, and its tests would replay differently.
    """
    info = manifest.get("environment") if isinstance(manifest, dict) else None
    if not (isinstance(info, dict) and info.get("robot")):
        return manifest
    stored, spec = info.get("requirements"), manifest.get("spec")
    if not (stored and isinstance(stored, dict)) or STEADY_AHEAD in info.get("signals", {}):
        return manifest
    if not (isinstance(spec, dict) and isinstance(env := spec.get("env"), dict)):
        return manifest
    declared = dict.fromkeys(_ADDED_SINCE) | (env.get("requirements") or {}) | stored
    return manifest | {"spec": spec | {"env": env | {"requirements": declared}}}
