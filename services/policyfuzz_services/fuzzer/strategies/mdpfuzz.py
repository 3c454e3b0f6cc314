"""MDPFuzz without its density model: mutates most the inputs whose return is most sensitive."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Origin, Proposals, Results
from policyfuzz_services.fuzzer.entries import Entries, GrowingColumns
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.strategy import Context, Strategy


class MdpFuzz(Strategy[Model]):
    saved = ("_pool", "_cumulative")

    def __init__(self, context: Context, settings: Model) -> None:
        super().__init__(context, settings)
        self._pool = GrowingColumns()
        self._cumulative = GrowingColumns()

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        if batch := self.initial.ask(count):
            return batch
        if not len(self._pool):
            return self.case_factory.nothing(), {}
        parents = Entries(**self._pool.take(self._select(count)))
        return self.case_factory.mutants(parents), {"parents": parents}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        self.initial.tell(proposals)
        told = Entries.of(proposals, results)
        origin = proposals.origins[0]
        if origin == Origin.RANDOM:
            self.initial.probe(told[results.complete])
            return
        parents: Entries = notes["parents"]
        weights = self._sensitivity(parents, told) * results.complete
        if origin == Origin.PROBE:
            self._admit(parents, weights)
        else:
            worse = self.survived(results) & (told.returns < parents.returns)
            self._admit(told[worse], weights[worse])

    def cautions(self) -> list[str]:
        if len(self._pool) and not self._total:
            return [
                "No mutation has changed the return, so mdpfuzz has nothing to steer by and "
                "mutates its inputs uniformly."
            ]
        return []

    @property
    def _total(self) -> float:
        return float(self._cumulative["weights"][-1]) if len(self._pool) else 0.0

    def _select(self, count: int) -> Array:
        if not self._total:
            return self.rng.integers(len(self._pool), size=count)
        points = self.rng.random(count) * self._total
        return np.searchsorted(self._cumulative["weights"], points, side="right")

    def _sensitivity(self, parents: Entries, children: Entries) -> Array:
        distances = self.space.distance(parents.inputs, children.inputs)
        changes = np.abs(children.returns - parents.returns)
        return np.asarray(changes / np.where(distances > 0, distances, np.inf))

    def _admit(self, entries: Entries, weights: Array) -> None:
        self._cumulative.append(weights=self._total + np.cumsum(weights))
        self._pool.append(**entries.columns())
