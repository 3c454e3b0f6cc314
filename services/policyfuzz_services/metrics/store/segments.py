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
    Results,
    Tests,
    Trajectories,
    Verdict,
    keep_episodes_with_states,
)
from policyfuzz_services.domain.text import clean_message

_EXTRA_PREFIX = "extra_"
TRAJECTORY_COLUMNS = ("states", "actions", "rewards")


def open_segment(file: Path, mode: str = "r") -> pa.NativeFile:
    """Opens a segment's file for Arrow, also if its path is not UTF-8."""
    return pa.OSFile(os.fsencode(file), mode)


def to_table(tests: Tests, info: EnvironmentInfo) -> pa.Table:
    """Returns tests as an Arrow table with the columns of a stored segment."""
    proposals, results = tests.proposals, tests.results
    cases = proposals.cases
    trajectories = results.trajectories
    if trajectories is None:
        trajectories = Trajectories.empty(len(tests), info.state_size, info.spaces.action)
    with_states = keep_episodes_with_states(trajectories)
    margins = np.full(len(tests), np.nan) if results.margins is None else results.margins
    return pa.table(
        {
            "id": cases.ids,
            "input": _to_list_column(cases.inputs, np.ones(len(tests), dtype=np.int64)),
            "env_seed": cases.env_seeds,
            "outcome": _vocabulary(Outcome).take(results.outcomes),
            "verdict": _vocabulary(Verdict).take(results.verdicts),
            "steps": results.steps,
            "return": results.returns,
            "phase": _vocabulary(Phase).take(proposals.phases),
            "generation": _null_where_equal(proposals.generations, NO_GENERATION),
            "root": proposals.roots,
            "seconds": tests.seconds,
            "trajectory_hash": results.trajectory_hashes,
            "origin": _vocabulary(Origin).take(proposals.origins),
            "parent": _null_where_equal(proposals.parents, NO_TEST),
            "error": pa.array(
                [clean_message(e) if e else None for e in results.errors], pa.string()
            ),
            "margin": pa.array(margins, mask=np.isnan(margins)),
            **{
                f"extra_{name}": pa.array(column, mask=np.isnan(column))
                for name, column in sorted(results.extras.items())
            },
            "states": _to_list_column(with_states.states, with_states.lengths),
            "actions": _to_list_column(trajectories.actions, trajectories.lengths),
            "rewards": _to_list_column(with_states.rewards, with_states.lengths),
        }
    )


def empty_table(info: EnvironmentInfo) -> pa.Table:
    """Returns a table with the columns of this environment's segments, and no rows."""
    empty = np.zeros(0, dtype=np.int64)
    cases = Cases.of(np.zeros((0, info.input_space.dim)))
    proposals = Proposals(
        cases=cases, phases=empty, origins=empty, generations=empty, roots=empty, parents=empty
    )
    results = info.error_results([], Needs())
    return to_table(Tests(proposals=proposals, results=results, seconds=np.zeros(0)), info)


def cases_from_table(table: pa.Table, info: EnvironmentInfo) -> Cases:
    """Returns the cases of stored tests, from the columns `id`, `input` and `env_seed`."""
    return Cases(
        ids=table["id"].to_numpy(),
        inputs=inputs_from_table(table, info),
        env_seeds=table["env_seed"].to_numpy(),
    )


def results_from_table(table: pa.Table) -> Results:
    """Returns the results in a table of stored tests, without their verdicts and states."""
    extras = (name for name in table.column_names if name.startswith(_EXTRA_PREFIX))
    return Results(
        outcomes=codes_from_words(table["outcome"], Outcome),
        verdicts=np.zeros(len(table), dtype=np.int8),
        steps=table["steps"].to_numpy(),
        returns=table["return"].to_numpy(),
        final_states=np.zeros((len(table), 0), dtype=np.float32),
        trajectory_hashes=table["trajectory_hash"].to_numpy(),
        extras={name.removeprefix(_EXTRA_PREFIX): table[name].to_numpy() for name in extras},
        errors=[""] * len(table),
    )


def inputs_from_table(table: pa.Table, info: EnvironmentInfo) -> Array:
    """Returns the column `input` as an array of shape (tests, coordinates)."""
    return _flatten_lists(table["input"]).reshape(len(table), info.input_space.dim)


def codes_from_words(words: pa.ChunkedArray, kind: type[IntEnum]) -> Array:
    """Turns a column of outcomes, verdicts, phases or origins back into int8; null becomes 0."""
    return np.asarray(pc.index_in(words, _vocabulary(kind)).fill_null(0).to_numpy(), np.int8)


def failure_columns(info: EnvironmentInfo) -> list[str]:
    """Returns the names of the columns that `failure_steps_from_table` reads."""
    return ["steps", f"extra_{BROKEN_AT}"] if info.requirements else ["steps"]


def failure_steps_from_table(table: pa.Table, info: EnvironmentInfo) -> Array:
    """Returns for each test the step at which it first broke a requirement, or else ended."""
    extras = {BROKEN_AT: table[f"extra_{BROKEN_AT}"].to_numpy()} if info.requirements else {}
    return failure_steps(extras, table["steps"].to_numpy())


def trajectories_from_table(table: pa.Table, info: EnvironmentInfo) -> Trajectories:
    """Returns the trajectories of stored tests. One without stored states has the length 0."""
    kept = table["rewards"].is_valid()
    return Trajectories(
        lengths=_list_lengths(table["rewards"]),
        states=_flatten_lists(table["states"]).reshape(-1, info.state_size),
        actions=_flatten_lists(table["actions"].filter(kept)).reshape(
            -1, *info.spaces.action.shape
        ),
        rewards=_flatten_lists(table["rewards"]),
    )


def actions_from_table(table: pa.Table, info: EnvironmentInfo) -> list[Array | None]:
    """Returns the actions of each test, one row for each step; None where none were stored."""
    shape = info.spaces.action.shape
    lengths = _list_lengths(table["actions"]) // int(np.prod(shape))
    actions = _flatten_lists(table["actions"]).reshape(-1, *shape)
    episodes = np.split(actions, np.cumsum(lengths))[:-1]
    return [episode[1:] if len(episode) else None for episode in episodes]


def _list_lengths(column: pa.ChunkedArray) -> Array:
    """Returns the length of each list in a column, with 0 for null."""
    return np.asarray(column.combine_chunks().value_lengths().fill_null(0).to_numpy(), np.int64)


def _vocabulary(kind: type[IntEnum]) -> pa.Array:
    """Returns the lower-case names of an enum's members, indexed by their codes; 0 is null."""
    names = {member.value: member.name.lower() for member in kind if member}
    return pa.array([names.get(code) for code in range(max(names) + 1)])


def _null_where_equal(values: Array, absent: int) -> pa.Array:
    """Returns the values as an Arrow column, with null in place of the marker `absent`."""
    return pa.array(values, mask=values == absent)


def _to_list_column(rows: Array, lengths: Array) -> pa.Array:
    """Returns a column in which each run of `lengths` rows is one flat list, or null if empty."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]) * int(np.prod(rows.shape[1:]))
    return pa.LargeListArray.from_arrays(offsets, rows.ravel(), mask=pa.array(lengths == 0))


def _flatten_lists(column: pa.ChunkedArray) -> Array:
    """Returns the values of all lists in a column as one flat array."""
    return np.asarray(column.combine_chunks().flatten().to_numpy(zero_copy_only=False))
