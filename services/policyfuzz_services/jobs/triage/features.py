"""How crashes end: their last states, measured against ordinary episodes."""

import numpy as np
from scipy.stats import ks_2samp, kstwo

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.triage.grouping import group
from policyfuzz_services.jobs.triage.models import Trait
from policyfuzz_services.metrics.analysis.clustering import ENDING_STEPS

_HALF_LIFE_STEPS = 3
_UNUSUAL_P = 0.01
_LEAST_UNIT = 0.25
_TRAITS = 3


def overview(states: Array) -> Array:
    """States from all through an episode, as many as an ending has."""
    steps: Array = np.linspace(0, len(states) - 1, ENDING_STEPS).round().astype(int)
    return states[steps]


class EndingFeatures:
    def __init__(self, windows: Array, ordinary: Array) -> None:
        """Both arrays are (episodes, steps, state size): endings, and overviews of random ones."""
        self.windows = windows
        size = windows.shape[2]
        usual = ordinary.reshape(-1, size).astype(np.float64)
        self._usual_mean = usual.mean(axis=0)
        # A value that hardly moves in ordinary episodes would drown out all the others.
        spread = windows.reshape(-1, size).std(axis=0, dtype=np.float64)
        unit = np.maximum(usual.std(axis=0), _LEAST_UNIT * spread)
        telling = _unusual(windows, usual, len(ordinary))
        self._scale = np.divide(telling, unit, out=np.zeros(size), where=unit > 0)
        weights = 0.5 ** (np.arange(ENDING_STEPS)[::-1] / _HALF_LIFE_STEPS)
        self._step_weights = weights / weights.sum()

    def split(self) -> Array:
        """Numbers the clearly different endings."""
        return group(self._features(self.windows))

    def traits(self, own: Array) -> list[Trait]:
        """What differs most from the other endings, or without any from ordinary episodes."""
        means = np.einsum("s,esv->ev", self._step_weights, self.windows)
        mean = means[own].mean(axis=0)
        contrast = mean - (self._usual_mean if own.all() else means[~own].mean(axis=0))
        telling = np.argsort(-np.abs(contrast * self._scale), kind="stable")[:_TRAITS]
        return [Trait(index=i, mean=mean[i], ordinary=self._usual_mean[i]) for i in telling]

    def _features(self, windows: Array) -> Array:
        scaled = (windows - self._usual_mean) * self._scale * np.sqrt(self._step_weights)[:, None]
        return np.asarray(scaled.reshape(len(windows), -1))


def _unusual(windows: Array, usual: Array, episodes: int) -> Array:
    """Marks the state values that are distributed otherwise before a crash; all, if none is.

    A value that only comes along, such as a colour, would otherwise split every mode.
    """
    before = (windows[:, -1], windows[:, -ENDING_STEPS // 2])
    gaps = np.max([ks_2samp(own, usual, method="asymp").statistic for own in before], axis=0)
    # The steps of one episode are not independent, so only episodes count.
    size = max(1, round(len(windows) * episodes / (len(windows) + episodes)))
    unusual = gaps > kstwo.isf(_UNUSUAL_P, size)
    return np.asarray(unusual if unusual.any() else ~unusual)
