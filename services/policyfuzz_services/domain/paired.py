"""Two agents' outcomes on the same cases, compared by McNemar's exact test."""

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model


class Paired(Model):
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


def _chance_of_as_many(count: int, changed: int) -> float:
    # Late, since SciPy is slow to import and most users of this module only read a result.
    from scipy.stats import binomtest

    return float(binomtest(count, changed, alternative="greater").pvalue) if changed else 1.0
