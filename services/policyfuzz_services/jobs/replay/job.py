"""Runs stored tests again, and says whether they came out the same."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import broken_requirement_names, margin_name
from policyfuzz_services.domain.records import Cases, Needs, Outcome, Results
from policyfuzz_services.domain.services import Simulation
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec
from policyfuzz_services.jobs.replay.plot_case import write_plot
from policyfuzz_services.jobs.replay.video import film, refuse_unknown_formats
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    actions_from_table,
    cases_from_table,
    codes_from_words,
)
from policyfuzz_services.rollout.runner import Runner

_ROWS_AT_ONCE = 4_096


def replay(work: ReplaySpec, context: JobContext) -> Replay:
    directory = CampaignDirectory(Path(work.campaign))
    if work.reruns and not directory.manifest.spec.agent.stochastic:
        raise SetupError(
            "Reruns draw new action noise, but this campaign's agent is deterministic."
        )
    picture = "video" if work.video else "plot" if work.plot else ""
    if picture and (work.every_crash or len(work.ids) > 1):
        raise SetupError(f"A {picture} shows one test; name its id, or none for the first crash.")
    refuse_unknown_formats(work.video, work.plot)
    chosen = None if work.every_crash else select_tests(directory, work.ids)
    if picture and chosen is not None and not len(chosen):
        raise SetupError(f"{work.campaign} holds no crash to show; name the id of another test.")
    total = Replay(reruns=work.reruns, repeatable=directory.manifest.environment.repeatable)
    runner = context.runner_for(directory)
    count = directory.summary().crashes if chosen is None else len(chosen)
    with context.counting("replaying", count * (1 + work.reruns)):
        for table in _crashes(directory) if chosen is None else [chosen]:
            if len(table):
                total = _add(total, directory, runner, table, lists_broken=chosen is not None)
    if work.plot:
        case = cases_from_table(chosen, directory.manifest.environment)
        write_plot(directory.manifest, case, runner, Path(work.plot))
        total = total.replace(plot=work.plot)
    if work.video:
        context.progress("filming")
        notices = film(directory, chosen, runner, Path(work.video))
        total = total.replace(video=work.video, notices=notices)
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


def select_tests(directory: CampaignDirectory, ids: Sequence[int]) -> pa.Table:
    if not len(ids):
        for where in (pc.field("verdict") == "valid", IS_CRASH):
            for table in filter(len, directory.tables(where=where)):
                return table.slice(0, 1)
        return pa.table({})
    tests = directory.summary().tests
    for unknown in (test for test in ids if not 0 <= test < tests):
        raise SetupError(f"There is no test {unknown}; the campaign has {tests}, numbered from 0.")
    return pa.concat_tables(directory.tables(where=pc.field("id").isin(list(ids))))


def _add(
    total: Replay, directory: CampaignDirectory, runner: Runner, table: pa.Table, lists_broken: bool
) -> Replay:
    spec, info = directory.manifest.spec, directory.manifest.environment
    cases = cases_from_table(table, info)
    run = functools.partial(runner.run, spec.env, spec.agent, cases)
    outcomes, steps = codes_from_words(table["outcome"], Outcome), table["steps"].to_numpy()
    results = _run_as_before(run, cases, outcomes == Outcome.STOPPED, steps)
    for row in (row for row, error in enumerate(results.errors) if error):
        raise EpisodeError(f"Test {cases.ids[row]} ended in an error. {results.errors[row]}")
    identical = (
        (results.outcomes == outcomes)
        & (results.steps == steps)
        & (results.returns == table["return"].to_numpy())
        & (results.trajectory_hashes == table["trajectory_hash"].to_numpy())
    )
    recorded = actions_from_table(table, info)
    env = spec.env.seen_by(spec.agent)
    by_actions = sum(
        _crashes_under(runner.simulation, env, cases[row : row + 1], actions)
        for row, actions in enumerate(recorded)
        if not identical[row] and actions is not None
    )
    reruns = [run(rerun=rerun + 1).crashed for rerun in range(total.reruns)]
    counts = zip(cases.ids.tolist(), np.sum(reruns, axis=0).tolist(), strict=True) if reruns else ()
    names = broken_requirement_names(info.requirements, results.extras, len(results))
    broken = {
        int(cases.ids[row]): {name: float(results.extras[margin_name(name)][row]) for name in own}
        for row, own in enumerate(names)
        if own
    }
    return total.replace(
        replayed=total.replayed + len(table),
        identical=total.identical + int(identical.sum()),
        crashed=total.crashed + int(results.crashed.sum()),
        stored_crashes=total.stored_crashes + int((outcomes == Outcome.CRASH).sum()),
        recurred=total.recurred + int(results.crashed[outcomes == Outcome.CRASH].sum()),
        differing=total.differing + cases.ids[~identical].tolist(),
        crashed_with_recorded_actions=total.crashed_with_recorded_actions + by_actions,
        broken=broken if lists_broken else {},
        crashes_in_reruns=total.crashes_in_reruns | dict(counts),
    )


def _run_as_before(
    run: Callable[..., Results], cases: Cases, stopped: Array, steps: Array
) -> Results:
    """Stops the episodes that the strategy stopped; within a campaign, all pause at one step."""
    if not stopped.any():
        return run()
    pause = Needs(pause_step=int(steps[stopped][0]))
    return run(needs=pause, judge=lambda prefixes: np.isin(prefixes.ids, cases.ids[stopped]))


def _crashes_under(
    simulation: Simulation, env: EnvironmentSpec, case: Cases, actions: Array
) -> bool:
    with closing(simulation.reset(env, case)) as episodes:
        outcome = episodes.first.outcomes[0]
        for action in actions:
            if outcome != Outcome.RUNNING:
                break
            outcome = episodes.step(np.arange(1), action[None]).outcomes[0]
    return bool(outcome == Outcome.CRASH)
