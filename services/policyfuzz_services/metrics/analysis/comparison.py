"""Sorts the campaigns of studies into benchmarks, and ranks the strategies on them.

A benchmark is an environment, an agent, a validator and a budget, with the same environment seed,
batch size, lag and corpus size, and under a budget in time the same workers. A campaign that two
studies hold counts once.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import ConflictError
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.metrics.analysis import clustering, statistics
from policyfuzz_services.metrics.analysis.crashes import METRICS
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates
from policyfuzz_services.metrics.analysis.statistics import Overlap, measure_overlap
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.studies import StudyDirectory

# What may differ between the campaigns of one benchmark.
_FREE_KEYS = (
    "accept",
    "strategy",
    "settings",
    "seed",
    "force",
    "keep_megabytes",
    "memory_gigabytes",
    "max_errors",
)


@dataclass(frozen=True, eq=False)
class Benchmark:
    """Campaigns under equal conditions: every strategy, once in each repeat."""

    name: str
    repeats: list[dict[str, Profile]]

    @property
    def strategies(self) -> list[str]:
        """The names of the strategies, in the order of the columns of `values`."""
        return list(self.repeats[0])

    @cached_property
    def profiles(self) -> list[Profile]:
        """All the campaigns, repeat by repeat."""
        return [profile for repeat in self.repeats for profile in repeat.values()]

    @property
    def spec(self) -> ResolvedSpec:
        """The spec of the first campaign, whose conditions all the others share."""
        return self.profiles[0].manifest.spec

    def profiles_of(self, strategy: str) -> list[Profile]:
        """Returns one strategy's campaign in each repeat."""
        return [repeat[strategy] for repeat in self.repeats]

    def values(self, metric: str, strategies: Sequence[str] | None = None) -> Array:
        """Returns a metric as an array of (repeats, strategies), with NaN where it is undefined."""
        if metric in self.profiles[0].metrics:
            flat = [profile.metrics[metric] for profile in self.profiles]
        elif joint := self.coverages.get(metric):
            flat = list(joint.covered)
        else:
            flat = [np.nan] * len(self.profiles)
        grid = np.array(flat, dtype=np.float64).reshape(len(self.repeats), -1)
        return grid[:, [self.strategies.index(name) for name in strategies or self.strategies]]

    @cached_property
    def coverages(self) -> dict[str, clustering.Coverage]:
        """The input and behaviour coverage by metric name, where the stored crashes allow each."""
        samples = {}
        if has_coordinates(space := self.profiles[0].manifest.environment.input_space):
            samples["input_coverage"] = [
                clustering.input_features(profile.sampled_inputs, space)
                for profile in self.profiles
            ]
        if all(profile.recorded or not profile.summary.unique_crashes for profile in self.profiles):
            endings = [profile.sampled_endings for profile in self.profiles]
            samples["behaviour_coverage"] = clustering.ending_features(endings)
        with threadpool_limits(1):
            return {metric: clustering.measure_coverage(rows) for metric, rows in samples.items()}

    @cached_property
    def overlap(self) -> Overlap | None:
        """The overlap of fruitful initial inputs, or None unless two strategies mutate them."""
        repeats: list[dict[str, tuple[Array, Array]]] = [{} for _ in self.repeats]
        for name in self.strategies:
            profiles = self.profiles_of(name)
            roots = [p.fruitful_roots for p in profiles if p.fruitful_roots is not None]
            if len(roots) == len(profiles):
                for repeat, profile, fruitful in zip(repeats, profiles, roots, strict=True):
                    repeat[name] = (profile.corpus, fruitful)
        return measure_overlap(repeats) if len(repeats[0]) > 1 else None


@dataclass(frozen=True, eq=False)
class Comparison:
    """The strategies that some benchmarks share, paired by benchmark and repeat."""

    name: str
    benchmarks: list[Benchmark]

    @property
    def strategies(self) -> list[str]:
        """The strategies that every one of the benchmarks has."""
        first, *others = self.benchmarks
        return [name for name in first.strategies if all(name in b.strategies for b in others)]

    @property
    def pairs(self) -> int:
        """The number of repeats over all the benchmarks."""
        return sum(len(benchmark.repeats) for benchmark in self.benchmarks)

    @property
    def is_independent(self) -> bool:
        """Whether no two benchmarks begin with the very same tests, as under two budgets."""
        starts = [
            conditions_key(b.spec, "env", "agent", "env_seed", "vary_env_seed")
            + str(profile.manifest.spec.seed)
            for b in self.benchmarks
            for profile in b.profiles_of(b.strategies[0])
        ]
        return len(set(starts)) == len(starts)

    @cached_property
    def rankings(self) -> dict[str, statistics.Ranking]:
        """The ranking of the strategies on each metric that can be ranked, by the metric's name."""
        timed = not any(benchmark.spec.tests for benchmark in self.benchmarks)
        rankings = {}
        for key, metric in METRICS.items():
            if metric.better and (timed or not metric.needs_equal_time):
                sign = 1 if metric.better == "higher" else -1
                scores = [sign * b.values(key, self.strategies) for b in self.benchmarks]
                if ranking := statistics.rank_strategies(self.strategies, scores):
                    rankings[key] = ranking
        return rankings


def conditions_key(spec: ResolvedSpec, *keys: str) -> str:
    """Returns these keys of a spec as a text that is equal for equal conditions."""
    # A policy is known by its hash, wherever its file lay.
    descriptive = {"source", "notices"}
    stated = spec.model_dump(mode="json", exclude={"agent": descriptive, "validator": descriptive})
    return json.dumps([stated[key] for key in keys], sort_keys=True)


@dataclass(frozen=True)
class BenchmarkSet:
    """The benchmarks that some studies hold, and counts of the campaigns that were left out."""

    benchmarks: list[Benchmark]
    planned: int
    unfinished: int
    unpaired: int
    """Finished campaigns that are left out, since their repeat lacks a strategy."""
    repeated: int
    """Campaigns that are left out, since another study holds the same one."""

    def pools(self) -> list[Comparison]:
        """Returns the comparisons over several benchmarks: one for budgets in tests, one for time.

        The two kinds of budget answer different questions, so they are never pooled.
        """
        kinds = defaultdict(list)
        for benchmark in self.benchmarks:
            kinds["tests" if benchmark.spec.tests else "time"].append(benchmark)
        pools = [
            Comparison(f"{len(members)} pooled benchmarks under equal {kind}", members)
            for kind, members in kinds.items()
        ]
        return [pool for pool in pools if len(pool.benchmarks) > 1 and len(pool.strategies) > 1]


def gather_benchmarks(
    studies: Sequence[StudyDirectory], analyse: Callable[[list[CampaignDirectory]], list[Profile]]
) -> BenchmarkSet:
    """Sorts the finished campaigns of studies into benchmarks, with profiles from `analyse`.

    Studies of one benchmark merge: other seeds add repeats, and other strategies add rows.
    """
    grids: dict[str, dict[int, dict[str, CampaignDirectory]]] = defaultdict(dict)
    strategies: dict[str, dict[str, None]] = defaultdict(dict)
    planned = finished = repeated = 0
    for study in studies:
        names = dict.fromkeys(study.read().strategies)
        for slot in study.slots():
            planned += 1
            if (summary := slot.summary()) and summary.status == "finished":
                finished += 1
                spec = slot.directory.manifest.spec
                key = _benchmark_key(spec)
                strategies[key] |= names
                repeat = grids[key].setdefault(spec.seed, {})
                _refuse_other_settings(slot.directory, grids[key])
                repeated += spec.strategy in repeat
                repeat.setdefault(spec.strategy, slot.directory)
    whole = {
        key: [
            {name: repeat[name] for name in strategies[key]}
            for _, repeat in sorted(grid.items())
            if repeat.keys() == strategies[key].keys()
        ]
        for key, grid in grids.items()
    }
    used = [d for repeats in whole.values() for repeat in repeats for d in repeat.values()]
    profiles = iter(analyse(used))
    tables = [
        [{name: next(profiles) for name in repeat} for repeat in repeats]
        for repeats in whole.values()
        if repeats
    ]
    titles = _benchmark_names([next(iter(table[0].values())).manifest.spec for table in tables])
    return BenchmarkSet(
        benchmarks=[Benchmark(*parts) for parts in zip(titles, tables, strict=True)],
        planned=planned,
        unfinished=planned - finished,
        unpaired=finished - repeated - len(used),
        repeated=repeated,
    )


def _benchmark_key(spec: ResolvedSpec) -> str:
    """Returns a text that is equal for the campaigns of one benchmark."""
    free = (*_FREE_KEYS, "workers") if spec.tests else _FREE_KEYS
    return conditions_key(spec, *(key for key in ResolvedSpec.model_fields if key not in free))


def _refuse_other_settings(
    new: CampaignDirectory, grid: dict[int, dict[str, CampaignDirectory]]
) -> None:
    """Raises ConflictError if the benchmark has the campaign's strategy with other settings."""
    spec = new.manifest.spec
    other = next(
        (repeat[spec.strategy] for repeat in grid.values() if spec.strategy in repeat), new
    )
    if other.manifest.spec.settings != spec.settings:
        raise ConflictError(
            f"{other.path} and {new.path} ran {spec.strategy} with different settings, so they "
            "are not repeats of each other; report their studies one by one."
        )


def _benchmark_names(specs: list[ResolvedSpec]) -> list[str]:
    """Returns a title for each benchmark, such as "mountain-car in 500 tests", numbering equals."""
    names = [
        f"{spec.env.name} in " + (f"{spec.tests:,} tests" if spec.tests else f"{spec.time:,g} s")
        for spec in specs
    ]
    counts = Counter(names)
    return [
        f"{name} ({names[: index + 1].count(name)})" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]
