import numpy as np
import pytest

from policyfuzz import Campaign
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.fuzzer.strategies.qdfuzz import BehaviourMap
from tests.fuzzer.scripted import SQUARE, play, session_of

BOUNDS = {"bounds": [[0, 1], [0, 1]]}


def test_a_crowded_cell_supplies_no_more_parents_than_a_lonely_one():
    session = session_of("qdfuzz", BOUNDS, initial_size=1_001)
    play(session, 1_001, descriptors=[[0.1, 0.1]] * 1_000 + [[0.9, 0.9]])
    parents = session.ask(4_000).parents
    assert set(parents) == {0, 1_000}
    assert np.mean(parents == 0) == pytest.approx(0.5, abs=0.03)


def test_the_parent_is_always_the_earliest_of_its_cells_lowest_returns():
    session = session_of("qdfuzz", BOUNDS | {"bins": 3}, initial_size=5)
    rng, elites = np.random.default_rng(0), {}
    for batch in range(12):
        count = 200 if batch else 5
        descriptors = rng.uniform(-0.2, 1.2, (count, 2))
        returns = rng.integers(-5 * batch, 100, count)
        outcomes = rng.choice([Outcome.PASS, Outcome.CRASH, Outcome.ERROR], count)
        told = play(session, count, returns=returns, descriptors=descriptors, outcomes=outcomes)
        assert set(told.parents) - {-1} == {test for _, test in elites.values()}
        cells = map(tuple, np.digitize(descriptors, [1 / 3, 2 / 3]))
        for cell, *rival, outcome in zip(cells, returns, told.cases.ids, outcomes, strict=True):
            if outcome != Outcome.ERROR:
                elites[cell] = min(elites.get(cell, rival), rival)


def test_the_archive_spreads_beyond_the_reach_of_one_mutation():
    def corner(count, rng):
        return 0.05 * rng.random((count, 2))

    session = session_of("qdfuzz", BOUNDS, SQUARE, corner, initial_size=50)
    for _ in range(40):
        latest = play(session, 100, descriptors=lambda inputs: inputs)
    # Ten deviations of a mutation from the corner.
    assert np.mean(latest.cases.inputs.max(axis=1) > 0.25) > 0.2


def test_missing_bounds_are_the_first_and_last_percentile_and_widen_if_equal():
    behaviours = BehaviourMap(10, None)
    behaviours.fit(np.column_stack([[-1e6, *range(1, 100), 1e6], np.full(101, 7)]))
    cells = behaviours.cells(np.array([[-5, 7], [10.7, 7], [10.9, 7], [99, 7], [1, np.inf]]))
    assert cells.tolist() == [5, 5, 15, 95, 9]


def test_long_descriptors_are_projected_on_what_varies_together_whatever_its_units():
    rng = np.random.default_rng(0)
    factors = rng.uniform(-1, 1, (2_000, 2))

    def descriptors(factors):
        noise = rng.normal(0, 1e6, (len(factors), 1))
        return np.hstack([noise, factors[:, [0, 0, 0, 0, 1, 1]] * [1, 2, 3, 4, 1e-3, 1e-4]])

    behaviours = BehaviourMap(2, None)
    behaviours.fit(descriptors(factors))
    quadrants = np.repeat([[-0.6, -0.6], [-0.6, 0.6], [0.6, -0.6], [0.6, 0.6]], 20, axis=0)
    cells = behaviours.cells(descriptors(quadrants)).reshape(4, 20)
    assert sorted(tuple(set(row)) for row in cells) == [(0,), (1,), (2,), (3,)]


def test_a_single_occupied_cell_is_remarked_on():
    session = session_of("qdfuzz", initial_size=10)
    play(session, 10)
    play(session, 10)
    assert "one cell" in session.snapshot().remarks[0]


@pytest.mark.slow
def test_the_bundled_walkers_gait_spreads_over_the_grid(cli):
    sizes = ("--tests", 60, "--initial-size", 20, "--batch-size", 20, "--horizon", 60)
    flags = ("--strategy", "qdfuzz", "--validator", "none", "--workers", 1, "--out", "walk")
    cli("run", "--env", "bipedal-walker", *sizes, *flags)
    assert len(set(Campaign("walk").tests()["parent"].drop_null().to_pylist())) > 8
