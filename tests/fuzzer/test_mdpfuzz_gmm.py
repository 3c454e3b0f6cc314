import numpy as np
import pytest
from scipy.stats import multivariate_normal

from policyfuzz_services.domain.records import Origin
from policyfuzz_services.fuzzer.strategies.mdpfuzz import (
    Freshness,
    FreshnessSettings,
    GaussianMixture,
)
from tests.fuzzer.scripted import HORIZON, lines, play, session_of, trajectories

MODES = pytest.mark.parametrize("settings", [{"fresh_below": 0.02}, {}], ids=["fixed", "relative"])


def family(count, seed=0):
    return np.random.default_rng(seed).normal(0, 0.01, (count, HORIZON + 1, 2))


def components(points, weights, means, covariances):
    parts = zip(weights, means, covariances, strict=True)
    return np.array([a * multivariate_normal(m, c).pdf(points) for a, m, c in parts]) + 1e-5


def starting_moments(points, count):
    windows = [points[k : k + 15] for k in range(count)]
    sums = np.array([window.mean(axis=0) for window in windows]) / count
    return np.full(count, 1 / count), sums, np.array([w.T @ w / 15 for w in windows]) / count


def test_a_batch_of_points_teaches_what_the_points_do_one_by_one():
    rng = np.random.default_rng(0)
    first, later, queries = rng.normal(size=(3, 40, 3)) * [1, 2, 0.001]
    mixture = GaussianMixture(4, 0.1)
    mixture.start(first)
    mixture.update(later)

    a, b, c = starting_moments(first, 4)
    densities = components(later, a, b / a[:, None], [np.eye(3)] * 4)
    for y, r in zip(later, (densities / densities.sum(axis=0)).T, strict=True):
        a = 0.9 * a + 0.1 * r
        b = 0.9 * b + 0.1 * np.outer(r, y)
        c = 0.9 * c + 0.1 * r[:, None, None] * np.outer(y, y)
    means = b / a[:, None]
    spectra = [np.linalg.eigh(c[k] / a[k] - np.outer(means[k], means[k])) for k in range(4)]
    covariances = [axes * np.maximum(values, 1e-3) @ axes.T for values, axes in spectra]
    due = components(queries, a, means, covariances).sum(axis=0)
    assert mixture.log_density(queries, floored=True) == pytest.approx(np.log(due))


def test_the_density_of_a_trajectory_is_the_product_over_its_steps():
    paths = np.random.default_rng(0).normal(size=(3, HORIZON + 1, 2)).astype(np.float32)
    model = Freshness(FreshnessSettings(fresh_below=0.02, update_below=1e-300))
    model.observe(trajectories(paths))

    def density(points, first):
        a, b, _ = starting_moments(first, 10)
        return components(points, a, b * 10, [np.eye(first.shape[1])] * 10).sum(axis=0)

    pairs = np.concatenate([paths[:, :-1], paths[:, 1:]], axis=2)
    singles = density(paths, paths[0])
    ratios = np.minimum(1, density(pairs, pairs[0]) / singles[:, :-1])
    due = np.log(singles[:, 0] * ratios.prod(axis=1))
    assert model.log_density(trajectories(paths)) == pytest.approx(due)


@MODES
def test_a_distant_trajectory_is_far_less_probable_until_it_is_learned(settings):
    model = Freshness(FreshnessSettings(**settings))
    model.calibrate(trajectories(family(200)))
    model.observe(trajectories(family(200)))
    distant = trajectories(family(64, seed=1) + 3)
    before = model.log_density(distant)
    assert before.max() < model.log_density(trajectories(family(20, seed=2))).min() - 10
    model.observe(distant)
    assert model.log_density(distant).min() > before.max() + 5


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_episodes_shorter_than_the_model_needs_still_start_it(steps):
    model = Freshness(FreshnessSettings(fresh_below=0.02))
    paths = trajectories(family(3)[:, : steps + 1])
    assert not model.observe(trajectories(family(200)[:, : steps + 1]))[-1]
    assert np.isfinite(model.log_density(paths)).all()


@MODES
def test_a_child_with_a_higher_return_is_admitted_only_if_it_is_fresh(settings):
    session = session_of("mdpfuzz-gmm", settings, initial_size=200)
    play(session, 200, states=family(200))
    play(session, 200)
    distant = np.arange(20) % 2 == 0
    children = play(session, 20, returns=1, states=lines([[0, 0]]) + 3 * distant[:, None, None])
    admitted = np.isin(children.cases.ids, session.ask(200).parents)
    assert admitted.tolist() == distant.tolist()


def test_the_inputs_and_then_the_children_with_the_largest_change_of_return_go_first():
    session = session_of("mdpfuzz-gmm", {"fresh_below": 1e-300}, initial_size=40)
    play(session, 40)
    play(session, 40, returns=np.where(np.arange(40) < 10, 1e3, 1e-3))
    children = play(session, 10, returns=np.where(np.arange(10) < 3, -1e6, -1e-3))
    assert set(children.parents) == set(range(10))
    assert set(session.ask(3).parents) == set(children.cases.ids[:3])


def test_initial_inputs_that_crash_are_replaced():
    session = session_of("mdpfuzz-gmm", initial_size=4)
    play(session, 10, crashed=[False, True, True, False])
    assert play(session, 10).origins.tolist() == [Origin.RANDOM] * 2
    assert play(session, 10).parents.tolist() == [0, 3, 4, 5]
