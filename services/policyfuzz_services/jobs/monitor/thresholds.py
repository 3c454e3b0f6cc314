"""Sets a threshold for a rate of false alarms per episode, from the peaks of passing episodes."""

import math

import numpy as np
from scipy.stats import binom

from policyfuzz_services.domain.batches import Array

CONFIDENCE = 0.95


def passes_needed(rate: float) -> int:
    """With fewer, not even the highest peak would be a safe threshold."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate))


def threshold_for(peaks: Array, rate: float, roots: Array) -> float:
    """Returns the lowest peak that, at the confidence, at most `rate` of new episodes exceed.

    The plain quantile would break that promise every other time. Episodes with one of the `roots`
    are relatives; where they leave too little evidence, the threshold is the highest peak.
    """
    effect = _design_effect(peaks > np.quantile(peaks, 1 - rate), roots)
    independent = round(len(peaks) / effect)
    above = np.arange(independent)
    allowed = above[binom.cdf(above, independent, rate) <= 1 - CONFIDENCE].max(initial=0)
    return float(np.sort(peaks)[::-1][int(allowed * effect)])


def _design_effect(alarms: Array, roots: Array) -> float:
    """How many episodes count as one independent episode, since relatives raise alarms alike."""
    deviations = alarms - alarms.mean()
    of_families = np.bincount(np.unique(roots, return_inverse=True)[1], deviations)
    return max(1.0, float(of_families @ of_families / max(deviations @ deviations, 1e-9)))
