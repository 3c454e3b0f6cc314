"""Keeps a change to one episode's environment out of objects that all episodes share."""

import copy
import gc
from collections.abc import Iterator
from functools import cached_property
from types import FrameType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from policyfuzz_services.domain.environment import Environment

_ATOMS = {str, int, float, bytes}
_CODE = (type, ModuleType, FunctionType, FrameType)


class SharedObjects:
    """What modules, classes and a campaign's factory and arguments held when it was first used.

    Copying every object on a path would be simpler, but would cut an episode's own objects off
    from their views and from the simulator.
    """

    def unshare(self, env: Any, item: Any) -> Any:
        """Returns `item`, or if it is shared a copy, which also takes its place in `env`."""
        base = item.base if isinstance(item, np.ndarray) else None
        if not (id(item) in self._by_id or (base is not None and id(base) in self._by_id)):
            return item
        own = _shallow_copy(item)
        for holder in [env, *self._own_objects(env)]:
            content = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", [])
            for key, value in list(
                content.items() if isinstance(content, dict) else enumerate(content)
            ):
                if value is item:
                    content[key] = own
        return own

    @cached_property
    def _by_id(self) -> dict[int, Any]:
        # It holds the objects, so that their ids are not used again.
        everything = gc.get_objects()
        kinds = {type(item) for item in everything}
        lasting = {kind for kind in kinds if {type, ModuleType, Environment} & set(kind.__mro__)}
        roots = [item for item in everything if type(item) in lasting]
        return _reachable_objects(roots, (gymnasium.Env, FrameType, SharedObjects), {})

    def _own_objects(self, env: Any) -> Iterator[Any]:
        found = _reachable_objects([vars(env)], _CODE, self._by_id).values()
        return (item for item in found if not isinstance(item, _CODE))


def has_finaliser(item: Any) -> bool:
    """Whether dropping a deep copy of `item` might close a connection or a simulator."""
    parts = _reachable_objects([item], (*_CODE, gymnasium.Env), {}).values()
    return any(hasattr(type(p), "__del__") for p in parts if not isinstance(p, gymnasium.Env))


def _reachable_objects(
    roots: list[Any], opaque: tuple[type, ...], excluded: dict[int, Any]
) -> dict[int, Any]:
    """Includes objects of the `opaque` types, but does not look into them."""
    found: dict[int, Any] = {}
    waiting = roots
    while waiting:
        new = {id(item): item for item in waiting if type(item) not in _ATOMS}
        new = {key: item for key, item in new.items() if key not in found and key not in excluded}
        found |= new
        closed = {kind for kind in set(map(type, new.values())) if issubclass(kind, opaque)}
        waiting = gc.get_referents(*(item for item in new.values() if type(item) not in closed))
    return found


def _shallow_copy(item: Any) -> Any:
    if isinstance(item, type):
        return type(item.__name__, (item,), {})
    if isinstance(item, ModuleType):
        vars(module := ModuleType(item.__name__)).update(vars(item))
        return module
    return copy.copy(item)
