"""MDPFuzz with its density model: also keeps the children whose trajectories are improbable."""

from typing import ClassVar, TypeVar

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.fuzzer.entries import Endings
from policyfuzz_services.fuzzer.models.freshness import Freshness, FreshnessSettings
from policyfuzz_services.fuzzer.slot_search import SlotSearch, SlotSettings
from policyfuzz_services.fuzzer.slots import log_of
from policyfuzz_services.fuzzer.strategy import Context


class GmmSettings(SlotSettings, FreshnessSettings):
    pass


SettingsT = TypeVar("SettingsT", bound=GmmSettings)


class MdpFuzzGmm(SlotSearch[SettingsT]):
    settings_type: ClassVar[type[GmmSettings]] = GmmSettings
    saved: ClassVar[tuple[str, ...]] = ("_freshness",)
    only_passes_start = True

    def __init__(self, context: Context, settings: SettingsT) -> None:
        super().__init__(context, settings)
        self._freshness = Freshness(settings)

    def learn_corpus(self, entries: Endings, paths: Trajectories, first: bool) -> None:
        if first:
            self._freshness.calibrate(paths)
        self._freshness.observe(paths)

    def weigh_probed(self, entries: Endings, probes: Endings) -> Array:
        changed = np.maximum((entries.inputs != probes.inputs).sum(axis=1), 1)
        return log_of(np.abs(probes.returns - entries.returns) / changed)

    def assess(
        self, parents: Endings, children: Endings, paths: Trajectories
    ) -> tuple[Array, Array]:
        return self._freshness.observe(paths), log_of(np.abs(children.returns - parents.returns))
