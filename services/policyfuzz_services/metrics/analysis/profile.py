"""A campaign reduced to what reports show, small enough to hold hundreds at once."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failures import MET_CRASH_RULE
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.summary import Manifest, Summary
from policyfuzz_services.metrics.analysis import clustering
from policyfuzz_services.metrics.analysis.clustering import SEED, measure_diversity, pad_episodes
from policyfuzz_services.metrics.analysis.crashes import (
    CampaignLog,
    Crashes,
    read_campaign_log,
    read_states,
)
from policyfuzz_services.metrics.analysis.falls import WALKER, FallKind, contrasting_falls
from policyfuzz_services.metrics.store.directory import IS_CRASH, CampaignDirectory

MOST_CLUSTERED = 5_000
_PADDED_BYTES = 160 * limits.MIB
_CURVE_POINTS = 201
_FIRST_CRASHES = 10


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    """A campaign's metrics, curves and samples of crashes, from which reports are drawn."""

    path: Path
    manifest: Manifest
    summary: Summary
    metrics: dict[str, float]
    met_crash_rule: int
    """The number of crashes that did more than break a requirement."""
    budget: Array
    """Evenly spaced tests or seconds, at which `curves` count the crashes found."""
    curves: dict[str, Array]
    generations: Counter[int]
    """The number of unique crashes in each generation."""
    first_crashes: Crashes
    crashing_inputs: Array
    """The inputs of all unique crashes, or of a sample if they are many."""
    random_inputs: Array
    recorded: int
    """How many unique crashes have their states stored."""
    clustered_outputs: int
    """How many crashes Output Diversity was computed from."""
    sampled_inputs: Array
    """The inputs of some distinct crashes in random order, for joint clustering."""
    sampled_endings: Array
    """The last states of some distinct crashes in random order, for joint clustering."""
    corpus: Array
    """The hashes of the random cases of the initial phase."""
    fruitful_roots: Array | None
    """The hashes, among `corpus`, of cases with a crashing mutant; None if nothing is mutated."""
    falls: list[FallKind]


def has_coordinates(space: InputSpace) -> bool:
    """Returns whether distances between inputs mean anything, which for bare seeds they do not."""
    return bool(space.mutable.any())


# These matrices are small: more threads only wait for each other, and may change the rounding.
@threadpool_limits.wrap(limits=1)  # type: ignore[untyped-decorator]
def build_profile(directory: CampaignDirectory, exact: bool = False) -> Profile:
    """Reads a campaign, and computes its metrics and the data of its plots.

    With `exact`, every crash is clustered, and not a seeded sample.
    """
    manifest, log = directory.manifest, read_campaign_log(directory)
    info, crashes = manifest.environment, log.crashes
    most = len(crashes) if exact else MOST_CLUSTERED
    inputs = _sample_in_order(crashes, most).cases.inputs
    by_input = measure_diversity(inputs if has_coordinates(info.input_space) else inputs[:0])

    recorded = crashes[crashes.recorded]
    row_bytes = 4 * info.state_size * (int(recorded.steps.max(initial=0)) + 1)
    fitting = most if exact else min(most, max(3, _PADDED_BYTES // row_bytes))
    ids = _sample_in_order(recorded, fitting).cases.ids
    joint_ids = _sample_shuffled(recorded[recorded.distinct]).cases.ids
    states = read_states(directory, np.union1d(ids, joint_ids))
    episodes = [states[test] for test in ids.tolist()]
    by_output = measure_diversity(pad_episodes(episodes))
    endings = np.array([clustering.last_states(states[test]) for test in joint_ids.tolist()])

    budget = np.linspace(0, log.budget_spanned(), _CURVE_POINTS)
    spent = log.budget_spent()
    is_walker = manifest.spec.env.name == WALKER
    return Profile(
        path=directory.path,
        manifest=manifest,
        summary=log.summary,
        metrics=log.counted_metrics()
        | {
            "input_diversity": by_input.count,
            "input_silhouette": by_input.silhouette,
            "output_diversity": by_output.count,
            "output_silhouette": by_output.silhouette,
        },
        met_crash_rule=_count_crash_rule_failures(directory, log.summary),
        budget=budget,
        curves={
            "distinct_crashes": np.searchsorted(spent[crashes.distinct], budget, side="right"),
            "unique_crashes": np.searchsorted(spent, budget, side="right"),
        },
        generations=Counter(log.crash_generations().tolist()),
        first_crashes=crashes[np.flatnonzero(crashes.distinct)[:_FIRST_CRASHES]],
        crashing_inputs=inputs,
        random_inputs=log.random_inputs,
        recorded=len(recorded),
        clustered_outputs=len(ids),
        sampled_inputs=_sample_shuffled(crashes[crashes.distinct]).cases.inputs,
        sampled_endings=endings.reshape(-1, clustering.ENDING_STEPS, info.state_size),
        corpus=log.corpus.hashes(),
        fruitful_roots=_fruitful_roots(log),
        falls=contrasting_falls(ids, episodes, by_output.labels) if is_walker else [],
    )


def _count_crash_rule_failures(directory: CampaignDirectory, summary: Summary) -> int:
    """Returns how many crashes met the crash rule, and did not only break a requirement."""
    if not (directory.manifest.environment.requirements and summary.crashes):
        return summary.crashes
    tables = directory.tables([f"extra_{MET_CRASH_RULE}"], IS_CRASH)
    return sum(int(np.sum(table.column(0).to_numpy() == 1)) for table in tables)


def _sample_in_order(crashes: Crashes, most: int) -> Crashes:
    """Returns a seeded sample of at most `most` crashes, in the order in which they were found."""
    return crashes[np.sort(np.random.default_rng(SEED).permutation(len(crashes))[:most])]


def _sample_shuffled(crashes: Crashes) -> Crashes:
    """Returns a seeded sample of crashes in random order, of the size that coverage uses."""
    return crashes[np.random.default_rng(SEED).permutation(len(crashes))[: clustering.MOST_SAMPLED]]


def _fruitful_roots(log: CampaignLog) -> Array | None:
    """Returns the hashes of the initial cases with a crashing mutant; None without mutants."""
    if not log.mutates:
        return None
    # Probes are left out: strategies under one seed make the same ones, and so would overlap.
    roots = log.crashes.roots[log.crashes.is_mutant]
    return log.corpus[np.isin(log.corpus.ids, roots)].hashes()
