"""Tests as a strategy remembers them, and a pool of them that only grows."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Arrays, Batch, Rows
from policyfuzz_services.domain.records import Proposals, Results


@dataclass(frozen=True, kw_only=True, eq=False)
class Entries(Batch):
    """What it takes to mutate a test and to judge the mutant against it."""

    ids: Array
    inputs: Array
    env_seeds: Array
    generations: Array
    roots: Array
    returns: Array

    @classmethod
    def of(cls, proposals: Proposals, results: Results) -> Self:
        return cls(
            **proposals.cases.columns(),
            generations=proposals.generations,
            roots=proposals.roots,
            returns=results.returns,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Endings(Entries):
    """Entries that also remember where their episodes ended."""

    final_states: Array

    @classmethod
    def of(cls, proposals: Proposals, results: Results) -> Self:
        return cls(**Entries.of(proposals, results).columns(), final_states=results.final_states)


class GrowingColumns:
    """Named arrays of equal length, with appends in amortised constant time."""

    def __init__(self) -> None:
        self._columns: Arrays = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        return self._columns[name][: self._length]

    def take(self, rows: Rows) -> Arrays:
        return {name: self[name][rows] for name in self._columns}

    def append(self, **columns: Array) -> None:
        start = self._length
        end = start + len(next(iter(columns.values())))
        for name, added in columns.items():
            column = self._columns.setdefault(name, added[:0].copy())
            if end > len(column):
                grown = np.empty((end + end // 2, *column.shape[1:]), dtype=column.dtype)
                grown[:start] = column[:start]
                column = self._columns[name] = grown
            column[start:end] = added
        self._length = end

    def get_state(self) -> Arrays:
        return self.take(slice(None))

    def set_state(self, state: Arrays) -> None:
        self._columns = dict(state)
        self._length = len(next(iter(state.values()), ()))
