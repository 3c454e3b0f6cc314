"""What a limit claims, and the tests of that claim. Neither assumes anything of the curve's shape.

A *ray* is a grid of one coordinate's values, from nominal to one end of its range. Its *limit* is
the farthest value up to which the tests show the failure rate to be tolerable.

Each point of a ray begins two hypotheses: that the failure rate is more than tolerable throughout a
wide stretch from there, and that it is several times that throughout a narrow one. The limit is the
last point up to which all of them are rejected. To pass any true hypothesis, a limit must pass the
nearest one, so the chance of that is `ALPHA` however many there are (a fixed-sequence test).

A hypothesis is rejected once the likelihood ratio of a lower rate against it is high enough (Wald's
sequential test). By Ville's inequality that holds wherever the tests are placed and however often
the ratio is looked at, as long as the widths are fixed at the start, and whether a test counts is
settled before it runs.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.statistics import ALPHA

# The lower rates, as shares of the hypothesis's, and the share of `ALPHA` that each may spend.
_ALTERNATIVES, _ALPHA_SHARES = np.array([0.1, 0.5]), np.array([0.9, 0.1])
_WINDOW_FACTOR = 4
# Of the tests that the even coverage could have, the rest is kept for where some fail.
_PLANNED_SHARE = 0.8


@dataclass(frozen=True)
class Stretches:
    """The hypotheses that the failure rate is at least `rate` throughout a stretch of a ray.

    One stretch begins at each grid point, and is `points` grid points wide.
    """

    rate: float
    points: int

    def totals(self, counts: Array) -> Array:
        """Returns the sum over each stretch. Those near the end of the ray are shorter."""
        sums = np.append(0, np.cumsum(counts))
        ends = np.minimum(np.arange(len(counts)) + self.points, len(counts))
        return np.asarray(sums[ends] - sums[:-1])

    def rejects(self, tests: Array, failures: Array) -> Array:
        """Marks the stretches whose totals of tests and failures reject their hypothesis."""
        return np.asarray(failures <= allowed_failures(self.rate, tests))


@dataclass(frozen=True)
class Claim:
    """The two families of hypotheses that the tests must reject up to a ray's limit."""

    wide: Stretches
    narrow: Stretches

    @classmethod
    def for_budget(cls, budget: float, points: int, tolerate: float) -> Self:
        """Returns the claim with the narrowest stretches that `budget` tests can cover on a ray."""
        rates = tolerate, window_rate(tolerate)
        spare = _PLANNED_SHARE * (budget - passes_to_reject(tolerate))
        # A wide stretch has so many tests that even a good agent may fail in one of them.
        needed = tests_to_reject(tolerate, 0, 1), passes_to_reject(window_rate(tolerate))
        widths = [math.ceil(points * tests / max(spare, 1)) for tests in needed]
        # A ray of two points is one choice beside nominal, and neither speaks for the other.
        most = points if points > 2 else 1
        return cls(*map(Stretches, rates, (min(width, most) for width in widths)))

    def last_shown_point(self, tests: Array, failures: Array) -> int:
        """Returns the last point up to which every hypothesis is rejected, or -1."""
        wide, narrow = (
            stretches.rejects(stretches.totals(tests), stretches.totals(failures))
            for stretches in (self.wide, self.narrow)
        )
        return int(np.cumprod(wide & narrow).sum()) - 1


def window_rate(tolerate: float) -> float:
    """Returns the failure rate that a limit rules out even in a window, a narrow range."""
    return min(_WINDOW_FACTOR * tolerate, (1 + tolerate) / 2)


def tests_for_window(share: float, tolerate: float) -> float:
    """Returns the budget with which the narrow stretches are only `share` of a ray."""
    even = passes_to_reject(window_rate(tolerate)) / share
    return passes_to_reject(tolerate) + even / _PLANNED_SHARE


def passes_to_reject(rate: float) -> int:
    """Returns how many tests reject a hypothesis if none of them fails."""
    return int(tests_to_reject(rate, 0, 0))


def allowed_failures(rate: float, tests: Array) -> Array:
    """Returns the most failures with which so many tests reject a hypothesis; below 0 if none."""
    slopes, offsets = _rejection_boundaries(rate)
    return np.asarray(np.floor(np.multiply.outer(tests, slopes) - offsets).max(axis=-1))


def tests_to_reject(
    rate: float, tests: Array | int, failures: Array | int, expected: float = 0
) -> Array:
    """Returns how many more tests a hypothesis needs, if the share `expected` of them fails."""
    slopes, offsets = _rejection_boundaries(rate)
    lacking = np.add.outer(failures, offsets) - np.multiply.outer(tests, slopes)
    more = np.maximum(lacking, 0) / np.maximum(slopes - expected, 1e-12)
    return np.asarray(np.ceil(more.min(axis=-1)))


@functools.cache
def _rejection_boundaries(rate: float) -> tuple[Array, Array]:
    """Returns slopes and offsets: a test rejects if failures <= slope * tests - offset."""
    per_pass = np.log((1 - _ALTERNATIVES * rate) / (1 - rate))
    per_failure = per_pass - np.log(_ALTERNATIVES)
    return per_pass / per_failure, -np.log(ALPHA * _ALPHA_SHARES) / per_failure
