"""Conversion between Gymnasium's spaces and `Spaces`, and the successors of retired ids."""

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
    """Converts Gymnasium's observation and action spaces into `Spaces`."""
    parts = observation if isinstance(observation, spaces.Dict) else {OBSERVATION: observation}
    return Spaces(
        observations=[_to_tensor_spec(name, part) for name, part in parts.items()],
        action=_to_tensor_spec("action", action),
        action_mask=action_mask,
    )


def spaces_to_gymnasium(described: Spaces) -> tuple[spaces.Space[Any], spaces.Space[Any]]:
    """Converts `Spaces` into Gymnasium's observation space and action space."""
    parts = [(spec.name, _to_gymnasium_space(spec)) for spec in described.observations]
    observation = spaces.Dict(parts) if described.is_dict else parts[0][1]
    return observation, _to_gymnasium_space(described.action)


def successor_ids(env_id: str) -> list[str]:
    """Returns the later versions, oldest first, of an id that Gymnasium can no longer make."""
    match = re.fullmatch(r"(.+)-v(\d{1,9})", env_id)
    if not match or _can_make(env_id):
        return []
    stem, version = match[1], int(match[2])
    later = {
        spec.version: spec.id
        for spec in gymnasium.registry.values()
        if spec.id.startswith(f"{stem}-v") and spec.version and spec.version > version
    }
    return [later[version] for version in sorted(later) if _can_make(later[version])]


def _to_tensor_spec(name: str, space: spaces.Space[Any]) -> TensorSpec:
    """Converts one of Gymnasium's spaces, and refuses a kind that is not supported."""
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
        low=_compact_bound(low),
        high=_compact_bound(high),
    )


def _compact_bound(bound: Any) -> list[float]:
    """Returns a bound as a flat list, with one number if all its elements are equal."""
    values = np.asarray(bound, dtype=np.float64).ravel()
    return list((values[:1] if (values == values[:1]).all() else values).tolist())


def _to_gymnasium_space(spec: TensorSpec) -> spaces.Space[Any]:
    """Returns Gymnasium's space for one tensor."""
    low, high = (bound.astype(spec.dtype) for bound in spec.bounds())
    if spec.kind == "discrete":
        return spaces.Discrete(spec.choices[0], start=int(low))
    if spec.kind == "multi_discrete":
        return spaces.MultiDiscrete(np.reshape(spec.choices, spec.shape), start=low)
    if spec.kind == "multi_binary":
        return spaces.MultiBinary(spec.shape[0] if len(spec.shape) == 1 else spec.shape)
    return spaces.Box(low, high, spec.shape, np.dtype(spec.dtype).type)


def _can_make(env_id: str) -> bool:
    """Returns whether Gymnasium can make the id. It keeps some retired ids that only raise."""
    spec = gymnasium.registry.get(env_id)
    return spec is not None and getattr(spec.entry_point, "__module__", "") != "gymnasium.envs"
