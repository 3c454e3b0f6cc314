"""Failure rates and an exact upper bound from tests that were drawn by their risk.

In a *round*, independent random cases, the *candidates*, are each tested with a chance that was
fixed before the round began. A failure then stands for 1 / chance of the candidates. Nothing here
needs the share of cases in a stratum, or assumes that the chances were well chosen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaincinv, logsumexp

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.estimate.models import FailureRate
from policyfuzz_services.jobs.scores import Scores

# The share of the capital that the heaviest possible failure costs, and each bettor's capital.
_STAKES, _CAPITALS = np.array([[0.85], [0.3]]), np.array([0.75, 0.25])
_MIN_EFFECTIVE_FAILURES = 4


@dataclass(frozen=True, kw_only=True)
class Round:
    """The tests of one round. It ended with the candidate that gave its last test."""

    scores: Scores
    chances: Array
    """The chance with which each of the tests was taken."""
    least_chance: float
    """The least chance that any candidate could have had."""
    candidates: int

    @property
    def weights(self) -> Array:
        """The share of random cases that each test stands for."""
        tests = len(self.chances)
        # With a fixed number of tests, tests / candidates would overrate the share that is taken.
        taken = (tests - 1) / (self.candidates - 1) if tests > 1 else 1 / self.candidates
        return np.asarray(taken / (tests * self.chances))


def weighted_rate(weights: Array, heaviest: float, typical: float = 0.0) -> FailureRate:
    """Returns the sum of the failures' weights, with Fay and Feuer's gamma interval.

    The upper end allows for one more failure of the weight `heaviest`. The variance is at least
    that of failures which all have the weight `typical`.
    """
    rate = float(weights.sum())
    variance = max(float(weights @ weights), rate * typical)
    low = _gamma_quantile(rate, variance, ALPHA / 2) if rate else 0.0
    high = _gamma_quantile(rate + heaviest, variance + heaviest**2, 1 - ALPHA / 2)
    return FailureRate(rate=min(rate, 1), low=min(low, 1), high=min(high, 1))


def are_enough(weights: Array) -> bool:
    """Returns whether failures of these weights are enough to tell how heavy the next may be."""
    return bool(weights.sum() ** 2 > _MIN_EFFECTIVE_FAILURES * (weights @ weights))


def equivalent_tests(rate: FailureRate) -> int | None:
    """Returns how many plain random cases give an interval as narrow; None for a rate of 0."""

    def excess(failures: float) -> float:
        """Returns how much wider the interval is if the plain cases hold so many failures."""
        low, high = gammaincinv([failures, failures + 1], [ALPHA / 2, 1 - ALPHA / 2]) / failures
        return float(high - low - (rate.high - rate.low) / rate.rate)

    return round(brentq(excess, 1e-9, 1e12) / rate.rate) if rate.rate else None


def upper_bound(rounds: Sequence[Round], different_share: float = 1.0) -> float:
    """Returns a 97.5% upper bound on the failure rate that assumes nothing.

    A bettor stakes on each candidate that it will not fail, at odds that are fair if the rate is
    m. By Ville's inequality, the capital ever grows 40-fold with a chance of at most 2.5% if the
    rate is m or more. The bound is the least m at which it has. That holds for any number of
    tests, however each round was chosen from the earlier ones, and however often one looks.

    Only the `different_share` of the candidates count, if some episodes were identical.
    """

    def excess(rate: float) -> float:
        """Returns the logarithm of the capital over the one that refutes `rate`."""
        capitals = different_share * sum(_log_gains(round_, rate) for round_ in rounds)
        return float(logsumexp(capitals, b=_CAPITALS) + math.log(ALPHA / 2))

    rates = np.geomspace(1e-12, 1, 25)
    refuted = next((rate for rate in rates if excess(rate) > 0), None)
    return float(brentq(excess, 0, refuted, xtol=1e-15)) if refuted else 1.0


def _log_gains(round_: Round, rate: float) -> Array:
    """Returns the logarithm of the factor by which a round changes each bettor's capital."""
    # Among plain random cases every failure is of the heaviest kind, which calls for less.
    stakes = _STAKES * min(round_.least_chance, 0.5)
    # A refused case neither wins nor loses, on average.
    losses = (round_.scores.failed + rate * ~round_.scores.complete) / round_.chances
    losses = losses[losses > 0]
    wins = (round_.candidates - len(losses)) * np.log1p(stakes[:, 0] * rate)
    return np.asarray(wins + np.log1p(stakes * (rate - losses)).sum(axis=1))


def _gamma_quantile(mean: float, variance: float, share: float) -> float:
    """Returns a quantile of the gamma distribution with this mean and variance."""
    return float(gammaincinv(mean**2 / variance, share) * variance / mean)
