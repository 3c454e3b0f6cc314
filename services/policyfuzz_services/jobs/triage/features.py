"""How crashes end: their last states, measured against ordinary episodes, and their modes."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import ks_2samp, kstwo
from sklearn.neighbors import NearestNeighbors

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.jobs.triage import Trait
from policyfuzz_services.jobs.triage.grouping import NEAR, group
from policyfuzz_services.metrics.analysis.coverage import ENDING_STEPS

NO_MODE = -1
_HALF_LIFE_STEPS = 3
_UNUSUAL_P = 0.01
_LEAST_UNIT = 0.25
_ENOUGH_FOR_REACH = 10
_TRAITS = 3


def overview(states: Array) -> Array:
    """States from all through an episode, as many as an ending has."""
    steps: Array = np.linspace(0, len(states) - 1, ENDING_STEPS).round().astype(int)
    return states[steps]


class EndingFeatures:
    """The modes of some crashes, and the means to place further crashes among them."""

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

        features = self._features(windows)
        self.modes = group(features)
        self._neighbours = NearestNeighbors(n_neighbors=1).fit(features)
        self._reach = np.inf
        if len(different := np.unique(features, axis=0)) >= _ENOUGH_FOR_REACH:
            loneliest = NearestNeighbors(n_neighbors=1).fit(different).kneighbors()[0].max()
            self._reach = max(2 * NEAR, loneliest)

    def place(self, windows: Sequence[Array]) -> Array:
        """Returns the mode of the nearest known ending, or `NO_MODE` if none is near."""
        if not len(windows):
            return np.zeros(0, dtype=np.int64)
        distances, rows = self._neighbours.kneighbors(self._features(np.array(windows)))
        return np.where(distances[:, 0] <= self._reach, self.modes[rows[:, 0]], NO_MODE)

    def oddness(self, mode: int, rows: Array) -> Array:
        """How far the endings `rows` lie from the middle of their mode."""
        middle = np.median(self._features(self.windows[self.modes == mode]), axis=0)
        return np.asarray(np.linalg.norm(self._features(self.windows[rows]) - middle, axis=1))

    def traits(self, mode: int) -> list[Trait]:
        """What differs most from the other modes, or for the only mode from ordinary episodes."""
        means = np.einsum("s,esv->ev", self._step_weights, self.windows)
        own = self.modes == mode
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
