"""Gymnasium's retired ids."""

import re

import gymnasium


def successors(env_id: str) -> list[str]:
    """The later versions, oldest first, of an id that Gymnasium can no longer make."""
    found = re.fullmatch(r"(.+)-v(\d{1,9})", env_id)
    if not found or _can_make(env_id):
        return []
    stem, version = found[1], int(found[2])
    later = {
        spec.version: spec.id
        for spec in gymnasium.registry.values()
        if spec.id.startswith(f"{stem}-v") and spec.version and spec.version > version
    }
    return [later[version] for version in sorted(later) if _can_make(later[version])]


def _can_make(env_id: str) -> bool:
    """Gymnasium keeps some retired ids, with a function that only raises."""
    spec = gymnasium.registry.get(env_id)
    return spec is not None and getattr(spec.entry_point, "__module__", "") != "gymnasium.envs"
