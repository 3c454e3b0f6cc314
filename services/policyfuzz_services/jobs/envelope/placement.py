"""Chooses the points of a ray to test next: to show a limit, or to find where it lies.

The curve's model guides these choices. A poor one wastes tests, but cannot make a limit wrong.
"""

import numpy as np
from scipy.special import bdtr

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.envelope.claim import (
    Claim,
    Stretches,
    allowed_failures,
    passes_to_reject,
    tests_to_reject,
)
from policyfuzz_services.jobs.envelope.curve_model import Curve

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
