import numpy as np
import pytest

from policyfuzz_services.domain.records import Outcome, Proposals
from tests.fuzzer.scripted import play, session_of


def started(weights, crashed=False, **options):
    """A session past its initial phase, whose inputs have returned 0 and have these weights."""
    session = session_of("mdpfuzz", initial_size=len(weights), **options)
    corpus = play(session, 100, crashed=crashed).cases.inputs
    play(session, 100, returns=lambda probes: np.abs(probes - corpus)[:, 0] * weights)
    return session


def shares(session):
    return np.bincount(session.ask(10_000).parents, minlength=3) / 10_000


def test_parents_are_drawn_in_proportion_to_their_sensitivity():
    assert shares(started([9, 1, 0])) == pytest.approx([0.9, 0.1, 0], abs=0.01)


def test_an_initial_input_that_crashes_is_a_parent_too():
    assert shares(started([1, 1, 0], crashed=[True, False, False]))[0] > 0.45


def test_a_constant_return_means_uniform_mutation_and_a_remark():
    session = started([0, 0, 0])
    assert shares(session) == pytest.approx(1 / 3, abs=0.02)
    assert "nothing to steer by" in session.snapshot().remarks[0]


def test_a_child_is_added_exactly_when_it_survives_and_lowers_the_return():
    session = started([1], info={"low_return": -5})
    outcomes = [Outcome.PASS] * 4 + [Outcome.CRASH, Outcome.ERROR, Outcome.INVALID]
    children = play(session, 7, returns=[-1, 0, 1, -6, -1, -1, -1], outcomes=outcomes)
    assert set(session.ask(5_000).parents) == {0, children.cases.ids[0]}


def test_the_return_falls_along_every_lineage():
    session = session_of("mdpfuzz", initial_size=10)
    tests = Proposals.concatenate(
        [play(session, 10, returns=lambda x: -(x[:, 0] ** 2)) for _ in range(60)]
    )
    returns = -(tests.cases.inputs[:, 0] ** 2)
    bred = np.unique(tests.parents[tests.generations > 1])
    assert tests.generations.max() > 3
    assert (returns[bred] < returns[tests.parents[bred]]).all()
