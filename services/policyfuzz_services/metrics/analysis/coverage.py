"""Diversity that compares: all campaigns' crashes are clustered together, equally many of each.

Each campaign gives m random distinct crashes: the smallest count among those with at least 10, and
at most 200. PCA and k-means sort them into min(50, m) clusters, and a campaign scores the number
that it reaches. For behaviour a row is the last 25 states, standardised.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.preprocessing import StandardScaler

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import InputSpace
from policyfuzz_services.metrics.analysis.diversity import cluster, count_different, project

MOST_SAMPLED, LEAST_SAMPLED = 200, 10
ENDING_STEPS = 25
_MOST_CLUSTERS = 50


@dataclass(frozen=True)
class Coverage:
    sample_size: int
    clusters: int
    covered: list[int]
    """For each campaign, the number of clusters that hold one of its crashes."""


def coverage(samples: Sequence[Array]) -> Coverage:
    """Each sample holds a row for each crash, in random order.

    A campaign with very few crashes gives all it has, and does not shrink the others' samples.
    """
    enough = [len(sample) for sample in samples if len(sample) >= LEAST_SAMPLED]
    size = min(enough, default=LEAST_SAMPLED)
    parts = [sample[:size] for sample in samples]
    rows = np.concatenate(parts)
    clusters = min(_MOST_CLUSTERS, size, count_different(rows))
    labels = cluster(project(rows), clusters) if clusters > 1 else np.zeros(len(rows))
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


def ending(states: Array) -> Array:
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
