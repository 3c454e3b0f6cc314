"""Takes a campaign's finished tests to the metrics service, and decides when to checkpoint.

The metrics service writes the file, with `metrics/store/checkpoints.py`.
"""

import time
from collections.abc import Callable
from typing import ClassVar

from policyfuzz_services.campaign.cautions import SetupCautions
from policyfuzz_services.campaign.totals import Totals
from policyfuzz_services.domain import limits, state
from policyfuzz_services.domain.notices import campaigns as kinds
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Tests
from policyfuzz_services.domain.services import Metrics, Snapshot
from policyfuzz_services.domain.summary import Checkpoint, Manifest, Status, Summary

_SEGMENT_BYTES = 16 * limits.MIB
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 2.0, 60.0
# Checkpoints take at most a 25th of the time; a kill loses at most a 50th of a long campaign.
_COST_FACTOR, _AGE_FACTOR = 25, 50
# The state itself, and the copies that exist while it is being saved.
_STATE_COPIES = 5


def lasting_notices(summary: Summary) -> list[Notice]:
    """Returns the notices of changes at earlier resumes, which a resumed campaign must keep."""
    return [notice for notice in summary.notices if notice.code == kinds.RESUMED_WITH_CHANGES.code]


class Checkpointer:
    """Keeps a campaign's totals, sends its tests to the store and commits its checkpoints."""

    saved: ClassVar[state.StoredKeys] = {"totals": "totals", "snapshot": "snapshot"}

    def __init__(
        self, manifest: Manifest, checkpoint: Checkpoint, metrics: Metrics, cautions: SetupCautions
    ) -> None:
        """Restores the state that the checkpoint holds, if any, and starts the clock."""
        self._spec = manifest.spec
        self._metrics = metrics
        self._restored = checkpoint.summary
        self._cautions = cautions
        self.totals = Totals(manifest)
        self.snapshot = b""
        if checkpoint.state:
            state.restore(self, checkpoint.state)
        self.memory_needed = 0
        self._strategy_notices: list[Notice] = []
        self._unrecorded: list[Tests] = []
        self._unrecorded_bytes = 0
        self.start_clock()

    def start_clock(self) -> None:
        """Starts counting the campaign's time from now, so that warming up does not count."""
        self._started = time.monotonic()
        self._next_checkpoint = self._started + _MIN_INTERVAL_SECONDS

    @property
    def seconds(self) -> float:
        """The time that the campaign has run, in all its attempts together."""
        return self._restored.seconds + time.monotonic() - self._started

    @property
    def checkpoint_is_due(self) -> bool:
        return time.monotonic() >= self._next_checkpoint

    def add(self, tests: Tests) -> None:
        """Counts finished tests, and sends them to the store once they fill a segment."""
        self._unrecorded.append(self.totals.add(tests))
        self._unrecorded_bytes += self._unrecorded[-1].nbytes
        if self._unrecorded_bytes >= _SEGMENT_BYTES:
            self._record_segment()

    def summary(self, status: Status = "running", reason: str = "", *notices: Notice) -> Summary:
        """Returns the campaign's summary as of now, with the given status and further notices."""
        spec, seconds, counts = self._spec, self.seconds, self.totals.counts
        spent = counts["tests"] / spec.tests if spec.tests else seconds / (spec.time or 1)
        progress = 1.0 if status == "finished" else min(spent, 1.0)
        summary = self._restored.replace(
            status=status, reason=reason, seconds=seconds, progress=progress
        )
        about_setup = self._cautions.notices(counts) if counts["tests"] else []
        standing = [*lasting_notices(self._restored), *about_setup, *self._strategy_notices]
        return self.totals.summarise(summary, [*standing, *notices])

    def commit(
        self,
        take_snapshot: Callable[[], Snapshot],
        status: Status = "running",
        reason: str = "",
        *notices: Notice,
    ) -> Summary:
        """Stores all tests and the strategy's state as a checkpoint, and returns its summary.

        The longer this takes and the older the campaign is, the later the next checkpoint is due.
        """
        started = time.monotonic()
        self._record_segment()
        snapshot = take_snapshot()
        self._strategy_notices = [
            (kinds.SEARCH_WEAKENED if text in snapshot.cautions else kinds.SEARCH_REMARK)(text=text)
            for text in snapshot.remarks
        ]
        self.snapshot = snapshot.data
        # Nothing goes on from a finished campaign, and its strategy's state can be large.
        saved_state = b"" if status == "finished" else state.save(self)
        self.snapshot = b""
        del snapshot
        summary = self.summary(status, reason, *notices)
        self._metrics.commit(Checkpoint(summary, saved_state))
        self.memory_needed = _STATE_COPIES * len(saved_state)
        ended = time.monotonic()
        by_age = min(self.seconds / _AGE_FACTOR, _MAX_INTERVAL_SECONDS)
        by_cost = _COST_FACTOR * (ended - started)
        self._next_checkpoint = ended + max(_MIN_INTERVAL_SECONDS, by_age, by_cost)
        return summary

    def _record_segment(self) -> None:
        """Sends the tests that have not been sent yet to the store, as one segment."""
        if self._unrecorded:
            self._metrics.record(self._restored.id, Tests.concatenate(self._unrecorded))
            self._unrecorded, self._unrecorded_bytes = [], 0
