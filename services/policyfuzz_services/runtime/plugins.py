"""Finds environments and strategies by name, built in or installed."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points


def registered(group: str, built_in: Mapping[str, str]) -> dict[str, EntryPoint]:
    """Maps names to entry points, which import nothing until loaded. Built-in names win."""
    own = {name: EntryPoint(name, target, group) for name, target in built_in.items()}
    return {point.name: point for point in entry_points(group=group)} | own


def find(name: str, group: str, built_in: Mapping[str, str]) -> EntryPoint | None:
    # Listing entry points reads a file of every installed package, which slows a busy server.
    if name in built_in:
        return EntryPoint(name, built_in[name], group)
    return registered(group, built_in).get(name)
