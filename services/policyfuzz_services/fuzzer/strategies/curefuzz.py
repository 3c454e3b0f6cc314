"""CureFuzz: mutates low, unstable returns first, and keeps children that are novel or stray far."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Positive, Real
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.statistics import (
    OutlierDetector,
    RunningMoments,
    split_trajectories,
)
from policyfuzz_services.fuzzer.entries import Endings
from policyfuzz_services.fuzzer.models.curiosity import Curiosity
from policyfuzz_services.fuzzer.slot_search import SlotSearch, SlotSettings
from policyfuzz_services.fuzzer.slots import log_of
from policyfuzz_services.fuzzer.strategy import Context, Share


class CureFuzzSettings(SlotSettings):
    standardise: bool = True
    """Scales states and returns by the first initial phase's statistics."""
    return_weight: Annotated[Real, Field(ge=0)] = 1.0
    """A parent weighs exp(-return_weight * return) plus its divergence."""
    novel_above: Positive | None = None
    """The curiosity that admits a child. None uses `outlier_share`."""
    far_above: Positive | None = None
    """Likewise for the divergence, the distance from its parent's final state."""
    outlier_share: Share = 0.1
    """A value is high if it is in this top share of the last 1,000."""
    learning_rate: Annotated[Positive, Field(le=1)] = 1e-4
    """For one episode; a group's step is as many times larger."""
    group_size: Count = 32
    """Episodes scored before each optimiser step."""


class CureFuzz(SlotSearch[CureFuzzSettings]):
    settings_type = CureFuzzSettings
    saved = ("_curiosity", "_states", "_returns", "_novel", "_far")
    only_passes_start = False

    def __init__(self, context: Context, settings: CureFuzzSettings) -> None:
        super().__init__(context, settings)
        state_size = context.environment.state_size
        self._curiosity = Curiosity(state_size, settings.learning_rate, self.rng)
        self._states, self._returns = RunningMoments(), RunningMoments()
        self._novel = OutlierDetector(settings.novel_above, settings.outlier_share)
        self._far = OutlierDetector(settings.far_above, settings.outlier_share)

    def learn_corpus(self, entries: Endings, paths: Trajectories, first: bool) -> None:
        if first and self.settings.standardise:
            self._states.add(paths.states)
            self._returns.add(entries.returns)
        self._observe(paths)

    def weigh_probed(self, entries: Endings, probes: Endings) -> Array:
        divergences = self._divergence(entries, probes)
        self._far.observe(divergences)
        return self._log_energy(entries, divergences)

    def assess(
        self, parents: Endings, children: Endings, paths: Trajectories
    ) -> tuple[Array, Array]:
        divergences = self._divergence(parents, children)
        unusual = self._observe(paths) | self._far.observe(divergences)
        return unusual, self._log_energy(children, divergences)

    def _observe(self, paths: Trajectories) -> Array:
        """Marks the novel trajectories, and trains on them all."""
        novel = []
        for group in split_trajectories(paths, self.settings.group_size):
            states = self._states.standardise(group.states)
            novel.append(self._novel.observe(self._curiosity.observe(states, group.lengths)))
        return np.concatenate(novel)

    def _divergence(self, first: Endings, second: Endings) -> Array:
        ends = [self._states.standardise(entries.final_states) for entries in (first, second)]
        return np.asarray(np.linalg.norm(ends[0] - ends[1], axis=1))

    def _log_energy(self, entries: Endings, divergences: Array) -> Array:
        exponents = -self.settings.return_weight * self._returns.standardise(entries.returns)
        return np.asarray(np.logaddexp(exponents, log_of(divergences)))
