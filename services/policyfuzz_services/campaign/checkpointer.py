"""Takes a campaign's finished tests to the metrics service, and decides when to checkpoint."""

import time
from collections.abc import Callable

from policyfuzz_services.campaign.cautions import SetupCautions
from policyfuzz_services.campaign.totals import Totals
from policyfuzz_services.domain import limits, state
from policyfuzz_services.domain.notices.campaigns import (
    RESUMED_WITH_CHANGES,
    SEARCH_REMARK,
    SEARCH_WEAKENED,
)
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Tests
from policyfuzz_services.domain.services import Metrics, Snapshot
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Status, Summary

_SEGMENT_BYTES = 16 * limits.MIB
_LEAST_SECONDS, _USUAL_SECONDS = 2.0, 60.0
# Checkpoints take at most a 25th of the time; a kill loses at most a 50th of a long campaign.
_COST_FACTOR, _AGE_FACTOR = 25, 50
# The state itself, and the copies that exist while it is being saved.
_STATE_COPIES = 5


def lasting_notices(summary: Summary) -> list[Notice]:
    """Returns the notices of a checkpoint that the campaign could not find again."""
    return [notice for notice in summary.notices if notice.code == RESUMED_WITH_CHANGES.code]


class Checkpointer:
    saved = ("totals", "snapshot")

    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        metrics: Metrics,
        setup_cautions: SetupCautions,
    ) -> None:
        self._spec = manifest.spec
        self._metrics = metrics
        self._base = checkpoint.summary.replace(status="running", reason="")
        self._setup_cautions = setup_cautions
        self.totals = Totals(manifest)
        self.snapshot = b""
        if checkpoint.state:
            state.restore(self, checkpoint.state)
        self.memory_needed = 0
        self._of_strategy: list[Notice] = []
        self._unrecorded: list[Tests] = []
        self._unrecorded_bytes = 0
        self.start_clock()

    def start_clock(self) -> None:
        self._started = time.monotonic()
        self._next_checkpoint = self._started + _LEAST_SECONDS

    @property
    def seconds(self) -> float:
        return self._base.seconds + time.monotonic() - self._started

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._next_checkpoint

    def add(self, tests: Tests) -> None:
        self._unrecorded.append(self.totals.add(tests))
        self._unrecorded_bytes += self._unrecorded[-1].nbytes
        if self._unrecorded_bytes >= _SEGMENT_BYTES:
            self._record()

    def summary(self, status: Status = "running", reason: str = "", *notices: Notice) -> Summary:
        spec, seconds = self._spec, self.seconds
        spent = (
            self.totals.counts["tests"] / spec.tests if spec.tests else seconds / (spec.time or 1)
        )
        progress = 1.0 if status == "finished" else min(spent, 1.0)
        now = self._base.replace(status=status, reason=reason, seconds=seconds, progress=progress)
        counts = self.totals.counts
        of_setup = self._setup_cautions.notices(counts) if counts["tests"] else []
        return self.totals.summarise(
            now, [*lasting_notices(self._base), *of_setup, *self._of_strategy, *notices]
        )

    def commit(
        self,
        take_snapshot: Callable[[], Snapshot],
        status: Status = "running",
        reason: str = "",
        *notices: Notice,
    ) -> Summary:
        started = time.monotonic()
        self._record()
        snapshot = take_snapshot()
        self._of_strategy = [
            (SEARCH_WEAKENED if text in snapshot.cautions else SEARCH_REMARK)(text=text)
            for text in snapshot.remarks
        ]
        self.snapshot = snapshot.data
        # Nothing goes on from a finished campaign, and its strategy's state can be large.
        saved = b"" if status == "finished" else state.save(self)
        self.snapshot = b""
        del snapshot
        summary = self.summary(status, reason, *notices)
        self._metrics.commit(Checkpoint(summary, saved))
        self.memory_needed = _STATE_COPIES * len(saved)
        now = time.monotonic()
        by_age = min(self.seconds / _AGE_FACTOR, _USUAL_SECONDS)
        self._next_checkpoint = now + max(_LEAST_SECONDS, by_age, _COST_FACTOR * (now - started))
        return summary

    def _record(self) -> None:
        if self._unrecorded:
            self._metrics.record(self._base.id, Tests.concatenate(self._unrecorded))
            self._unrecorded, self._unrecorded_bytes = [], 0
