"""The initial phase: a corpus of random inputs, then a mutant of each that needs a probe."""

from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Origin, Phase, Proposals
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.entries import Entries

Notes: TypeAlias = dict[str, Any]
"""What a strategy wants back with a batch, such as its parents. `domain.state` must save it."""


class InitialPhase:
    """The corpus is issued before any probe, so strategies under one seed share it."""

    saved = ("_missing", "_unprobed", "_in_flight")

    def __init__(self, case_factory: CaseFactory, size: int) -> None:
        self._case_factory = case_factory
        self._missing = size
        self._unprobed: Entries | None = None
        self._in_flight = 0

    @property
    def waiting(self) -> bool:
        """Whether one of its batches has yet to be told."""
        return self._in_flight > 0

    @property
    def over(self) -> bool:
        return not (self._missing or self._unprobed or self._in_flight)

    def ask(self, count: int) -> tuple[Proposals, Notes] | None:
        """Returns a batch, which is empty while it waits, or None if the search may go ahead.

        The notes of probes hold their `parents`.
        """
        if len(corpus := self._case_factory.fresh(min(count, self._missing), Phase.INITIAL)):
            self._missing -= len(corpus)
            self._in_flight += 1
            return corpus, {}
        if self._unprobed:
            parents, self._unprobed = self._unprobed[:count], self._unprobed[count:]
            self._in_flight += 1
            return self._case_factory.mutants(parents, Phase.INITIAL, Origin.PROBE), {
                "parents": parents
            }
        return (self._case_factory.nothing(), {}) if self.waiting else None

    def adopt(self, proposals: Proposals) -> tuple[Array, Notes]:
        """Takes a batch of another's initial phase in place of its own, to be told at once.

        Returns:
            The rows that it would have asked for, and their notes.
        """
        rows, notes = np.arange(len(proposals)), {}
        if proposals.origins[0] == Origin.PROBE:
            if not self._unprobed:
                return rows[:0], {}
            wanted = np.isin(self._unprobed.ids, proposals.parents)
            notes["parents"], self._unprobed = self._unprobed[wanted], self._unprobed[~wanted]
            rows = rows[np.isin(proposals.parents, notes["parents"].ids)]
        self._in_flight += bool(len(rows))
        return rows, notes

    def close(self) -> None:
        """Ends an adopted phase, whatever it would still have asked for."""
        self._missing, self._unprobed = 0, None

    def tell(self, proposals: Proposals) -> None:
        """Takes note of a told batch, its own or not."""
        self._in_flight -= int(proposals.phases[0] == Phase.INITIAL)

    def probe(self, entries: Entries) -> None:
        earlier = [self._unprobed] if self._unprobed else []
        self._unprobed = entries.concatenate([*earlier, entries])

    def extend(self, count: int) -> None:
        """Adds `count` random inputs to the corpus, which opens the phase again if it was over."""
        self._missing += count
