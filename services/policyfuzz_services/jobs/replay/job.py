"""Runs stored tests again, and says whether they came out the same."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.failures import broken_requirement_names, margin_name
from policyfuzz_services.domain.records import Cases, Needs, Outcome, Results
from policyfuzz_services.jobs.context import JobContext
from policyfuzz_services.jobs.replay.models import Replay, ReplaySpec
from policyfuzz_services.jobs.replay.video import (
    refuse_unknown_formats,
    stored_test_pane,
    write_video,
)
from policyfuzz_services.jobs.signal_probe import SignalProbe
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    actions_from_table,
    cases_from_table,
    codes_from_words,
)
from policyfuzz_services.reporting.endings import extras_in_row, met_endings, robot_endings
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.runtime.files import write_atomically

_ROWS_AT_ONCE = 4_096


def replay(work: ReplaySpec, context: JobContext) -> Replay:
    """Replays the named tests, the first crash or every crash, and may film or plot one test."""
    directory = CampaignDirectory(Path(work.campaign))
    if work.reruns and not directory.manifest.spec.agent.stochastic:
        raise SetupError(
            "Reruns draw new action noise, but this campaign's agent is deterministic."
        )
    picture = "video" if work.video else "plot"
    if (work.video or work.plot) and (work.every_crash or len(work.ids) > 1):
        raise SetupError(f"A {picture} shows one test; name its id, or none for the first crash.")
    refuse_unknown_formats(work.video, work.plot)
    if work.signals and not work.plot:
        raise SetupError("--signal adds to a plot; name its file with --plot.")
    chosen = None if work.every_crash else select_tests(directory, work.ids)
    if (work.video or work.plot) and not chosen:
        raise SetupError(f"{work.campaign} holds no crash to show; name the id of another test.")
    evaluator = context.campaign_evaluator(directory, keep_errors=True, cached=False)
    total = Replay(reruns=work.reruns, repeatable=evaluator.info.repeatable)
    count = directory.summary().crashes if chosen is None else len(chosen)
    with context.counting("replaying", count * (1 + work.reruns)):
        for table in filter(len, _crash_tables(directory) if chosen is None else [chosen]):
            total = _replay_table(total, evaluator, table, lists_broken=chosen is not None)
    if work.plot:
        case, added = cases_from_table(chosen, evaluator.info), {}
        if work.signals:
            (trace,) = SignalProbe(evaluator.manifest, work.signals, context, None).run(case)
            added = dict(zip(work.signals, trace.values.T, strict=True))
        write_plot(evaluator, case, Path(work.plot), added)
        total = total.replace(plot=work.plot)
    if work.video:
        context.progress("filming")
        case, pane = cases_from_table(chosen, evaluator.info), stored_test_pane(evaluator, chosen)
        notices = write_video(evaluator, case, pane, Path(work.video))
        total = total.replace(video=work.video, notices=notices)
    return total


def select_tests(directory: CampaignDirectory, ids: Sequence[int]) -> pa.Table:
    """Returns the stored tests with these ids; without any, the first crash, preferably valid."""
    if not len(ids):
        for where in (pc.field("verdict") == "valid", IS_CRASH):
            for table in filter(len, directory.tables(where=where)):
                return table.slice(0, 1)
        return pa.table({})
    tests = directory.summary().tests
    if unknown := [test for test in ids if not 0 <= test < tests]:
        raise SetupError(
            f"There is no test {unknown[0]}; the campaign has {tests}, numbered from 0."
        )
    return pa.concat_tables(directory.tables(where=pc.field("id").isin(list(ids))))


def write_plot(evaluator: Evaluator, case: Cases, file: Path, added: Arrays | None = None) -> None:
    """Runs the agent on one case, and writes a PNG of its signals and the `added` ones."""
    # Late, since Matplotlib is slow to import.
    from policyfuzz_services.jobs.replay.plots import plot_case

    write_atomically(file, plot_case(evaluator, case, added))


def _crash_tables(directory: CampaignDirectory) -> Iterator[pa.Table]:
    """Yields all of a campaign's crashes, in tables large enough to keep the workers busy."""
    waiting: list[pa.Table] = []
    for table in directory.tables(where=IS_CRASH):
        waiting.append(table)
        if sum(map(len, waiting)) >= _ROWS_AT_ONCE:
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)


def _replay_table(
    total: Replay, evaluator: Evaluator, table: pa.Table, lists_broken: bool
) -> Replay:
    """Runs the stored tests in a table again, and returns `total` with their counts added."""
    info = evaluator.info
    cases = cases_from_table(table, info)
    outcomes, steps = codes_from_words(table["outcome"], Outcome), table["steps"].to_numpy()
    results = _run_with_stops(evaluator, cases, outcomes == Outcome.STOPPED, steps)
    for test, error in zip(cases.ids, results.errors, strict=True):
        if error:
            raise EpisodeError(f"Test {test} ended in an error. {error}")
    identical = (
        (results.outcomes == outcomes)
        & (results.steps == steps)
        & (results.returns == table["return"].to_numpy())
        & (results.trajectory_hashes == table["trajectory_hash"].to_numpy())
    )
    by_actions = sum(
        _crashes_under_actions(evaluator, cases[row : row + 1], actions)
        for row, actions in enumerate(actions_from_table(table, info))
        if not identical[row] and actions is not None
    )
    reruns = [evaluator.run(cases, rerun=rerun + 1).crashed for rerun in range(total.reruns)]
    counts = zip(cases.ids.tolist(), np.sum(reruns, axis=0).tolist(), strict=True) if reruns else ()
    broken = {
        int(cases.ids[row]): {name: float(results.extras[margin_name(name)][row]) for name in names}
        for row, names in enumerate(
            broken_requirement_names(info.requirements, results.extras, len(results))
        )
        if names and lists_broken
    }
    ended = {
        int(cases.ids[row]): met
        for row in range(len(results) if lists_broken else 0)
        if (met := met_endings(robot_endings(info), extras_in_row(results.extras, row)))
    }
    return total.replace(
        replayed=total.replayed + len(table),
        identical=total.identical + int(identical.sum()),
        crashed=total.crashed + int(results.crashed.sum()),
        stored_crashes=total.stored_crashes + int((outcomes == Outcome.CRASH).sum()),
        recurred=total.recurred + int(results.crashed[outcomes == Outcome.CRASH].sum()),
        differing=total.differing + cases.ids[~identical].tolist(),
        crashed_with_recorded_actions=total.crashed_with_recorded_actions + by_actions,
        ended=ended,
        broken=broken,
        crashes_in_reruns=total.crashes_in_reruns | dict(counts),
    )


def _run_with_stops(evaluator: Evaluator, cases: Cases, stopped: Array, steps: Array) -> Results:
    """Runs the cases, and stops those in the mask `stopped` where the strategy stopped them."""
    if not stopped.any():
        return evaluator.run(cases)
    # Within a campaign, all episodes pause at one step.
    pause = Needs(pause_step=int(steps[stopped][0]))
    ids = cases.ids[stopped]
    return evaluator.run(cases, needs=pause, judge=lambda prefixes: np.isin(prefixes.ids, ids))


def _crashes_under_actions(evaluator: Evaluator, case: Cases, actions: Array) -> bool:
    """Returns whether one case ends in a crash when these actions are taken without the agent."""
    with closing(evaluator.simulation.reset(evaluator.manifest.spec.agent_env, case)) as episodes:
        outcome = episodes.first.outcomes[0]
        for action in actions:
            if outcome != Outcome.RUNNING:
                break
            outcome = episodes.step(np.arange(1), action[None]).outcomes[0]
    return bool(outcome == Outcome.CRASH)
