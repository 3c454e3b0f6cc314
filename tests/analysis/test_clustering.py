import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.metrics.analysis import clustering, falls
from policyfuzz_services.metrics.analysis.clustering import measure_diversity, pad_episodes
from policyfuzz_services.metrics.analysis.statistics import measure_overlap


def blobs(centres, each=5, noise=0.01):
    centres = np.array(centres, dtype=float).reshape(len(centres), -1)
    rows = np.repeat(centres, each, axis=0)
    return rows + np.random.default_rng(0).normal(0, noise, rows.shape)


def test_the_silhouette_of_four_points():
    # An outer point is 1 from its neighbour and 10.5 from the others; an inner one 1 and 9.5.
    found = measure_diversity(np.array([[0.0], [1.0], [10.0], [11.0]]))
    assert found.count == 2
    assert found.silhouette == pytest.approx((9.5 / 10.5 + 8.5 / 9.5) / 2)


def test_equidistant_blobs_are_counted():
    # With k of 4 corners split off, the silhouette is near .44, .67 and 1: each step gains a fifth.
    assert measure_diversity(blobs(np.eye(4))).count == 4


def test_a_better_silhouette_must_gain_a_fifth():
    assert measure_diversity(blobs([0, 1, 100])).count == 2


@pytest.mark.parametrize("seed", range(3))
def test_diversity_agrees_with_the_whole_scan_written_out(seed):
    rows = np.random.default_rng(seed).integers(1, 4, (14, 15)).astype(float)
    points = PCA(10, random_state=42).fit_transform(rows)
    scores = {
        k: silhouette_score(points, KMeans(k, n_init=10, random_state=42).fit_predict(points))
        for k in range(2, 14)
    }
    best = 2
    for k in range(3, 14):
        best = k if scores[k] >= 1.2 * scores[best] else best
    found = measure_diversity(rows)
    assert (found.count, found.silhouette) == (best, pytest.approx(scores[best]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("values", "count"), [([3] * 7, 1), ([3, 3, 3, 8], 2), ([0.0, -0.0] * 2, 1)]
)
def test_identical_rows(values, count):
    assert measure_diversity(np.array(values, dtype=float)[:, None]).count == count


def test_padding_is_at_the_end():
    rows = pad_episodes([np.array([[1, 2]]), np.array([[3, 4], [5, 6]])])
    assert rows.tolist() == [[1, 2, 0, 0], [3, 4, 5, 6]]


def test_jittering_one_crash_covers_one_cluster():
    places = np.arange(10.0)[:, None]
    found = clustering.measure_coverage(
        [places, blobs([3], each=150, noise=1e-4), places[:3], places[:0]]
    )
    assert (found.sample_size, found.clusters, found.covered) == (10, 10, [10, 1, 3, 0])


def test_more_crashes_do_not_buy_coverage():
    few = np.repeat(np.arange(6.0), 2)[:, None]
    assert clustering.measure_coverage([few, np.vstack([few, few + 100])]).covered == [6, 6]


@pytest.mark.parametrize(
    ("sizes", "covered"), [((0, 0), [0, 0]), ((1, 0), [1, 0]), ((2, 9), [1, 1])]
)
def test_coverage_of_no_crashes_and_of_identical_ones(sizes, covered):
    endings = [np.ones((size, clustering.ENDING_STEPS, 2)) for size in sizes]
    assert clustering.measure_coverage(clustering.ending_features(endings)).covered == covered


def test_categories_are_equally_far_apart_and_numbers_count_by_their_range():
    kind = Coordinate(name="kind", kind="categorical", low=1, high=3)
    space = InputSpace(coordinates=[kind, Coordinate.real("mass", 0, 200)])
    features = clustering.input_features(np.array([[1, 50.0], [3, 200.0]]), space)
    assert features.tolist() == [[1, 0, 0, 0.25], [0, 0, 1, 1]]


def test_endings_are_aligned_at_the_crash_and_free_of_units():
    assert clustering.last_states(np.arange(40)).tolist() == list(range(15, 40))
    assert clustering.last_states(np.array([7, 8])).tolist() == [7] * 24 + [8]
    low, high = clustering.ending_features([np.array([[[0, 0]]]), np.array([[[2, 2_000]]])])
    assert (low.tolist(), high.tolist()) == ([[-1, -1]], [[1, 1]])


def test_overlap_and_its_expectation():
    corpus = np.arange(10)
    repeat = {
        "a": (corpus, np.array([0, 1, 2, 3])),
        # Inputs 10 and 11 are not in every corpus, so they do not count.
        "b": (np.arange(12), np.array([2, 3, 4, 5, 6, 11])),
        "c": (corpus, np.array([3])),
    }
    found = measure_overlap([repeat, repeat])
    assert (found.corpus, found.totals) == (20, {"a": 8, "b": 10, "c": 2})
    assert {r.strategies: (r.observed, r.expected) for r in found.regions} == {
        ("b",): (6, pytest.approx(20 * 0.6 * 0.5 * 0.9)),
        ("a",): (4, pytest.approx(20 * 0.4 * 0.5 * 0.9)),
        ("a", "b"): (2, pytest.approx(20 * 0.4 * 0.5 * 0.9)),
        ("a", "b", "c"): (2, pytest.approx(20 * 0.4 * 0.5 * 0.1)),
    }
    first = found.pairs[0]
    assert (first.strategies, first.observed, first.expected) == (("a", "b"), 4, 20 * 0.4 * 0.5)


def walker_states(steps, tilt=0.0, speed=0.3, feet=(1, 1), lidar=1.0):
    state = np.ones(24)
    state[[0, 2, 8, 13, 20]] = tilt, speed, *feet, lidar
    return np.tile(state, (steps, 1))


def test_concepts_of_two_steps():
    first = walker_states(1, tilt=1.0, speed=0.0, feet=(0.5, 0), lidar=0.15)
    last = walker_states(1, tilt=-3.0, speed=-0.9, feet=(0, 0.4))
    found = falls.concept_heatmap(np.vstack([first, last]))
    assert found[:, -2] == pytest.approx([0.4, 0, 0, 1, 0.5, 0.5])
    assert found[:, -1] == pytest.approx([0, 1, 1, 0, 0, 1])
    assert found.shape == (6, 50) and np.isnan(found[:, :-2]).all()


def test_the_farthest_clusters_are_shown_by_a_typical_fall_and_a_near_unlike_one():
    forward = [1.0, 0.9, 1.15, 0.7, 1.4, 0.5, 1.6, 0.2, 2.4]
    tilts, labels = [*forward, 0.0, -2.0, -2.0], np.array([0] * 9 + [1, 2, 2])
    episodes = [walker_states(60, tilt) for tilt in tilts]
    many, copies = falls.contrasting_falls(np.arange(12) + 100, episodes, labels)
    # The median is 1.0, the nearest 35% are the first four, and 0.7 is least like 1.0.
    assert (many.size, list(many.heatmaps)) == (9, [100, 103])
    assert (copies.size, list(copies.heatmaps)) == (2, [110])
