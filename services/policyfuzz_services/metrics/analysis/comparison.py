"""Campaigns under equal conditions, and the ranks of the strategies on them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import threadpool_limits

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.metrics.analysis import coverage, statistics
from policyfuzz_services.metrics.analysis.measures import METRICS
from policyfuzz_services.metrics.analysis.overlap import Overlap, overlap
from policyfuzz_services.metrics.analysis.profile import Profile, has_coordinates


@dataclass(frozen=True, eq=False)
class Benchmark:
    """Campaigns under equal conditions: every strategy, once in each repeat."""

    name: str
    repeats: list[dict[str, Profile]]

    @property
    def strategies(self) -> list[str]:
        return list(self.repeats[0])

    @cached_property
    def profiles(self) -> list[Profile]:
        return [own for repeat in self.repeats for own in repeat.values()]

    @property
    def spec(self) -> ResolvedSpec:
        return self.profiles[0].manifest.spec

    @property
    def space(self) -> InputSpace:
        return self.profiles[0].manifest.environment.input_space

    def of(self, strategy: str) -> list[Profile]:
        return [repeat[strategy] for repeat in self.repeats]

    def values(self, metric: str, strategies: Sequence[str] | None = None) -> Array:
        """Returns an array of (repeats, strategies)."""
        if metric in self.profiles[0].metrics:
            flat = [own.metrics[metric] for own in self.profiles]
        elif joint := self.coverages.get(metric):
            flat = list(joint.covered)
        else:
            flat = [np.nan] * len(self.profiles)
        grid = np.array(flat, dtype=np.float64).reshape(len(self.repeats), -1)
        return grid[:, [self.strategies.index(name) for name in strategies or self.strategies]]

    @cached_property
    def coverages(self) -> dict[str, coverage.Coverage]:
        samples = {}
        if has_coordinates(self.space):
            samples["input_coverage"] = [
                coverage.input_features(own.sampled_inputs, self.space) for own in self.profiles
            ]
        if all(own.recorded or not own.summary.unique_crashes for own in self.profiles):
            endings = [own.sampled_endings for own in self.profiles]
            samples["behaviour_coverage"] = coverage.ending_features(endings)
        with threadpool_limits(1):
            return {metric: coverage.coverage(rows) for metric, rows in samples.items()}

    @cached_property
    def overlap(self) -> Overlap | None:
        """None unless two strategies mutate the initial inputs."""
        repeats = [
            {
                name: (own.corpus, own.fruitful_roots)
                for name, own in repeat.items()
                if own.fruitful_roots is not None
            }
            for repeat in self.repeats
        ]
        names = [name for name in self.strategies if all(name in repeat for repeat in repeats)]
        if len(names) < 2:
            return None
        return overlap([{name: repeat[name] for name in names} for repeat in repeats])


@dataclass(frozen=True, eq=False)
class Comparison:
    """The strategies that some benchmarks share, paired by benchmark and repeat."""

    name: str
    benchmarks: list[Benchmark]

    @property
    def strategies(self) -> list[str]:
        first, *others = self.benchmarks
        return [name for name in first.strategies if all(name in b.strategies for b in others)]

    @property
    def pairs(self) -> int:
        return sum(len(benchmark.repeats) for benchmark in self.benchmarks)

    @property
    def is_independent(self) -> bool:
        """False if two benchmarks begin with the very same tests, as under two budgets."""
        starts = [
            conditions(b.spec, "env", "agent", "env_seed", "vary_env_seed") + str(own.seed)
            for b in self.benchmarks
            for own in (p.manifest.spec for p in b.of(b.strategies[0]))
        ]
        return len(set(starts)) == len(starts)

    @cached_property
    def rankings(self) -> dict[str, statistics.Ranking]:
        timed = not any(benchmark.spec.tests for benchmark in self.benchmarks)
        rankings = {}
        for key, metric in METRICS.items():
            if metric.better and (timed or not metric.needs_equal_time):
                sign = 1 if metric.better == "higher" else -1
                scores = [sign * b.values(key, self.strategies) for b in self.benchmarks]
                if ranking := statistics.rank(self.strategies, scores):
                    rankings[key] = ranking
        return rankings


def conditions(spec: ResolvedSpec, *keys: str) -> str:
    # A policy is known by its hash, wherever its file lay.
    for_people = {"source", "notices"}
    stated = spec.model_dump(mode="json", exclude={"agent": for_people, "validator": for_people})
    return json.dumps([stated[key] for key in keys], sort_keys=True)
