"""Fetches episodes: stored crashes from their campaigns, and all others by running them again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from cachetools import LRUCache

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.failures import failure_steps
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.records import Needs, Trajectories
from policyfuzz_services.jobs.monitor.episode_index import EpisodeIndex, Listings
from policyfuzz_services.jobs.monitor.notices import EPISODES_CHANGED
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    failure_columns,
    failure_steps_from_table,
    trajectories_from_table,
)
from policyfuzz_services.monitor.steps import rows_of
from policyfuzz_services.rollout.runner import Runner

_SAMPLE_BYTES = 512 * limits.MIB  # of one outcome
_CACHE_BYTES = 2 * _SAMPLE_BYTES
_ROLLOUTS_PER_WORKER = 4


@dataclass(frozen=True, kw_only=True, eq=False)
class Sample(Batch):
    listings: Listings
    episodes: list[Array]
    """The rows of each."""


class EpisodeLoader:
    def __init__(
        self, index: EpisodeIndex, runner: Runner, progress: Callable[[str, float], None]
    ) -> None:
        """`progress` is called with a stage of the work and the share of it that is done."""
        self.index = index
        self.progress = progress
        self.notices: list[Notice] = []
        self._runner = runner
        self._info = index.manifest.environment
        self._cache: LRUCache[int, Array] = LRUCache(_CACHE_BYTES, lambda rows: rows.nbytes)

    def sample(self, listings: Listings, crashes: int, passes: int, purpose: str) -> Sample:
        """Returns up to so many different episodes of each outcome."""
        listings = listings.distinct()
        row_bytes = 4 * (self._info.state_size + self._info.spaces.action.size)
        chosen = np.zeros(len(listings), dtype=bool)
        for is_kind, most in ((listings.crashed, crashes), (~listings.crashed, passes)):
            fits = np.cumsum(is_kind * (listings.steps + 1)) * row_bytes <= _SAMPLE_BYTES
            chosen |= is_kind & fits & (np.cumsum(is_kind) <= most)
        listings = listings[chosen]
        found = self._fetch(listings, f"episodes for {purpose}")
        hashes = listings.hashes.tolist()
        return Sample(
            listings=listings[np.array([key in found for key in hashes], dtype=bool)],
            episodes=[found[key] for key in hashes if key in found],
        )

    def counted(self, stage: str, episodes: list[Array]) -> Iterator[Array]:
        """Yields the episodes, and reports how many have been dealt with."""
        for done, rows in enumerate(episodes):
            self.progress(stage, done / len(episodes))
            yield rows

    def _fetch(self, listings: Listings, stage: str) -> dict[int, Array]:
        found = {key: self._cache[key] for key in listings.hashes.tolist() if key in self._cache}

        def lacking() -> Listings:
            return listings[~np.isin(listings.hashes, np.fromiter(found, np.uint64))]

        self.progress(stage, 0)
        found |= self._stored(lacking())
        unstored = lacking()
        by_memory = limits.ROLLOUT_BYTES // self._info.trajectory_bytes
        by_workers = _ROLLOUTS_PER_WORKER * self._runner.size * self._info.parallel_episodes
        size = max(1, min(by_memory, by_workers))
        for start in range(0, len(unstored), size):
            self.progress(stage, start / len(unstored))
            found |= self._run(unstored[start : start + size])
        self._complain_of_changes(len(listings) - len(found), len(unstored))
        self._cache.update(found)
        return found

    def _stored(self, listings: Listings) -> Iterator[tuple[int, Array]]:
        for position in np.unique(listings.campaigns[listings.crashed]).tolist():
            ids = listings.cases.ids[listings.crashed & (listings.campaigns == position)]
            columns = ["trajectory_hash", *TRAJECTORY_COLUMNS, *failure_columns(self._info)]
            tables = self.index.campaigns[position].tables(columns, pc.field("id").isin(ids))
            for table in filter(len, tables):
                paths = trajectories_from_table(table, self._info)
                steps = failure_steps_from_table(table, self._info)
                yield from _episodes(table["trajectory_hash"].to_numpy(), paths, steps)

    def _run(self, listings: Listings) -> Iterator[tuple[int, Array]]:
        spec = self.index.manifest.spec
        needs = Needs(trajectories="all")
        results = self._runner.run(spec.env, spec.agent, listings.cases, needs=needs)
        self._info.refuse_errors(listings.cases, results)
        assert results.trajectories is not None
        as_before = results.complete & (results.crashed == listings.crashed)
        steps = failure_steps(results.extras, results.steps)
        return _episodes(listings.hashes, results.trajectories.only(as_before), steps)

    def _complain_of_changes(self, changed: int, run: int) -> None:
        # A few are expected on another kind of CPU, or of a simulator that does not repeat itself.
        fact = f"{changed:,} of {run:,} episodes ended otherwise than when they were tested"
        if changed > max(run / 2, 10):
            raise SetupError(f"{fact}; restore the environment, or run a new campaign.")
        if changed:
            self.notices.append(EPISODES_CHANGED(changed=changed, episodes=run))


def _episodes(hashes: Array, paths: Trajectories, steps: Array) -> Iterator[tuple[int, Array]]:
    """Leaves out those that were not kept. Each ends after its `steps`, where it failed."""
    for key, span, end in zip(hashes.tolist(), paths.spans(), (steps + 1).tolist(), strict=True):
        if span.stop > span.start:
            yield key, rows_of(paths.states[span][:end], paths.actions[span][:end])
