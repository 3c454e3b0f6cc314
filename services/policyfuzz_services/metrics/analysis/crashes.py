"""Reads a campaign's crashes a segment at a time, and computes the metrics that count them."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from policyfuzz_services.domain.batches import Array, Batch
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import NO_GENERATION, Cases
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.summary import Summary
from policyfuzz_services.metrics.analysis.falls import WALKER
from policyfuzz_services.metrics.store.directory import IS_COUNTED_CRASH, CampaignDirectory
from policyfuzz_services.metrics.store.segments import (
    cases_from_table,
    empty_table,
    failure_columns,
    failure_steps_from_table,
)

_COLUMNS = (
    *("id", "input", "env_seed", "outcome", "verdict", "phase", "origin"),
    *("generation", "root", "seconds", "trajectory_hash", "rewards"),
)
_IS_RANDOM = pc.field("origin") == "random"
_MOST_RANDOM = 5_000
_SECONDS_PER_HOUR = 3_600


@dataclass(frozen=True, kw_only=True, eq=False)
class Crashes(Batch):
    """Unique crashes, in the order in which they were found."""

    cases: Cases
    steps: Array
    """The number of steps until the episode failed."""
    seconds: Array
    generations: Array
    roots: Array
    is_mutant: Array
    """Marks the mutants that the search chose to make. Probes are not among them."""
    distinct: Array
    """Marks the first crash with each trajectory."""
    recorded: Array
    """Marks the crashes whose states are stored."""


@dataclass(frozen=True, kw_only=True)
class CampaignLog:
    """All that the metrics need of a campaign's tests, as of one checkpoint."""

    spec: ResolvedSpec
    summary: Summary
    crashes: Crashes
    last_second: float
    """The campaign's clock at its last test."""
    corpus: Cases
    """The random cases of the initial phase."""
    random_inputs: Array
    """The first inputs that were drawn at random: what the input space looks like unguided."""
    mutates: bool
    """Whether the search has made any mutant."""

    def counted_metrics(self) -> dict[str, float]:
        """Returns, by name, the metrics that are plain arithmetic on a campaign's crashes.

        NaN stands for undefined, and infinity for a cost that bought no crash.
        """
        crashes, tests = self.crashes, self.summary.tests
        count, extent = len(crashes), self.budget_spanned()
        depths = self.crash_generations()
        return {
            "distinct_crashes": int(crashes.distinct.sum()),
            "unique_crashes": count,
            "crash_ratio": 100 * count / tests if tests else np.nan,
            "tests": tests,
            "seconds": self.summary.seconds,
            "tests_to_first_crash": int(crashes.cases.ids[0]) + 1 if count else np.inf,
            "tests_per_crash": tests / count if count else np.inf,
            "discovery_area": float(np.sum(1 - self.budget_spent() / extent)),
            "ud_auc": float(np.sum(self.last_second - crashes.seconds)) / _SECONDS_PER_HOUR,
            "generations_per_crash": float(depths.mean()) if len(depths) else np.nan,
        }

    def budget_spanned(self) -> float:
        """Returns the tests or seconds over which a campaign's discovery curve runs.

        That is the whole budget once the campaign has finished, even early, and else what is spent.
        """
        if self.summary.status == "finished":
            return self.spec.tests or self.spec.time or 0
        return self.summary.tests if self.spec.tests else self.summary.seconds

    def budget_spent(self) -> Array:
        """Returns the tests or seconds that had been spent when each crash was found."""
        spent = self.crashes.cases.ids + 1 if self.spec.tests else self.crashes.seconds
        # The last batch of a timed campaign is stored just after its time is up.
        return np.asarray(np.minimum(spent, self.budget_spanned()))

    def crash_generations(self) -> Array:
        """Returns the generation of each crash that has one.

        As published, a crashing initial input counts as 1 on the walker, and elsewhere not at all.
        """
        depths = self.crashes.generations
        if self.spec.env.name == WALKER:
            return np.asarray(np.maximum(depths[depths >= 0], 1))
        return np.asarray(depths[depths > 0])


def read_campaign_log(directory: CampaignDirectory) -> CampaignLog:
    """Reads a campaign's unique crashes, initial corpus and random inputs.

    All parts are as of one checkpoint, even if the campaign commits another meanwhile.
    """
    summary, info = directory.summary(), directory.manifest.environment
    seen_cases, seen_trajectories = HashSet(), HashSet()
    empty = empty_table(info)
    crashes = [_new_crashes(empty, info, seen_cases, seen_trajectories)]
    corpus = [cases_from_table(empty, info)]
    random_inputs, last_second, mutates = corpus[0].inputs, 0.0, False
    columns = [*_COLUMNS, *failure_columns(info)]
    for table in directory.tables(columns, pc.field("id") < summary.tests):
        if not len(table):
            break
        counted = table.filter(IS_COUNTED_CRASH)
        crashes.append(_new_crashes(counted, info, seen_cases, seen_trajectories))
        drawn = table.filter(_IS_RANDOM)
        corpus.append(cases_from_table(drawn.filter(pc.field("phase") == "initial"), info))
        more = cases_from_table(drawn.slice(0, _MOST_RANDOM - len(random_inputs)), info)
        random_inputs = np.vstack([random_inputs, more.inputs])
        last_second = table["seconds"][-1].as_py()
        mutates = mutates or bool(_mutant_mask(table).any())
    return CampaignLog(
        spec=directory.manifest.spec,
        summary=summary,
        crashes=Crashes.concatenate(crashes),
        last_second=last_second,
        corpus=Cases.concatenate(corpus),
        random_inputs=random_inputs,
        mutates=mutates,
    )


def read_states(directory: CampaignDirectory, ids: Array) -> dict[int, Array]:
    """Returns the stored states of these crashes up to their failure, by test id."""
    info, states = directory.manifest.environment, {}
    columns = ["id", "states", *failure_columns(info)]
    wanted = pc.field("id").isin(pa.array(ids, pa.int64()))
    for table in directory.tables(columns, wanted) if len(ids) else ():
        ends = failure_steps_from_table(table, info) + 1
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
    """Returns the crashes of a table whose cases are unseen, and adds them to both sets."""
    cases = cases_from_table(table, info)
    crashes = Crashes(
        cases=cases,
        steps=failure_steps_from_table(table, info),
        seconds=table["seconds"].to_numpy(),
        generations=table["generation"].fill_null(NO_GENERATION).to_numpy(),
        roots=table["root"].to_numpy(),
        is_mutant=_mutant_mask(table),
        distinct=np.zeros(len(table), dtype=bool),
        recorded=table["rewards"].is_valid().to_numpy(),
    )
    new = seen_cases.add(cases.hashes())
    hashes = table["trajectory_hash"].to_numpy()[new]
    return replace(crashes[new], distinct=seen_trajectories.add(hashes))


def _mutant_mask(table: pa.Table) -> Array:
    """Returns a mask of the tests whose origin is `mutant`."""
    return np.asarray(pc.equal(table["origin"], "mutant").to_numpy(), dtype=bool)


@dataclass(frozen=True)
class Metric:
    """How a report names, explains and ranks one metric."""

    title: str
    meaning: str
    better: Literal["higher", "lower"] | None = None
    """The direction in which strategies are ranked; None if they are not."""
    needs_equal_time: bool = False
    """Whether it is ranked only under a budget in time."""


METRICS = {
    "distinct_crashes": Metric(
        "Distinct crashes", "Different trajectories among the unique crashes.", "higher"
    ),
    "unique_crashes": Metric(
        "Unique crashes", "Different cases that crash, without the unconfirmed ones.", "higher"
    ),
    "crash_ratio": Metric(
        "Crash ratio (%)",
        "Unique crashes per 100 tests. It rates the search; it is not the agent's failure rate.",
        "higher",
    ),
    "tests": Metric("Tests", "Episodes of the agent, the initial phase included."),
    "seconds": Metric("Seconds", "Fuzzing, validating and storing, without start-up."),
    "tests_to_first_crash": Metric(
        "Tests to first crash", "Up to and including the first unique crash.", "lower"
    ),
    "tests_per_crash": Metric("Tests per crash", "Tests divided by unique crashes.", "lower"),
    "discovery_area": Metric(
        "Discovery area",
        "The mean height of the curve of unique crashes over the budget: more and earlier is more.",
        "higher",
    ),
    "ud_auc": Metric(
        "UD-AUC",
        "The area under that curve in crash-hours, up to the last test. Under a budget in tests a "
        "slower campaign scores more, so it is ranked only under a budget in time.",
        "higher",
        needs_equal_time=True,
    ),
    "generations_per_crash": Metric(
        "Generations per crash",
        "Mean mutations between an initial input and a unique crash; for gmodel, its round.",
        "lower",
    ),
    "input_diversity": Metric(
        "Input Diversity",
        "Clusters among one campaign's crashing inputs. It tends to stick at 2, and is erratic "
        "with few crashes.",
        "higher",
    ),
    "input_silhouette": Metric(
        "Input silhouette", "How well those clusters separate: 1 is fully, near 0 not at all."
    ),
    "output_diversity": Metric(
        "Output Diversity", "The same count for the crashes' sequences of states.", "higher"
    ),
    "output_silhouette": Metric("Output silhouette", "How well those clusters separate."),
    "input_coverage": Metric(
        "Input coverage",
        "Clusters that a campaign reaches when equally many distinct crashes of all campaigns are "
        "clustered together by their inputs.",
        "higher",
    ),
    "behaviour_coverage": Metric(
        "Behaviour coverage", "The same, clustered by the last steps before the crash.", "higher"
    ),
}
