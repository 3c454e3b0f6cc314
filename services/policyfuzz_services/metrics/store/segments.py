"""Tests as Arrow tables: the columns of a campaign's Parquet segments. See docs/format.md."""

import os
from enum import IntEnum
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import BROKEN_AT, failure_steps
from policyfuzz_services.domain.records import (
    NO_GENERATION,
    NO_TEST,
    Cases,
    Needs,
    Origin,
    Outcome,
    Phase,
    Proposals,
    Tests,
    Trajectories,
    Verdict,
    keep_episodes_with_states,
)
from policyfuzz_services.domain.text import clean_message

TRAJECTORY_COLUMNS = ("states", "actions", "rewards")


def open_segment(file: Path, mode: str = "r") -> pa.NativeFile:
    """By its bytes, since Arrow takes no path that is not UTF-8."""
    return pa.OSFile(os.fsencode(file), mode)


def to_table(tests: Tests, info: EnvironmentInfo) -> pa.Table:
    proposals, results = tests.proposals, tests.results
    cases = proposals.cases
    paths = results.trajectories
    if paths is None:
        paths = Trajectories.empty(len(tests), info.state_size, info.spaces.action)
    whole = keep_episodes_with_states(paths)
    margins = np.full(len(tests), np.nan) if results.margins is None else results.margins
    return pa.table(
        {
            "id": cases.ids,
            "input": _lists(cases.inputs, np.ones(len(tests), dtype=np.int64)),
            "env_seed": cases.env_seeds,
            "outcome": _vocabulary(Outcome).take(results.outcomes),
            "verdict": _vocabulary(Verdict).take(results.verdicts),
            "steps": results.steps,
            "return": results.returns,
            "phase": _vocabulary(Phase).take(proposals.phases),
            "generation": _unless(proposals.generations, NO_GENERATION),
            "root": proposals.roots,
            "seconds": tests.seconds,
            "trajectory_hash": results.trajectory_hashes,
            "origin": _vocabulary(Origin).take(proposals.origins),
            "parent": _unless(proposals.parents, NO_TEST),
            "error": pa.array(
                [clean_message(e) if e else None for e in results.errors], pa.string()
            ),
            "margin": pa.array(margins, mask=np.isnan(margins)),
            **{
                f"extra_{name}": pa.array(column, mask=np.isnan(column))
                for name, column in sorted(results.extras.items())
            },
            "states": _lists(whole.states, whole.lengths),
            "actions": _lists(paths.actions, paths.lengths),
            "rewards": _lists(whole.rewards, whole.lengths),
        }
    )


def empty_table(info: EnvironmentInfo) -> pa.Table:
    none = np.zeros(0, dtype=np.int64)
    cases = Cases.of(np.zeros((0, info.input_space.dim)))
    proposals = Proposals(
        cases=cases, phases=none, origins=none, generations=none, roots=none, parents=none
    )
    results = info.error_results([], Needs())
    return to_table(Tests(proposals=proposals, results=results, seconds=np.zeros(0)), info)


def cases_from_table(table: pa.Table, info: EnvironmentInfo) -> Cases:
    return Cases(
        ids=table["id"].to_numpy(),
        inputs=inputs_from_table(table, info),
        env_seeds=table["env_seed"].to_numpy(),
    )


def inputs_from_table(table: pa.Table, info: EnvironmentInfo) -> Array:
    return _flat(table["input"]).reshape(len(table), info.input_space.dim)


def codes_from_words(words: pa.ChunkedArray, kind: type[IntEnum]) -> Array:
    """Turns a column of outcomes, verdicts, phases or origins back into int8; null becomes 0."""
    return np.asarray(pc.index_in(words, _vocabulary(kind)).fill_null(0).to_numpy(), np.int8)


def failure_columns(info: EnvironmentInfo) -> list[str]:
    """Those that `failure_steps_from_table` reads."""
    return ["steps", *[f"extra_{BROKEN_AT}"] * bool(info.requirements)]


def failure_steps_from_table(table: pa.Table, info: EnvironmentInfo) -> Array:
    steps, *broken_at = (table[name].to_numpy() for name in failure_columns(info))
    return failure_steps(dict(zip([BROKEN_AT], broken_at, strict=False)), steps)


def trajectories_from_table(table: pa.Table, info: EnvironmentInfo) -> Trajectories:
    """Returns the episodes that were kept with their states. Any other has the length 0."""
    kept = table["rewards"].is_valid()
    return Trajectories(
        lengths=_lengths(table["rewards"]),
        states=_flat(table["states"]).reshape(-1, info.state_size),
        actions=_flat(table["actions"].filter(kept)).reshape(-1, *info.spaces.action.shape),
        rewards=_flat(table["rewards"]),
    )


def actions_from_table(table: pa.Table, info: EnvironmentInfo) -> list[Array | None]:
    """Returns the actions of each test, one row for each step; None where none were stored."""
    shape = info.spaces.action.shape
    lengths = _lengths(table["actions"]) // int(np.prod(shape))
    episodes = np.split(_flat(table["actions"]).reshape(-1, *shape), np.cumsum(lengths))[:-1]
    return [episode[1:] if len(episode) else None for episode in episodes]


def _lengths(column: pa.ChunkedArray) -> Array:
    return np.asarray(column.combine_chunks().value_lengths().fill_null(0).to_numpy(), np.int64)


def _vocabulary(kind: type[IntEnum]) -> pa.Array:
    names = {member.value: member.name.lower() for member in kind if member}
    return pa.array([names.get(code) for code in range(max(names) + 1)])


def _unless(values: Array, absent: int) -> pa.Array:
    return pa.array(values, mask=values == absent)


def _lists(rows: Array, lengths: Array) -> pa.Array:
    """Flattens each run of `lengths` rows into one list; null where there are none."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]) * int(np.prod(rows.shape[1:]))
    return pa.LargeListArray.from_arrays(offsets, rows.ravel(), mask=pa.array(lengths == 0))


def _flat(column: pa.ChunkedArray) -> Array:
    return np.asarray(column.combine_chunks().flatten().to_numpy(zero_copy_only=False))
