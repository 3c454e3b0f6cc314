"""Statistics of a stream, which free a method from its environment's units.

Confidence intervals: of a rate, and of the differences between two agents on the same cases.

SciPy is imported late, since it is slow to load and most users of a result only read it.

Two agents' outcomes on the same cases, compared by McNemar's exact test.
"""

import math
from collections.abc import Iterator

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.records import Trajectories

ALPHA = 0.05


class Difference(Model):
    estimate: float
    low: float
    high: float


def clopper_pearson_interval(
    failures: int, tests: int, alpha: float = ALPHA
) -> tuple[float, float]:
    """Clopper and Pearson's, two-sided: choosing sides by the outcome would spoil the coverage."""
    from scipy.stats import binomtest

    if not tests:
        return 0.0, 1.0
    bounds = binomtest(failures, tests).proportion_ci(1 - alpha, "exact")
    return float(bounds.low), float(bounds.high)


def tests_needed_to_bound(rate: float) -> int:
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


_POWER, _LEAST_LOSS = 0.8, 1e-12


class PairedOutcomes(Model):
    cases: int
    before: int
    after: int
    """With `before`, how many of the cases each agent fails."""
    fixed: int
    broken: int
    still_failing: int
    p_better: float
    p_worse: float
    """One-sided. They hold only if the cases were not picked by either agent's outcome."""

    @classmethod
    def of(cls, failed_before: Array, failed_after: Array) -> Self:
        fixed = int(np.sum(failed_before & ~failed_after))
        broken = int(np.sum(~failed_before & failed_after))
        return cls(
            cases=len(failed_before),
            before=int(failed_before.sum()),
            after=int(failed_after.sum()),
            fixed=fixed,
            broken=broken,
            still_failing=int(np.sum(failed_before & failed_after)),
            p_better=_chance_of_as_many(fixed, fixed + broken),
            p_worse=_chance_of_as_many(broken, fixed + broken),
        )

    def smallest_visible_loss(self, alpha: float) -> float | None:
        """The rise of the failure rate that the test would find with a chance of 80%.

        Cases that change either way, as often as they did here, hide it. None if even an agent
        that always fails would not be found.
        """
        from scipy.optimize import brentq
        from scipy.stats import binom

        noise = min(self.fixed, self.broken) / max(self.cases, 1)

        def shortfall(loss: float) -> float:
            changed = binom(self.cases, min(2 * noise + loss, 1))
            counts = np.arange(max(changed.ppf(1e-6), 1), changed.isf(1e-6) + 1)
            critical = binom.isf(alpha, counts, 0.5)
            found = binom.sf(critical, counts, (noise + loss) / (2 * noise + loss))
            return float(_POWER - changed.pmf(counts) @ found)

        most = 1 - max(self.before / max(self.cases, 1), 2 * noise)
        is_visible = (
            self.cases and most > _LEAST_LOSS and shortfall(most) < 0 < shortfall(_LEAST_LOSS)
        )
        return float(brentq(shortfall, _LEAST_LOSS, most)) if is_visible else None


def _chance_of_as_many(count: int, changed: int) -> float:
    # Late, since SciPy is slow to import and most users of this module only read a result.
    from scipy.stats import binomtest

    return float(binomtest(count, changed, alternative="greater").pvalue) if changed else 1.0


_LARGEST = 1e15
_MOST_DEVIATIONS = 1e3
_LEAST_DEVIATION = 1e-9
_RECENT = 1_000


def clip_to_finite(values: Array) -> Array:
    """Returns float64 values that can be squared, although a state may be infinite."""
    return np.asarray(np.fmax(np.fmin(values, _LARGEST, dtype=np.float64), -_LARGEST))


def split_trajectories(paths: Trajectories, size: int) -> Iterator[Trajectories]:
    return (paths[start : start + size] for start in range(0, len(paths), size))


class RunningMoments:
    """The mean and the deviation of each column. One that has not varied is only centred."""

    def __init__(self) -> None:
        self._count = 0
        self._mean: Array = np.zeros(())
        self._variance: Array = np.zeros(())

    def add(self, rows: Array) -> None:
        # Sums along a contiguous axis are many times faster when there are few columns.
        columns = clip_to_finite(np.ascontiguousarray(rows.T))
        self._count += len(rows)
        share = len(rows) / self._count
        shift = columns.mean(axis=-1) - self._mean
        self._mean = self._mean + share * shift
        within = (1 - share) * self._variance + share * columns.var(axis=-1)
        self._variance = within + share * (1 - share) * shift**2

    def standardise(self, rows: Array) -> Array:
        """Before the first `add`, it returns the rows as they are."""
        if not self._count:
            return clip_to_finite(rows)
        deviation = np.sqrt(self._variance)
        scale = np.where(deviation > _LEAST_DEVIATION, deviation, 1.0)
        scores = (clip_to_finite(rows) - self._mean) / scale
        return np.asarray(np.clip(scores, -_MOST_DEVIATIONS, _MOST_DEVIATIONS))

    def get_state(self) -> tuple[int, Array, Array]:
        return self._count, self._mean, self._variance

    def set_state(self, state: tuple[int, Array, Array]) -> None:
        self._count, self._mean, self._variance = state


class Reservoir:
    """A uniform sample of the rows so far: those with the smallest random keys."""

    saved = ("seen", "rows", "_keys")

    def __init__(self, capacity: int, shape: tuple[int, ...]) -> None:
        self._capacity = capacity
        self.seen = 0
        self.rows: Array = np.zeros((0, *shape), dtype=np.float32)
        self._keys: Array = np.zeros(0)

    def add(self, rows: Array, rng: np.random.Generator) -> None:
        self.seen += len(rows)
        keys = np.append(self._keys, rng.random(len(rows)))
        kept = np.argsort(keys, kind="stable")[: self._capacity]
        if (kept >= len(self._keys)).any():
            self.rows, self._keys = np.concatenate([self.rows, rows])[kept], keys[kept]


class OutlierDetector:
    """Marks values above a fixed threshold or, with none, above most of the last 1,000."""

    saved = ("_recent",)

    def __init__(self, threshold: float | None, share: float) -> None:
        self._threshold = threshold
        self._share = share
        self._recent: Array = np.zeros(0)

    def observe(self, values: Array) -> Array:
        if self._threshold is not None:
            return values > self._threshold
        threshold = np.quantile(self._recent, 1 - self._share) if len(self._recent) else np.inf
        self._recent = np.append(self._recent, values)[-_RECENT:]
        return np.asarray(values > threshold)
