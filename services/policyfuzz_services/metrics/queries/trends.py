"""A campaign's running totals over its tests, kept up to date by reading only new segments."""

import threading

import numpy as np

from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.margins import MET_CRASH_RULE
from policyfuzz_services.domain.queries import Overview, Trend
from policyfuzz_services.metrics.queries.columns import marks, scanned
from policyfuzz_services.metrics.store.checkpoints import Segment
from policyfuzz_services.metrics.store.directory import CampaignDirectory

_MOST_POINTS = 512
_MET = f"extra_{MET_CRASH_RULE}"


class TrendReader:
    """Threads may share it. It holds 8 bytes for each distinct crash."""

    def __init__(self, directory: CampaignDirectory) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._tests = self._met_crash_rule = 0
        self._first_crash: int | None = None
        self._trajectories = HashSet()
        # Rows of tests, seconds, distinct crashes and the least margin, at each multiple of _gap.
        self._points, self._gap = np.zeros((0, 4)), 1
        self._last = np.array([0, 0, 0, np.nan])

    def overview(self) -> Overview:
        with self._lock:
            summary = self._directory.summary()
            for segment in self._directory.verify():
                if self._tests <= segment.first_id < summary.tests:
                    self._add(segment)
            earlier = self._points[self._points[:, 0] < self._tests]
            tests, seconds, distinct, least = np.vstack([earlier, self._last]).T.tolist()
            return Overview(
                manifest=self._directory.manifest,
                summary=summary,
                trend=Trend(
                    tests=tests, seconds=seconds, distinct_crashes=distinct, least_margins=least
                ),
                met_crash_rule=self._met_crash_rule,
                first_crash=self._first_crash,
            )

    def _add(self, segment: Segment) -> None:
        stored = self._directory.columns()
        # The first release stored no margins, and they would have been the returns.
        margin = "margin" if "margin" in stored else "return"
        columns = ["outcome", "verdict", "seconds", "trajectory_hash", margin]
        table = scanned(self._directory, segment, columns + [_MET] * (_MET in stored))
        crashed = marks(table, "outcome", "crash")
        met = crashed & (table[_MET].to_numpy() == 1) if _MET in stored else crashed
        counted = np.flatnonzero(crashed & ~marks(table, "verdict", "unconfirmed"))
        distinct = counted[self._trajectories.add(table["trajectory_hash"].to_numpy()[counted])]
        margins = np.where(crashed | marks(table, "outcome", "pass"), table[margin], np.nan)
        least = np.fmin(np.fmin.accumulate(margins), self._last[3])

        self._met_crash_rule += int(met.sum())
        if self._first_crash is None and len(counted):
            self._first_crash = segment.first_id + int(counted[0])
        self._tests += segment.rows
        while self._tests > _MOST_POINTS * self._gap:
            self._gap *= 2
        rows = np.arange(-(segment.first_id + 1) % self._gap, segment.rows, self._gap)
        rows = np.append(rows, segment.rows - 1)
        found = self._last[2] + np.searchsorted(distinct, rows, side="right")
        seconds = table["seconds"].to_numpy()[rows]
        points = np.column_stack([segment.first_id + rows + 1, seconds, found, least[rows]])
        self._points = np.vstack([self._points[self._points[:, 0] % self._gap == 0], points[:-1]])
        self._last = points[-1]
