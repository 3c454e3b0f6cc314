"""The failure rate along a ray, as a hidden Markov model.

From one grid point to the next the log odds of failing drift upward, wander, and now and then jump.
So neighbours share their evidence, but a cliff or a window of failures is allowed for. The model
guides the tests and gives the likeliest limit. No claim rests on it; see claim.py.
"""

import functools
from dataclasses import dataclass

import numpy as np
from scipy.linalg import expm
from scipy.special import expit, log_expit, softmax

from policyfuzz_services.domain.batches import Array

_SPACING = 0.3
_FIFTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_LOG_ODDS = np.arange(-12, 6.01, _SPACING)
# Over a whole ray: the drift and the deviation of the log odds, and the expected jumps.
_SHAPES = ((0.5, 1.0, 0.05), (5.0, 2.5, 0.1), (15.0, 5.0, 0.2), (45.0, 12.0, 0.4), (0.0, 2.0, 1.0))


@dataclass(frozen=True)
class Curve:
    tolerable: Array
    """For each point, the probability that the rate is tolerable there and at all before it."""
    rates: Array
    """For each point, the 5%, 50% and 95% quantiles of the rate."""
    likely_rates: Array
    """For each point, five rates that are equally likely, in rising order."""

    def farthest(self, probability: float) -> int:
        """The last point up to which the rate is tolerable with that probability, or -1."""
        return int(np.sum(self.tolerable >= probability)) - 1


def fit(tests: Array, failures: Array, tolerate: float) -> Curve:
    logs = np.outer(failures, log_expit(_LOG_ODDS)) + np.outer(
        tests - failures, log_expit(-_LOG_ODDS)
    )
    likelihoods = np.maximum(np.exp(logs - logs.max(axis=1, keepdims=True)), 1e-200)
    # The share of each state's stretch of log odds that is tolerable.
    is_tolerable = np.clip((np.log(tolerate / (1 - tolerate)) - _LOG_ODDS) / _SPACING + 0.5, 0, 1)
    moves = _transitions(len(tests) - 1)
    shape = (len(tests), len(_SHAPES), len(_LOG_ODDS))
    forward, safe, backward, scales = np.empty(shape), np.empty(shape), np.ones(shape), []
    every = only_safe = np.full(shape[1:], 1 / len(_LOG_ODDS))
    for point, likelihood in enumerate(likelihoods):
        scales.append((every * likelihood).sum(axis=1, keepdims=True))
        forward[point] = every * likelihood / scales[-1]
        safe[point] = only_safe * likelihood * is_tolerable / scales[-1]
        every, only_safe = ((each[point, :, None] @ moves)[:, 0] for each in (forward, safe))
    for point in range(len(tests) - 1, 0, -1):
        ahead = backward[point] * likelihoods[point] / scales[point]
        backward[point - 1] = (moves @ ahead[:, :, None])[:, :, 0]
    weights = softmax(np.log(scales).sum(axis=0), axis=0)
    below = np.cumsum((weights * forward * backward).sum(axis=1), axis=1)
    quantiles = [(below < share).sum(axis=1) for share in (0.05, 0.5, 0.95, *_FIFTHS)]
    rates = expit(_LOG_ODDS[np.minimum(quantiles, len(_LOG_ODDS) - 1)]).T
    return Curve(
        tolerable=np.minimum.accumulate((weights * safe * backward).sum(axis=(1, 2))),
        rates=rates[:, :3],
        likely_rates=rates[:, 3:],
    )


@functools.cache
def _transitions(steps: int) -> Array:
    """For each shape, the chances of each state at the next point."""
    count, each = len(_LOG_ODDS), []
    for drift, deviation, jumps in _SHAPES:
        up, down = ((deviation / _SPACING) ** 2 + np.array([1, -1]) * drift / _SPACING) / 2
        rates = up * np.eye(count, k=1) + down * np.eye(count, k=-1) + jumps / count
        each.append(expm((rates - np.diag(rates.sum(axis=1))) / steps))
    return np.maximum(each, 0)
