"""Reads what the metrics need from a campaign, one segment at a time."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.hashing import HashSet
from policyfuzz_services.domain.records import NO_GENERATION, Cases
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.store.directory import COUNTS, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    cases_of,
    empty_table,
    failure_columns,
    failure_steps_of,
)

_COLUMNS = (
    *("id", "input", "env_seed", "outcome", "verdict", "phase", "origin"),
    *("generation", "root", "seconds", "trajectory_hash", "rewards"),
)
_IS_RANDOM = pc.field("origin") == "random"
_MOST_RANDOM = 5_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Crashes(Batch):
    """Unique crashes, in the order in which they were found."""

    cases: Cases
    steps: Array
    """Until it failed."""
    seconds: Array
    generations: Array
    roots: Array
    bred: Array
    """Marks the mutants that the search chose to make. Probes are not among them."""
    distinct: Array
    """Marks the first crash with each trajectory."""
    recorded: Array
    """Marks the crashes whose states are stored."""


@dataclass(frozen=True, kw_only=True)
class CampaignLog:
    summary: Summary
    crashes: Crashes
    last_second: float
    corpus: Cases
    """The random cases of the initial phase."""
    random_inputs: Array
    """The first inputs that were drawn at random: what the input space looks like unguided."""
    mutates: bool


def read_log(directory: CampaignDirectory) -> CampaignLog:
    """All parts are as of one checkpoint, even if the campaign commits another meanwhile."""
    summary, info = directory.summary(), directory.manifest.environment
    seen_cases, seen_trajectories = HashSet(), HashSet()
    nothing = empty_table(info)
    crashes = [_new_crashes(nothing, info, seen_cases, seen_trajectories)]
    corpus = [cases_of(nothing, info)]
    random_inputs, last_second, mutates = corpus[0].inputs, 0.0, False
    for table in directory.tables(
        [*_COLUMNS, *failure_columns(info)], pc.field("id") < summary.tests
    ):
        if not len(table):
            break
        crashes.append(_new_crashes(table.filter(COUNTS), info, seen_cases, seen_trajectories))
        drawn = table.filter(_IS_RANDOM)
        corpus.append(cases_of(drawn.filter(pc.field("phase") == "initial"), info))
        more = cases_of(drawn.slice(0, _MOST_RANDOM - len(random_inputs)), info)
        random_inputs = np.vstack([random_inputs, more.inputs])
        last_second = table["seconds"][-1].as_py()
        mutates = mutates or bool(_bred(table).any())
    return CampaignLog(
        summary=summary,
        crashes=Crashes.concatenate(crashes),
        last_second=last_second,
        corpus=Cases.concatenate(corpus),
        random_inputs=random_inputs,
        mutates=mutates,
    )


def read_states(directory: CampaignDirectory, ids: Array) -> dict[int, Array]:
    """Maps the ids of recorded crashes to their states until they failed."""
    info, states = directory.manifest.environment, {}
    columns = ["id", "states", *failure_columns(info)]
    wanted = pc.field("id").isin(pa.array(ids, pa.int64()))
    for table in directory.tables(columns, wanted) if len(ids) else ():
        ends = failure_steps_of(table, info) + 1
        for test, flat, end in zip(table["id"].to_pylist(), table["states"], ends, strict=True):
            # A simulation that blows up may end on values that no distance can be taken from.
            finite = np.nan_to_num(flat.values.to_numpy(), posinf=0, neginf=0)
            states[test] = finite.reshape(-1, info.state_size)[:end]
        if len(states) == len(ids):
            break
    return states


def _new_crashes(
    table: pa.Table, info: EnvironmentInfo, seen_cases: HashSet, seen_trajectories: HashSet
) -> Crashes:
    cases = cases_of(table, info)
    crashes = Crashes(
        cases=cases,
        steps=failure_steps_of(table, info),
        seconds=table["seconds"].to_numpy(),
        generations=table["generation"].fill_null(NO_GENERATION).to_numpy(),
        roots=table["root"].to_numpy(),
        bred=_bred(table),
        distinct=np.zeros(len(table), dtype=bool),
        recorded=table["rewards"].is_valid().to_numpy(),
    )
    new = seen_cases.add(cases.hashes())
    hashes = table["trajectory_hash"].to_numpy()[new]
    return replace(crashes[new], distinct=seen_trajectories.add(hashes))


def _bred(table: pa.Table) -> Array:
    return np.asarray(pc.equal(table["origin"], "mutant").to_numpy(), dtype=bool)
