"""The base class of strategies, and the initial phase that most of them begin with."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
from pydantic import AfterValidator, Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.model import Count, Model, Real
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.records import Needs, Origin, Phase, Prefixes, Proposals, Results
from policyfuzz_services.domain.state import StoredKeys, stored_keys
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.entries import Entries

Notes: TypeAlias = dict[str, Any]
"""What a strategy wants back with a batch's results, such as its parents. Checkpoints store notes.
"""

SettingsT = TypeVar("SettingsT", bound=Model)
Steps = Annotated[Count, Field(le=100_000)]
"""A number of optimiser steps in one go, during which a campaign cannot be cancelled."""
Share = Annotated[Real, Field(ge=0, le=1)]
"""A setting from 0 to 1."""


def _check_interval(bounds: list[float]) -> list[float]:
    """Returns the bounds if they are two and rise, and otherwise raises `ValueError`."""
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"should be [low, high] with the lower bound first, not {bounds}")
    return bounds


Interval = Annotated[list[Real], AfterValidator(_check_interval)]
"""A setting of the form [low, high]."""


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a strategy is told of its campaign."""

    environment: EnvironmentInfo
    case_factory: CaseFactory
    seed: int
    batch_size: int
    initial_size: int


class Strategy(ABC, Generic[SettingsT]):
    """Proposes tests and learns from their results. A strategy reads no clock, file or simulator.

    Several batches are in flight at once; they are told whole, in the order they were asked for.
    Only `judge` may run during another call.
    """

    settings_type: ClassVar[type[Model]] = Model
    """The model of the strategy's settings in a campaign file."""
    needs_coordinates: ClassVar[bool] = True
    """Whether the strategy relies on nearby inputs behaving alike, which bare seeds do not."""
    reads_margins: ClassVar[bool] = False
    """Whether the strategy reads the results' margins itself, so their `returns` stay unchanged."""
    most_in_flight: ClassVar[float] = math.inf
    """The most batches that the strategy may have in flight, whatever the campaign's `lag`."""

    saved: ClassVar[StoredKeys] = stored_keys(rng="rng", initial="initial")
    """The attributes that survive a checkpoint, as `domain.state` describes."""

    def __init__(self, context: Context, settings: SettingsT) -> None:
        self.context = context
        self.settings = settings
        self.case_factory = context.case_factory
        """Makes all the proposals that the strategy returns."""
        self.space = context.environment.input_space
        self.rng = stream_rng(context.seed, RandomStream.STRATEGY)
        self.initial = InitialPhase(context.case_factory, context.initial_size)
        """An optional initial phase. A strategy asks it first, and tells it every batch."""

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type["Strategy[Any]"]:
        """Returns the class that implements these settings."""
        return cls

    @property
    def needs(self) -> Needs:
        """The data that results must carry, and the step of `judge`; both are fixed."""
        return Needs()

    @abstractmethod
    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Returns at most `count` proposals from the case factory, in the order it made them.

        An empty batch means that the strategy waits for results or, with no batch in flight, that
        it has finished. Such an answer must change no state.
        """

    @abstractmethod
    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Learns from the results of the oldest batch in flight.

        Only the returns of complete episodes are comparable. With disturbances or requirements, the
        results' `returns` are their margins, unless the strategy sets `reads_margins`.
        """

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        """Marks the paused episodes to stop, from their batch's notes and their ids alone.

        Whether earlier batches have been told by now depends on timing, so it must not matter.
        """
        return np.zeros(len(prefixes), dtype=bool)

    def remarks(self) -> list[str]:
        """Returns sentences that inform the user about the search so far."""
        return []

    def cautions(self) -> list[str]:
        """Returns sentences that say why the search may be weaker than the user expects."""
        return []

    def survived(self, results: Results) -> Array:
        """Marks the episodes that passed with at least the environment's `low_return`."""
        floor = self.context.environment.low_return
        return results.passed if floor is None else results.passed & (results.returns >= floor)


class InitialPhase:
    """A strategy's initial phase: a corpus of random inputs, then a probe mutant of some of them.

    The corpus is issued before any probe, so strategies under one seed share it.
    """

    saved = stored_keys(missing="_missing", unprobed="_unprobed", in_flight="_in_flight")

    def __init__(self, case_factory: CaseFactory, size: int) -> None:
        self._case_factory = case_factory
        self._missing = size
        self._unprobed: Entries | None = None
        self._in_flight = 0

    @property
    def over(self) -> bool:
        """Whether the whole corpus and all its probes have been issued and told."""
        return not (self._missing or self._unprobed or self._in_flight)

    def ask(self, count: int) -> tuple[Proposals, Notes] | None:
        """Returns the next batch of the initial phase, or None if the search may go ahead.

        The batch is empty while the phase waits for results. The notes of probes hold their
        `parents`.
        """
        if len(corpus := self._case_factory.fresh(min(count, self._missing), Phase.INITIAL)):
            self._missing -= len(corpus)
            self._in_flight += 1
            return corpus, {}
        if self._unprobed:
            parents, self._unprobed = self._unprobed[:count], self._unprobed[count:]
            self._in_flight += 1
            probes = self._case_factory.mutants(parents, Phase.INITIAL, Origin.PROBE)
            return probes, {"parents": parents}
        return (self._case_factory.nothing(), {}) if self._in_flight else None

    def adopt(self, proposals: Proposals) -> tuple[Array, Notes]:
        """Takes a batch of a portfolio's initial phase as its own, to be told at once.

        Returns:
            The rows that this phase would have asked for, and their notes.
        """
        rows, notes = np.arange(len(proposals)), {}
        if proposals.origins[0] == Origin.PROBE:
            if not self._unprobed:
                return rows[:0], {}
            wanted = np.isin(self._unprobed.ids, proposals.parents)
            notes["parents"], self._unprobed = self._unprobed[wanted], self._unprobed[~wanted]
            rows = rows[np.isin(proposals.parents, notes["parents"].ids)]
        if len(rows):
            self._in_flight += 1
        return rows, notes

    def close(self) -> None:
        """Ends the initial phase, and drops the inputs and probes that it has not issued yet."""
        self._missing, self._unprobed = 0, None

    def tell(self, proposals: Proposals) -> None:
        """Notes that a batch has been told. A batch of the search phase is ignored."""
        if proposals.phases[0] == Phase.INITIAL:
            self._in_flight -= 1

    def probe(self, entries: Entries) -> None:
        """Queues one probe mutant for each of the entries."""
        earlier = [self._unprobed] if self._unprobed else []
        self._unprobed = entries.concatenate([*earlier, entries])

    def extend(self, count: int) -> None:
        """Adds `count` random inputs to the corpus, which opens the phase again if it was over."""
        self._missing += count
