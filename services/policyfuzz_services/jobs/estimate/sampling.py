"""Chooses among plain, importance and subset sampling, and spends a budget on the choice."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.statistics import clopper_pearson_interval
from policyfuzz_services.jobs.estimate.budget import MIN_RARE_TESTS, Budget
from policyfuzz_services.jobs.estimate.importance import ImportanceSampling
from policyfuzz_services.jobs.estimate.learning import Learner, Lesson
from policyfuzz_services.jobs.estimate.models import Estimate, FailureRate, Method
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.estimate.stretching import Stretching
from policyfuzz_services.jobs.estimate.subset import SubsetResult, SubsetSimulation
from policyfuzz_services.jobs.estimate.weighted import equivalent_tests, upper_bound
from policyfuzz_services.jobs.scores import ScoredCases, ScoreFunction, Scores

_PILOT_SHARE, _MIN_PILOT, _MAX_PILOT = 0.03, 200, 1_000
_COMMON_RATE = 0.02
"""From this rate on, plain sampling is cheap, and its interval is exact."""
_LEARNING_ROUND_SHARE, _MAX_LEARNING_ROUND, _MAX_LEARNING_ROUND_OF_GATE = 0.075, 1_000, 500
_TRIAL_CANDIDATES_PER_TEST, _MAX_TRIAL_CANDIDATES = 15, 1_000_000
_ROUNDS, _ROUNDS_OF_GATE, _MAX_ROUND = 6, 10, 50_000
_FIRST_LEVEL_SHARE, _MAX_FIRST_LEVEL = 0.15, 200_000
# Random cases may cut a wide interval of subset simulation, at this small cost to its coverage.
_CUTTING_ALPHA = 0.004
_MIN_RELIABLE_FAILURES = 10
_MAX_KEPT_FAILURES = 5_000


@dataclass(frozen=True)
class LearningAids:
    """What helps to learn the risk, besides the estimate's own tests."""

    earlier: Sequence[ScoredCases] = ()
    """The tests that other jobs have run."""
    stretching: Stretching | None = None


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
        """The episodes that this sampler has run, by any method."""
        self.failing: list[ScoredCases] = []
        """Failures of any method; where they are many, some of each batch."""
        self.lowest_failing, self.highest_failing = np.array(np.inf), np.array(-np.inf)
        self.lesson: Lesson | None = None
        """How the learning of the risk has ended; None if there was none."""
        self.importance: ImportanceSampling | None = None
        self.subset: SubsetResult | None = None
        self.is_exhausted = False
        """Whether the environment has run out of different cases."""
        self._pooled: list[Scores] = []
        self._random, self._score, self._check_names = random, score, check_names
        self._on_random = on_random
        self._waiting: Cases | None = None
        self._episode_hashes = HashSet()

    def add_pooled(self, scored: ScoredCases) -> None:
        """Counts random cases that have been run elsewhere."""
        self._count_random(scored)
        self._keep_failures(scored)
        self._pooled.append(scored.scores)

    def measure(
        self,
        budget: Budget,
        space: NormalSpace,
        rng: np.random.Generator,
        aids: Callable[[], LearningAids] = LearningAids,
    ) -> None:
        """Spends the budget: on random cases if failures are common, and else by the risk.

        `aids` is called only if the risk is to be learned.
        """
        total = budget.plain
        if budget.method == "subset":
            self._run_subset_simulation(budget.rare, [], space, rng)
        elif budget.rare:
            pilot = int(np.clip(_PILOT_SHARE * budget.rare, _MIN_PILOT, _MAX_PILOT))
            # A default budget grows only after its random cases have shown that it has to.
            is_growing = budget.plain < budget.rare and not budget.limit
            first = list(self._run_random(budget.plain if is_growing else pilot))
            if budget.method or self.failures < _COMMON_RATE * self.tests:
                if space.dim and any(scored.complete.any() for scored in first):
                    self._sample_by_risk(budget, first, space, rng, aids())
                learning = self.episodes - sum(map(len, first))
                total = min(budget.rare, total + learning) if budget.limit else budget.rare
        if self.method == "monte-carlo":
            for _ in self._run_random(total - self.episodes):
                pass

    def estimate(self) -> Estimate:
        """Returns the counts and the rates that have been measured."""
        overall, rates = self._rates()
        return Estimate(
            **overall.model_dump(),
            tests=self.tests,
            failures=self.failures,
            different_episodes=self.different_episodes,
            plain_bound=self.plain_bound(self.failures),
            stratified_bound=self._stratified_bound() if self.importance else None,
            equivalent_tests=equivalent_tests(overall) if self.importance else None,
            strata=self.importance.strata() if self.importance else [],
            invalid=self.drawn - self.tests,
            failing_inputs={},
            method=self.method,
            episodes=self.episodes,
            rates=dict(zip(self._check_names, rates, strict=True)),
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
    def method(self) -> Method:
        """The method that the overall rate comes from."""
        if self.importance:
            return "importance"
        return "subset" if self.subset and self.subset.overall else "monte-carlo"

    @property
    def overall(self) -> FailureRate:
        """The rate of any failure, with its interval."""
        return self._rates()[0]

    def _rates(self) -> tuple[FailureRate, list[FailureRate]]:
        """Returns the rate of any failure, and those of the crash rule and each requirement."""
        if self.importance:
            return self.importance.rates(self._stratified_bound(), self._plain_rate(self.failures))
        subset, rates = self.subset or SubsetResult(), []
        overall = subset.overall or self._plain_rate(self.failures)
        low, high = clopper_pearson_interval(self.failures, self.tests, _CUTTING_ALPHA)
        if subset.overall and low <= overall.rate <= high:
            overall = overall.replace(low=max(overall.low, low), high=min(overall.high, high))
        for check, broken in enumerate(self.broken.tolist()):
            rate = subset.rates.get(check) or self._plain_rate(broken)
            # No part is more frequent than the whole, where that includes it.
            if check or not subset.leaves_out_crash_rule:
                rate = rate.replace(high=max(min(rate.high, overall.high), rate.rate))
            rates.append(rate)
        return overall, rates

    def _stratified_bound(self) -> float:
        """Returns the exact upper bound of importance sampling; identical episodes count once."""
        assert self.importance
        return upper_bound(self.importance.rounds, self.different_episodes / self.tests)

    def _sample_by_risk(
        self,
        budget: Budget,
        first: list[ScoredCases],
        space: NormalSpace,
        rng: np.random.Generator,
        aids: LearningAids,
    ) -> None:
        """Learns the risk, and spends the rest of the budget by it if that is going to pay."""
        own = ScoredCases.concatenate(first)
        usual_margins: Array = np.median(np.nan_to_num(own.margins[own.complete]), axis=0)
        if stretching := aids.stretching:
            run = functools.partial(self._run_beyond_ranges, stretching.score)
            stretching = replace(stretching, score=run)
        learner = Learner(space, self._run, rng, [*aids.earlier, own], stretching)
        most = _MAX_LEARNING_ROUND_OF_GATE if budget.limit else _MAX_LEARNING_ROUND
        size = min(int(_LEARNING_ROUND_SHARE * budget.rare), most)
        reach = min(_TRIAL_CANDIDATES_PER_TEST * budget.rare, _MAX_TRIAL_CANDIDATES)
        self.lesson = learner.learn(size, reach, usual_margins)
        left = budget.rare - self.episodes
        # Subset simulation passes no gate, so plain random cases are better where they can.
        may_descend = left >= MIN_RARE_TESTS and not (budget.limit or budget.method)
        if self.lesson == "learned":
            plain = Scores.concatenate([*self._pooled, own.scores])
            self.importance = ImportanceSampling(
                learner, plain, usual_margins, rng, self._count_random
            )
            count = max(_ROUNDS_OF_GATE if budget.limit else _ROUNDS, left // _MAX_ROUND)
            for number in range(count):
                self.importance.run_round((left + number) // count, bool(budget.limit))
                if budget.may_stop and budget.limit and self._stratified_bound() < budget.limit:
                    break
        elif self.lesson == "too-rare-with-slope" and may_descend:
            self._run_subset_simulation(budget.rare, first, space, rng)

    def _run_subset_simulation(
        self, budget: int, first: list[ScoredCases], space: NormalSpace, rng: np.random.Generator
    ) -> None:
        """Fills up the random cases `first` to a first level, and descends from it if few fail."""
        fitting = limits.BATCH_BYTES // (8 * max(space.dim, 1))
        size = min(max(int(_FIRST_LEVEL_SHARE * budget), 1), _MAX_FIRST_LEVEL, fitting)
        random = ScoredCases.concatenate([*first, *self._run_random(size - sum(map(len, first)))])
        if not self.is_exhausted and self.failures < _FIRST_LEVEL_SHARE * self.tests:
            simulation = SubsetSimulation(
                space, self._run, random[random.complete], self._check_names, rng
            )
            self.subset = simulation.run(budget - self.episodes)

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
        self.is_exhausted |= count > 0

    def _count_random(self, scored: ScoredCases) -> None:
        """Adds random cases to the counts on which the plain rates rest."""
        self.drawn += len(scored)
        self.tests += int(scored.complete.sum())
        self.failures += int(scored.failed.sum())
        self.broken += scored.broken.sum(axis=0)
        self._episode_hashes.add(scored.episode_hashes[scored.complete])
        self._on_random(scored[scored.complete])

    def _run(self, cases: Cases) -> ScoredCases:
        """Scores cases of any method, counts their episodes, and keeps their failures."""
        scored = self._score(cases)
        self.episodes += len(cases)
        self._keep_failures(scored)
        return scored

    def _run_beyond_ranges(self, score: ScoreFunction, cases: Cases) -> ScoredCases:
        """Scores cases outside the declared ranges, and counts only their episodes."""
        self.episodes += len(cases)
        return score(cases)

    def _keep_failures(self, scored: ScoredCases) -> None:
        """Widens the range of the failing inputs by a batch's, and keeps some of its failures."""
        if not (failing := scored[scored.failed]):
            return
        self.lowest_failing = np.minimum(self.lowest_failing, failing.cases.inputs.min(axis=0))
        self.highest_failing = np.maximum(self.highest_failing, failing.cases.inputs.max(axis=0))
        if kept := (_MAX_KEPT_FAILURES - sum(map(len, self.failing))) // 4:
            self.failing.append(failing[:kept])
