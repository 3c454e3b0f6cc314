"""Confidence intervals, the paired comparison of two agents, and statistics of a stream.

SciPy is imported late, since it is slow to load and most users of a result only read it.
"""

import math

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model

ALPHA = 0.05

_POWER, _MIN_LOSS = 0.8, 1e-12

_MAX_MAGNITUDE = 1e15
_MAX_Z_SCORE = 1e3
_MIN_DEVIATION = 1e-9


class Difference(Model):
    """An estimated difference, with the bounds of its confidence interval."""

    estimate: float
    low: float
    high: float


def clopper_pearson_interval(
    failures: int, tests: int, alpha: float = ALPHA
) -> tuple[float, float]:
    """Returns the exact two-sided confidence interval of a failure rate.

    The interval is always two-sided, since choosing sides by the outcome would spoil its coverage.
    """
    from scipy.stats import binomtest

    if not tests:
        return 0.0, 1.0
    bounds = binomtest(failures, tests).proportion_ci(1 - alpha, "exact")
    return float(bounds.low), float(bounds.high)


def tests_needed_to_bound(rate: float) -> int:
    """Returns the fewest cases whose interval lies below `rate` if none of them fails."""
    return math.floor(math.log(ALPHA / 2) / math.log1p(-rate)) + 1


def rate_difference(broken: float, fixed: float, cases: float, alpha: float = ALPHA) -> Difference:
    """Returns the change of the failure rate on paired cases, with Tango's score interval.

    The change is (broken - fixed) / cases.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtri

    if not cases:
        return Difference(estimate=0, low=-1, high=1)
    z = -ndtri(alpha / 2)

    def upper(more: float, fewer: float) -> float:
        """Returns the upper bound of (more - fewer) / cases."""

        def excess(delta: float) -> float:
            """Returns the score test's slack at the difference `delta`, which is 0 at the bound."""
            b = (2 * cases - more + fewer) * delta - more - fewer
            root = math.sqrt(max(b * b + 8 * cases * fewer * delta * (1 - delta), 0))
            variance = cases * ((root - b) / (2 * cases) + delta * (1 - delta))
            return float(more - fewer - cases * delta + z * math.sqrt(max(variance, 0)))

        start = (more - fewer) / cases + 1e-12
        return 1.0 if more == cases else float(brentq(excess, start, 1))

    estimate = (broken - fixed) / cases
    return Difference(estimate=estimate, low=-upper(fixed, broken), high=upper(broken, fixed))


def mean_difference(differences: Array, alpha: float = ALPHA) -> Difference | None:
    """Returns the mean of paired differences with Student's interval; None for fewer than two."""
    from scipy.special import stdtrit

    if (count := len(differences)) < 2:
        return None
    mean = differences.mean()
    half = stdtrit(count - 1, 1 - alpha / 2) * differences.std(ddof=1) / math.sqrt(count)
    return Difference(estimate=mean, low=mean - half, high=mean + half)


class PairedOutcomes(Model):
    """Two agents' failures on the same cases, compared by McNemar's exact test."""

    cases: int
    before: int
    """The number of cases that the old agent fails."""
    after: int
    """The number of cases that the new agent fails."""
    fixed: int
    """The number of cases that only the old agent fails."""
    broken: int
    """The number of cases that only the new agent fails."""
    still_failing: int
    p_better: float
    """The one-sided p-value for the new agent being better."""
    p_worse: float
    """The one-sided p-value for the new agent being worse.

    Both p-values hold only if the cases were not picked by either agent's outcome.
    """

    @classmethod
    def of(cls, failed_before: Array, failed_after: Array) -> Self:
        """Compares two agents, given the masks of the cases that each fails."""
        fixed = int(np.sum(failed_before & ~failed_after))
        broken = int(np.sum(~failed_before & failed_after))
        return cls(
            cases=len(failed_before),
            before=int(failed_before.sum()),
            after=int(failed_after.sum()),
            fixed=fixed,
            broken=broken,
            still_failing=int(np.sum(failed_before & failed_after)),
            p_better=_mcnemar_p_value(fixed, fixed + broken),
            p_worse=_mcnemar_p_value(broken, fixed + broken),
        )

    def smallest_visible_loss(self, alpha: float) -> float | None:
        """Returns the smallest rise of the failure rate that the test detects with a power of 80%.

        Cases that change either way, as often as they did here, hide a rise. The result is None if
        even an agent that always fails would not be detected.
        """
        from scipy.optimize import brentq
        from scipy.stats import binom

        noise = min(self.fixed, self.broken) / max(self.cases, 1)

        def shortfall(loss: float) -> float:
            """Returns how far the test's power falls short of 80% at this rise of the rate."""
            changed = binom(self.cases, min(2 * noise + loss, 1))
            counts = np.arange(max(changed.ppf(1e-6), 1), changed.isf(1e-6) + 1)
            critical = binom.isf(alpha, counts, 0.5)
            detection_chance = binom.sf(critical, counts, (noise + loss) / (2 * noise + loss))
            return float(_POWER - changed.pmf(counts) @ detection_chance)

        max_loss = 1 - max(self.before / max(self.cases, 1), 2 * noise)
        if self.cases and max_loss > _MIN_LOSS and shortfall(max_loss) < 0 < shortfall(_MIN_LOSS):
            return float(brentq(shortfall, _MIN_LOSS, max_loss))
        return None


def clip_to_finite(values: Array) -> Array:
    """Returns the values as float64, clipped so that even an infinite state can be squared."""
    return np.asarray(np.fmax(np.fmin(values, _MAX_MAGNITUDE, dtype=np.float64), -_MAX_MAGNITUDE))


class RunningMoments:
    """The running mean and standard deviation of each column of a stream of rows."""

    def __init__(self) -> None:
        self._count = 0
        self._mean: Array = np.zeros(())
        self._variance: Array = np.zeros(())

    def add(self, rows: Array) -> None:
        """Updates the mean and the variance with more rows."""
        # Sums along a contiguous axis are many times faster when there are few columns.
        columns = clip_to_finite(np.ascontiguousarray(rows.T))
        self._count += len(rows)
        share = len(rows) / self._count
        shift = columns.mean(axis=-1) - self._mean
        self._mean = self._mean + share * shift
        pooled_variance = (1 - share) * self._variance + share * columns.var(axis=-1)
        self._variance = pooled_variance + share * (1 - share) * shift**2

    def standardise(self, rows: Array) -> Array:
        """Returns the rows as z-scores. A column that has not varied is only centred.

        Before the first `add`, the rows are returned as they are.
        """
        if not self._count:
            return clip_to_finite(rows)
        deviation = np.sqrt(self._variance)
        scale = np.where(deviation > _MIN_DEVIATION, deviation, 1.0)
        scores = (clip_to_finite(rows) - self._mean) / scale
        return np.asarray(np.clip(scores, -_MAX_Z_SCORE, _MAX_Z_SCORE))

    def get_state(self) -> tuple[int, Array, Array]:
        """Returns the count, the mean and the variance, for a checkpoint."""
        return self._count, self._mean, self._variance

    def set_state(self, state: tuple[int, Array, Array]) -> None:
        """Restores what `get_state` returned."""
        self._count, self._mean, self._variance = state


def _mcnemar_p_value(count: int, changed: int) -> float:
    """Returns the chance that `count` or more of the changed cases go one way by luck."""
    from scipy.stats import binomtest

    return float(binomtest(count, changed, alternative="greater").pvalue) if changed else 1.0
