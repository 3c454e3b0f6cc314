"""Measures how varied crashes are, by PCA and k-means.

Input and Output Diversity count the clusters among one campaign's crashes. A row is a crash's raw
input, or its states padded with zeros. After PCA to 10 components, k-means runs for k from 2 to 20,
and a larger k is accepted if its mean silhouette is at least 1.2 times that of the last accepted
one. The count is undefined below 2 crashes, and 1 for 2 or for identical rows.

Coverage compares campaigns by clustering their crashes together. Each campaign gives m random
distinct crashes: the smallest count among those with at least 10, and at most 200. They are sorted
into min(50, m) clusters, and a campaign scores the number that it reaches. For behaviour a row is
the last 25 states, standardised.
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
MOST_SAMPLED, LEAST_SAMPLED = 200, 10
ENDING_STEPS = 25
_MOST_COVERAGE_CLUSTERS = 50


@dataclass(frozen=True)
class Clustering:
    """The clusters that some rows form."""

    count: float
    """The number of clusters; NaN with fewer than two rows."""
    silhouette: float
    labels: Array


def measure_diversity(rows: Array) -> Clustering:
    """Clusters the rows, and chooses the number of clusters by the silhouette score.

    A larger number is accepted only if its silhouette beats the best so far by a fifth.
    """
    different = count_distinct_rows(rows)
    if len(rows) <= 2 or different == 1:
        count = 1.0 if len(rows) >= 2 else np.nan
        return Clustering(count, np.nan, np.zeros(len(rows), dtype=int))
    points = project_with_pca(rows)
    best = _cluster_and_score(points, 2)
    for count in range(3, min(_MOST_CLUSTERS, len(rows) - 1, different) + 1):
        # No silhouette exceeds 1, so the rest of the scan could change nothing.
        if _REQUIRED_GAIN * best.silhouette > 1:
            break
        candidate = _cluster_and_score(points, count)
        if candidate.silhouette >= _REQUIRED_GAIN * best.silhouette:
            best = candidate
    return best


def pad_episodes(episodes: Sequence[Array]) -> Array:
    """Returns one row for each episode: its states step by step, then zeros up to the longest."""
    width = max((episode.size for episode in episodes), default=0)
    rows = np.zeros((len(episodes), width), dtype=np.float32)
    for row, episode in zip(rows, episodes, strict=True):
        row[: episode.size] = episode.ravel()
    return rows


def count_distinct_rows(rows: Array) -> int:
    return len({hash((row + 0.0).tobytes()) for row in rows})


def project_with_pca(rows: Array) -> Array:
    """Returns the rows projected on their first ten principal components, or on all of fewer."""
    # In float32, the covariance of episodes that are nearly alike is lost to rounding.
    centred = np.subtract(rows, rows.mean(axis=0, dtype=np.float64), dtype=np.float64)
    analysis = PCA(min(_COMPONENTS, *rows.shape), copy=False, random_state=SEED)
    return np.asarray(analysis.fit_transform(centred))


def cluster_with_kmeans(points: Array, count: int) -> Array:
    """Returns the label of each point among `count` clusters of a seeded k-means."""
    with warnings.catch_warnings():
        # Different rows may fall on one point when they are projected.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return np.asarray(KMeans(count, n_init=10, random_state=SEED).fit_predict(points))


def _cluster_and_score(points: Array, count: int) -> Clustering:
    """Returns the k-means clustering into `count` clusters, with its mean silhouette."""
    labels = cluster_with_kmeans(points, count)
    if labels.min() == labels.max():
        return Clustering(1, np.nan, labels)
    with config_context(working_memory=_DISTANCES_MEGABYTES):
        return Clustering(count, float(silhouette_score(points, labels)), labels)


@dataclass(frozen=True)
class Coverage:
    """How many of the clusters of all campaigns' crashes each campaign reaches."""

    sample_size: int
    clusters: int
    covered: list[int]
    """The number of clusters that hold one of a campaign's crashes, for each campaign."""


def measure_coverage(samples: Sequence[Array]) -> Coverage:
    """Clusters equally many crashes of each campaign together, and counts the clusters of each.

    Each sample holds a row for each crash of one campaign, in random order. A campaign with very
    few crashes gives all it has, and does not shrink the others' samples.
    """
    enough = [len(sample) for sample in samples if len(sample) >= LEAST_SAMPLED]
    size = min(enough, default=LEAST_SAMPLED)
    parts = [sample[:size] for sample in samples]
    rows = np.concatenate(parts)
    clusters = min(_MOST_COVERAGE_CLUSTERS, size, count_distinct_rows(rows))
    labels = np.zeros(len(rows))
    if clusters > 1:
        labels = cluster_with_kmeans(project_with_pca(rows), clusters)
    by_campaign = np.split(labels, np.cumsum([len(part) for part in parts])[:-1])
    return Coverage(size, clusters, [len(np.unique(part)) for part in by_campaign])


def input_features(inputs: Array, space: InputSpace) -> Array:
    """Returns inputs as rows to cluster: numbers in units of their range, categories one-hot."""
    columns = []
    for values, coordinate, scale in zip(inputs.T, space.coordinates, space.scale, strict=True):
        if coordinate.kind == "categorical":
            codes = np.arange(coordinate.low or 0, (coordinate.high or 0) + 1)
            columns.append(values[:, None] == codes)
        else:
            columns.append(values[:, None] / scale)
    return np.hstack(columns, dtype=np.float64)


def last_states(states: Array) -> Array:
    """Returns an episode's last `ENDING_STEPS` states; a shorter one repeats its first state."""
    return states[np.maximum(np.arange(len(states) - ENDING_STEPS, len(states)), 0)]


def ending_features(endings: Sequence[Array]) -> list[Array]:
    """Returns each campaign's last states as flat rows, standardised over all the campaigns."""
    together = np.concatenate(endings, dtype=np.float64)
    _, steps, size = together.shape
    if len(together):
        together = StandardScaler().fit_transform(together.reshape(-1, size))
    rows = together.reshape(-1, steps * size)
    return np.split(rows, np.cumsum([len(part) for part in endings])[:-1])
