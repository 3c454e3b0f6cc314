"""Diversity that compares: all campaigns' crashes are clustered together, equally many of each.

Each campaign gives m random distinct crashes: the smallest count among those with at least 10, and
at most 200. PCA and k-means sort them into min(50, m) clusters, and a campaign scores the number
that it reaches. For behaviour a row is the last 25 states, standardised.

Input and Output Diversity: how many clusters one campaign's crashes form.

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
from sklearn.preprocessing import StandardScaler

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import InputSpace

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


def measure_diversity(rows: Array) -> Clustering:
    """Accepts a larger number of clusters only if its silhouette beats the best by a fifth."""
    different = count_different(rows)
    if len(rows) <= 2 or different == 1:
        count = 1.0 if len(rows) >= 2 else np.nan
        return Clustering(count, np.nan, np.zeros(len(rows), dtype=int))
    points = project_with_pca(rows)
    best = _clustering(points, 2)
    for count in range(3, min(_MOST_CLUSTERS, len(rows) - 1, different) + 1):
        # No silhouette exceeds 1, so the rest of the scan could change nothing.
        if _REQUIRED_GAIN * best.silhouette > 1:
            break
        candidate = _clustering(points, count)
        if candidate.silhouette >= _REQUIRED_GAIN * best.silhouette:
            best = candidate
    return best


def pad_episodes(episodes: Sequence[Array]) -> Array:
    """One row for each episode: its states step by step, then zeros up to the longest."""
    width = max((episode.size for episode in episodes), default=0)
    rows = np.zeros((len(episodes), width), dtype=np.float32)
    for row, episode in zip(rows, episodes, strict=True):
        row[: episode.size] = episode.ravel()
    return rows


def count_different(rows: Array) -> int:
    return len({hash((row + 0.0).tobytes()) for row in rows})


def project_with_pca(rows: Array) -> Array:
    # In float32, the covariance of episodes that are nearly alike is lost to rounding.
    centred = np.subtract(rows, rows.mean(axis=0, dtype=np.float64), dtype=np.float64)
    analysis = PCA(min(_COMPONENTS, *rows.shape), copy=False, random_state=SEED)
    return np.asarray(analysis.fit_transform(centred))


def cluster_with_kmeans(points: Array, count: int) -> Array:
    with warnings.catch_warnings():
        # Different rows may fall on one point when they are projected.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return np.asarray(KMeans(count, n_init=10, random_state=SEED).fit_predict(points))


def _clustering(points: Array, count: int) -> Clustering:
    labels = cluster_with_kmeans(points, count)
    if labels.min() == labels.max():
        return Clustering(1, np.nan, labels)
    with config_context(working_memory=_DISTANCES_MEGABYTES):
        return Clustering(count, float(silhouette_score(points, labels)), labels)


MOST_SAMPLED, LEAST_SAMPLED = 200, 10
ENDING_STEPS = 25
_MOST_CLUSTERS_COVERAGE = 50


@dataclass(frozen=True)
class Coverage:
    sample_size: int
    clusters: int
    covered: list[int]
    """For each campaign, the number of clusters that hold one of its crashes."""


def measure_coverage(samples: Sequence[Array]) -> Coverage:
    """Each sample holds a row for each crash, in random order.

    A campaign with very few crashes gives all it has, and does not shrink the others' samples.
    """
    enough = [len(sample) for sample in samples if len(sample) >= LEAST_SAMPLED]
    size = min(enough, default=LEAST_SAMPLED)
    parts = [sample[:size] for sample in samples]
    rows = np.concatenate(parts)
    clusters = min(_MOST_CLUSTERS_COVERAGE, size, count_different(rows))
    labels = (
        cluster_with_kmeans(project_with_pca(rows), clusters)
        if clusters > 1
        else np.zeros(len(rows))
    )
    by_campaign = np.split(labels, np.cumsum([len(part) for part in parts])[:-1])
    return Coverage(size, clusters, [len(np.unique(own)) for own in by_campaign])


def input_features(inputs: Array, space: InputSpace) -> Array:
    """Numbers count in units of their range, and categories are one-hot, having no order."""
    columns = []
    for values, coordinate, scale in zip(inputs.T, space.coordinates, space.scale, strict=True):
        if coordinate.kind == "categorical":
            codes = np.arange(coordinate.low or 0, (coordinate.high or 0) + 1)
            columns.append(values[:, None] == codes)
        else:
            columns.append(values[:, None] / scale)
    return np.hstack(columns, dtype=np.float64)


def last_states(states: Array) -> Array:
    """The last steps before a crash; a shorter episode repeats its first state."""
    return states[np.maximum(np.arange(len(states) - ENDING_STEPS, len(states)), 0)]


def ending_features(endings: Sequence[Array]) -> list[Array]:
    """Standardises each state value over all the campaigns, so that its unit does not matter."""
    together = np.concatenate(endings, dtype=np.float64)
    _, steps, size = together.shape
    if len(together):
        together = StandardScaler().fit_transform(together.reshape(-1, size))
    rows = together.reshape(-1, steps * size)
    return np.split(rows, np.cumsum([len(own) for own in endings])[:-1])
