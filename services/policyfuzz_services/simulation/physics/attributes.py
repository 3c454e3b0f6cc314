"""The attributes of an environment, which is all that can be changed in an unknown simulator."""

import copy
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from policyfuzz_services.domain.physics import Physics, Undo
from policyfuzz_services.simulation.environments.gymnasium.attribute_paths import AttributePath

_parsed = lru_cache(maxsize=1_024)(AttributePath)


class AttributePhysics(Physics):
    def __init__(self, root: Any, unshare: Callable[[Any], Any] = lambda own: own) -> None:
        """`unshare` is as for `AttributePath.set`."""
        self.root, self._unshare = root, unshare

    def attribute(self, path: str) -> Any:
        return _parsed(path).get(self.root)

    def set_attribute(self, path: str, value: Any) -> Undo:
        place, own = _parsed(path), copy.copy(self.attribute(path))
        place.set(self.root, value, self._unshare)
        return lambda: place.restore(self.root, own)
