"""How integers mutate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.spec import InputSpec
from policyfuzz_services.fuzzer.case_factory import Mutation
from policyfuzz_services.simulation.environments.gymnasium.inputs import DeclaredInputs


def declared(low, high, **more):
    return DeclaredInputs(
        {"n": InputSpec(range=[low, high], integer=True, option="n", **more)}
    ).space


def mutants(space, parent, count=20_000):
    return Mutation(space)(np.tile(np.array(parent, float), (count, 1)), np.random.default_rng(0))


@pytest.mark.parametrize(("step", "deviation"), [(10, 10), (None, 250)])
def test_an_integer_moves_by_its_step(step, deviation):
    moves = mutants(declared(0, 1_000, step=step), [500])[:, 0] - 500
    assert np.median(np.abs(moves)) == pytest.approx(0.6745 * deviation, rel=0.05)
    assert abs(moves.mean()) < deviation / 30


def test_the_default_step_is_at_least_1():
    assert declared(0, 2).coordinates[0].step == 1


@given(st.integers(-9, 9), st.integers(1, 50), st.floats(0.01, 99), st.integers(0, 2**32))
def test_a_mutant_is_another_whole_number_in_the_range(low, span, step, seed):
    space, rng = declared(low, low + span, step=step), np.random.default_rng(seed)
    parents = space.sample(50, rng)
    children = Mutation(space)(parents, rng)
    assert space.contains(children).all() and (children != parents).all()


def test_an_integer_without_a_step_mutates_as_a_category():
    stored = Coordinate(name="n", kind="integer", low=0, high=1_000)
    as_integer, as_category = (
        mutants(InputSpace(coordinates=[stored.replace(kind=kind)]), [500], 100)
        for kind in ("integer", "categorical")
    )
    assert np.array_equal(as_integer, as_category)
