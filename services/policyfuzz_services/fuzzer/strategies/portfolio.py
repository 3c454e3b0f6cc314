"""Portfolio: spends the budget on failures of a new kind, and on milder cases of known ones.

It starts with severe cases. Then its arms share the simulated steps, and what one does not use goes
to the others. A crash earns 1 if its kind is new and 0.25 if it is the mildest of its cause, and an
arm's share follows its recent reward per step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyfuzz_services.domain.failure_kinds import FailureKinds, UnitCube
from policyfuzz_services.domain.records import Needs, Phase, Proposals, Results
from policyfuzz_services.fuzzer.arms import PortfolioSettings as PortfolioSettings
from policyfuzz_services.fuzzer.arms import build_arm, yields_remark
from policyfuzz_services.fuzzer.initial import Notes
from policyfuzz_services.fuzzer.milder import Milder
from policyfuzz_services.fuzzer.models.step_shares import StepShares
from policyfuzz_services.fuzzer.strategies.cma_es import CmaEs
from policyfuzz_services.fuzzer.strategies.crash_portfolio import CrashPortfolio
from policyfuzz_services.fuzzer.strategies.screening import Screening
from policyfuzz_services.fuzzer.strategies.severe import CORNERS_FIRST, Severe
from policyfuzz_services.fuzzer.strategy import Context, Strategy

# In the order in which they are asked. What one does not use goes to those after it.
_SHARES = {"milder": 0.15, "cma-es": 0.5, "screening": 0.05, "severe": 0.15, "random": 0.15}
_ARMS = list(_SHARES)
_MILDER_REWARD = 0.25
_SEVERE_BOOST, _SEVERE_FADING_TESTS = 12, 500
_COMMON, _LEAST_FAILURES = 0.001, 3


class Portfolio(Strategy[PortfolioSettings]):
    settings_type = PortfolioSettings
    reads_margins = True
    most_in_flight = CmaEs.most_in_flight
    saved = (
        "_kinds",
        "_milder",
        "_cma_es",
        "_screening",
        "_severe",
        "_shares",
        "_tests",
        "_new",
        "_random_failures",
    )

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type[Strategy[Any]]:
        # Campaigns that began under the crash reward have their arms in their manifest.
        return cls if settings.get("arms") is None else CrashPortfolio

    def __init__(self, context: Context, settings: PortfolioSettings) -> None:
        super().__init__(context, settings)
        self._kinds = FailureKinds(context.environment)
        self._milder = Milder(self.case_factory, UnitCube(self.space))
        self._cma_es = build_arm(CmaEs, "cma-es", context, 0)
        self._screening = build_arm(Screening, "screening", context, 1, {"refit_after": 0.6})
        self._severe = build_arm(Severe, "severe", context, 2)
        self._shares = StepShares(np.array(list(_SHARES.values())))
        self._tests, self._new = np.zeros((2, len(_ARMS)), dtype=np.int64)
        self._random_failures = 0
        self._has_disturbances = bool(UnitCube(self.space).disturbances.any())

    @property
    def needs(self) -> Needs:
        return self._screening.needs

    @property
    def _are_common(self) -> bool:
        """Whether random cases fail often enough for a model to learn where."""
        return bool(self._random_failures >= max(_LEAST_FAILURES, _COMMON * self._tests[-1]))

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        notes: Notes = {}

        def ask_searches(wanted: int) -> Proposals:
            proposals, notes["searches"] = self._cma_es.ask_searches(wanted)
            return proposals

        asks: list[Callable[[int], Proposals]] = [
            lambda wanted: self._milder.ask(wanted, self.rng),
            ask_searches,
            lambda wanted: self._screening.ask_screened(wanted * self._are_common),
            self._severe.ask_severe,
        ]
        left = count - self.rng.binomial(count, self.settings.random_share)
        weights, batches = self._shares.weights(), []
        if self.case_factory.issued < CORNERS_FIRST:
            weights[:] = [name == "severe" for name in _ARMS]
        elif self._has_disturbances:
            # Their corners fail long before a local search gets there.
            fading = np.exp(-self.case_factory.issued / _SEVERE_FADING_TESTS)
            searching = weights[1:].sum()
            weights[_ARMS.index("severe")] *= 1 + _SEVERE_BOOST * fading
            # Known failures are still shrunk as much as usual.
            weights[1:] *= searching / weights[1:].sum()
        for arm, ask in enumerate(asks):
            batches.append(ask(self.rng.binomial(left, weights[arm] / weights[arm:].sum())))
            left -= len(batches[-1])
        batches.append(self.case_factory.fresh(count - sum(map(len, batches)), Phase.SEARCH))
        notes["arms"] = np.repeat(np.arange(len(_ARMS)), list(map(len, batches)))
        return Proposals.concatenate(batches), notes

    def tell(self, proposals: Proposals, results: Results, notes: Notes) -> None:
        arms = notes["arms"]
        new, milder = self._kinds.add(proposals.cases, results)
        self._milder.tell(proposals, results, self._kinds.causes)
        self._screening.learn(proposals, results)
        self._cma_es.tell_searches(results[arms == _ARMS.index("cma-es")], notes["searches"])
        is_severe = arms == _ARMS.index("severe")
        self._severe.tell(proposals[is_severe], results[is_severe], {})
        is_spread = arms >= _ARMS.index("severe")
        self._cma_es.add_explored(proposals[is_spread], results[is_spread])
        reward = results.counted * np.maximum(new, _MILDER_REWARD * milder)
        self._random_failures += int(results.counted[arms == _ARMS.index("random")].sum())
        self._shares.learn(arms, results.steps, reward)
        self._tests = self._tests + np.bincount(arms, minlength=len(_ARMS))
        self._new = self._new + np.bincount(arms[reward > 0], minlength=len(_ARMS))

    def remarks(self) -> list[str]:
        if not self.settings.show_yields:
            return []
        return yields_remark("New or milder failures", _ARMS, self._new, self._tests)
