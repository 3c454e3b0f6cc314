"""Confidence intervals: of a rate, and of the differences between two agents on the same cases.

SciPy is imported late, since it is slow to load and most users of a result only read it.
"""

import math

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model

ALPHA = 0.05


class Difference(Model):
    estimate: float
    low: float
    high: float


def interval(failures: int, tests: int, alpha: float = ALPHA) -> tuple[float, float]:
    """Clopper and Pearson's, two-sided: choosing sides by the outcome would spoil the coverage."""
    from scipy.stats import binomtest

    if not tests:
        return 0.0, 1.0
    bounds = binomtest(failures, tests).proportion_ci(1 - alpha, "exact")
    return float(bounds.low), float(bounds.high)


def tests_to_show(rate: float) -> int:
    """The fewest cases whose interval lies below `rate` if none of them fails."""
    return math.floor(math.log(ALPHA / 2) / math.log1p(-rate)) + 1


def rate_difference(broken: float, fixed: float, cases: float, alpha: float = ALPHA) -> Difference:
    """Tango's score interval of (broken - fixed) / cases, for paired outcomes."""
    from scipy.optimize import brentq
    from scipy.special import ndtri

    if not cases:
        return Difference(estimate=0, low=-1, high=1)
    z = -ndtri(alpha / 2)

    def upper(more: float, fewer: float) -> float:
        def excess(delta: float) -> float:
            b = (2 * cases - more + fewer) * delta - more - fewer
            root = math.sqrt(max(b * b + 8 * cases * fewer * delta * (1 - delta), 0))
            variance = cases * ((root - b) / (2 * cases) + delta * (1 - delta))
            return float(more - fewer - cases * delta + z * math.sqrt(max(variance, 0)))

        start = (more - fewer) / cases + 1e-12
        return 1.0 if more == cases else float(brentq(excess, start, 1))

    estimate = (broken - fixed) / cases
    return Difference(estimate=estimate, low=-upper(fixed, broken), high=upper(broken, fixed))


def mean_difference(differences: Array, alpha: float = ALPHA) -> Difference | None:
    """Student's interval of the mean; None for fewer than two pairs."""
    from scipy.special import stdtrit

    if (count := len(differences)) < 2:
        return None
    mean = differences.mean()
    half = stdtrit(count - 1, 1 - alpha / 2) * differences.std(ddof=1) / math.sqrt(count)
    return Difference(estimate=mean, low=mean - half, high=mean + half)
