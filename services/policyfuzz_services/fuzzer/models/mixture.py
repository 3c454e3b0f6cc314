"""A Gaussian mixture with full covariances that learns online, by stepwise EM."""

import math

import numpy as np

from policyfuzz_services.domain.batches import Array

STARTING_POINTS = 15
_FLOOR = 1e-5
_LEAST_EIGENVALUE = 1e-3
# The whitened points of one pass stay in the processor's cache.
_PASS_NUMBERS = 1 << 17
_LEAST_PASS = 256


class Mixture:
    saved = ("_weights", "_sums", "_squares", "_whitening", "_offsets", "_log_peaks")

    def __init__(self, components: int, rate: float) -> None:
        self._components = components
        self._rate = rate
        nothing: Array = np.zeros(0)
        self._weights = self._sums = self._squares = nothing
        self._whitening = self._offsets = self._log_peaks = nothing

    @property
    def started(self) -> bool:
        return len(self._weights) > 0

    def start(self, points: Array) -> None:
        """Centres component k on the points k to k + 14, which wrap around if they are too few."""
        count, size = self._components, points.shape[1]
        windows = points[np.add.outer(range(count), range(STARTING_POINTS)) % len(points)]
        self._weights = np.full(count, 1 / count)
        self._sums = windows.mean(axis=1) / count
        self._squares = windows.mT @ windows / (STARTING_POINTS * count)
        self._decompose(np.tile(np.eye(size), (count, 1, 1)))

    def log_density(self, points: Array, floored: bool) -> Array:
        """With `floored`, each weighted component counts as 1e-5 more, as published."""
        step = max(_LEAST_PASS, _PASS_NUMBERS // len(self._whitening))
        densities = np.empty(len(points))
        for start in range(0, len(points), step):
            logs = self._log_components(points[start : start + step])
            top = logs.max(axis=0)
            # Far smaller terms add nothing, and underflow takes exp's slow path.
            shares = np.exp(np.maximum(logs - top, -50.0))
            densities[start : start + step] = top + np.log(shares.sum(axis=0))
        return (
            np.logaddexp(densities, math.log(self._components * _FLOOR)) if floored else densities
        )

    def update(self, points: Array) -> None:
        """Learns the points in order, all with the responsibilities of the model as it is."""
        logs = np.logaddexp(self._log_components(points), math.log(_FLOOR))
        responsibilities = np.exp(logs - np.logaddexp.reduce(logs, axis=0))
        keep = 1 - self._rate
        shares = responsibilities * self._rate * keep ** np.arange(len(points))[::-1]
        kept = keep ** len(points)
        self._weights = kept * self._weights + shares.sum(axis=1)
        self._sums = kept * self._sums + shares @ points
        self._squares = kept * self._squares + (shares[:, None, :] * points.T) @ points
        means = self._means[:, :, None]
        self._decompose(self._squares / self._weights[:, None, None] - means * means.mT)

    @property
    def _means(self) -> Array:
        return np.asarray(self._sums / self._weights[:, None])

    def _decompose(self, covariances: Array) -> None:
        variances, axes = np.linalg.eigh(covariances)
        variances = np.maximum(variances, _LEAST_EIGENVALUE)
        whitening = np.ascontiguousarray(axes.mT / np.sqrt(variances)[:, :, None])
        self._whitening = whitening.reshape(-1, variances.shape[1])
        self._offsets = (whitening @ self._means[:, :, None]).reshape(-1, 1)
        self._log_peaks = np.log(self._weights) - np.log(2 * np.pi * variances).sum(axis=1) / 2

    def _log_components(self, points: Array) -> Array:
        """Returns the log of each weighted component's density: (components, points)."""
        whitened = self._whitening @ points.T
        whitened -= self._offsets
        whitened = whitened.reshape(self._components, -1, len(points))
        distances = np.einsum("kdn,kdn->kn", whitened, whitened)
        return np.asarray(self._log_peaks[:, None] - distances / 2)
