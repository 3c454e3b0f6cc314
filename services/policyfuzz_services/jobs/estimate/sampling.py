"""Chooses between plain sampling and subset simulation, and spends a budget on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import clopper_pearson_interval, tests_needed_to_bound
from policyfuzz_services.jobs.estimate.chains import NormalSpace
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateOptions, FailureRate
from policyfuzz_services.jobs.estimate.subset import SubsetResult, SubsetSimulation
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

LEAST_SUBSET_BUDGET = 2_000
MOST_DEFAULT_TESTS = 120_000
"""Enough to show a rate of 1e-4 by random cases alone."""
_DEFAULT_TESTS, _DEFAULT_SUBSET_TESTS = 1_000, 20_000
_FIRST_SHARE = 0.15
_MOST_FIRST = 200_000
# With so many failures expected in the budget, plain sampling is about as exact, and assumes less.
_ENOUGH_FAILURES = 20
# Random cases may cut a wide interval of subset simulation, at this small cost to its coverage.
_CUTTING_ALPHA = 0.004
_TELLING_FAILURES = 10
_MOST_KEPT = 5_000


@dataclass(frozen=True, kw_only=True)
class Budget:
    plain: int
    subset: int
    """All the episodes, if subset simulation is taken; 0 if it must not be."""
    is_subset_forced: bool = False


def choose_budget(options: EstimateOptions, affordable: int, pooled: int = 0) -> Budget:
    """Returns the budget. Without `options.tests`, it grows to at most `affordable` episodes."""
    usual = min(affordable, _DEFAULT_SUBSET_TESTS)
    if options.method == "subset":
        tests = options.tests or max(usual, LEAST_SUBSET_BUDGET)
        return Budget(plain=tests, subset=tests, is_subset_forced=True)
    plain, subset = options.tests or _DEFAULT_TESTS, options.tests or usual
    needed = tests_needed_to_bound(options.at_most) if options.at_most else None
    if needed and not options.tests:
        # Three times the least leaves room for a few failures.
        plain = max(plain, min(3 * needed, affordable if needed <= affordable else usual))
    # A bound from random cases assumes nothing, so it is the better evidence where it suffices.
    is_plain = options.method == "monte-carlo" or (needed and needed <= plain + pooled)
    return Budget(plain=plain, subset=0 if is_plain or subset < LEAST_SUBSET_BUDGET else subset)


class Sampler:
    """Measures one failure rate. `random` yields different random cases, in blocks."""

    def __init__(self, random: Iterator[Cases], observe: ScoreFunction, names: list[str]) -> None:
        self._random, self._run, self._names = random, observe, names
        self._waiting: Cases | None = None
        self.drawn = self.tests = self.failures = self.episodes = 0
        self.broken = np.zeros(len(names), dtype=int)
        self.failing: list[ScoredCases] = []
        """Failures of any method; where they are many, some of each batch."""
        self.least, self.most = np.array(np.inf), np.array(-np.inf)
        self.subset: SubsetResult | None = None
        self._different = HashSet()

    def add(self, observed: ScoredCases) -> None:
        """Counts random cases that have been run elsewhere."""
        self._count(observed)
        self._keep_failures(observed)

    def measure(self, budget: Budget, space: NormalSpace, rng: np.random.Generator) -> None:
        fitting = limits.BATCH_BYTES // (8 * max(space.dim, 1))
        size = min(max(int(_FIRST_SHARE * budget.subset), 1), _MOST_FIRST, fitting)
        if budget.plain < budget.subset:
            size = max(size, budget.plain)
        first = list(self._sample(size)) if budget.subset else []
        is_rare = self.failures * budget.plain < _ENOUGH_FAILURES * self.tests
        is_common = self.failures >= _FIRST_SHARE * self.tests
        if (
            first
            and self.episodes == size
            and not is_common
            and (is_rare or budget.is_subset_forced)
        ):
            random = ScoredCases.concatenate(first)
            simulation = SubsetSimulation(
                space, self._observe, random[random.complete], self._names, rng
            )
            self.subset = simulation.run(budget.subset - self.episodes)
            if self.subset.overall:
                return
        for _ in self._sample(budget.plain - self.episodes):
            pass

    def estimate(self) -> Estimate:
        """Returns the counts and the rates that have been measured."""
        return Estimate(
            **self.overall.model_dump(),
            tests=self.tests,
            failures=self.failures,
            different_episodes=self.different_episodes,
            plain_bound=self.plain_bound(self.failures),
            invalid=self.drawn - self.tests,
            failing_inputs={},
            method=self.method,
            episodes=self.episodes,
            rates=self.rates,
        )

    @property
    def different_episodes(self) -> int:
        return len(self._different)

    def plain_bound(self, failures: int) -> float:
        """Returns the upper bound from the random cases, with identical episodes counted once."""
        different = self.different_episodes
        among_different = -(-failures * different // self.tests)
        return max(
            clopper_pearson_interval(failures, self.tests)[1],
            clopper_pearson_interval(among_different, different)[1],
        )

    @property
    def method(self) -> Literal["monte-carlo", "subset"]:
        return "subset" if self.subset and self.subset.overall else "monte-carlo"

    @property
    def overall(self) -> FailureRate:
        if not (self.subset and (found := self.subset.overall)):
            return self._plain(self.failures)
        low, high = clopper_pearson_interval(self.failures, self.tests, _CUTTING_ALPHA)
        if low <= found.rate <= high:
            return found.replace(low=max(found.low, low), high=min(found.high, high))
        return found

    @property
    def rates(self) -> dict[str, FailureRate]:
        known = self.subset.rates if self.subset else {}
        rates = {
            name: known.get(check) or self._plain(int(self.broken[check]))
            for check, name in enumerate(self._names)
        }
        # No part is more frequent than the whole, where that includes it.
        high, left_out = self.overall.high, self.subset and self.subset.leaves_out_crash_rule
        return {
            name: own
            if left_out and not check
            else own.replace(high=max(min(own.high, high), own.rate))
            for check, (name, own) in enumerate(rates.items())
        }

    def _plain(self, failures: int) -> FailureRate:
        low, high = clopper_pearson_interval(failures, self.tests)[0], self.plain_bound(failures)
        is_reliable = not self.subset or failures >= _TELLING_FAILURES
        return FailureRate(rate=failures / self.tests, low=low, high=high, reliable=is_reliable)

    def _sample(self, count: int) -> Iterator[ScoredCases]:
        while count > 0 and (cases := self._waiting or next(self._random, None)):
            self._waiting = cases[count:]
            observed = self._observe(cases[:count])
            count -= len(observed)
            self._count(observed)
            yield observed

    def _count(self, observed: ScoredCases) -> None:
        self.drawn += len(observed)
        self.tests += int(observed.complete.sum())
        self.failures += int(observed.failed.sum())
        self.broken += observed.broken.sum(axis=0)
        self._different.add(observed.episode_hashes[observed.complete])

    def _observe(self, cases: Cases) -> ScoredCases:
        observed = self._run(cases)
        self.episodes += len(cases)
        self._keep_failures(observed)
        return observed

    def _keep_failures(self, observed: ScoredCases) -> None:
        if failing := observed[observed.failed]:
            self.least = np.minimum(self.least, failing.cases.inputs.min(axis=0))
            self.most = np.maximum(self.most, failing.cases.inputs.max(axis=0))
            room = _MOST_KEPT - sum(map(len, self.failing))
            self.failing += [failing[: room // 4]] if room >= 4 else []
