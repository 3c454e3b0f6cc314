"""Splits endings into a few modes, or leaves them as one.

An index such as the silhouette cannot answer "one", and cuts an even stretch in two. So the
endings are cut into too many pieces, and neighbours are joined until all that remain stand apart.
Distances are in deviations of ordinary episodes.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import binom

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.metrics.analysis.clustering import cluster_with_kmeans, project_with_pca

MOST_MODES = 6
NEAR = 0.5
_FAR = 4.0
_FAR_SHARE = 0.05
_CLEAR_RADII = 4.0
_LEAST_CASES = 3
_PIECES = 16
_VALLEY_P = 0.001
_BAND = 0.2
_VALLEY_PLACES = np.linspace(0.3, 0.7, 5)


@dataclass(frozen=True, eq=False)
class _Group:
    rows: Array
    points: Array
    cases: int

    @cached_property
    def centre(self) -> Array:
        return np.asarray(self.points.mean(axis=0))

    @property
    def radius(self) -> float:
        return float(np.sqrt(self.points.var(axis=0).sum()))


def group(features: Array) -> Array:
    """Returns a mode for each row, numbered from 0. Equal rows are cases with one ending."""
    different, index, cases = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    labels = np.zeros(len(different), dtype=np.int64)
    if len(different) == 1:
        return labels[index.ravel()]
    points = project_with_pca(different)

    def group_of(rows: Array) -> _Group:
        return _Group(rows, points[rows], int(cases[rows].sum()))

    pieces = cluster_with_kmeans(points, min(_PIECES, len(points)))
    groups = [group_of(np.flatnonzero(pieces == piece)) for piece in np.unique(pieces)]
    while pair := _next_to_join(groups, len(points)):
        groups = [own for own in groups if own not in pair]
        groups.append(group_of(np.concatenate([own.rows for own in pair])))
    for label, own in enumerate(groups):
        labels[own.rows] = label
    return labels[index.ravel()]


def _next_to_join(groups: list[_Group], total: int) -> tuple[_Group, _Group] | None:
    pairs = sorted(itertools.combinations(groups, 2), key=lambda pair: _distance(*pair))
    alike = next((pair for pair in pairs if not _apart(*pair, total)), None)
    if alike or len(groups) <= MOST_MODES:
        return alike
    # Ward's criterion: the join that adds the least variance.
    return min(pairs, key=lambda p: _distance(*p) ** 2 / sum(1 / len(own.rows) for own in p))


def _distance(first: _Group, second: _Group) -> float:
    return float(np.linalg.norm(first.centre - second.centre))


def _apart(first: _Group, second: _Group, total: int) -> bool:
    distance = _distance(first, second)
    if distance < NEAR or min(first.cases, second.cases) < _LEAST_CASES:
        return False
    sizeable = min(len(first.rows), len(second.rows)) >= _FAR_SHARE * total
    return (
        (distance >= _FAR and sizeable)
        or distance >= _CLEAR_RADII * (first.radius + second.radius)
        or _has_valley(first, second)
    )


def _has_valley(first: _Group, second: _Group) -> bool:
    """Whether a band between the centres is emptier than the band around each, beyond chance."""
    axis = second.centre - first.centre
    places = (np.vstack([first.points, second.points]) - first.centre) @ axis / (axis @ axis)

    def least_count(middles: Array) -> int:
        return int((np.abs(places - middles[:, None]) <= _BAND).sum(axis=1).min())

    valley, peak = least_count(_VALLEY_PLACES), least_count(np.array([0.0, 1.0]))
    return bool(2 * valley < peak and binom.cdf(valley, valley + peak, 0.5) < _VALLEY_P)
