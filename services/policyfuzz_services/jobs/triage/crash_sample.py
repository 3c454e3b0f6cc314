"""The stored crashes that a triage examines, and the endings of a sample of them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases, Needs, Verdict
from policyfuzz_services.jobs.triage.episodes import EpisodeRunner, episodes_of
from policyfuzz_services.jobs.triage.failures import Checks, broken_checks, check_extras
from policyfuzz_services.metrics.analysis.clustering import ENDING_STEPS, last_states
from policyfuzz_services.metrics.analysis.crashes import read_states
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory, sample_rows
from policyfuzz_services.metrics.store.segments import (
    cases_from_table,
    codes_from_words,
    failure_columns,
    failure_steps_from_table,
)
from policyfuzz_services.rollout.evaluator import split_for_memory

_MOST = 2_000
_ENDINGS_BYTES = 32 * limits.MIB
_COLUMNS = ("id", "input", "env_seed", "verdict", "return", "trajectory_hash", "rewards")


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredCrashes(Batch):
    """Unique crashes, with those that the validator shares."""

    cases: Cases
    failures: Checks
    steps: Array
    """Until it failed."""
    returns: Array
    trajectory_hashes: Array
    recorded: Array
    """Marks the crashes whose states are stored."""

    @property
    def distinct(self) -> Array:
        """Marks the first crash with each trajectory."""
        return HashSet().add(self.trajectory_hashes)

    def sample(self, rows: Array, most: int | None = None) -> tuple[Array, Array]:
        """Returns some of the rows, and how many each stands for.

        Distinct crashes and their repeats are sampled apart, so that repeats crowd nothing out.
        """
        weights, distinct = np.zeros(len(self)), self[rows].distinct
        for kind in filter(len, (rows[distinct], rows[~distinct])):
            picked = kind[sample_rows(self.cases.ids[kind], min(most or _MOST, _MOST))]
            weights[picked] = len(kind) / len(picked)
        return np.flatnonzero(weights), weights[weights > 0]


def read_crashes(directory: CampaignDirectory, tests: int) -> StoredCrashes:
    """For a campaign with a crash among its first so many tests."""
    info = directory.manifest.environment
    columns = [*_COLUMNS, *failure_columns(info), *(f"extra_{n}" for n in check_extras(info))]
    seen, parts = HashSet(), []
    for table in filter(len, directory.tables(columns, IS_CRASH & (pc.field("id") < tests))):
        crashes = _crashes_of(table, info)
        parts.append(crashes[seen.add(crashes.cases.hashes())])
    return StoredCrashes.concatenate(parts)


def _crashes_of(table: pa.Table, info: EnvironmentInfo) -> StoredCrashes:
    every = np.ones(len(table), dtype=bool)
    extras = {name: table[f"extra_{name}"].to_numpy() for name in check_extras(info)}
    return StoredCrashes(
        cases=cases_from_table(table, info),
        failures=Checks(
            complete=every,
            broken=broken_checks(every, extras, info),
            shared=codes_from_words(table["verdict"], Verdict) == Verdict.UNCONFIRMED,
        ),
        steps=failure_steps_from_table(table, info),
        returns=table["return"].to_numpy(),
        trajectory_hashes=table["trajectory_hash"].to_numpy(),
        recorded=table["rewards"].is_valid().to_numpy(),
    )


def most_endings(info: EnvironmentInfo) -> int:
    """How many fit in memory."""
    return max(1, _ENDINGS_BYTES // (8 * ENDING_STEPS * info.state_size))


def read_endings(
    directory: CampaignDirectory, crashes: StoredCrashes, episode_runner: EpisodeRunner
) -> tuple[Array, Array]:
    """Returns marks on the crashes whose endings are known, and those endings.

    A crash that was stored without its states is run again, and left out if it then passes.
    """
    stored = read_states(directory, crashes.cases.ids[crashes.recorded])
    windows = {test: last_states(states) for test, states in stored.items()}
    for block in split_for_memory(crashes.cases[~crashes.recorded], directory.manifest.environment):
        episodes = episodes_of(episode_runner.run(block, Needs(trajectories="crashes")))
        again = zip(block.ids.tolist(), episodes, strict=True)
        windows |= {test: last_states(states) for test, states in again if len(states)}
    known = np.isin(crashes.cases.ids, list(windows))
    return known, np.array([windows[test] for test in crashes.cases.ids[known].tolist()])
