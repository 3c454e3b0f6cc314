"""Chooses between plain Monte Carlo and subset simulation, and spends a budget on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import clopper_pearson_interval, tests_needed_to_bound
from policyfuzz_services.jobs.estimate import models
from policyfuzz_services.jobs.estimate.chains import NormalSpace
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateOptions, FailureRate
from policyfuzz_services.jobs.estimate.subset import SubsetResult, SubsetSimulation
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction

MIN_SUBSET_BUDGET = 2_000
MAX_DEFAULT_TESTS = 120_000
"""Enough to show a rate of 1e-4 by random cases alone."""
_FIRST_LEVEL_SHARE = 0.15
_MAX_FIRST_LEVEL = 200_000
# With so many failures expected in the budget, plain sampling is about as exact, and assumes less.
_ENOUGH_FAILURES = 20
# Random cases may cut a wide interval of subset simulation, at this small cost to its coverage.
_CUTTING_ALPHA = 0.004
_MIN_RELIABLE_FAILURES = 10
_MAX_KEPT_FAILURES = 5_000


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The episodes that an estimate may run, under each of its two methods."""

    plain: int
    """All the episodes, if only random cases run."""
    subset: int
    """All the episodes, if subset simulation is used; 0 if it must not be."""
    is_subset_forced: bool = False


def choose_budget(options: EstimateOptions, affordable: int, pooled: int = 0) -> Budget:
    """Returns an estimate's budget, given the number of `pooled` cases that have run already.

    If the options state no `tests`, the budget grows with the gate up to `affordable` episodes.
    """
    usual = min(affordable, models.DEFAULT_SUBSET_TESTS)
    if options.method == "subset":
        tests = options.tests or max(usual, MIN_SUBSET_BUDGET)
        return Budget(plain=tests, subset=tests, is_subset_forced=True)
    plain, subset = options.tests or models.DEFAULT_TESTS, options.tests or usual
    needed = tests_needed_to_bound(options.at_most) if options.at_most else None
    if needed and not options.tests:
        # Three times the least leaves room for a few failures.
        plain = max(plain, min(3 * needed, affordable if needed <= affordable else usual))
    # A bound from random cases assumes nothing, so it is the better evidence where it suffices.
    plain_suffices = needed is not None and needed <= plain + pooled
    if options.method == "monte-carlo" or plain_suffices or subset < MIN_SUBSET_BUDGET:
        subset = 0
    return Budget(plain=plain, subset=subset)


class Sampler:
    """Measures one failure rate. `random` yields different random cases, in batches."""

    def __init__(
        self,
        random: Iterator[Cases],
        score: ScoreFunction,
        check_names: list[str],
        on_random: Callable[[ScoredCases], None] = lambda scored: None,
    ) -> None:
        """Makes a sampler that calls `on_random` with the random cases that ran to their end."""
        self.drawn = 0
        """The random cases, with those that the environment refused."""
        self.tests = 0
        """The random cases that ran to their end. `failures` and `broken` count among these."""
        self.failures = 0
        self.broken = np.zeros(len(check_names), dtype=int)
        self.episodes = 0
        """The episodes that this sampler has run, by either method."""
        self.failing: list[ScoredCases] = []
        """Failures of either method; where they are many, some of each batch."""
        self.lowest_failing, self.highest_failing = np.array(np.inf), np.array(-np.inf)
        self.subset: SubsetResult | None = None
        self._random, self._score, self._check_names = random, score, check_names
        self._on_random = on_random
        self._waiting: Cases | None = None
        self._episode_hashes = HashSet()

    def add_pooled(self, scored: ScoredCases) -> None:
        """Counts random cases that have been run elsewhere."""
        self._count_random(scored)
        self._keep_failures(scored)

    def measure(self, budget: Budget, space: NormalSpace, rng: np.random.Generator) -> None:
        """Spends the budget: on subset simulation if failures are rare, else on random cases."""
        if budget.subset:
            self.subset = self._try_subset_simulation(budget, space, rng)
        if self.method == "monte-carlo":
            for _ in self._run_random(budget.plain - self.episodes):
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

    def plain_bound(self, failures: int) -> float:
        """Returns the upper bound from the random cases, with identical episodes counted once."""
        different = self.different_episodes
        among_different = -(-failures * different // self.tests)
        return max(
            clopper_pearson_interval(failures, self.tests)[1],
            clopper_pearson_interval(among_different, different)[1],
        )

    @property
    def different_episodes(self) -> int:
        """The number of distinct episodes among the random cases."""
        return len(self._episode_hashes)

    @property
    def method(self) -> Literal["monte-carlo", "subset"]:
        """The method that the overall rate comes from."""
        return "subset" if self.subset and self.subset.overall else "monte-carlo"

    @property
    def overall(self) -> FailureRate:
        """The rate of any failure, with its interval."""
        if not (self.subset and (rate := self.subset.overall)):
            return self._plain_rate(self.failures)
        low, high = clopper_pearson_interval(self.failures, self.tests, _CUTTING_ALPHA)
        if low <= rate.rate <= high:
            return rate.replace(low=max(rate.low, low), high=min(rate.high, high))
        return rate

    @property
    def rates(self) -> dict[str, FailureRate]:
        """The failure rate of the crash rule and of each requirement, by name."""
        subset, overall, rates = self.subset or SubsetResult(), self.overall, {}
        for check, name in enumerate(self._check_names):
            rate = subset.rates.get(check) or self._plain_rate(int(self.broken[check]))
            # No part is more frequent than the whole, where that includes it.
            if check or not subset.leaves_out_crash_rule:
                rate = rate.replace(high=max(min(rate.high, overall.high), rate.rate))
            rates[name] = rate
        return rates

    def _try_subset_simulation(
        self, budget: Budget, space: NormalSpace, rng: np.random.Generator
    ) -> SubsetResult | None:
        """Runs random cases as a first level, and subset simulation if few enough of them fail."""
        fitting = limits.BATCH_BYTES // (8 * max(space.dim, 1))
        size = min(max(int(_FIRST_LEVEL_SHARE * budget.subset), 1), _MAX_FIRST_LEVEL, fitting)
        if budget.plain < budget.subset:
            size = max(size, budget.plain)
        batches = list(self._run_random(size))
        is_rare = self.failures * budget.plain < _ENOUGH_FAILURES * self.tests
        is_common = self.failures >= _FIRST_LEVEL_SHARE * self.tests
        if self.episodes < size or is_common or not (is_rare or budget.is_subset_forced):
            return None
        random = ScoredCases.concatenate(batches)
        simulation = SubsetSimulation(
            space, self._run, random[random.complete], self._check_names, rng
        )
        return simulation.run(budget.subset - self.episodes)

    def _plain_rate(self, failures: int) -> FailureRate:
        """Returns the rate and the interval that so many failures among the random cases give."""
        low, high = clopper_pearson_interval(failures, self.tests)[0], self.plain_bound(failures)
        is_reliable = not self.subset or failures >= _MIN_RELIABLE_FAILURES
        return FailureRate(rate=failures / self.tests, low=low, high=high, reliable=is_reliable)

    def _run_random(self, count: int) -> Iterator[ScoredCases]:
        """Runs and counts up to `count` more random cases, and yields each batch's scores."""
        while count > 0 and (cases := self._waiting or next(self._random, None)):
            self._waiting = cases[count:]
            scored = self._run(cases[:count])
            count -= len(scored)
            self._count_random(scored)
            yield scored

    def _count_random(self, scored: ScoredCases) -> None:
        """Adds random cases to the counts on which the plain rates rest."""
        self.drawn += len(scored)
        self.tests += int(scored.complete.sum())
        self.failures += int(scored.failed.sum())
        self.broken += scored.broken.sum(axis=0)
        self._episode_hashes.add(scored.episode_hashes[scored.complete])
        self._on_random(scored[scored.complete])

    def _run(self, cases: Cases) -> ScoredCases:
        """Scores cases of either method, counts their episodes, and keeps their failures."""
        scored = self._score(cases)
        self.episodes += len(cases)
        self._keep_failures(scored)
        return scored

    def _keep_failures(self, scored: ScoredCases) -> None:
        """Widens the range of the failing inputs by a batch's, and keeps some of its failures."""
        if not (failing := scored[scored.failed]):
            return
        self.lowest_failing = np.minimum(self.lowest_failing, failing.cases.inputs.min(axis=0))
        self.highest_failing = np.maximum(self.highest_failing, failing.cases.inputs.max(axis=0))
        if kept := (_MAX_KEPT_FAILURES - sum(map(len, self.failing))) // 4:
            self.failing.append(failing[:kept])
