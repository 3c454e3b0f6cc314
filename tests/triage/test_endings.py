import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.jobs.triage.endings import MOST_CLUSTERS, cluster_endings

SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize("count", [2, 10, 300])
@pytest.mark.parametrize("size", [1, 4])
def test_a_blob_or_an_even_stretch_is_one_mode(count, size):
    rng = np.random.default_rng(count)
    assert not cluster_endings(rng.normal(size=(count, size))).any()
    assert not cluster_endings(rng.uniform(0, 3.5, size=(count, size))).any()


@settings(max_examples=10)
@given(SEEDS, st.lists(st.integers(5, 200), min_size=2, max_size=4))
def test_separate_clumps_are_modes_however_unequal(seed, sizes):
    truth = np.repeat(np.arange(len(sizes)), sizes)
    labels = cluster_endings(
        2 * np.eye(4)[truth] + np.random.default_rng(seed).normal(0, 0.1, (len(truth), 4))
    )
    assert len(set(zip(truth, labels, strict=True))) == len(set(labels)) == len(sizes)


def test_a_valley_divides_clumps_that_touch():
    truth = np.arange(600) % 2
    labels = cluster_endings((2 * truth + np.random.default_rng(0).normal(0, 0.4, 600))[:, None])
    assert labels.max() == 1
    assert abs(np.corrcoef(truth, labels)[0, 1]) > 0.9


def test_modes_are_few_and_a_lone_crash_is_none():
    assert cluster_endings(np.repeat(5 * np.eye(10), 4, axis=0)).max() + 1 == MOST_CLUSTERS
    assert not cluster_endings(np.repeat([[0.0], [9.0]], [50, 1], axis=0)).any()
