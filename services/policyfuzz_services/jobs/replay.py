"""Runs stored tests again, and says whether they came out the same."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from policyfuzz.rerunning import rerunning
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.model import Remarked
from policyfuzz_services.domain.records import Needs, Outcome, Results
from policyfuzz_services.domain.services import Rollout, Simulation
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_of, codes_of, trajectories_of
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.wiring.embedded import camera

_ROWS_AT_ONCE = 4_096


class Replay(Remarked):
    replayed: int = 0
    identical: int = 0
    crashed: int = 0
    """How many ended in a crash this time, identical or not."""
    stored_crashes: int = 0
    recurred: int = 0
    """Of the `stored_crashes` among those replayed, how many crashed again."""
    differing: list[int] = Field(default_factory=list)
    crashed_with_recorded_actions: int = 0
    """Of the differing crashes, those that the stored actions still bring about."""
    reruns: int = 0
    crashes_in_reruns: dict[int, int] = Field(default_factory=dict)
    """For each test, in how many of the `reruns` with other action noise it crashed."""
    repeatable: bool = True
    """Whether the environment promises identical episodes at all."""


def replay(
    path: Path,
    ids: Sequence[int] | None,
    code: CodeAccess,
    reruns: int = 0,
    video: Path | None = None,
    workers: int | None = None,
) -> Replay:
    """Replays the tests `ids`; every crash if that is None; the first if it is empty."""
    directory = CampaignDirectory(path)
    spec = directory.manifest.spec
    if reruns and not spec.agent.stochastic:
        raise SetupError(
            "Reruns draw new action noise, but this campaign's agent is deterministic."
        )
    if video and (ids is None or len(ids) > 1):
        raise SetupError("A video shows one test; name its id, or none for the first crash.")
    if video:
        from policyfuzz_services.jobs.filming import film, refuse_unknown_format

        refuse_unknown_format(video)
    chosen = None if ids is None else _chosen(directory, ids)
    if video and chosen is not None and not len(chosen):
        raise SetupError(f"{path} holds no crash to film; name the id of another test.")
    total = Replay(reruns=reruns, repeatable=directory.manifest.environment.repeatable)
    with rerunning(directory, code, workers) as (_, runner):
        for table in _crashes(directory) if chosen is None else [chosen]:
            if len(table):
                total = _add(total, directory, runner, table)
        if video:
            total = total.replace(remarks=film(directory, chosen, runner, camera(code), video))
    return total


def _crashes(directory: CampaignDirectory) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    for table in directory.tables(where=IS_CRASH):
        waiting.append(table)
        if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            joined, waiting = pa.concat_tables(waiting), []
            yield from (
                joined.slice(i, _ROWS_AT_ONCE) for i in range(0, len(joined), _ROWS_AT_ONCE)
            )
    if waiting:
        yield pa.concat_tables(waiting)


def _chosen(directory: CampaignDirectory, ids: Sequence[int]) -> pa.Table:
    if not len(ids):
        for where in (pc.field("verdict") == "valid", IS_CRASH):
            for table in filter(len, directory.tables(where=where)):
                return table.slice(0, 1)
        return pa.table({})
    tests = directory.summary().tests
    for unknown in (test for test in ids if not 0 <= test < tests):
        raise SetupError(f"There is no test {unknown}; the campaign has {tests}, numbered from 0.")
    return pa.concat_tables(directory.tables(where=pc.field("id").isin(list(ids))))


def _add(total: Replay, directory: CampaignDirectory, runner: Runner, table: pa.Table) -> Replay:
    spec, info = directory.manifest.spec, directory.manifest.environment
    job = Rollout(env=spec.env.seen_by(spec.agent), policy=spec.agent, cases=cases_of(table, info))
    outcomes, steps = codes_of(table["outcome"], Outcome), table["steps"].to_numpy()
    results = _run_as_before(runner, job, outcomes == Outcome.STOPPED, steps)
    for row in (row for row, error in enumerate(results.errors) if error):
        raise EpisodeError(f"Test {job.cases.ids[row]} ended in an error. {results.errors[row]}")
    identical = (
        (results.outcomes == outcomes)
        & (results.steps == steps)
        & (results.returns == table["return"].to_numpy())
        & (results.trajectory_hashes == table["trajectory_hash"].to_numpy())
    )
    paths = trajectories_of(table, info)
    by_actions = sum(
        _crashes_under(
            runner.simulation,
            replace(job, cases=job.cases[row : row + 1]),
            paths[row : row + 1].actions[1:],
        )
        for row in np.flatnonzero(~identical & (paths.lengths > 1))
    )
    reruns = [runner.run(replace(job, rerun=rerun + 1)).crashed for rerun in range(total.reruns)]
    counts = (
        zip(job.cases.ids.tolist(), np.sum(reruns, axis=0).tolist(), strict=True) if reruns else ()
    )
    return total.replace(
        replayed=total.replayed + len(table),
        identical=total.identical + int(identical.sum()),
        crashed=total.crashed + int(results.crashed.sum()),
        stored_crashes=total.stored_crashes + int((outcomes == Outcome.CRASH).sum()),
        recurred=total.recurred + int(results.crashed[outcomes == Outcome.CRASH].sum()),
        differing=total.differing + job.cases.ids[~identical].tolist(),
        crashed_with_recorded_actions=total.crashed_with_recorded_actions + by_actions,
        crashes_in_reruns=total.crashes_in_reruns | dict(counts),
    )


def _run_as_before(runner: Runner, job: Rollout, stopped: Array, steps: Array) -> Results:
    """Stops the episodes that the strategy stopped; within a campaign, all pause at one step."""
    if not stopped.any():
        return runner.run(job)
    paused = replace(job, needs=Needs(pause_step=int(steps[stopped][0])))
    return runner.run(paused, lambda prefixes: np.isin(prefixes.ids, job.cases.ids[stopped]))


def _crashes_under(simulation: Simulation, job: Rollout, actions: Array) -> bool:
    with closing(simulation.reset(job.env, job.cases)) as episodes:
        outcome = episodes.first.outcomes[0]
        for action in actions:
            if outcome != Outcome.RUNNING:
                break
            outcome = episodes.step(np.arange(1), action[None]).outcomes[0]
    return bool(outcome == Outcome.CRASH)
