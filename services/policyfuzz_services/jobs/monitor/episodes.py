"""The episodes that monitors learn from: an index of a folder's tests, and their loading.

Stored crashes are read from their campaigns, and all other episodes are run again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache
from typing_extensions import Self

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.failures import failure_steps
from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.randomness import splitmix64
from policyfuzz_services.domain.records import Cases, Needs, Trajectories
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.monitor.notices import EPISODES_CHANGED
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    TRAJECTORY_COLUMNS,
    cases_from_table,
    failure_columns,
    failure_steps_from_table,
    trajectories_from_table,
)
from policyfuzz_services.metrics.store.studies import find_campaigns
from policyfuzz_services.monitor.model import monitor_rows
from policyfuzz_services.rollout.evaluator import split_for_memory

TODYNET_WINDOW = 25
TODYNET_CRASHES, TODYNET_PASSES = 900, 2_100
"""The study's numbers of windows for each strategy. A fifth of them is for testing."""

_CASE_COLUMNS = ["id", "input", "env_seed"]
_COLUMNS = [*_CASE_COLUMNS, "outcome", "verdict", "root", "trajectory_hash"]
# Of each outcome in each campaign, which may hold hundreds of millions of tests.
_MOST_INDEXED = 50_000
# Of each outcome.
_SAMPLE_BYTES = 512 * limits.MIB
_CACHE_BYTES = 2 * _SAMPLE_BYTES


class Split(IntEnum):
    """The part of the data that a test belongs to, by its root input."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 2


_SPLIT_OF_FIFTH = np.array([*[Split.TRAINING] * 3, Split.VALIDATION, Split.TEST])


@dataclass(frozen=True, kw_only=True, eq=False)
class IndexedTests(Batch):
    """Stored tests that ran to their end, without their trajectories.

    They are ordered by the hash of their trajectories, so the first few are a uniform sample.
    """

    hashes: Array
    """The hash of each trajectory."""
    campaigns: Array
    """Positions among the index's campaigns."""
    strategies: Array
    cases: Cases
    crashed: Array
    unconfirmed: Array
    steps: Array
    roots: Array
    """The hash of the root's case, which unlike its id is the same in every campaign."""

    @property
    def splits(self) -> Array:
        """The `Split` of each test."""
        return np.asarray(_SPLIT_OF_FIFTH[self.roots % np.uint64(len(_SPLIT_OF_FIFTH))])

    def in_splits(self, *splits: Split) -> Self:
        """Returns the tests that belong to any of these splits."""
        return self[np.isin(self.splits, splits)]

    def distinct(self) -> Self:
        """Returns one test for each different trajectory."""
        return self[np.unique(self.hashes, return_index=True)[1]]

    def usable_by_todynet(self) -> Self:
        """Returns the tests without unconfirmed crashes and episodes shorter than a window."""
        return self[~self.unconfirmed & (self.steps >= TODYNET_WINDOW)]


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedEpisodes(Batch):
    """Tests with their trajectories."""

    tests: IndexedTests
    episodes: list[Array]
    """Each episode as a monitor sees it: a row for the reset and for each step."""

    def todynet_window_ends(self) -> Array:
        """Returns the last step of each episode's one window.

        A crash's window ends with it. A pass's lies anywhere, in one place for every monitor.
        """
        steps = np.array([len(rows) - 1 for rows in self.episodes], dtype=np.int64)
        places = np.maximum(steps - TODYNET_WINDOW + 1, 1).astype(np.uint64)
        offsets = (splitmix64(self.tests.hashes) % places).astype(np.int64)
        return np.where(self.tests.crashed, steps, steps - offsets)


class EpisodeIndex:
    """The different episodes of a campaign or a study.

    A trajectory that several strategies found has a test for each, all in one split.
    """

    def __init__(self, path: Path) -> None:
        """Indexes the finished episodes of every campaign at `path`, and refuses if none."""
        self.path = path
        self.campaigns = find_campaigns(path)
        self.manifest = self.campaigns[0].manifest
        self.strategies = list(dict.fromkeys(c.manifest.spec.strategy for c in self.campaigns))
        parts = [_index_campaign(c, position) for position, c in enumerate(self.campaigns)]
        if not any(parts):
            raise SetupError(f"{path} holds no finished episode yet; run or resume it first.")
        tests = IndexedTests.concatenate([part for part in parts if part])
        tests = tests[np.argsort(tests.hashes, kind="stable")]
        _, first, same = np.unique(tests.hashes, return_index=True, return_inverse=True)
        # Roots of different splits can lead to one trajectory. It stays where it was first found.
        self._tests = tests[tests.splits == tests.splits[first][same]]

    def tests(self, strategy: str | None = None) -> IndexedTests:
        """Returns the tests of one strategy, or of all."""
        if strategy is None:
            return self._tests
        if strategy not in self.strategies:
            raise SetupError(
                f"{self.path} has no campaign of {strategy!r}; {suggest(strategy, self.strategies)}"
            )
        return self._tests[self._tests.strategies == strategy]


class EpisodeLoader:
    """Gets the trajectories of indexed tests."""

    def __init__(self, index: EpisodeIndex, context: JobContext) -> None:
        self.index, self.context = index, context
        self.evaluator = context.campaign_evaluator(index.campaigns[0], folder=index.path)
        self.notices: list[Notice] = []
        self._info = index.manifest.environment
        self._cache: LRUCache[int, Array] = LRUCache(_CACHE_BYTES, lambda rows: rows.nbytes)

    def load(
        self, tests: IndexedTests, crashes: int, passes: int, purpose: str, remember: bool = False
    ) -> LoadedEpisodes:
        """Returns up to so many different crashes and passes among the tests, as memory allows.

        With `remember` they stay in memory, for the next monitor that is scored on them.
        """
        tests = tests.distinct()
        row_bytes = 4 * (self._info.state_size + self._info.spaces.action.size)
        chosen = np.zeros(len(tests), dtype=bool)
        for has_outcome, most in ((tests.crashed, crashes), (~tests.crashed, passes)):
            fits = np.cumsum(has_outcome * (tests.steps + 1)) * row_bytes <= _SAMPLE_BYTES
            chosen |= has_outcome & fits & (np.cumsum(has_outcome) <= most)
        tests = tests[chosen]
        episodes = self._fetch(tests, f"episodes for {purpose}")
        if remember:
            self._cache.update(episodes)
        hashes = tests.hashes.tolist()
        return LoadedEpisodes(
            tests=tests[np.array([key in episodes for key in hashes], dtype=bool)],
            episodes=[episodes[key] for key in hashes if key in episodes],
        )

    def with_progress(self, stage: str, episodes: list[Array]) -> Iterator[Array]:
        """Yields the episodes, and reports the share that has been dealt with."""
        for position, rows in enumerate(episodes):
            self.context.progress(stage, position / len(episodes))
            yield rows

    def _fetch(self, tests: IndexedTests, stage: str) -> dict[int, Array]:
        """Returns the tests' episodes by trajectory hash: from memory, the store, or a new run."""
        episodes = {key: self._cache[key] for key in tests.hashes.tolist() if key in self._cache}

        def missing_tests() -> IndexedTests:
            """Returns the tests whose episodes have not been loaded yet."""
            return tests[~np.isin(tests.hashes, np.fromiter(episodes, np.uint64))]

        self.context.progress(stage)
        episodes |= self._read_stored_crashes(missing_tests())
        unstored, start = missing_tests(), 0
        with self.context.counting(stage, len(unstored)):
            for block in split_for_memory(unstored.cases, self._info):
                episodes |= self._run_again(unstored[start : start + len(block)])
                start += len(block)
        self._report_changed_outcomes(len(tests) - len(episodes), len(unstored))
        return episodes

    def _read_stored_crashes(self, tests: IndexedTests) -> Iterator[tuple[int, Array]]:
        """Yields the hash and the episode of each crash whose trajectory its campaign has kept."""
        columns = ["trajectory_hash", *TRAJECTORY_COLUMNS, *failure_columns(self._info)]
        for position in np.unique(tests.campaigns[tests.crashed]).tolist():
            ids = tests.cases.ids[tests.crashed & (tests.campaigns == position)]
            tables = self.index.campaigns[position].tables(columns, pc.field("id").isin(ids))
            for table in filter(len, tables):
                trajectories = trajectories_from_table(table, self._info)
                steps = failure_steps_from_table(table, self._info)
                yield from _split_episodes(table["trajectory_hash"].to_numpy(), trajectories, steps)

    def _run_again(self, tests: IndexedTests) -> Iterator[tuple[int, Array]]:
        """Runs tests, and yields the hash and the episode of each that ends as it did before."""
        results = self.evaluator.run(tests.cases, needs=Needs(trajectories="all"))
        assert results.trajectories is not None
        as_before = results.complete & (results.crashed == tests.crashed)
        steps = failure_steps(results.extras, results.steps)
        return _split_episodes(tests.hashes, results.trajectories.only(as_before), steps)

    def _report_changed_outcomes(self, changed: int, run: int) -> None:
        """Adds a notice if some episodes ended otherwise than stored, and refuses if most did."""
        # A few are expected on another kind of CPU, or of a simulator that does not repeat itself.
        if changed > max(run / 2, 10):
            raise SetupError(
                f"{changed:,} of {run:,} episodes ended otherwise than when they were tested; "
                "restore the environment, or run a new campaign."
            )
        if changed:
            self.notices.append(EPISODES_CHANGED(changed=changed, episodes=run))


def _index_campaign(directory: CampaignDirectory, position: int) -> IndexedTests | None:
    """Returns a campaign's passes and crashes with different trajectories; None if it has none."""
    info = directory.manifest.environment
    kept: dict[str, pa.Table] = {}
    for segment in directory.tables([*_COLUMNS, *failure_columns(info)]):
        for outcome in ("pass", "crash"):
            new = segment.filter(pc.field("outcome") == outcome)
            joined = pa.concat_tables([kept[outcome], new]) if outcome in kept else new
            first = np.unique(joined["trajectory_hash"].to_numpy(), return_index=True)[1]
            kept[outcome] = joined.take(first[:_MOST_INDEXED])
    if not any(map(len, kept.values())):
        return None
    table = pa.concat_tables(kept.values())
    is_root = pc.field("id").isin(pc.unique(table["root"]))
    roots = cases_from_table(pa.concat_tables(directory.tables(_CASE_COLUMNS, is_root)), info)
    return IndexedTests(
        hashes=table["trajectory_hash"].to_numpy(),
        campaigns=np.full(len(table), position),
        strategies=np.full(len(table), directory.manifest.spec.strategy, dtype=object),
        cases=cases_from_table(table, info),
        crashed=pc.equal(table["outcome"], "crash").to_numpy(),
        unconfirmed=pc.equal(table["verdict"], "unconfirmed").fill_null(False).to_numpy(),
        steps=failure_steps_from_table(table, info),
        roots=roots.hashes()[np.searchsorted(roots.ids, table["root"].to_numpy())],
    )


def _split_episodes(
    hashes: Array, trajectories: Trajectories, steps: Array
) -> Iterator[tuple[int, Array]]:
    """Yields the hash and the monitor's rows of each kept trajectory, cut after its `steps`."""
    states, actions = trajectories.states, trajectories.actions
    ends = (steps + 1).tolist()
    for key, span, end in zip(hashes.tolist(), trajectories.spans(), ends, strict=True):
        if span.stop > span.start:
            yield key, monitor_rows(states[span][:end], actions[span][:end])
