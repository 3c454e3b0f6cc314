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
    """The objects that all episodes share, and a way to give one episode a copy of its own.

    They are what modules, classes and a campaign's factory and arguments held at its first use.
    Copying every object on a path would be simpler, but would cut an episode's own objects off from
    their views and from the simulator.
    """

    def unshare(self, env: Any, item: Any) -> Any:
        """Returns `item`, or if it is shared a copy, which also takes its place in `env`."""
        base = item.base if isinstance(item, np.ndarray) else None
        shared = self._shared_by_id
        if not (id(item) in shared or (base is not None and id(base) in shared)):
            return item
        duplicate = _shallow_copy(item)
        for holder in [env, *self._unshared_objects(env)]:
            content = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", [])
            items = content.items() if isinstance(content, dict) else enumerate(content)
            for key, value in list(items):
                if value is item:
                    content[key] = duplicate
        return duplicate

    @cached_property
    def _shared_by_id(self) -> dict[int, Any]:
        """Every object that modules, classes and `Environment`s can reach, by its id."""
        # It holds the objects, so that their ids are not used again.
        everything = gc.get_objects()
        kinds = {type(item) for item in everything}
        lasting = {kind for kind in kinds if {type, ModuleType, Environment} & set(kind.__mro__)}
        roots = [item for item in everything if type(item) in lasting]
        return _reachable_objects(roots, (gymnasium.Env, FrameType, SharedObjects), {})

    def _unshared_objects(self, env: Any) -> Iterator[Any]:
        """Yields the data objects that the environment holds and that no other episode shares."""
        reachable = _reachable_objects([vars(env)], _CODE, self._shared_by_id).values()
        return (item for item in reachable if not isinstance(item, _CODE))


def has_finaliser(item: Any) -> bool:
    """Whether dropping a deep copy of `item` might close a connection or a simulator."""
    parts = _reachable_objects([item], (*_CODE, gymnasium.Env), {}).values()
    return any(hasattr(type(p), "__del__") for p in parts if not isinstance(p, gymnasium.Env))


def _reachable_objects(
    roots: list[Any], opaque: tuple[type, ...], excluded: dict[int, Any]
) -> dict[int, Any]:
    """Returns all objects that `roots` refer to, directly or not, by id, except the `excluded`.

    It includes objects of the `opaque` types, but does not look into them.
    """
    reachable: dict[int, Any] = {}
    waiting = roots
    while waiting:
        new = {id(item): item for item in waiting if type(item) not in _ATOMS}
        new = {key: new[key] for key in new if key not in reachable and key not in excluded}
        reachable |= new
        closed = {kind for kind in set(map(type, new.values())) if issubclass(kind, opaque)}
        waiting = gc.get_referents(*(item for item in new.values() if type(item) not in closed))
    return reachable


def _shallow_copy(item: Any) -> Any:
    """Returns a shallow copy of an object or a module, or a new subclass of a class."""
    if isinstance(item, type):
        return type(item.__name__, (item,), {})
    if isinstance(item, ModuleType):
        vars(module := ModuleType(item.__name__)).update(vars(item))
        return module
    return copy.copy(item)
