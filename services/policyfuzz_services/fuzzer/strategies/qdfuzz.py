"""QDFuzz: MAP-Elites that keeps the lowest return of each behaviour, and mutates all alike."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.records import Needs, Phase, Proposals, Results
from policyfuzz_services.fuzzer.entries import Entries, GrowingColumns
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.models.behaviour import AXES, BehaviourMap
from policyfuzz_services.fuzzer.strategy import Context, Interval, Strategy


class QdFuzzSettings(Model):
    bins: Annotated[Count, Field(le=1_000)] = 50
    """Along each axis. Outliers go to the edge bins."""
    bounds: Annotated[list[Interval], Field(min_length=AXES, max_length=AXES)] | None = None
    """None takes the 1st and 99th percentiles of the initial phase. The study's for the
    walker, [[0.1376, 0.5332], [0.5793, 1.0496]], put every episode of the bundled agent in
    one corner.
    """


class QdFuzz(Strategy[QdFuzzSettings]):
    settings_type = QdFuzzSettings
    saved = ("_corpus", "_map", "_elites", "_cells")

    def __init__(self, context: Context, settings: QdFuzzSettings) -> None:
        super().__init__(context, settings)
        self._corpus = GrowingColumns()
        self._map = BehaviourMap(settings.bins, settings.bounds)
        self._elites: Entries | None = None
        self._cells: Array = np.zeros(0, dtype=np.int64)

    @property
    def needs(self) -> Needs:
        return Needs(descriptors=True)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        if batch := self.initial.ask(count):
            return batch
        if len(self._corpus):
            corpus, self._corpus = self._corpus.take(slice(None)), GrowingColumns()
            descriptors = corpus.pop("descriptors")
            self._map.fit(descriptors)
            self._insert(Entries(**corpus), descriptors)
        if not self._elites:
            return self.case_factory.nothing(), {}
        chosen = self.rng.integers(len(self._elites), size=count)
        return self.case_factory.mutants(self._elites[chosen]), {}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        assert results.descriptors is not None
        self.initial.tell(proposals)
        told = Entries.of(proposals, results)[results.complete]
        descriptors = results.descriptors[results.complete]
        if proposals.phases[0] == Phase.INITIAL:
            self._corpus.append(**told.columns(), descriptors=descriptors)
        else:
            self._insert(told, descriptors)

    def cautions(self) -> list[str]:
        if len(self._cells) == 1:
            return [
                "All episodes fell into one cell, so qdfuzz mutates a single input; "
                "check its bounds, or give env.descriptor."
            ]
        return []

    def _insert(self, entries: Entries, descriptors: Array) -> None:
        rivals = Entries.concatenate([self._elites, entries] if self._elites else [entries])
        cells = np.append(self._cells, self._map.cells(descriptors))
        # The sort is stable, so of equal returns the earliest keeps the cell.
        order = np.argsort(rivals.returns, kind="stable")
        self._cells, first = np.unique(cells[order], return_index=True)
        self._elites = rivals[order[first]]
