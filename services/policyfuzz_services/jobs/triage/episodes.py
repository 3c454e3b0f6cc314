"""The episodes that a triage examines, stored or newly run, and what failed in each.

A "check" is the crash rule, or one of its endings if it has several, or one requirement. A search
asks for new episodes by yielding cases, so that many searches can share one batch.
"""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.failures import (
    MET_CRASH_RULE,
    ending_margin_name,
    failure_steps,
    margin_name,
)
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases, Needs, Results, Verdict
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.jobs.measurement import Share
from policyfuzz_services.metrics.analysis.clustering import ENDING_STEPS, last_states
from policyfuzz_services.metrics.analysis.crashes import read_states
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory, sample_rows
from policyfuzz_services.metrics.store.segments import (
    cases_from_table,
    codes_from_words,
    failure_columns,
    failure_steps_from_table,
)
from policyfuzz_services.reporting.endings import known_endings, robot_endings
from policyfuzz_services.rollout.evaluator import Evaluator, split_for_memory

T = TypeVar("T")

_MOST_SAMPLED = 2_000
_ENDINGS_BYTES = 32 * limits.MIB
_COLUMNS = ("id", "input", "env_seed", "verdict", "return", "trajectory_hash", "rewards")


@dataclass(frozen=True, order=True)
class Failure:
    """A way to fail: one broken check, either by the agent alone or by the validator too."""

    shared: bool
    """Whether the validator does not succeed either."""
    check: int
    """The index among the crash rule or its endings, and then the requirements, as declared."""

    def requirement(self, info: EnvironmentInfo) -> str:
        """Returns the name of the broken requirement; empty for the crash rule."""
        index = self.check - max(1, len(_separate_endings(info)))
        return list(info.requirements)[index] if index >= 0 else ""

    def ending(self, manifest: Manifest) -> str:
        """Returns the name of the ending that is met; empty if it has none, or is a requirement."""
        endings = known_endings(manifest) or []
        return endings[self.check] if self.check < len(endings) else ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Checks(Batch):
    """What the crash rule and the requirements found in some episodes."""

    complete: Array
    """A mask of the episodes that ran to their own end."""
    broken: Array
    """A mask with a row for each episode and a column for each check."""
    shared: Array
    """A mask of the crashes on whose case the validator does not succeed either."""

    @classmethod
    def from_results(cls, results: Results, info: EnvironmentInfo) -> "Checks":
        """Returns what each episode broke. The crashes must have the validator's verdict."""
        return cls(
            complete=results.complete,
            broken=_broken_checks(results.crashed, results.extras, info),
            shared=results.crashed & (results.verdicts == Verdict.UNCONFIRMED),
        )

    @property
    def crashed(self) -> Array:
        """A mask of the episodes that broke any check."""
        return np.asarray(self.broken.any(axis=1))

    def has_failure(self, failure: Failure) -> Array:
        """Returns a mask of the episodes with this failure, whatever else they broke."""
        return np.asarray(self.broken[:, failure.check] & (self.shared == failure.shared))

    def is_filed_under(self, failure: Failure) -> Array:
        """Returns a mask of the crashes whose first broken check is this failure.

        Each crash is filed under one failure, so that it has one mode.
        """
        return np.asarray(self.has_failure(failure) & (self.broken.argmax(axis=1) == failure.check))

    def could_show(self, failure: Failure) -> Array:
        """Returns a mask of the episodes that count toward this failure's rate.

        Where the validator fails too, an episode is no pass, and no crash of the agent's own.
        """
        return np.asarray(self.complete & (failure.shared | ~self.shared))

    def filed_failures(self) -> list[Failure]:
        """Returns the distinct failures among the crashes, counting one for each crash.

        A crash that broke several checks counts under the first in declared order.
        """
        pairs = np.column_stack([self.shared, self.broken.argmax(axis=1)])[self.crashed]
        return [Failure(bool(shared), int(check)) for shared, check in np.unique(pairs, axis=0)]


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckedInputs(Batch):
    """Inputs that the agent has run, with what failed on each."""

    inputs: Array
    checks: Checks

    @property
    def crash_share(self) -> Share:
        """The crashes among the complete episodes."""
        return Share(count=self.checks.crashed.sum(), of=self.checks.complete.sum())

    def failure_share(self, failure: Failure) -> Share:
        """Returns the episodes with this failure, among those that count toward its rate.

        Those are the complete episodes. For a failure of the agent alone, the crashes that the
        validator shares are left out.
        """
        checks = self.checks
        return Share(count=checks.has_failure(failure).sum(), of=checks.could_show(failure).sum())


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredCrashes(Batch):
    """A campaign's unique crashes, including those on which the validator fails too."""

    cases: Cases
    checks: Checks
    steps: Array
    """How many steps each episode took until it failed."""
    returns: Array
    trajectory_hashes: Array
    recorded: Array
    """A mask of the crashes whose states are stored."""

    @property
    def distinct(self) -> Array:
        """A mask of the first crash with each trajectory."""
        return HashSet().add(self.trajectory_hashes)

    def sample(self, rows: Array, most: int | None = None) -> tuple[Array, Array]:
        """Returns a sample of the rows, and for how many of them each sampled one stands.

        Distinct crashes and their repeats are sampled apart, so that repeats crowd nothing out.
        """
        weights, distinct = np.zeros(len(self)), self[rows].distinct
        size = min(most or _MOST_SAMPLED, _MOST_SAMPLED)
        for stratum in filter(len, (rows[distinct], rows[~distinct])):
            picked = stratum[sample_rows(self.cases.ids[stratum], size)]
            weights[picked] = len(stratum) / len(picked)
        return np.flatnonzero(weights), weights[weights > 0]


Search: TypeAlias = Generator[Cases, Checks, T]
"""A generator that yields cases, is sent what failed in them, and returns its finding."""


def check_cases(evaluator: Evaluator, cases: Cases) -> Checks:
    """Runs the agent on the cases and the validator on its crashes, and returns what failed."""
    return Checks.from_results(evaluator.run(cases, validate=True), evaluator.info)


def run_search(search: Search[T], check: Callable[[Cases], Checks]) -> T:
    """Runs a search to its end, answering each batch of cases by `check`; returns its finding."""
    try:
        cases = next(search)
        while True:
            cases = search.send(check(replace(cases, ids=np.arange(len(cases)))))
    except StopIteration as stop:
        finding: T = stop.value
        return finding


def run_in_lockstep(searches: Iterable[Search[T]]) -> Search[list[T]]:
    """Advances several searches in shared batches of cases, and returns their findings in order."""
    running = dict(enumerate(searches))
    findings: dict[int, T] = {}
    answers: dict[int, Checks] = {}
    while True:
        asked = {}
        for key, search in list(running.items()):
            try:
                asked[key] = search.send(answers[key]) if key in answers else next(search)
            except StopIteration as stop:
                findings[key] = stop.value
                del running[key]
        if not asked:
            return [findings[key] for key in sorted(findings)]
        checks = yield Cases.concatenate(list(asked.values()))
        start = 0
        for key, cases in asked.items():
            answers[key] = checks[start : start + len(cases)]
            start += len(cases)


def states_until_failure(results: Results) -> list[Array]:
    """Returns each episode's states until it failed or ended; none for one that was not kept."""
    trajectories = results.trajectories
    assert trajectories is not None
    states = np.nan_to_num(trajectories.states, posinf=0, neginf=0)
    ends = (failure_steps(results.extras, results.steps) + 1).tolist()
    return [states[span][:end] for span, end in zip(trajectories.spans(), ends, strict=True)]


def read_crashes(directory: CampaignDirectory, tests: int) -> StoredCrashes:
    """Returns the unique crashes among a campaign's first `tests`, which must hold one."""
    info = directory.manifest.environment
    columns = [*_COLUMNS, *failure_columns(info), *(f"extra_{n}" for n in _check_extras(info))]
    seen, parts = HashSet(), []
    for table in filter(len, directory.tables(columns, IS_CRASH & (pc.field("id") < tests))):
        crashes = _crashes_from_table(table, info)
        parts.append(crashes[seen.add(crashes.cases.hashes())])
    return StoredCrashes.concatenate(parts)


def most_endings(info: EnvironmentInfo) -> int:
    """Returns how many endings of this environment's episodes a triage holds in memory."""
    return max(1, _ENDINGS_BYTES // (8 * ENDING_STEPS * info.state_size))


def read_endings(
    directory: CampaignDirectory, crashes: StoredCrashes, evaluator: Evaluator
) -> tuple[Array, Array]:
    """Returns a mask of the crashes whose last states are known, and those states.

    A crash that was stored without its states is run again, and left out if it then passes.
    """
    stored = read_states(directory, crashes.cases.ids[crashes.recorded])
    endings = {test: last_states(states) for test, states in stored.items()}
    for block in split_for_memory(crashes.cases[~crashes.recorded], evaluator.info):
        episodes = states_until_failure(evaluator.run(block, needs=Needs(trajectories="crashes")))
        reruns = zip(block.ids.tolist(), episodes, strict=True)
        endings |= {test: last_states(states) for test, states in reruns if len(states)}
    known = np.isin(crashes.cases.ids, list(endings))
    return known, np.array([endings[test] for test in crashes.cases.ids[known].tolist()])


def _crashes_from_table(table: pa.Table, info: EnvironmentInfo) -> StoredCrashes:
    """Converts rows of the store, all of them crashes, to arrays."""
    every_row = np.ones(len(table), dtype=bool)
    extras = {name: table[f"extra_{name}"].to_numpy() for name in _check_extras(info)}
    return StoredCrashes(
        cases=cases_from_table(table, info),
        checks=Checks(
            complete=every_row,
            broken=_broken_checks(every_row, extras, info),
            shared=codes_from_words(table["verdict"], Verdict) == Verdict.UNCONFIRMED,
        ),
        steps=failure_steps_from_table(table, info),
        returns=table["return"].to_numpy(),
        trajectory_hashes=table["trajectory_hash"].to_numpy(),
        recorded=table["rewards"].is_valid().to_numpy(),
    )


def _separate_endings(info: EnvironmentInfo) -> list[str]:
    """Returns the endings that are checks of their own, in place of the crash rule."""
    return endings if len(endings := robot_endings(info)) > 1 else []


def _check_extras(info: EnvironmentInfo) -> list[str]:
    """Returns the names of the extra columns that tell which checks an episode broke."""
    names = [MET_CRASH_RULE, *map(margin_name, info.requirements)] if info.requirements else []
    return [*names, *map(ending_margin_name, _separate_endings(info))]


def _broken_checks(crashed: Array, extras: Arrays, info: EnvironmentInfo) -> Array:
    """Returns a mask of the broken checks, with a row for each episode and a column for each."""
    broken = [extras[margin_name(name)] < 0 for name in info.requirements]
    if endings := _separate_endings(info):
        by_rule = [extras[ending_margin_name(ending)] < 0 for ending in endings]
    else:
        by_rule = [(extras[MET_CRASH_RULE] == 1) | ~np.any(broken, axis=0) if broken else crashed]
    return np.asarray(np.column_stack([*by_rule, *broken]) & crashed[:, None])
