"""Screening, a strategy in the portfolios: predicts candidates' rewards, and runs the promising."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from scipy.spatial.distance import cdist
from sklearn.ensemble import ExtraTreesRegressor

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace
from policyfuzz_services.domain.model import Count, Model, Real, omitted_unless_set
from policyfuzz_services.domain.randomness import HashSet
from policyfuzz_services.domain.records import NO_TEST, Needs, Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments
from policyfuzz_services.fuzzer.entries import Entries, Reservoir
from policyfuzz_services.fuzzer.strategy import Context, Notes, Share, Strategy

_REMEMBERED_CRASHES = 512
# A behaviour's neighbourhood reaches this share of the usual distance between two crashes.
_REACH = 0.5

_REMEMBERED_TESTS = 8_192
_TREES = 32
_LEAF_SIZES = (5, 20)
# Candidates beyond this many times the mean promise count alike, so that rarer failures get tests.
_PROMISING = 3.0


class ScreeningSettings(Model):
    """The settings of the arm `screening`."""

    candidates: Annotated[Count, Field(le=1_000)] = 16
    """Inputs screened for each test."""
    greed: Annotated[Real, Field(ge=0, le=100)] = 2.0
    """Candidates are drawn by this power of their expected reward, since taking the best
    would find one crash again and again. 0 ignores the model.
    """
    mutant_share: Share = 0.25
    """Tests that are mutants of crashes."""
    least_pay: Share = 0.25
    """The reward of a crash that behaves like many earlier ones."""
    refit_after: Share = omitted_unless_set(0.1)
    """The share of its tests that must be new for the trees to grow again."""


class Screening(Strategy[ScreeningSettings]):
    """Fits extra trees to recent tests' rewards, and proposes the candidates that they favour."""

    settings_type = ScreeningSettings
    saved = stored_keys(
        crash_reward="_crash_reward",
        history="_history",
        examples="_examples",
        fitted_at="_fitted_at",
    )

    def __init__(self, context: Context, settings: ScreeningSettings) -> None:
        super().__init__(context, settings)
        # A crash is described by its descriptor, its final state, its steps and its return.
        size = context.environment.descriptor_size + context.environment.state_size + 2
        self._crash_reward = CrashReward(size, settings.least_pay)
        self._history = History(self.space, _REMEMBERED_TESTS)
        # A snapshot holds what the trees were fitted to, from which they grow again the same.
        self._examples: tuple[Array, Array] | None = None
        self._fitted_at = 0
        self._trees: Any = None

    @property
    def needs(self) -> Needs:
        """Results must carry each episode's behaviour descriptor."""
        return Needs(descriptors=True)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Proposes screened tests, and fills the batch with random ones."""
        screened = self.ask_screened(count)
        fresh = self.case_factory.fresh(count - len(screened), Phase.SEARCH)
        return Proposals.concatenate([screened, fresh]), {}

    def ask_screened(self, count: int) -> Proposals:
        """Issues up to `count` promising tests, or none until a crash has been rewarded."""
        if not (count and (tests := self._history.tests) and tests.reward.any()):
            return self.case_factory.nothing()
        self._fit_if_due()
        mutants = self._ask_mutants(self.rng.binomial(count, self.settings.mutant_share))
        return Proposals.concatenate([mutants, self._ask_generated(count - len(mutants))])

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        """Adds the batch's tests to the history."""
        self.learn(proposals, results)

    def learn(self, proposals: Proposals, results: Results) -> Array:
        """Adds tests to the history, whichever arm proposed them, and returns their rewards."""
        reward = self._crash_reward.reward(results, self.rng)
        self._history.add(proposals, results, reward)
        return reward

    def _fit_if_due(self) -> None:
        """Fits the trees anew if enough tests are new since the last fit, or after a restore."""
        history = self._history
        assert history.tests
        if history.told - self._fitted_at >= self.settings.refit_after * len(history.tests):
            self._examples = history.tests.features, history.tests.reward
            self._fitted_at, self._trees = history.told, None
        if self._trees is None:
            assert self._examples
            features, reward = self._examples
            # A leaf without a crash says little unless it is large enough to expect one.
            leaf = int(np.clip(len(reward) / np.count_nonzero(reward), *_LEAF_SIZES))
            self._trees = ExtraTreesRegressor(
                _TREES, min_samples_leaf=leaf, random_state=self._fitted_at % 2**32
            ).fit(features, reward)

    def _ask_generated(self, count: int) -> Proposals:
        """Issues up to `count` random inputs, chosen from many by their predicted reward."""
        if not count:
            return self.case_factory.nothing()
        drawn = self.case_factory.examples(count * self.settings.candidates, self.rng)
        inputs = np.unique(drawn, axis=0)
        inputs = inputs[self.case_factory.is_new(inputs)]
        chosen = self._choose_promising(inputs, np.full(len(inputs), NO_TEST), count)
        return self.case_factory.generated(inputs[chosen], generation=0)

    def _ask_mutants(self, count: int) -> Proposals:
        """Issues up to `count` mutants of crashes, chosen from many by their predicted reward."""
        tests = self._history.tests
        assert tests
        # Each lineage's crashes are drawn as often in all as a lone crash is.
        weights = tests.reward / np.maximum(self._history.crashes_of_lineage(), 1) ** 2
        size = count * self.settings.candidates
        parents = tests[self.rng.choice(len(tests), size, p=weights / weights.sum())]
        drafts = self.case_factory.drafts(parents)
        new = np.flatnonzero(self.case_factory.is_new(drafts, parents.env_seeds))
        chosen = new[self._choose_promising(drafts[new], parents.ids[new], count)]
        return self.case_factory.mutants(parents[chosen], drafts=drafts[chosen])

    def _choose_promising(self, inputs: Array, parents: Array, count: int) -> Array:
        """Returns the rows of `count` inputs, drawn by a power of their predicted reward.

        Taking the very best would find one crash again and again.
        """
        if not len(inputs):
            return np.zeros(0, dtype=np.int64)
        expected = self._trees.predict(self._history.features(inputs, parents))
        expected = np.minimum(expected, _PROMISING * expected.mean())
        keys = self.settings.greed * np.log(expected + 1e-9) + self.rng.gumbel(size=len(inputs))
        return np.asarray(np.argsort(-keys, kind="stable")[:count])


class CrashReward:
    """Rewards each crash that counts and has a new trajectory, and a new behaviour most."""

    saved = stored_keys(trajectories="_trajectories", moments="_moments", known="_known")

    def __init__(self, behaviour_size: int, least_reward: float) -> None:
        self._least_reward = least_reward
        self._trajectories = HashSet()
        self._moments = RunningMoments()
        self._known = Reservoir(_REMEMBERED_CRASHES, (behaviour_size,))

    def reward(self, results: Results, rng: np.random.Generator) -> Array:
        """Returns a reward from 0 to 1 for each test, and remembers the crashes."""
        assert results.descriptors is not None
        rows = np.flatnonzero(results.counted)
        rows = rows[self._trajectories.add(results.trajectory_hashes[rows])]
        reward = np.zeros(len(results))
        if len(rows):
            columns = [results.descriptors, results.final_states, results.steps, results.returns]
            behaviours = np.column_stack(columns)[rows]
            self._moments.add(behaviours)
            novelty = 1 / (1 + self._count_similar_crashes(behaviours))
            reward[rows] = self._least_reward + (1 - self._least_reward) * novelty
            self._known.add(behaviours, rng)
        return reward

    def _count_similar_crashes(self, behaviours: Array) -> Array:
        """Estimates how many earlier crashes, those of this batch included, behaved alike."""
        new, known = map(self._moments.standardise, (behaviours, self._known.rows))
        # Two standardised rows are on average twice their number of varying columns apart, squared.
        reach = _REACH**2 * 2 * max(1, np.ptp(np.vstack([new, known]), axis=0).astype(bool).sum())
        within = np.tril(cdist(new, new, "sqeuclidean") < reach, -1).sum(axis=1)
        before = (cdist(new, known, "sqeuclidean") < reach).sum(axis=1)
        return np.asarray(within + before * self._known.seen / max(1, len(known)))


@dataclass(frozen=True, kw_only=True, eq=False)
class HistoryEntries(Entries):
    """Entries with how their episodes went, their reward, and their features for the trees."""

    steps: Array
    crashed: Array
    reward: Array
    features: Array


class History:
    """The latest complete tests, in the order of their ids."""

    saved = stored_keys(tests="tests", told="told")

    def __init__(self, space: InputSpace, capacity: int) -> None:
        self._space, self._capacity = space, capacity
        self.tests: HistoryEntries | None = None
        self.told = 0

    def add(self, proposals: Proposals, results: Results, reward: Array) -> None:
        """Remembers a batch's complete tests with their rewards, and forgets the oldest ones."""
        added = HistoryEntries(
            **Entries.of(proposals, results).columns(),
            steps=results.steps,
            crashed=results.crashed,
            reward=reward,
            features=self.features(proposals.cases.inputs, proposals.parents),
        )[results.complete]
        self.told += len(added)
        self.tests = HistoryEntries.concatenate([self.tests, added] if self.tests else [added])
        self.tests = self.tests[-self._capacity :]

    def features(self, inputs: Array, parents: Array) -> Array:
        """Returns the features from which the trees predict each input's reward.

        They are the input, and for a mutant how its parent fared and where it first departs from
        it.
        """
        parent_features = np.full((len(inputs), 6), -1.0)
        if tests := self.tests:
            rows = np.searchsorted(tests.ids, parents).clip(max=len(tests) - 1)
            known = tests.ids[rows] == parents
            rows = rows[known]
            changes = np.abs(inputs[known] - tests.inputs[rows]) / self._space.scale
            parent_features[known] = np.column_stack(
                [
                    tests.crashed[rows],
                    tests.steps[rows],
                    tests.returns[rows],
                    self.crashes_of_lineage()[rows],
                    (changes > 0).argmax(axis=1),
                    changes.sum(axis=1),
                ]
            )
        return np.hstack([inputs, parent_features], dtype=np.float32)

    def crashes_of_lineage(self) -> Array:
        """Returns, for each remembered test, how many remembered crashes share its root."""
        assert self.tests
        _, lineages = np.unique(self.tests.roots, return_inverse=True)
        return np.bincount(lineages, self.tests.crashed)[lineages]
