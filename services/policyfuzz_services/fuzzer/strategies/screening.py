"""The portfolio's own arm: predicts each candidate's reward, and simulates only the promising."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field
from sklearn.ensemble import ExtraTreesRegressor

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Model, Real, omitted_unless_set
from policyfuzz_services.domain.records import NO_TEST, Needs, Phase, Proposals, Results
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.models.crash_reward import CrashReward, behaviour_size
from policyfuzz_services.fuzzer.models.history import History
from policyfuzz_services.fuzzer.strategy import Context, Share, Strategy

_MEMORY = 8_192
_TREES = 32
_LEAF_SIZES = (5, 20)
# Candidates beyond this many times the mean promise count alike, so that rarer failures get tests.
_PROMISING = 3.0


class ScreeningSettings(Model):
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
    settings_type = ScreeningSettings
    saved = ("_crash_reward", "_history", "_examples", "_fitted_at")

    def __init__(self, context: Context, settings: ScreeningSettings) -> None:
        super().__init__(context, settings)
        info = context.environment
        size = behaviour_size(info.descriptor_size, info.state_size)
        self._crash_reward = CrashReward(size, settings.least_pay)
        self._history = History(self.space, _MEMORY)
        # A snapshot holds what the trees were fitted to, from which they grow again the same.
        self._examples: tuple[Array, Array] | None = None
        self._fitted_at = 0
        self._trees: Any = None

    @property
    def needs(self) -> Needs:
        return Needs(descriptors=True)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        screened = self.ask_screened(count)
        fresh = self.case_factory.fresh(count - len(screened), Phase.SEARCH)
        return Proposals.concatenate([screened, fresh]), {}

    def ask_screened(self, count: int) -> Proposals:
        """Returns nothing while it remembers no crash."""
        if not (count and (tests := self._history.tests) and tests.reward.any()):
            return self.case_factory.nothing()
        self._fit_if_due()
        mutants = self._mutants(self.rng.binomial(count, self.settings.mutant_share))
        return Proposals.concatenate([mutants, self._generated(count - len(mutants))])

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        self.learn(proposals, results)

    def learn(self, proposals: Proposals, results: Results) -> Array:
        """Takes in tests, whoever proposed them, and returns what each was worth."""
        reward = self._crash_reward.reward(results, self.rng)
        self._history.add(proposals, results, reward)
        return reward

    def _fit_if_due(self) -> None:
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

    def _generated(self, count: int) -> Proposals:
        if not count:
            return self.case_factory.nothing()
        inputs = np.unique(
            self.case_factory.examples(count * self.settings.candidates, self.rng), axis=0
        )
        inputs = inputs[self.case_factory.is_new(inputs)]
        chosen = self._screened(inputs, np.full(len(inputs), NO_TEST), count)
        return self.case_factory.generated(inputs[chosen], generation=0)

    def _mutants(self, count: int) -> Proposals:
        tests = self._history.tests
        assert tests
        # Each lineage's crashes are drawn as often in all as a lone crash is.
        weights = tests.reward / np.maximum(self._history.crashes_of_lineage(), 1) ** 2
        size = count * self.settings.candidates
        parents = tests[self.rng.choice(len(tests), size, p=weights / weights.sum())]
        drafts = self.case_factory.drafts(parents)
        new = np.flatnonzero(self.case_factory.is_new(drafts, parents.env_seeds))
        chosen = new[self._screened(drafts[new], parents.ids[new], count)]
        return self.case_factory.mutants(parents[chosen], drafts=drafts[chosen])

    def _screened(self, inputs: Array, parents: Array, count: int) -> Array:
        """Draws by a power of the expected reward, since the best would repeat one crash."""
        if not len(inputs):
            return np.zeros(0, dtype=np.int64)
        expected = self._trees.predict(self._history.features(inputs, parents))
        expected = np.minimum(expected, _PROMISING * expected.mean())
        keys = self.settings.greed * np.log(expected + 1e-9) + self.rng.gumbel(size=len(inputs))
        return np.asarray(np.argsort(-keys, kind="stable")[:count])
