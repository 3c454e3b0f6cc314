"""Sets a threshold for a rate of false alarms per episode, from the peaks of passing episodes."""

import math

import numpy as np
from scipy.stats import binom

from policyfuzz_services.core.batches import Array

CONFIDENCE = 0.95


def passes_needed(rate: float) -> int:
    """With fewer, not even the highest peak would be a safe threshold."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate))


def threshold_for(peaks: Array, rate: float) -> float:
    """Returns the lowest peak that, at the confidence, at most `rate` of new episodes exceed.

    The plain quantile would break that promise every other time.
    """
    above = np.arange(len(peaks))
    allowed = above[binom.cdf(above, len(peaks), rate) <= 1 - CONFIDENCE].max()
    return float(np.sort(peaks)[::-1][allowed])
