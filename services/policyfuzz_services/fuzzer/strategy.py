"""The base class of strategies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from pydantic import AfterValidator, Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.model import Count, Model, Real
from policyfuzz_services.domain.randomness import RandomStream, stream_rng
from policyfuzz_services.domain.records import Needs, Prefixes, Proposals, Results
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.initial import InitialPhase
from policyfuzz_services.fuzzer.initial import Notes as Notes

SettingsT = TypeVar("SettingsT", bound=Model)


def _rising(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise ValueError(f"should be [low, high] with the lower bound first, not {bounds}")
    return bounds


Interval = Annotated[list[Real], AfterValidator(_rising)]
Steps = Annotated[Count, Field(le=100_000)]
"""Optimiser steps in one go, during which a campaign cannot be cancelled."""
Share = Annotated[Real, Field(ge=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class Context:
    environment: EnvironmentInfo
    case_factory: CaseFactory
    seed: int
    batch_size: int
    initial_size: int

    @property
    def issuer(self) -> CaseFactory:
        """The released name of `case_factory`."""
        return self.case_factory


class Strategy(ABC, Generic[SettingsT]):
    """Proposes tests and learns from their results. It reads no clock, file or simulator.

    Several batches are in flight at once; they are told whole, in the order they were asked for.
    Only `judge` may run during another call. Attributes named in `saved` survive a snapshot
    (`domain.state`).
    """

    settings_type: ClassVar[type[Model]] = Model
    needs_coordinates: ClassVar[bool] = True
    """Whether it relies on nearby inputs behaving alike, which is not so for a bare seed."""
    reads_margins: ClassVar[bool] = False
    """Whether it reads the results' margins itself, so that their `returns` stay as they are."""
    most_in_flight: ClassVar[float] = math.inf
    """With so many batches in flight it is not asked, whatever the campaign's `lag`."""

    saved: ClassVar[tuple[str, ...]] = ("rng", "initial")

    def __init__(self, context: Context, settings: SettingsT) -> None:
        self.context = context
        self.settings = settings
        self.case_factory = self.issuer = context.case_factory
        """It makes the proposals. `issuer` is its released name."""
        self.space = context.environment.input_space
        self.rng = stream_rng(context.seed, RandomStream.STRATEGY)
        self.initial = InitialPhase(context.case_factory, context.initial_size)
        """For a strategy that wants one. It asks this first, and tells it every batch."""

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type["Strategy[Any]"]:
        """Returns the class that implements these settings."""
        return cls

    @property
    def needs(self) -> Needs:
        """What `tell` must bring, and where `judge` is called; fixed for the campaign."""
        return Needs()

    @abstractmethod
    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Returns at most `count` proposals from the case factory, in the order it made them.

        None means that the strategy waits for results or, with no batch in flight, that it has
        finished. Such an answer must change no state.
        """

    @abstractmethod
    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Learns from the oldest batch in flight. Only complete episodes' returns compare.

        With disturbances or requirements, the results' `returns` are their margins, unless it
        `reads_margins`.
        """

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        """Marks the paused episodes to stop, from their batch's notes and their ids alone.

        Whether earlier batches have been told by now depends on timing, so it must not matter.
        """
        return np.zeros(len(prefixes), dtype=bool)

    def remarks(self) -> list[str]:
        """Information for the user, as things stand."""
        return []

    def cautions(self) -> list[str]:
        """Sentences that say why the search may be weaker than the user expects."""
        return []

    def survived(self, results: Results) -> Array:
        """Marks the passes that are no low-return faults: the only fit children."""
        floor = self.context.environment.low_return
        return results.passed if floor is None else results.passed & (results.returns >= floor)
