"""A lower bound on the failure rate that owes nothing to the margin.

Subset simulation misses failures that no falling margin leads to. Importance sampling from a wider
distribution meets some of those.
"""

import numpy as np
from scipy.special import logsumexp

from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.observations import Observe

_WIDTHS = np.array([1.5, 2.0, 3.0])
_RESAMPLES, _QUANTILE = 1_000, 0.01


def lower_bound(
    space: NormalSpace, observe: Observe, count: int, rng: np.random.Generator
) -> float:
    points = rng.choice(_WIDTHS, (count, 1)) * rng.standard_normal((count, space.dim))
    failed = observe(space.cases(points, space.draw(count))).failed
    squares = np.sum(points[failed] ** 2, axis=1, keepdims=True)
    # The logarithms of each wider density over the true one.
    ratios = squares * (1 - _WIDTHS**-2) / 2 - space.dim * np.log(_WIDTHS)
    weights = np.exp(-logsumexp(ratios, axis=1, b=1 / len(_WIDTHS))) if len(ratios) else np.zeros(0)
    resampled = [rng.poisson(1, len(weights)) @ weights for _ in range(_RESAMPLES)]
    return float(np.quantile(resampled, _QUANTILE)) / count
