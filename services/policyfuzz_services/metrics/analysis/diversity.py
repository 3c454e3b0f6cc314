"""Input and Output Diversity: how many clusters one campaign's crashes form.

A row is a crash's raw input, or its states padded with zeros. After PCA to 10 components, k-means
runs for k from 2 to 20, and a larger k is accepted if its mean silhouette is at least 1.2 times
that of the last accepted one. It is undefined below 2 crashes, and 1 for 2 or for identical rows.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn import config_context
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import silhouette_score

from policyfuzz_services.domain.batches import Array

SEED = 42
_COMPONENTS = 10
_MOST_CLUSTERS = 20
_REQUIRED_GAIN = 1.2
_DISTANCES_MEGABYTES = 64


@dataclass(frozen=True)
class Clustering:
    count: float
    """Not a number with fewer than two rows."""
    silhouette: float
    labels: Array


def diversity(rows: Array) -> Clustering:
    """Accepts a larger number of clusters only if its silhouette beats the best by a fifth."""
    different = count_different(rows)
    if len(rows) <= 2 or different == 1:
        count = 1.0 if len(rows) >= 2 else np.nan
        return Clustering(count, np.nan, np.zeros(len(rows), dtype=int))
    points = project(rows)
    best = _clustering(points, 2)
    for count in range(3, min(_MOST_CLUSTERS, len(rows) - 1, different) + 1):
        # No silhouette exceeds 1, so the rest of the scan could change nothing.
        if _REQUIRED_GAIN * best.silhouette > 1:
            break
        candidate = _clustering(points, count)
        if candidate.silhouette >= _REQUIRED_GAIN * best.silhouette:
            best = candidate
    return best


def padded(episodes: Sequence[Array]) -> Array:
    """One row for each episode: its states step by step, then zeros up to the longest."""
    width = max((episode.size for episode in episodes), default=0)
    rows = np.zeros((len(episodes), width), dtype=np.float32)
    for row, episode in zip(rows, episodes, strict=True):
        row[: episode.size] = episode.ravel()
    return rows


def count_different(rows: Array) -> int:
    return len({hash((row + 0.0).tobytes()) for row in rows})


def project(rows: Array) -> Array:
    # In float32, the covariance of episodes that are nearly alike is lost to rounding.
    centred = np.subtract(rows, rows.mean(axis=0, dtype=np.float64), dtype=np.float64)
    analysis = PCA(min(_COMPONENTS, *rows.shape), copy=False, random_state=SEED)
    return np.asarray(analysis.fit_transform(centred))


def cluster(points: Array, count: int) -> Array:
    with warnings.catch_warnings():
        # Different rows may fall on one point when they are projected.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return np.asarray(KMeans(count, n_init=10, random_state=SEED).fit_predict(points))


def _clustering(points: Array, count: int) -> Clustering:
    labels = cluster(points, count)
    if labels.min() == labels.max():
        return Clustering(1, np.nan, labels)
    with config_context(working_memory=_DISTANCES_MEGABYTES):
        return Clustering(count, float(silhouette_score(points, labels)), labels)
