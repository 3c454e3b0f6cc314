"""The search that MDPFuzz-GMM, CureFuzz and SeqDivFuzz share. They differ in what they admit."""

import math
from abc import abstractmethod
from typing import ClassVar, Literal, TypeVar

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.records import Needs, Origin, Proposals, Results, Trajectories
from policyfuzz_services.fuzzer.entries import Endings
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.slots import SlotPool
from policyfuzz_services.fuzzer.strategy import Context, Strategy


class SlotSettings(Model):
    tries: Count = 5
    """An input leaves the pool after so many children in a row that are not admitted."""
    when_empty: Literal["refill", "stop"] = "refill"
    """`refill` runs a new initial phase and keeps what was learned, once fewer inputs are left
    than `batch_size` or a quarter of `initial_size`. `stop` ends the campaign, as
    published.
    """


SettingsT = TypeVar("SettingsT", bound=SlotSettings)


class SlotSearch(Strategy[SettingsT]):
    saved: ClassVar[tuple[str, ...]] = ("_pool", "_refills")
    only_passes_start: ClassVar[bool]
    """Whether an initial input that does not pass is replaced by another."""

    def __init__(self, context: Context, settings: SettingsT) -> None:
        super().__init__(context, settings)
        self._pool = SlotPool(settings.tries)
        self._refills = 0
        # The last few slots would run in tiny batches, and can last long, so a refill joins them.
        self._fewest_slots = min(context.batch_size, math.ceil(context.initial_size / 4))

    @abstractmethod
    def learn_corpus(self, entries: Endings, paths: Trajectories, first: bool) -> None:
        """Learns from initial inputs; `first` tells the first corpus from a refill."""

    @abstractmethod
    def weigh_probed(self, entries: Endings, probes: Endings) -> Array:
        """Returns the logarithms of initial inputs' weights."""

    @abstractmethod
    def assess(
        self, parents: Endings, children: Endings, paths: Trajectories
    ) -> tuple[Array, Array]:
        """Learns from complete episodes, and returns which are novel, and their log weights."""

    @property
    def needs(self) -> Needs:
        return Needs(trajectories="all")

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        if batch := self.initial.ask(count):
            return batch
        if not (parents := self._pool.select(count, self.rng)):
            return self.case_factory.nothing(), {}
        return self.case_factory.mutants(parents), {"parents": parents}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        self.initial.tell(proposals)
        told = Endings.of(proposals, results)
        if proposals.origins[0] == Origin.RANDOM:
            self._tell_corpus(told, results)
        elif proposals.origins[0] == Origin.PROBE:
            log_weights = self.weigh_probed(notes["parents"], told)
            log_weights[~results.complete] = -math.inf
            self._pool.add(notes["parents"], log_weights)
        else:
            self._tell_children(notes["parents"], told, results)
        refill = self.settings.when_empty == "refill"
        if refill and self.initial.over and len(self._pool) < self._fewest_slots:
            self.initial.extend(self.context.initial_size)
            self._refills += 1

    def _tell_corpus(self, told: Endings, results: Results) -> None:
        assert results.trajectories is not None
        kept = results.passed if self.only_passes_start else results.complete
        if self.only_passes_start:
            self.initial.extend(int((~kept).sum()))
        if kept.any():
            self.learn_corpus(told[kept], results.trajectories[kept], first=not self._refills)
            self.initial.probe(told[kept])

    def _tell_children(self, parents: Endings, children: Endings, results: Results) -> None:
        assert results.trajectories is not None
        better = children.returns < parents.returns
        log_weights = np.zeros(len(children))
        if (complete := results.complete).any():
            novel, log_weights[complete] = self.assess(
                parents[complete], children[complete], results.trajectories[complete]
            )
            better[complete] |= novel
        admitted = self.survived(results) & better
        self._pool.settle(children, log_weights, admitted=admitted, crashed=results.crashed)
