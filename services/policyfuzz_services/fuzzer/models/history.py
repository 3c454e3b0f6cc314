"""The latest tests, and what can be known of a test before it runs."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.records import Proposals, Results
from policyfuzz_services.fuzzer.entries import Entries


@dataclass(frozen=True, kw_only=True, eq=False)
class Remembered(Entries):
    steps: Array
    crashed: Array
    reward: Array
    features: Array


class History:
    """Holds complete episodes only, in the order of their ids."""

    saved = ("tests", "told")

    def __init__(self, space: InputSpace, capacity: int) -> None:
        self._space, self._capacity = space, capacity
        self.tests: Remembered | None = None
        self.told = 0

    def add(self, proposals: Proposals, results: Results, reward: Array) -> None:
        added = Remembered(
            **Entries.of(proposals, results).columns(),
            steps=results.steps,
            crashed=results.crashed,
            reward=reward,
            features=self.features(proposals.cases.inputs, proposals.parents),
        )[results.complete]
        self.told += len(added)
        self.tests = Remembered.concatenate([self.tests, added] if self.tests else [added])
        self.tests = self.tests[-self._capacity :]

    def features(self, inputs: Array, parents: Array) -> Array:
        """The input, and for a mutant how its parent fared and where it first departs from it."""
        kin = np.full((len(inputs), 6), -1.0)
        if tests := self.tests:
            rows = np.searchsorted(tests.ids, parents).clip(max=len(tests) - 1)
            known = tests.ids[rows] == parents
            rows = rows[known]
            changes = np.abs(inputs[known] - tests.inputs[rows]) / self._space.scale
            kin[known] = np.column_stack(
                [
                    tests.crashed[rows],
                    tests.steps[rows],
                    tests.returns[rows],
                    self.crashes_of_lineage()[rows],
                    (changes > 0).argmax(axis=1),
                    changes.sum(axis=1),
                ]
            )
        return np.hstack([inputs, kin], dtype=np.float32)

    def crashes_of_lineage(self) -> Array:
        """For each test, how many crashes have come from its root."""
        assert self.tests
        _, lineages = np.unique(self.tests.roots, return_inverse=True)
        return np.bincount(lineages, self.tests.crashed)[lineages]
