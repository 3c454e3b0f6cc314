"""Saves the values that disturbances overwrite in one episode's simulator, and restores them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, NamedTuple

from policyfuzz_services.domain.physics import Physics


class _Original(NamedTuple):
    """A value that was overwritten, with its place and the function that writes there."""

    write: Callable[..., None]
    place: tuple[Any, ...]
    value: Any


class SavingPhysics(Physics):
    """The physics of one episode, which makes all its changes through `overwrite`."""

    def overwrite(self, write: Callable[..., None], *place: Any, old: Any, new: Any) -> None:
        """Calls `write(*place, new)`, and saves the `old` value for `restore`."""
        write(*place, new)
        self._originals[self.author].append(_Original(write, place, old))

    def restore(self, author: Hashable) -> None:
        for write, place, value in reversed(self._originals.pop(author, [])):
            write(*place, value)

    @cached_property
    def _originals(self) -> dict[Hashable, list[_Original]]:
        """The values that each author has overwritten, oldest first."""
        return defaultdict(list)
