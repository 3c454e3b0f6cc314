"""Gymnasium's retired ids.

Gymnasium's spaces as `Spaces`, and back.
"""

import re
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec


def spaces_from_gymnasium(
    observation: spaces.Space[Any], action: spaces.Space[Any], action_mask: bool = False
) -> Spaces:
    is_dict = isinstance(observation, spaces.Dict)
    parts = dict(getattr(observation, "spaces", {})) if is_dict else {OBSERVATION: observation}
    return Spaces(
        observations=[_spec(name, part) for name, part in parts.items()],
        action=_spec("action", action),
        action_mask=action_mask,
    )


def spaces_to_gymnasium(described: Spaces) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """Returns the observation space and the action space."""
    parts = [(spec.name, _space(spec)) for spec in described.observations]
    return spaces.Dict(parts) if described.is_dict else parts[0][1], _space(described.action)


def _spec(name: str, space: spaces.Space[Any]) -> TensorSpec:
    kind: Any
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        kind, low, high = "box", space.low, space.high
    elif isinstance(space, spaces.Discrete):
        kind, low, high = "discrete", space.start, space.start + space.n - 1
    elif isinstance(space, spaces.MultiDiscrete):
        kind, low, high = "multi_discrete", space.start, space.start + space.nvec - 1
    elif isinstance(space, spaces.MultiBinary):
        kind, low, high = "multi_binary", 0, 1
    else:
        raise SetupError(
            f"The space of {name!r} is a {type(space).__name__}, which is not supported; use Box, "
            "Discrete, MultiDiscrete, MultiBinary or, for observations, one Dict of those "
            "(the wrapper gymnasium.wrappers:FlattenObservation makes a Box)."
        )
    return TensorSpec(
        name=name,
        kind=kind,
        dtype=np.dtype(space.dtype).name,
        shape=tuple(map(int, space.shape or ())),
        low=_compact(low),
        high=_compact(high),
    )


def _compact(bound: Any) -> list[float]:
    values = np.asarray(bound, dtype=np.float64).ravel()
    return list((values[:1] if (values == values[:1]).all() else values).tolist())


def _space(spec: TensorSpec) -> spaces.Space[Any]:
    low, high = (bound.astype(spec.dtype) for bound in spec.bounds())
    if spec.kind == "discrete":
        return spaces.Discrete(spec.choices[0], start=int(low))
    if spec.kind == "multi_discrete":
        return spaces.MultiDiscrete(np.reshape(spec.choices, spec.shape), start=low)
    if spec.kind == "multi_binary":
        return spaces.MultiBinary(spec.shape[0] if len(spec.shape) == 1 else spec.shape)
    return spaces.Box(low, high, spec.shape, np.dtype(spec.dtype).type)


def successor_ids(env_id: str) -> list[str]:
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
