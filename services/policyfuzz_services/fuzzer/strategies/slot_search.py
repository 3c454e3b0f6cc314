"""The search that MDPFuzz-GMM, CureFuzz and SeqDivFuzz share. They admit different children.

A *slot* is a place in the pool of inputs to mutate. It holds an initial input, and later the mutant
(*child*) that was admitted in its place. A *probe* is one mutant of an initial input, whose result
sets the weight with which that input is selected.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, Literal, TypeVar

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.domain.records import Needs, Origin, Proposals, Results, Trajectories
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.entries import SlotEntries
from policyfuzz_services.fuzzer.strategy import Context, Notes, Strategy

_OUTLIER_WINDOW = 1_000


class SlotSettings(Model):
    """The settings of every strategy whose pool replaces a parent input by its mutant."""

    tries: Count = 5
    """An input leaves the pool after so many children in a row that are not admitted."""
    when_empty: Literal["refill", "stop"] = "refill"
    """`refill` runs a new initial phase and keeps what was learned, once fewer inputs are left
    than `batch_size` or a quarter of `initial_size`. `stop` ends the campaign, as
    published.
    """


SettingsT = TypeVar("SettingsT", bound=SlotSettings)


class SlotSearch(Strategy[SettingsT]):
    """Mutates a pool's inputs, and replaces a parent by a child that is novel or returns less."""

    saved = stored_keys(pool="_pool", refills="_refills")
    only_passes_start: ClassVar[bool]
    """Whether an initial input that does not pass is replaced by another."""

    def __init__(self, context: Context, settings: SettingsT) -> None:
        super().__init__(context, settings)
        self._pool = SlotPool(settings.tries)
        self._refills = 0
        # The last few slots would run in tiny batches, and can last long, so a refill joins them.
        self._fewest_slots = min(context.batch_size, math.ceil(context.initial_size / 4))

    @abstractmethod
    def learn_corpus(self, entries: SlotEntries, paths: Trajectories, first: bool) -> None:
        """Learns from the episodes of initial inputs. `first` is false for a refill."""

    @abstractmethod
    def weigh_probed(self, entries: SlotEntries, probes: SlotEntries) -> Array:
        """Returns the log selection weight of each initial input, judged by its probe mutant."""

    @abstractmethod
    def assess(
        self, parents: SlotEntries, children: SlotEntries, paths: Trajectories
    ) -> tuple[Array, Array]:
        """Learns from children's episodes, and returns which are novel, and their log weights."""

    @property
    def needs(self) -> Needs:
        """Results must carry the trajectory of every episode."""
        return Needs(trajectories="all")

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes the initial phase's tests, and then one mutant each of idle slots."""
        if batch := self.initial.ask(count):
            return batch
        if not (parents := self._pool.select(count, self.rng)):
            return self.case_factory.nothing(), {}
        return self.case_factory.mutants(parents), {"parents": parents}

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Updates the pool from a batch of initial inputs, probes or mutants; refills it if low."""
        self.initial.tell(proposals)
        entries = SlotEntries.of(proposals, results)
        if proposals.origins[0] == Origin.RANDOM:
            self._tell_corpus(entries, results)
        elif proposals.origins[0] == Origin.PROBE:
            log_weights = self.weigh_probed(notes["parents"], entries)
            log_weights[~results.complete] = -math.inf
            self._pool.add(notes["parents"], log_weights)
        else:
            self._tell_children(notes["parents"], entries, results)
        refill = self.settings.when_empty == "refill"
        if refill and self.initial.over and len(self._pool) < self._fewest_slots:
            self.initial.extend(self.context.initial_size)
            self._refills += 1

    def _tell_corpus(self, entries: SlotEntries, results: Results) -> None:
        """Learns from random initial inputs, and queues probes of those that may get a slot."""
        assert results.trajectories is not None
        kept = results.passed if self.only_passes_start else results.complete
        if self.only_passes_start:
            self.initial.extend(int((~kept).sum()))
        if kept.any():
            self.learn_corpus(entries[kept], results.trajectories[kept], first=not self._refills)
            self.initial.probe(entries[kept])

    def _tell_children(self, parents: SlotEntries, children: SlotEntries, results: Results) -> None:
        """Decides which mutants replace their parents, and updates the pool."""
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


class SlotPool:
    """A pool in which each lineage owns one slot, and loses it by crashing or by stalling.

    A slot has at most one child in flight, so it is unchanged when that child is told.
    """

    saved = stored_keys(
        entries="_entries", log_weights="_log_weights", tries="_tries", busy="_busy"
    )

    def __init__(self, tries: int) -> None:
        self._full_tries = tries
        self._entries: SlotEntries | None = None
        self._log_weights: Array = np.zeros(0)
        self._tries: Array = np.zeros(0, dtype=np.int64)
        self._busy: Array = np.zeros(0, dtype=bool)

    def __len__(self) -> int:
        return len(self._busy)

    def add(self, entries: SlotEntries, log_weights: Array) -> None:
        """Opens a slot for each entry. Entries must come in the order of their roots."""
        earlier = [self._entries] if self._entries else []
        self._entries = SlotEntries.concatenate([*earlier, entries])
        self._log_weights = np.append(self._log_weights, log_weights)
        self._tries = np.append(self._tries, np.full(len(entries), self._full_tries))
        self._busy = np.append(self._busy, np.zeros(len(entries), dtype=bool))

    def select(self, count: int, rng: np.random.Generator) -> SlotEntries | None:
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
        self, children: SlotEntries, log_weights: Array, *, admitted: Array, crashed: Array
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


def log_weights_of(weights: Array) -> Array:
    """Returns the logarithms of weights, with minus infinity and no warning for a weight of 0."""
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(weights))


class OutlierDetector:
    """Detects values above a fixed threshold, or else in the top `share` of the last 1,000."""

    saved = stored_keys(recent="_recent")

    def __init__(self, threshold: float | None, share: float) -> None:
        self._threshold = threshold
        self._share = share
        self._recent: Array = np.zeros(0)

    def observe(self, values: Array) -> Array:
        """Returns a mask of the values that are outliers, and remembers the values."""
        if self._threshold is not None:
            return values > self._threshold
        threshold = np.quantile(self._recent, 1 - self._share) if len(self._recent) else np.inf
        self._recent = np.append(self._recent, values)[-_OUTLIER_WINDOW:]
        return np.asarray(values > threshold)


def split_trajectories(trajectories: Trajectories, size: int) -> Iterator[Trajectories]:
    """Yields the trajectories in consecutive groups of `size` episodes."""
    return (trajectories[start : start + size] for start in range(0, len(trajectories), size))
