"""SeqDivFuzz: MDPFuzz-GMM that stops, at a checkpoint, the episodes that begin like safe ones."""

from typing import Annotated

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.model import Count
from policyfuzz_services.domain.randomness import RandomStream, splitmix64, stream_rng
from policyfuzz_services.domain.records import Needs, Phase, Prefixes, Proposals, Results
from policyfuzz_services.domain.statistics import Reservoir
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.models.prefix_classifier import (
    LookalikeSettings,
    PrefixClassifier,
    Trained,
)
from policyfuzz_services.fuzzer.strategies.mdpfuzz_gmm import GmmSettings, MdpFuzzGmm
from policyfuzz_services.fuzzer.strategy import Context, Share

_CHECKPOINT_SHARE = 0.4
_MOST_CRASHES, _MOST_PASSES = 200, 2_000


class SeqDivFuzzSettings(GmmSettings, LookalikeSettings):
    stop_early: bool = True
    """False gives the tests of `mdpfuzz-gmm`."""
    checkpoint: Count | None = None
    """The step to judge at; by default 40% of the horizon, or of the usual length if most
    episodes end by then.
    """
    least_examples: Annotated[Count, Field(ge=5)] = 20
    """Crashes, and passes, to wait for. It trains again whenever the crashes have doubled."""
    least_recall: Share = 0.8
    """The share of held-out crashes that must be let through, or nothing is stopped."""
    audit_share: Share = 0.1
    """The share of flagged episodes that finish anyway, to show what stopping misses."""


class SeqDivFuzz(MdpFuzzGmm[SeqDivFuzzSettings]):
    settings_type = SeqDivFuzzSettings
    saved = ("_network_rng", "_crashes", "_passes", "_trained", "_trained_at", "_recall", "_counts")

    def __init__(self, context: Context, settings: SeqDivFuzzSettings) -> None:
        info = context.environment
        self._checkpoint = settings.checkpoint or max(1, int(_CHECKPOINT_SHARE * info.horizon))
        super().__init__(context, settings.replace(checkpoint=self._checkpoint))
        self._check_settings()
        self._lookalikes = PrefixClassifier(settings, self._checkpoint, info.state_size)
        self._network_rng = stream_rng(context.seed, RandomStream.PREFIX_CLASSIFIER)
        self._salt = self._network_rng.integers(2**64, dtype=np.uint64)
        shape = (len(self._lookalikes.read), info.state_size)
        self._crashes = Reservoir(_MOST_CRASHES, shape)
        self._passes = Reservoir(_MOST_PASSES, shape)
        self._trained: Trained | None = None
        self._trained_at = 0
        self._recall = 0.0
        self._counts = {"complete": 0, "audited": 0, "audited_crashes": 0}

    @property
    def needs(self) -> Needs:
        pause_step = self._checkpoint if self.settings.stop_early else None
        return super().needs.replace(pause_step=pause_step)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        proposals, notes = super().ask(count)
        if self.settings.stop_early and len(proposals) and proposals.phases[0] == Phase.SEARCH:
            self._train_if_due()
            notes["trained"] = self._trained
        return proposals, notes

    def judge(self, prefixes: Prefixes, notes: Notes) -> Array:
        if not notes.get("trained"):
            return super().judge(prefixes, notes)
        states, keys = prefixes.states[:, self._lookalikes.read], self._keys(prefixes.ids)
        flagged = self._lookalikes.flag(notes["trained"], states, keys)
        return np.asarray(flagged & ~self._is_audited(keys))

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        super().tell(proposals, results, notes)
        if not self.settings.stop_early:
            return
        paths = results.trajectories
        assert paths is not None
        self._counts["complete"] += int(results.complete.sum())
        labelled = results.complete & (results.steps > self._checkpoint)
        prefixes = paths.states[paths.starts[labelled, None] + 1 + self._lookalikes.read]
        crashed, keys = results.crashed[labelled], self._keys(proposals.cases.ids[labelled])
        self._crashes.add(prefixes[crashed], self._network_rng)
        self._passes.add(prefixes[~crashed], self._network_rng)
        if notes.get("trained") and (audited := self._is_audited(keys)).any():
            flagged = self._lookalikes.flag(notes["trained"], prefixes[audited], keys[audited])
            self._counts["audited"] += int(flagged.sum())
            self._counts["audited_crashes"] += int(crashed[audited][flagged].sum())

    def remarks(self) -> list[str]:
        if not (audited := self._counts["audited"]):
            return []
        crashes = self._counts["audited_crashes"]
        return [
            f"seqdivfuzz let {audited} episodes finish that it would have stopped, "
            f"and {crashes} of them crashed ({crashes / audited:.1%})."
        ]

    def cautions(self) -> list[str]:
        if not self.settings.stop_early:
            return []
        cautions = []
        if 2 * (self._crashes.seen + self._passes.seen) < self._counts["complete"]:
            cautions.append(
                f"Most episodes end by step {self._checkpoint}, where seqdivfuzz would judge "
                "them; set its checkpoint to 40% of their usual length."
            )
        if not self._trained_at:
            cautions.append(
                f"seqdivfuzz has stopped nothing: it trains once its search has begun and "
                f"{self.settings.least_examples} crashes and as many passes have outlasted step "
                f"{self._checkpoint}, and it has {self._crashes.seen} and {self._passes.seen}."
            )
        elif not self._trained:
            cautions.append(
                f"seqdivfuzz is not stopping episodes, since its network would stop "
                f"{1 - self._recall:.0%} of held-out crashes too."
            )
        return cautions

    def _check_settings(self) -> None:
        settings, horizon = self.settings, self.context.environment.horizon
        if self._checkpoint > horizon:
            raise SetupError(
                f"The checkpoint of 'seqdivfuzz' should lie within the horizon of {horizon} steps, "
                f"not at {self._checkpoint}."
            )
        reach = 1 + sum(size - 1 for size in settings.kernel_sizes)
        if settings.encoder == "full" and reach > self._checkpoint:
            raise SetupError(
                f"The kernel_sizes of 'seqdivfuzz' span {reach} steps, but its checkpoint is at "
                f"{self._checkpoint}; make them smaller, or use the compact encoder."
            )

    def _train_if_due(self) -> None:
        least = self.settings.least_examples
        if self._passes.seen >= least and self._crashes.seen >= max(least, 2 * self._trained_at):
            self._trained_at = self._crashes.seen
            trained, self._recall = self._lookalikes.train(
                self._crashes.rows, self._passes.rows, self._network_rng
            )
            self._trained = trained if self._recall >= self.settings.least_recall else None

    def _keys(self, ids: Array) -> Array:
        """A test's random number, which does not depend on when or with which it is judged."""
        return splitmix64(ids.astype(np.uint64) ^ self._salt)

    def _is_audited(self, keys: Array) -> Array:
        return np.asarray(keys / 2.0**64 < self.settings.audit_share)
