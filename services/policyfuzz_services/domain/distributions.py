"""The distributions of coordinates, each as a map from uniform numbers to its values."""

from collections.abc import Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array


def by_weight(shares: Array, weights: Sequence[float]) -> Array:
    """Returns indices. One with no weight is never drawn."""
    edges = np.cumsum(weights)
    last = np.flatnonzero(weights)[-1]
    return np.asarray(np.minimum(np.searchsorted(edges, shares * edges[-1], "right"), last))


def log_uniform(shares: Array, low: float, high: float) -> Array:
    return np.asarray(np.exp(np.log(low) + shares * (np.log(high) - np.log(low))))


def cut_normal(shares: Array, mean: float, deviation: float, low: float, high: float) -> Array:
    # Late, since SciPy would double the time that a worker takes to start.
    from scipy.special import ndtr, ndtri

    # In the lower tail, where small probabilities keep their digits.
    sign = -1 if low + high > 2 * mean else 1
    first, last = ndtr(sign * (np.array([low, high]) - mean) / deviation)
    return np.asarray(mean + sign * deviation * ndtri(first + shares * (last - first)))
