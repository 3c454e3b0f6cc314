"""Two agents' outcomes on the same cases, compared by McNemar's exact test."""

import numpy as np
from typing_extensions import Self

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model

_POWER, _LEAST_LOSS = 0.8, 1e-12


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
