"""Importance sampling: rounds of random cases, of which the risky ones are tested more often.

The learned risk sorts cases into *strata*: the safer half, the safer half of the rest, and so on.
Each round is planned from the earlier ones, and its weight is fixed before any has run, so the
estimate is unbiased whatever the model has learned.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.estimate import weighted
from policyfuzz_services.jobs.estimate.learning import Learner, share_of_way
from policyfuzz_services.jobs.estimate.models import FailureRate, Stratum
from policyfuzz_services.jobs.estimate.weighted import Round
from policyfuzz_services.jobs.scores import ScoredCases, Scores

_HALVINGS = 10
_SHARES = 0.5 ** np.minimum(np.arange(1, _HALVINGS + 2), _HALVINGS)
"""The share of random cases that each stratum is meant to hold, the safest first."""
_REFERENCE_CASES = 30_000
_USUAL_HALVINGS, _MIN_GAIN_OF_OTHER_PLAN = 9, 1.3
_PLAIN_SHARES = (0.1, 0.4, 0.7)
_NOMINAL_GAIN = 20
"""A test of a round counts as much as so many plain random cases that ran before the learning."""
_CLOSE_CALLS_PER_FAILURE, _MIN_SHARE_OF_WAY = 2, 0.5
_MIN_SHARE_OF_CHECK = 0.2


@dataclass(frozen=True)
class _WeightedTests:
    """The tests of all rounds so far, with the share of random cases that each stands for."""

    scores: Scores
    weights: Array
    strata: Array
    """The stratum of each test, or -1 for one that ran before the learning."""


class ImportanceSampling:
    """Measures a failure rate in rounds, and learns the risk anew before each."""

    def __init__(
        self,
        learner: Learner,
        first: Scores,
        usual_margins: Array,
        rng: np.random.Generator,
        on_plain: Callable[[ScoredCases], None],
    ) -> None:
        """Makes a sampler that continues from the plain random cases `first`.

        `on_plain` is called with the tests that would have been taken in any stratum. Those are
        plain random cases too.
        """
        self._learner, self._usual_margins = learner, usual_margins
        self._rng, self._on_plain = rng, on_plain
        every = np.ones(len(first))
        self.rounds = [Round(scores=first, chances=every, least_chance=1, candidates=len(first))]
        self._strata = [np.full(len(first), -1)]

    def run_round(self, size: int, is_for_bound: bool) -> None:
        """Draws random cases, and takes each with its stratum's chance, until `size` are tested.

        A round for a bound draws most of its tests plainly, since a hidden region may be anywhere.
        """
        model, candidates = self._learner.fit(), self._learner.candidates()
        position, reference = self._learner.space.positions_of_points, np.zeros(0)
        while len(reference) < _REFERENCE_CASES:
            reference = np.append(reference, model.risks(position(next(candidates))))
        edges = np.quantile(reference, np.cumsum(_SHARES)[:-1])
        densities = self._plan(_PLAIN_SHARES[-1:] if is_for_bound else _PLAIN_SHARES)
        chances = densities / densities.max()
        parts, drawn, missing = [], 0, size
        while missing:
            points = next(candidates)
            strata, lots = (
                np.searchsorted(edges, model.risks(position(points))),
                self._rng.random(len(points)),
            )
            rows = np.flatnonzero(lots < chances[strata])[:missing]
            missing -= len(rows)
            drawn += len(points) if missing else int(rows[-1]) + 1
            parts.append((points[rows], strata[rows], lots[rows]))
        points, strata, lots = map(np.concatenate, zip(*parts, strict=True))
        scored, least = self._learner.test(points), float(chances.min())
        self._on_plain(scored[lots < least])
        self._strata.append(strata)
        self.rounds.append(
            Round(
                scores=scored.scores, chances=chances[strata], least_chance=least, candidates=drawn
            )
        )

    def rates(self, bound: float, plain: FailureRate) -> tuple[FailureRate, list[FailureRate]]:
        """Returns the rate of any failure and that of each check.

        `bound` is the exact upper bound, and `plain` the rate among the plain random cases.
        """
        tests = self._weighted_tests()
        failing = tests.weights[tests.scores.failed]
        heaviest = float(failing.max() if weighted.are_enough(failing) else tests.weights.max())
        # Close calls outnumber failures, and so show sooner that the model overlooks some.
        telling = tests.weights[self._failures_and_close_calls(tests)]
        typical = float(telling @ telling / telling.sum()) if len(failing) else 0.0
        overall = weighted.weighted_rate(failing, heaviest, typical)
        # The first plain cases weigh little, but may have met failures that the rounds have not.
        high = max(overall.high, plain.high) if plain.low > overall.rate else overall.high
        overall = overall.replace(high=max(min(high, bound), overall.rate))
        by_check = []
        for broken in tests.scores.broken.T:
            rate = weighted.weighted_rate(tests.weights[broken], heaviest, typical)
            # What the rounds may have missed could be of any check.
            high = overall.high - (overall.rate - rate.rate) if broken.any() else overall.high
            high = max(high, min(rate.high, overall.high))
            by_check.append(rate.replace(low=min(rate.low, overall.low), high=high))
        return overall, by_check

    def strata(self) -> list[Stratum]:
        """Returns what the rounds have found in each stratum, the safest first."""
        tests = self._weighted_tests()
        return [
            Stratum(
                share=share,
                tests=np.sum(is_within := (tests.strata == stratum) & tests.scores.complete),
                failures=np.sum(is_within & tests.scores.failed),
                rate=tests.weights[is_within & tests.scores.failed].sum(),
            )
            for stratum, share in enumerate(_SHARES)
        ]

    def _weighted_tests(self) -> _WeightedTests:
        """Joins the rounds. Later ones count more, by the square root rule of Owen and Zhou."""
        worths = [len(r.chances) * math.sqrt(number) for number, r in enumerate(self.rounds)]
        worths[0] = len(self.rounds[0].chances) / _NOMINAL_GAIN
        weights = np.concatenate([w * r.weights for w, r in zip(worths, self.rounds, strict=True)])
        scores = Scores.concatenate([round_.scores for round_ in self.rounds])
        # The rate is that among the cases which the environment does not refuse.
        total = sum(worths) * (weights[scores.complete].sum() / weights.sum())
        return _WeightedTests(scores, weights / total, np.concatenate(self._strata))

    def _failures_and_close_calls(self, tests: _WeightedTests) -> Array:
        """Marks the failures, and the tests that went farthest, and over half the way, to one."""
        scores, examples = tests.scores, self._learner.examples
        shares = share_of_way(scores.margins, self._usual_margins, examples)
        if examples.has_rule_margin.any():
            shares[~scores.has_rule_margin, 0] = 0
        marks, rates = scores.failed, tests.weights @ scores.broken
        rates = np.maximum(rates, _MIN_SHARE_OF_CHECK * (tests.weights @ marks))
        for share, rate in zip(np.nan_to_num(shares).T, rates, strict=True):
            rows = np.flatnonzero((share > _MIN_SHARE_OF_WAY) & scores.complete & ~scores.failed)
            rows = rows[np.argsort(-share[rows], kind="stable")]
            nearer = np.cumsum(tests.weights[rows]) - tests.weights[rows]
            marks[rows[nearer < _CLOSE_CALLS_PER_FAILURE * rate]] = True
        return marks

    def _plan(self, plain_shares: tuple[float, ...]) -> Array:
        """Returns the density of tests in each stratum that suits the rounds so far the best."""
        tests = self._weighted_tests()
        rows = np.flatnonzero(self._failures_and_close_calls(tests) & (tests.strata >= 0))
        # The heaviest alone would decide, although the model has since learned from it.
        rows = rows[np.argsort(tests.weights[rows], kind="stable")[:-1]]
        masses = np.bincount(tests.strata[rows], tests.weights[rows], len(_SHARES))

        def variance(densities: Array) -> float:
            """Returns a number in proportion to the variance of a round with these densities."""
            return float(np.sum(masses / densities))

        plans = [_densities(n, plain) for n in range(_HALVINGS + 1) for plain in plain_shares]
        best, usual = min(plans, key=variance), _densities(_USUAL_HALVINGS, plain_shares[0])
        return best if _MIN_GAIN_OF_OTHER_PLAN * variance(best) < variance(usual) else usual


def _densities(halvings: int, plain_share: float) -> Array:
    """Returns each stratum's tests over those that plain sampling would give it.

    The `plain_share` of the tests is drawn plainly. The others are shared equally among the
    safest `halvings` strata and all the riskier ones together.
    """
    shares = 0.5 ** np.minimum(np.arange(1, _HALVINGS + 2), halvings)
    return np.asarray(plain_share + (1 - plain_share) / ((halvings + 1) * shares))
