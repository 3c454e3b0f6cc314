"""Chooses the points of a ray to test next: to show a limit, or to find where it lies.

The curve's model guides these choices. A poor one wastes tests, but cannot make a limit wrong.

The failure rate along a ray, as a hidden Markov model.

From one grid point to the next the log odds of failing drift upward, wander, and now and then jump.
So neighbours share their evidence, but a cliff or a window of failures is allowed for. The model
guides the tests and gives the likeliest limit. No claim rests on it; see claim.py.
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

_SPACING = 0.3
_FIFTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_LOG_ODDS = np.arange(-12, 6.01, _SPACING)
# Over a whole ray: the drift and the deviation of the log odds, and the expected jumps.
_SHAPES = ((0.5, 1.0, 0.05), (5.0, 2.5, 0.1), (15.0, 5.0, 0.2), (45.0, 12.0, 0.4), (0.0, 2.0, 1.0))


@dataclass(frozen=True)
class Curve:
    tolerable: Array
    """For each point, the probability that the rate is tolerable there and at all before it."""
    rates: Array
    """For each point, the 5%, 50% and 95% quantiles of the rate."""
    likely_rates: Array
    """For each point, five rates that are equally likely, in rising order."""

    def farthest(self, probability: float) -> int:
        """The last point up to which the rate is tolerable with that probability, or -1."""
        return int(np.sum(self.tolerable >= probability)) - 1


def fit_curve(tests: Array, failures: Array, tolerate: float) -> Curve:
    logs = np.outer(failures, log_expit(_LOG_ODDS)) + np.outer(
        tests - failures, log_expit(-_LOG_ODDS)
    )
    likelihoods = np.maximum(np.exp(logs - logs.max(axis=1, keepdims=True)), 1e-200)
    # The share of each state's stretch of log odds that is tolerable.
    is_tolerable = np.clip((np.log(tolerate / (1 - tolerate)) - _LOG_ODDS) / _SPACING + 0.5, 0, 1)
    moves = _transitions(len(tests) - 1)
    shape = (len(tests), len(_SHAPES), len(_LOG_ODDS))
    forward, safe, backward, scales = np.empty(shape), np.empty(shape), np.ones(shape), []
    every = only_safe = np.full(shape[1:], 1 / len(_LOG_ODDS))
    for point, likelihood in enumerate(likelihoods):
        scales.append((every * likelihood).sum(axis=1, keepdims=True))
        forward[point] = every * likelihood / scales[-1]
        safe[point] = only_safe * likelihood * is_tolerable / scales[-1]
        every, only_safe = ((each[point, :, None] @ moves)[:, 0] for each in (forward, safe))
    for point in range(len(tests) - 1, 0, -1):
        ahead = backward[point] * likelihoods[point] / scales[point]
        backward[point - 1] = (moves @ ahead[:, :, None])[:, :, 0]
    weights = softmax(np.log(scales).sum(axis=0), axis=0)
    below = np.cumsum((weights * forward * backward).sum(axis=1), axis=1)
    quantiles = [(below < share).sum(axis=1) for share in (0.05, 0.5, 0.95, *_FIFTHS)]
    rates = expit(_LOG_ODDS[np.minimum(quantiles, len(_LOG_ODDS) - 1)]).T
    return Curve(
        tolerable=np.minimum.accumulate((weights * safe * backward).sum(axis=(1, 2))),
        rates=rates[:, :3],
        likely_rates=rates[:, 3:],
    )


@functools.cache
def _transitions(steps: int) -> Array:
    """For each shape, the chances of each state at the next point."""
    count, each = len(_LOG_ODDS), []
    for drift, deviation, jumps in _SHAPES:
        up, down = ((deviation / _SPACING) ** 2 + np.array([1, -1]) * drift / _SPACING) / 2
        rates = up * np.eye(count, k=1) + down * np.eye(count, k=-1) + jumps / count
        each.append(expm((rates - np.diag(rates.sum(axis=1))) / steps))
    return np.maximum(each, 0)


CONFIDENCE = 0.95
_EXPLORING, _CAUTIOUS_SHARE = 0.15, 0.5
_LEAST_DOUBT = 0.04
# What any limit at all is worth, as a share of the ray.
_WORTH_OF_A_LIMIT = 0.5


class Planner:
    """Plans the tests that would show a ray's claim up to some point, its target."""

    def __init__(self, claim: Claim, tests: Array, failures: Array, rates: Array) -> None:
        """`tests` and `failures` are those that count.

        `rates` has a row of equally likely failure rates for each point that may be the target.
        """
        self._claim, self._tests, self._failures, self._rates = claim, tests, failures, rates
        # The tests at the target serve a stretch that is the whole ray.
        partial = [each for each in (claim.wide, claim.narrow) if each.points < len(tests)]
        density = max(passes_to_reject(s.rate) / s.points for s in [*partial, claim.narrow])
        self._even = _even_shortfall(tests, density)

    @property
    def cost(self) -> float:
        """About how many tests the farthest target would take."""
        if not (count := len(self._rates)):
            return 0
        wide, expected = self._claim.wide, float(np.median(self._rates[-1]))
        known = wide.totals(self._tests)[count - 1], wide.totals(self._failures)[count - 1]
        return float(tests_to_reject(wide.rate, *known, expected) + self._even[:count].sum())

    def target(self, allowance: float, shown: int) -> int:
        """Returns the point with which so many tests gain most, on average, over that `shown`."""
        count = len(self._rates)
        at_target = np.floor(allowance - self._costs_before()).astype(int)
        allowed, trials = self._allowed_at_target(at_target), np.maximum(at_target, 0)
        chances = bdtr(np.clip(allowed, 0, trials)[:, None], trials[:, None], self._rates)
        gains = np.arange(count) - (shown if shown >= 0 else -_WORTH_OF_A_LIMIT * len(self._tests))
        expected = gains * ((allowed >= 0) & (at_target >= 0)) * chances.mean(axis=1)
        return int(expected.argmax()) if expected.max(initial=0) > 0 else min(shown, count - 1)

    def places(self, target: int, rng: np.random.Generator) -> Array:
        """Returns the points that show the claim up to `target` if all pass, the urgent first.

        The even coverage comes first, since what it finds may move the target.
        """
        points = np.arange(len(self._tests))
        even = self._even * (points <= target)
        more = np.zeros_like(even)
        for stretches in (self._claim.wide, self._claim.narrow):
            # From the target inward, since the tests there also serve the stretches before it.
            while (lacking := self._lacking(stretches, even + more)[: target + 1]).any():
                start = np.flatnonzero(lacking)[-1]
                inside = points[start : min(start + stretches.points, target + 1)]
                np.add.at(more, np.resize(inside, lacking[start]), 1)
        return np.concatenate([rng.permutation(np.repeat(points, each)) for each in (even, more)])

    def _lacking(self, stretches: Stretches, planned: Array) -> Array:
        """Returns the passes that each stretch would still lack after those planned."""
        known = stretches.totals(self._tests + planned), stretches.totals(self._failures)
        return tests_to_reject(stretches.rate, *known).astype(int)

    def _costs_before(self) -> Array:
        """Returns, for each target, about how many tests the stretches that end before it take."""
        count, planned = len(self._rates), self._even.copy()
        # Each failure among the even tests calls for about 1 / rate more.
        expected = np.median(self._rates, axis=1) / self._claim.wide.rate
        costs = self._even[:count] * (1 + expected)
        for stretches in (self._claim.wide, self._claim.narrow):
            ended = max(count - stretches.points, 0)
            while (lacking := self._lacking(stretches, planned)[:ended]).any():
                start = np.flatnonzero(lacking)[0]
                planned[start + stretches.points - 1] += lacking[start]
                costs[start + stretches.points] += lacking[start]
        return np.asarray(np.cumsum(costs))

    def _allowed_at_target(self, at_target: Array) -> Array:
        """Returns how many of the tests at each target may fail, in the worst stretch it is in."""
        wide, targets = self._claim.wide, np.arange(len(self._rates))
        starts = np.maximum(targets[:, None] - np.arange(wide.points), 0)
        even = np.append(0, np.cumsum(self._even))
        planned = even[targets + 1, None] - even[starts] + at_target[:, None]
        allowed = allowed_failures(wide.rate, wide.totals(self._tests)[starts] + planned)
        return np.asarray((allowed - wide.totals(self._failures)[starts]).min(axis=1))


def _even_shortfall(tests: Array, density: float) -> Array:
    """Returns the tests that each point lacks of `density`, which may be a fraction."""
    wanted = np.diff(np.ceil(density * np.arange(len(tests) + 1) - 1e-9)).astype(int)
    return np.asarray(np.maximum(wanted - tests, 0))


def fair_allowance(costs: Array, budget: float) -> float:
    """Returns the most that a ray may take, if those that cost less leave it their rest."""
    costs = np.sort(costs)
    shares = (budget - (np.cumsum(costs) - costs)) / np.arange(len(costs), 0, -1)
    return float(shares.max())


def doubt(curve: Curve) -> float:
    """Returns a ray's weight in the search, by how little is known of where its limit lies."""
    width = curve.farthest(1 - CONFIDENCE) - curve.farthest(CONFIDENCE)
    return float(np.sqrt(max(width / len(curve.tolerable), _LEAST_DOUBT**2)))


def search_places(curve: Curve, count: int, rng: np.random.Generator) -> Array:
    """Thompson sampling: where a limit drawn from the posterior lies, and a few anywhere before."""
    last, shares = len(curve.tolerable) - 1, curve.tolerable
    # Only limits within the range need finding; tests at its end rule them out.
    drawn = rng.uniform(min(shares[-1], CONFIDENCE), 1, count)
    # The limit that is reported lies at the cautious end, so that end gets more of the tests.
    is_cautious = (rng.random(count) < _CAUTIOUS_SHARE) & (shares[-1] < CONFIDENCE)
    drawn = np.where(is_cautious, rng.uniform(0.8, CONFIDENCE, count), drawn)
    first_beyond = np.sum(shares >= drawn[:, None], axis=1)
    near = np.where(rng.random(count) < shares[-1], last, first_beyond)
    anywhere = rng.integers(1, min(curve.farthest(1 - CONFIDENCE) + 3, last) + 1, size=count)
    return np.asarray(np.minimum(np.where(rng.random(count) < _EXPLORING, anywhere, near), last))
