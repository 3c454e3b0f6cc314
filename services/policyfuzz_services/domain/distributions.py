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

    signed = _toward_lower_tail(mean, deviation, low, high)
    first, last = ndtr((np.array([low, high]) - mean) / signed)
    return np.asarray(mean + signed * ndtri(first + shares * (last - first)))


def cut_normal_shares(
    values: Array, mean: float, deviation: float, low: float, high: float
) -> Array:
    """The inverse of `cut_normal`."""
    from scipy.special import ndtr

    signed = _toward_lower_tail(mean, deviation, low, high)
    first, last = ndtr((np.array([low, high]) - mean) / signed)
    return np.asarray((ndtr((values - mean) / signed) - first) / (last - first))


def _toward_lower_tail(mean: float, deviation: float, low: float, high: float) -> float:
    """Mirrors the range into the tail where small probabilities keep their digits."""
    return -deviation if low + high > 2 * mean else deviation
