"""64-bit hashes of cases, and a set of them that stays small over hundreds of millions."""

import numpy as np

from policyfuzz_services.domain.batches import Array


def mix(values: Array) -> Array:
    """Scrambles uint64 values one to one (the SplitMix64 step)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> np.uint64(31)))


def hash_rows(rows: Array, seeds: Array) -> Array:
    """Hashes each float64 row together with its seed."""
    # Adding zero turns -0.0 into 0.0, which is the same input.
    words = (rows + 0.0).view(np.uint64)
    salts = mix(np.arange(rows.shape[1], dtype=np.uint64))
    return mix(mix(words ^ salts).sum(axis=1) ^ mix(seeds.astype(np.uint64)))


class HashSet:
    """Sorted runs of halving sizes: 8 bytes a member, and logarithmic work to add or find one."""

    saved = ("_runs",)

    def __init__(self) -> None:
        self._runs: list[Array] = []

    def __len__(self) -> int:
        return sum(len(run) for run in self._runs)

    def contains(self, hashes: Array) -> Array:
        found = np.zeros(len(hashes), dtype=bool)
        for run in self._runs:
            found |= run.take(np.searchsorted(run, hashes), mode="clip") == hashes
        return found

    def add(self, hashes: Array) -> Array:
        """Adds `hashes` and marks those that were new; of equal ones, only the first."""
        candidates, first = np.unique(hashes, return_index=True)
        unseen = ~self.contains(candidates)
        run = candidates[unseen]
        while self._runs and len(self._runs[-1]) <= 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            # The stable sort notices that both halves are sorted, and merges them.
            run.sort(kind="stable")
        if len(run):
            self._runs.append(run)
        new = np.zeros(len(hashes), dtype=bool)
        new[first[unseen]] = True
        return new
