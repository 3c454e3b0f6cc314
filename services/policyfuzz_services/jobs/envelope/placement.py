"""A Bayesian model of the failure rate along a ray (one side of a coordinate), which places tests.

The model is a hidden Markov model: from one grid point to the next the log odds of failing drift
upward, wander, and now and then jump. So neighbours share their evidence, but a cliff or a window
of failures is allowed for. It gives the likeliest limit, and chooses the points to test next. No
claim rests on it (see claim.py): a poor choice wastes tests, but cannot make a limit wrong.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm
from scipy.special import bdtr, expit, log_expit, softmax

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.envelope.claim import (
    Claim,
    Stretches,
    allowed_failures,
    passes_to_reject,
    tests_to_reject,
)

_LOG_ODDS_SPACING = 0.3
_QUINTILE_MIDDLES = (0.1, 0.3, 0.5, 0.7, 0.9)
_LOG_ODDS = np.arange(-12, 6.01, _LOG_ODDS_SPACING)
# Over a whole ray: the drift and the deviation of the log odds, and the expected jumps.
_SHAPES = ((0.5, 1.0, 0.05), (5.0, 2.5, 0.1), (15.0, 5.0, 0.2), (45.0, 12.0, 0.4), (0.0, 2.0, 1.0))
CONFIDENCE = 0.95
_EXPLORING_SHARE, _CAUTIOUS_SHARE = 0.15, 0.5
_MIN_UNCERTAINTY = 0.04
# What any limit at all is worth, as a share of the ray.
_WORTH_OF_A_LIMIT = 0.5


@dataclass(frozen=True)
class Curve:
    """The posterior of the failure rate along a ray."""

    tolerable: Array
    """The probability that the rate is tolerable at each point and at all points before it."""
    rates: Array
    """The 5%, 50% and 95% quantiles of the rate at each point."""
    likely_rates: Array
    """Five equally likely rates at each point, in rising order."""

    def last_tolerable_point(self, probability: float) -> int:
        """Returns the last point up to which the rate is tolerable with that probability, or -1."""
        return int(np.sum(self.tolerable >= probability)) - 1


def fit_curve(tests: Array, failures: Array, tolerate: float) -> Curve:
    """Returns the posterior of a ray's failure curve, given each point's tests and failures."""
    logs = np.outer(failures, log_expit(_LOG_ODDS)) + np.outer(
        tests - failures, log_expit(-_LOG_ODDS)
    )
    likelihoods = np.maximum(np.exp(logs - logs.max(axis=1, keepdims=True)), 1e-200)
    # The share of each state's stretch of log odds that is tolerable.
    is_tolerable = np.clip(
        (np.log(tolerate / (1 - tolerate)) - _LOG_ODDS) / _LOG_ODDS_SPACING + 0.5, 0, 1
    )
    moves = _transition_matrices(len(tests) - 1)
    shape = (len(tests), len(_SHAPES), len(_LOG_ODDS))
    forward, safe, backward, scales = np.empty(shape), np.empty(shape), np.ones(shape), []
    every = only_safe = np.full(shape[1:], 1 / len(_LOG_ODDS))
    for point, likelihood in enumerate(likelihoods):
        scales.append((every * likelihood).sum(axis=1, keepdims=True))
        forward[point] = every * likelihood / scales[-1]
        safe[point] = only_safe * likelihood * is_tolerable / scales[-1]
        every, only_safe = ((chances[point, :, None] @ moves)[:, 0] for chances in (forward, safe))
    for point in range(len(tests) - 1, 0, -1):
        ahead = backward[point] * likelihoods[point] / scales[point]
        backward[point - 1] = (moves @ ahead[:, :, None])[:, :, 0]
    weights = softmax(np.log(scales).sum(axis=0), axis=0)
    below = np.cumsum((weights * forward * backward).sum(axis=1), axis=1)
    quantiles = [(below < share).sum(axis=1) for share in (0.05, 0.5, 0.95, *_QUINTILE_MIDDLES)]
    rates = expit(_LOG_ODDS[np.minimum(quantiles, len(_LOG_ODDS) - 1)]).T
    return Curve(
        tolerable=np.minimum.accumulate((weights * safe * backward).sum(axis=(1, 2))),
        rates=rates[:, :3],
        likely_rates=rates[:, 3:],
    )


@functools.cache
def _transition_matrices(steps: int) -> Array:
    """Returns, for each shape of curve, the chances of each state at a ray's next point."""
    count, matrices = len(_LOG_ODDS), []
    for drift, deviation, jumps in _SHAPES:
        up, down = (
            (deviation / _LOG_ODDS_SPACING) ** 2 + np.array([1, -1]) * drift / _LOG_ODDS_SPACING
        ) / 2
        rates = up * np.eye(count, k=1) + down * np.eye(count, k=-1) + jumps / count
        matrices.append(expm((rates - np.diag(rates.sum(axis=1))) / steps))
    return np.maximum(matrices, 0)


class Planner:
    """Plans the tests that would show a ray's claim up to some point, its target.

    `tests` and `failures` are those that count for the claim. `rates` has a row of equally likely
    failure rates for each point that may be the target.
    """

    def __init__(self, claim: Claim, tests: Array, failures: Array, rates: Array) -> None:
        self._claim, self._tests, self._failures, self._rates = claim, tests, failures, rates
        # The tests at the target serve a stretch that is the whole ray.
        partial = [family for family in (claim.wide, claim.narrow) if family.points < len(tests)]
        density = max(passes_to_reject(f.rate) / f.points for f in [*partial, claim.narrow])
        self._even = _shortfall_from_even_coverage(tests, density)

    @property
    def cost(self) -> float:
        """The approximate number of tests that the farthest target would take."""
        if not (count := len(self._rates)):
            return 0
        wide, expected = self._claim.wide, float(np.median(self._rates[-1]))
        known = wide.totals(self._tests)[count - 1], wide.totals(self._failures)[count - 1]
        return float(tests_to_reject(wide.rate, *known, expected) + self._even[:count].sum())

    def choose_target(self, allowance: float, shown: int) -> int:
        """Returns the grid point to aim `allowance` tests at, for the largest expected gain.

        The gain is how far the limit moves beyond `shown`, the last point established so far.
        """
        count = len(self._rates)
        at_target = np.floor(allowance - self._costs_before_targets()).astype(int)
        allowed, trials = self._allowed_failures_at_targets(at_target), np.maximum(at_target, 0)
        chances = bdtr(np.clip(allowed, 0, trials)[:, None], trials[:, None], self._rates)
        gains = np.arange(count) - (shown if shown >= 0 else -_WORTH_OF_A_LIMIT * len(self._tests))
        expected = gains * ((allowed >= 0) & (at_target >= 0)) * chances.mean(axis=1)
        return int(expected.argmax()) if expected.max(initial=0) > 0 else min(shown, count - 1)

    def plan_points(self, target: int, rng: np.random.Generator) -> Array:
        """Returns the grid points to test, in order, to establish a limit at `target`.

        The even coverage comes first, since what it finds may move the target.
        """
        points = np.arange(len(self._tests))
        even = self._even * (points <= target)
        more = np.zeros_like(even)
        for stretches in (self._claim.wide, self._claim.narrow):
            # From the target inward, since the tests there also serve the stretches before it.
            while (lacking := self._missing_passes(stretches, even + more)[: target + 1]).any():
                start = np.flatnonzero(lacking)[-1]
                inside = points[start : min(start + stretches.points, target + 1)]
                np.add.at(more, np.resize(inside, lacking[start]), 1)
        return np.concatenate(
            [rng.permutation(np.repeat(points, counts)) for counts in (even, more)]
        )

    def _missing_passes(self, stretches: Stretches, planned: Array) -> Array:
        """Returns the passes that each stretch would still lack after those planned."""
        known = stretches.totals(self._tests + planned), stretches.totals(self._failures)
        return tests_to_reject(stretches.rate, *known).astype(int)

    def _costs_before_targets(self) -> Array:
        """Returns, for each target, about how many tests the stretches that end before it take."""
        count, planned = len(self._rates), self._even.copy()
        # Each failure among the even tests calls for about 1 / rate more.
        expected = np.median(self._rates, axis=1) / self._claim.wide.rate
        costs = self._even[:count] * (1 + expected)
        for stretches in (self._claim.wide, self._claim.narrow):
            ended = max(count - stretches.points, 0)
            while (lacking := self._missing_passes(stretches, planned)[:ended]).any():
                start = np.flatnonzero(lacking)[0]
                planned[start + stretches.points - 1] += lacking[start]
                costs[start + stretches.points] += lacking[start]
        return np.asarray(np.cumsum(costs))

    def _allowed_failures_at_targets(self, at_target: Array) -> Array:
        """Returns how many of the tests at each target may fail, in the worst stretch it is in."""
        wide, targets = self._claim.wide, np.arange(len(self._rates))
        starts = np.maximum(targets[:, None] - np.arange(wide.points), 0)
        even = np.append(0, np.cumsum(self._even))
        planned = even[targets + 1, None] - even[starts] + at_target[:, None]
        allowed = allowed_failures(wide.rate, wide.totals(self._tests)[starts] + planned)
        return np.asarray((allowed - wide.totals(self._failures)[starts]).min(axis=1))


def _shortfall_from_even_coverage(tests: Array, density: float) -> Array:
    """Returns how many tests each point lacks of `density`, which may be a fraction."""
    wanted = np.diff(np.ceil(density * np.arange(len(tests) + 1) - 1e-9)).astype(int)
    return np.asarray(np.maximum(wanted - tests, 0))


def fair_allowance(costs: Array, budget: float) -> float:
    """Returns the cap on tests per ray (a side of a coordinate) that uses up the budget.

    A ray that costs less than the cap leaves its surplus to the others.
    """
    costs = np.sort(costs)
    shares = (budget - (np.cumsum(costs) - costs)) / np.arange(len(costs), 0, -1)
    return float(shares.max())


def limit_uncertainty(curve: Curve) -> float:
    """Returns a ray's weight in the search, by how little is known of where its limit lies."""
    width = curve.last_tolerable_point(1 - CONFIDENCE) - curve.last_tolerable_point(CONFIDENCE)
    return float(np.sqrt(max(width / len(curve.tolerable), _MIN_UNCERTAINTY**2)))


def draw_search_points(curve: Curve, count: int, rng: np.random.Generator) -> Array:
    """Returns `count` points at which tests would help to locate a ray's limit.

    This is Thompson sampling: most points lie where a limit drawn from the posterior lies, and a
    few anywhere before it.
    """
    last, shares = len(curve.tolerable) - 1, curve.tolerable
    # Only limits within the range need finding; tests at its end rule them out.
    drawn = rng.uniform(min(shares[-1], CONFIDENCE), 1, count)
    # The limit that is reported lies at the cautious end, so that end gets more of the tests.
    is_cautious = (rng.random(count) < _CAUTIOUS_SHARE) & (shares[-1] < CONFIDENCE)
    drawn = np.where(is_cautious, rng.uniform(0.8, CONFIDENCE, count), drawn)
    first_beyond = np.sum(shares >= drawn[:, None], axis=1)
    near = np.where(rng.random(count) < shares[-1], last, first_beyond)
    anywhere = rng.integers(
        1, min(curve.last_tolerable_point(1 - CONFIDENCE) + 3, last) + 1, size=count
    )
    return np.asarray(
        np.minimum(np.where(rng.random(count) < _EXPLORING_SHARE, anywhere, near), last)
    )
