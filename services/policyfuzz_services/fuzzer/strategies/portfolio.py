"""The default strategy, which spends the budget on failures of a new kind and on milder cases.

The portfolio starts with severe cases. Then several search strategies, its *arms*, share the
simulated steps, and what one does not use goes to the others. A crash earns 1 if its kind is new
and 0.25 if it is the mildest of its cause, and an arm's share follows its recent reward per step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.failure_kinds import FailureKinds, Failures, UnitCube
from policyfuzz_services.domain.records import Needs, Phase, Proposals, Results
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.fuzzer.case_factory import CaseFactory
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.strategies import crash_portfolio
from policyfuzz_services.fuzzer.strategies.cma_es import CmaEs
from policyfuzz_services.fuzzer.strategies.crash_portfolio import PortfolioSettings, build_arm
from policyfuzz_services.fuzzer.strategies.screening import Screening
from policyfuzz_services.fuzzer.strategies.severe import CORNERS_FIRST, Severe
from policyfuzz_services.fuzzer.strategy import Context, Notes, Strategy

# In the order in which they are asked. What one does not use goes to those after it.
_SHARES = {"milder": 0.15, "cma-es": 0.5, "screening": 0.05, "severe": 0.15, "random": 0.15}
_ARMS = list(_SHARES)
_MILDER_REWARD = 0.25
_SEVERE_BOOST, _SEVERE_FADING_TESTS = 12, 500
_COMMON_FAILURE_RATE, _LEAST_FAILURES = 0.001, 3

_ROUND_SIZE, _ROUNDS = 8, 2
_SLIDE_SHARE = 0.3

_MEMORY_TESTS = 4_096
_LEAST, _MOST = 0.4, 8.0
# An arm's yield is taken for the mean one, with the confidence of this much reward.
_PRIOR_REWARD = 2.0


class Portfolio(Strategy[PortfolioSettings]):
    """Shares each batch among five arms: milder, CMA-ES, screening, severe and random."""

    settings_type = PortfolioSettings
    reads_margins = True
    most_in_flight = CmaEs.most_in_flight
    saved = stored_keys(
        failure_kinds="_failure_kinds",
        milder="_shrinker",
        cma_es="_cma_es",
        screening="_screening",
        severe="_severe",
        shares="_shares",
        tests="_arm_tests",
        new="_arm_finds",
        random_failures="_random_failures",
    )

    @classmethod
    def for_settings(cls, settings: Mapping[str, Any]) -> type[Strategy[Any]]:
        """Returns `CrashPortfolio` if the settings name arms, and otherwise this class."""
        # Named arms ask for many crashes, rather than rare ones.
        return cls if settings.get("arms") is None else crash_portfolio.CrashPortfolio

    def __init__(self, context: Context, settings: PortfolioSettings) -> None:
        """Builds the arms' strategies, and gives each arm its usual share of the steps."""
        super().__init__(context, settings)
        self._failure_kinds = FailureKinds(context.environment)
        self._shrinker = FailureShrinker(self.case_factory, UnitCube(self.space))
        self._cma_es = build_arm(CmaEs, "cma-es", context, 0)
        self._screening = build_arm(Screening, "screening", context, 1, {"refit_after": 0.6})
        self._severe = build_arm(Severe, "severe", context, 2)
        self._shares = StepShares(np.array(list(_SHARES.values())))
        self._arm_tests, self._arm_finds = np.zeros((2, len(_ARMS)), dtype=np.int64)
        self._random_failures = 0
        self._has_disturbances = self._severe.is_disturbed

    @property
    def needs(self) -> Needs:
        """The data that results must carry, which is what the screening arm needs."""
        return self._screening.needs

    @property
    def _failures_are_common(self) -> bool:
        """Whether random cases fail often enough for a model to learn where."""
        enough = max(_LEAST_FAILURES, _COMMON_FAILURE_RATE * self._arm_tests[-1])
        return bool(self._random_failures >= enough)

    def ask(self, count: int) -> tuple[Proposals, Notes]:
        """Asks each arm in turn for its share, and fills the batch with random cases."""
        notes: Notes = {}

        def ask_searches(wanted: int) -> Proposals:
            """Asks the CMA-ES arm for tests, and keeps its notes with the batch."""
            proposals, notes["searches"] = self._cma_es.ask_searches(wanted)
            return proposals

        asks: list[Callable[[int], Proposals]] = [
            lambda wanted: self._shrinker.ask(wanted, self.rng),
            ask_searches,
            lambda wanted: self._screening.ask_screened(wanted if self._failures_are_common else 0),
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
        """Passes results to the arms, and credits each arm with its new and milder failures."""
        arms = notes["arms"]
        new, milder = self._failure_kinds.add(proposals.cases, results)
        self._shrinker.tell(proposals, results, self._failure_kinds.causes)
        self._screening.learn(proposals, results)
        self._cma_es.tell_searches(results[arms == _ARMS.index("cma-es")], notes["searches"])
        is_severe = arms == _ARMS.index("severe")
        self._severe.tell(proposals[is_severe], results[is_severe], {})
        is_spread = arms >= _ARMS.index("severe")
        self._cma_es.add_candidates(proposals[is_spread], results[is_spread])
        reward = results.counted * np.maximum(new, _MILDER_REWARD * milder)
        self._random_failures += int(results.counted[arms == _ARMS.index("random")].sum())
        self._shares.learn(arms, results.steps, reward)
        self._arm_tests += np.bincount(arms, minlength=len(_ARMS))
        self._arm_finds += np.bincount(arms[reward > 0], minlength=len(_ARMS))

    def remarks(self) -> list[str]:
        """Returns each arm's yield of new or milder failures, if `show_yields` is set."""
        if not self.settings.show_yields:
            return []
        what = "New or milder failures"
        return crash_portfolio.describe_yields(what, _ARMS, self._arm_finds, self._arm_tests)


class FailureShrinker:
    """The portfolio's arm `milder`: moves the mildest case of each cause of failure toward nominal.

    A lineage has one round of tests in flight, so that each round builds on the last.
    """

    saved = stored_keys(cases="_cases", rounds="_rounds", waiting="_waiting")

    def __init__(self, case_factory: CaseFactory, cube: UnitCube) -> None:
        self._case_factory, self._cube = case_factory, cube
        self._cases: Entries | None = None
        """The mildest case of each cause of failure, the very mildest first."""
        self._rounds: Array = np.arange(0)
        self._waiting: dict[int, int] = {}
        """The id of the last test that each lineage has in flight."""

    def tell(self, proposals: Proposals, results: Results, causes: Failures) -> None:
        """Updates the cases to shrink from any arm's results, and the causes known after them."""
        batch = Entries.of(proposals, results)
        self._waiting = {root: test for root, test in self._waiting.items() if test > batch.ids[-1]}
        cases = Entries.concatenate([self._cases, batch]) if self._cases else batch
        _, rows, places = np.intersect1d(cases.ids, causes.ids, return_indices=True)
        rows = rows[np.argsort(causes.sizes[places], kind="stable")]
        self._cases, self._rounds = cases[rows], np.pad(self._rounds, (0, len(batch)))[rows]

    def ask(self, count: int, rng: np.random.Generator) -> Proposals:
        """Issues up to `count` milder variants of the known failures that have rounds left."""
        if not (cases := self._cases):
            return self._case_factory.nothing()
        rows = np.flatnonzero((self._rounds < _ROUNDS) & ~np.isin(cases.roots, [*self._waiting]))
        rows = rows[np.sort(np.unique(cases.roots[rows], return_index=True)[1])]
        if not len(rows := np.repeat(rows, _ROUND_SIZE)[:count]):
            return self._case_factory.nothing()
        self._rounds = self._rounds + np.bincount(rows, minlength=len(cases)) / _ROUND_SIZE
        parents, cube = cases[rows], self._cube
        points = self._move_toward_nominal(cube.points(parents.inputs), rng)
        # What its relatives do without, it may do without all at once.
        are_kin = (parents.roots[::_ROUND_SIZE, None] == cases.roots).astype(np.float64)
        is_needless = are_kin @ (cube.points(cases.inputs) == cube.nominal) > 0
        first_points = cube.points(parents.inputs[::_ROUND_SIZE])
        points[::_ROUND_SIZE] = np.where(is_needless, cube.nominal, first_points)
        inputs = cube.inputs(points, parents.inputs)
        new = np.sort(np.unique(inputs, axis=0, return_index=True)[1])
        new = new[self._case_factory.is_new(inputs[new], parents.env_seeds[new])]
        proposals = self._case_factory.variants(parents[new], inputs[new])
        self._waiting |= zip(proposals.roots.tolist(), proposals.cases.ids.tolist(), strict=True)
        return proposals

    def _move_toward_nominal(self, points: Array, rng: np.random.Generator) -> Array:
        """Returns the points with some random coordinates reset to nominal, or moved toward it."""
        cube, column = self._cube, (len(points), 1)
        nominal = np.where(np.isnan(cube.nominal), points, cube.nominal)
        keys = np.where(points != nominal, rng.random(points.shape), np.inf)
        is_moved = keys <= np.maximum(keys.min(axis=1)[:, None], rng.uniform(0, 0.6, column))
        is_slid = (rng.random(column) < _SLIDE_SHARE) & ~cube.categorical
        slid = points + rng.uniform(0.05, 0.5, column) * (nominal - points)
        return np.where(is_moved, np.where(is_slid, slid, nominal), points)


class StepShares:
    """Shares the simulated steps among arms, by their usual shares and recent reward per step."""

    saved = stored_keys(tests="_tests", steps="_steps", reward="_reward")

    def __init__(self, usual: Array) -> None:
        self._usual = usual
        self._tests, self._steps, self._reward = np.zeros((3, len(usual)))

    def weights(self) -> Array:
        """Returns the arms' shares of the tests, up to a factor."""
        expected = self._steps * self._reward.sum() / max(self._steps.sum(), 1)
        yields = (self._reward + _PRIOR_REWARD) / (expected + _PRIOR_REWARD)
        mean_cost = (self._steps.sum() + 1) / (self._tests.sum() + 1)
        costs = (self._steps + mean_cost) / (self._tests + 1)
        return np.asarray(self._usual * np.clip(yields, _LEAST, _MOST) / costs)

    def learn(self, arms: Array, steps: Array, reward: Array) -> None:
        """Adds each test's steps and reward to the fading totals of its arm."""
        decay, size = np.exp(-len(arms) / _MEMORY_TESTS), len(self._usual)
        self._tests = decay * self._tests + np.bincount(arms, minlength=size)
        # An episode that was refused at its reset has cost something too.
        self._steps = decay * self._steps + np.bincount(arms, np.maximum(steps, 1), size)
        self._reward = decay * self._reward + np.bincount(arms, reward, size)
