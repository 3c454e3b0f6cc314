"""Tests with some coordinates set, the other swept ones at nominal, and the rest at random."""

from collections.abc import Callable, Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.jobs.envelope.rays import rays_in, swept_columns
from policyfuzz_services.jobs.observations import Observe, Observed

_KEPT_FAILURES = 32


class Sweep:
    def __init__(
        self,
        space: InputSpace,
        draw: Callable[[int], Cases],
        observe: Observe,
        rng: np.random.Generator,
    ) -> None:
        """`draw` returns so many independent random cases."""
        self.space, self.rng, self.columns = space, rng, swept_columns(space)
        self.rays = rays_in(space)
        self.nominal = np.array([c.usual for c in space.coordinates], dtype=np.float64)
        self.tests = self.invalid = 0
        self.broken: Array = np.array(0)
        self.mildest: list[Observed] = []
        """The mildest failures so far, in order, as one batch."""
        self._draw, self._observe = draw, observe

    def at_nominal(self, count: int) -> Cases:
        """Returns new cases, whose inputs the caller may still change."""
        cases = self._draw(count)
        inputs = cases.inputs.copy()
        inputs[:, self.columns] = self.nominal[self.columns]
        return Cases.of(inputs, cases.env_seeds)

    def test(self, cases: Cases) -> Observed:
        observed = self._observe(cases)
        self.tests += len(cases)
        self.broken = self.broken + observed.broken.sum(axis=0)
        self.invalid += int(np.sum(~observed.complete))
        if failing := Observed.concatenate([*self.mildest, observed[observed.failed]]):
            each = self.severities(failing.cases.inputs)
            order = np.lexsort([np.count_nonzero(each, axis=1), each.max(axis=1)])
            self.mildest = [failing[order[:_KEPT_FAILURES]]]
        return observed

    def test_at(self, columns: Sequence[Sequence[int]] | Array, values: Array) -> Observed:
        """Each row of `values` makes one case, with those values in its row of `columns`."""
        cases = self.at_nominal(len(values))
        cases.inputs[np.arange(len(values))[:, None], columns] = values
        return self.test(cases)

    def severities(self, inputs: Array) -> Array:
        """Returns a column for each swept coordinate."""
        coordinates = self.space.coordinates
        return np.column_stack([coordinates[n].severity(inputs[:, n]) for n in self.columns])


def nearness_ranks(observed: Observed) -> Array:
    """From 0 to 1, by the margin on which each case ranks lowest; failures have 0."""
    from scipy.stats import rankdata

    margins = np.nan_to_num(observed.margins, nan=np.inf)
    ranks = rankdata(margins, "max", axis=0).min(axis=1) / len(observed)
    return np.asarray(np.where(observed.failed, 0, np.where(observed.complete, ranks, 1)))
