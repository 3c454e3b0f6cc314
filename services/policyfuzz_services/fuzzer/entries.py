"""The records and containers in which strategies remember tests."""

from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array, Arrays, Batch, Rows
from policyfuzz_services.domain.records import Proposals, Results
from policyfuzz_services.domain.state import stored_keys


@dataclass(frozen=True, kw_only=True, eq=False)
class Entries(Batch):
    """Finished tests, with what a strategy needs to mutate them and to judge their mutants."""

    ids: Array
    inputs: Array
    env_seeds: Array
    generations: Array
    roots: Array
    returns: Array

    @classmethod
    def of(cls, proposals: Proposals, results: Results) -> Self:
        """Builds the entries of a batch of proposals from their results."""
        return cls(
            **proposals.cases.columns(),
            generations=proposals.generations,
            roots=proposals.roots,
            returns=results.returns,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class SlotEntries(Entries):
    """Entries that also hold the final state of each episode."""

    final_states: Array

    @classmethod
    def of(cls, proposals: Proposals, results: Results) -> Self:
        """Builds the entries of a batch of proposals from their results, with the final states."""
        return cls(**Entries.of(proposals, results).columns(), final_states=results.final_states)


class GrowingColumns:
    """Named arrays of equal length, with appends in amortised constant time."""

    def __init__(self) -> None:
        self._columns: Arrays = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, name: str) -> Array:
        """Returns the filled rows of the named column, as a view."""
        return self._columns[name][: self._length]

    def take(self, rows: Rows) -> Arrays:
        """Returns the given rows of every column."""
        return {name: self[name][rows] for name in self._columns}

    def append(self, **columns: Array) -> None:
        """Adds rows at the end of the named columns."""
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
        """Returns the columns, for a checkpoint."""
        return self.take(slice(None))

    def set_state(self, state: Arrays) -> None:
        """Restores the columns that `get_state` returned."""
        self._columns = dict(state)
        self._length = len(next(iter(state.values()), ()))


class Reservoir:
    """A uniform sample of fixed capacity from a stream of rows."""

    saved = stored_keys(seen="seen", rows="rows", keys="_keys")

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        self._capacity = capacity
        self.seen = 0
        self.rows: Array = np.zeros((0, *shape), dtype=np.float32)
        self._keys: Array = np.zeros(0)

    def add(self, rows: Array, rng: np.random.Generator) -> None:
        """Offers rows to the sample, which keeps the rows with the smallest random keys."""
        self.seen += len(rows)
        keys = np.append(self._keys, rng.random(len(rows)))
        kept = np.argsort(keys, kind="stable")[: self._capacity]
        if (kept >= len(self._keys)).any():
            self.rows, self._keys = np.concatenate([self.rows, rows])[kept], keys[kept]
