"""How crashes end: their last states, measured against ordinary episodes, and clusters of those.

An index such as the silhouette cannot answer "one cluster", and cuts an even stretch in two. So the
endings are cut into too many pieces, and neighbours are joined until all that remain stand apart.
Distances are in standard deviations of ordinary episodes.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import binom, ks_2samp, kstwo

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.triage.models import Trait
from policyfuzz_services.metrics.analysis import clustering

MOST_CLUSTERS = 6
_HALF_LIFE_STEPS = 3
_UNUSUAL_P = 0.01
_LEAST_UNIT = 0.25
_TRAITS = 3
_NEAR, _FAR = 0.5, 4.0
_FAR_SHARE = 0.05
_CLEAR_RADII = 4.0
_LEAST_CASES = 3
_PIECES = 16
_VALLEY_P = 0.001
_BAND_HALF_WIDTH = 0.2
_VALLEY_PLACES = np.linspace(0.3, 0.7, 5)


def evenly_spaced_states(states: Array) -> Array:
    """Returns states from all through an episode, as many as an ending has."""
    steps: Array = np.linspace(0, len(states) - 1, clustering.ENDING_STEPS).round().astype(int)
    return states[steps]


class Endings:
    """The last states of some crashes, scaled by how much they vary in ordinary episodes.

    Args:
        states: The endings, of shape (episodes, steps, state size).
        ordinary: The `evenly_spaced_states` of random episodes, in the same layout.
    """

    def __init__(self, states: Array, ordinary: Array) -> None:
        self.states = states
        size = states.shape[2]
        usual = ordinary.reshape(-1, size).astype(np.float64)
        self._usual_mean = usual.mean(axis=0)
        # A value that hardly moves in ordinary episodes would drown out all the others.
        spread = states.reshape(-1, size).std(axis=0, dtype=np.float64)
        unit = np.maximum(usual.std(axis=0), _LEAST_UNIT * spread)
        is_unusual = _unusual_before_crashes(states, usual, len(ordinary))
        self._scale = np.divide(is_unusual, unit, out=np.zeros(size), where=unit > 0)
        weights = 0.5 ** (np.arange(clustering.ENDING_STEPS)[::-1] / _HALF_LIFE_STEPS)
        self._step_weights = weights / weights.sum()

    def cluster_labels(self) -> Array:
        """Returns a label for each ending, such that clearly different ones differ in it."""
        scaled = (self.states - self._usual_mean) * self._scale
        weighted = scaled * np.sqrt(self._step_weights)[:, None]
        return cluster_endings(weighted.reshape(len(self.states), -1))

    def traits(self, members: Array) -> list[Trait]:
        """Returns the state values in which the endings in a mask differ most from the others.

        If the mask holds them all, they are compared with ordinary episodes.
        """
        means = np.einsum("s,esv->ev", self._step_weights, self.states)
        mean = means[members].mean(axis=0)
        contrast = mean - (self._usual_mean if members.all() else means[~members].mean(axis=0))
        indices = np.argsort(-np.abs(contrast * self._scale), kind="stable")[:_TRAITS]
        return [Trait(index=i, mean=mean[i], ordinary=self._usual_mean[i]) for i in indices]


def cluster_endings(features: Array) -> Array:
    """Returns a cluster for each row, numbered from 0. Equal rows are cases with one ending."""
    different, index, cases = np.unique(features, axis=0, return_inverse=True, return_counts=True)
    labels = np.zeros(len(different), dtype=np.int64)
    if len(different) == 1:
        return labels[index.ravel()]
    points = clustering.project_with_pca(different)

    def make_cluster(rows: Array) -> _Cluster:
        """Returns the cluster of these rows, with their points and their count of cases."""
        return _Cluster(rows, points[rows], int(cases[rows].sum()))

    pieces = clustering.cluster_with_kmeans(points, min(_PIECES, len(points)))
    clusters = [make_cluster(np.flatnonzero(pieces == piece)) for piece in np.unique(pieces)]
    while pair := _next_pair_to_join(clusters, len(points)):
        clusters = [other for other in clusters if other not in pair]
        clusters.append(make_cluster(np.concatenate([pair[0].rows, pair[1].rows])))
    for label, joined in enumerate(clusters):
        labels[joined.rows] = label
    return labels[index.ravel()]


@dataclass(frozen=True, eq=False)
class _Cluster:
    """Some of the different endings, as points in the space of their principal components."""

    rows: Array
    points: Array
    cases: int
    """How many crashes have one of these endings."""

    @cached_property
    def centre(self) -> Array:
        """The mean of the points."""
        return np.asarray(self.points.mean(axis=0))

    @property
    def radius(self) -> float:
        """The root mean square distance of the points from their centre."""
        return float(np.sqrt(self.points.var(axis=0).sum()))


def _next_pair_to_join(clusters: list[_Cluster], total: int) -> tuple[_Cluster, _Cluster] | None:
    """Returns two clusters that should be one; None if all stand apart and are few enough."""
    pairs = sorted(itertools.combinations(clusters, 2), key=lambda pair: _centre_distance(*pair))
    alike = next((pair for pair in pairs if not _stand_apart(*pair, total)), None)
    if alike or len(clusters) <= MOST_CLUSTERS:
        return alike
    # Ward's criterion: the join that adds the least variance.
    return min(pairs, key=lambda p: _centre_distance(*p) ** 2 / sum(1 / len(c.rows) for c in p))


def _centre_distance(first: _Cluster, second: _Cluster) -> float:
    """Returns the Euclidean distance between the centres of two clusters."""
    return float(np.linalg.norm(first.centre - second.centre))


def _stand_apart(first: _Cluster, second: _Cluster, total: int) -> bool:
    """Returns whether two clusters, out of `total` endings, are clearly different."""
    distance = _centre_distance(first, second)
    if distance < _NEAR or min(first.cases, second.cases) < _LEAST_CASES:
        return False
    sizeable = min(len(first.rows), len(second.rows)) >= _FAR_SHARE * total
    return (
        (distance >= _FAR and sizeable)
        or distance >= _CLEAR_RADII * (first.radius + second.radius)
        or _has_valley(first, second)
    )


def _has_valley(first: _Cluster, second: _Cluster) -> bool:
    """Returns whether a band between two centres is significantly emptier than one around each."""
    axis = second.centre - first.centre
    places = (np.vstack([first.points, second.points]) - first.centre) @ axis / (axis @ axis)

    def emptiest_band_count(middles: Array) -> int:
        """Returns the fewest points that lie in a band around any of these middles."""
        return int((np.abs(places - middles[:, None]) <= _BAND_HALF_WIDTH).sum(axis=1).min())

    valley, peak = emptiest_band_count(_VALLEY_PLACES), emptiest_band_count(np.array([0.0, 1.0]))
    return bool(2 * valley < peak and binom.cdf(valley, valley + peak, 0.5) < _VALLEY_P)


def _unusual_before_crashes(endings: Array, usual: Array, usual_episodes: int) -> Array:
    """Returns a mask of the state values that are distributed otherwise before a crash.

    If none is, it marks them all. A value that only comes along, such as a colour, would otherwise
    split every mode.
    """
    moments = (endings[:, -1], endings[:, -clustering.ENDING_STEPS // 2])
    gaps = np.max([ks_2samp(states, usual, method="asymp").statistic for states in moments], axis=0)
    # The steps of one episode are not independent, so only episodes count.
    size = max(1, round(len(endings) * usual_episodes / (len(endings) + usual_episodes)))
    unusual = gaps > kstwo.isf(_UNUSUAL_P, size)
    return np.asarray(unusual if unusual.any() else ~unusual)
