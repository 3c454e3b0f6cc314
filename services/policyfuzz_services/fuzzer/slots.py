"""A pool in which each lineage owns one slot, and loses it by crashing or by making no progress."""

from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.fuzzer.entries import Endings


class SlotPool:
    """A slot has at most one child in flight, so it is unchanged when that child is told."""

    saved = ("_entries", "_log_weights", "_tries", "_busy")

    def __init__(self, tries: int) -> None:
        self._full_tries = tries
        self._entries: Endings | None = None
        self._log_weights: Array = np.zeros(0)
        self._tries: Array = np.zeros(0, dtype=np.int64)
        self._busy: Array = np.zeros(0, dtype=bool)

    def __len__(self) -> int:
        return len(self._busy)

    def add(self, entries: Endings, log_weights: Array) -> None:
        """Opens a slot for each entry. Entries must come in the order of their roots."""
        earlier = [self._entries] if self._entries else []
        self._entries = Endings.concatenate([*earlier, entries])
        self._log_weights = np.append(self._log_weights, log_weights)
        self._tries = np.append(self._tries, np.full(len(entries), self._full_tries))
        self._busy = np.append(self._busy, np.zeros(len(entries), dtype=bool))

    def select(self, count: int, rng: np.random.Generator) -> Endings | None:
        """Draws up to `count` different idle slots by weight, and spends a try of each."""
        idle = np.flatnonzero(~self._busy)
        if self._entries is None or not len(idle):
            return None
        noise = rng.gumbel(size=len(idle))
        # The noise alone orders the slots of weight zero.
        chosen = idle[np.lexsort((-noise, -(self._log_weights[idle] + noise)))[:count]]
        self._tries[chosen] -= 1
        self._busy[chosen] = True
        return self._entries[chosen]

    def settle(
        self, children: Endings, log_weights: Array, *, admitted: Array, crashed: Array
    ) -> None:
        """Puts admitted children in their parents' slots, and deletes the slots that are spent."""
        assert self._entries is not None
        slots = np.searchsorted(self._entries.roots, children.roots)
        self._busy[slots] = False
        self._tries[slots[crashed]] = 0
        self._tries[slots[admitted]] = self._full_tries
        self._log_weights[slots[admitted]] = log_weights[admitted]
        columns: Arrays = {name: old.copy() for name, old in self._entries.columns().items()}
        for name, new in children.columns().items():
            columns[name][slots[admitted]] = new[admitted]
        live = self._busy | (self._tries > 0)
        self._entries = replace(self._entries, **columns)[live]
        self._log_weights = self._log_weights[live]
        self._tries, self._busy = self._tries[live], self._busy[live]


def log_of(weights: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(weights))
