import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Phase
from policyfuzz_services.fuzzer.case_factory import Mutation
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.strategies.gmodel import InputGenerator
from tests.fuzzer.scripted import UNIT, case_factory_for, categories, results, spec_for

seeds = st.integers(0, 2**32)


@st.composite
def spaces(draw):
    kinds = draw(st.lists(st.sampled_from(["real", "integer", "categorical"]), min_size=1))
    coordinates = []
    for index, kind in enumerate(kinds):
        low, span = draw(st.integers(-50, 50)), draw(st.integers(0 if index else 1, 9))
        real = Coordinate.real(f"c{index}", low, low + span)
        coordinates.append(real.replace(kind=kind, uniform_step=draw(st.booleans())))
    return InputSpace(coordinates=coordinates, cyclic=draw(st.booleans()))


def mutate(space, parent, count=20_000):
    return Mutation(space)(np.tile(np.array(parent, float), (count, 1)), np.random.default_rng(0))


def fresh_entries(case_factory, count):
    proposals = case_factory.fresh(count, Phase.INITIAL)
    return Entries.of(proposals, results(proposals))


@given(spaces(), seeds)
def test_a_mutant_is_another_input_of_the_space(space, seed):
    rng = np.random.default_rng(seed)
    parents = space.sample(50, rng)
    children = Mutation(space)(parents, rng)
    assert space.contains(children).all()
    assert (children != parents).any(axis=1).all()


@given(spaces(), seeds)
def test_a_frozen_coordinate_never_mutates(space, seed):
    frozen = Coordinate.real("frozen", 0, 1).replace(frozen=True)
    space = space.replace(coordinates=[frozen, *space.coordinates])
    rng = np.random.default_rng(seed)
    parents = space.sample(50, rng)
    assert (Mutation(space)(parents, rng)[:, 0] == parents[:, 0]).all()


def test_a_real_coordinate_moves_by_its_step_and_is_clipped():
    space = InputSpace(coordinates=[Coordinate.real("position", -0.6, -0.4)])
    moves = mutate(space, [-0.5])[:, 0] + 0.5
    assert np.mean(np.abs(moves) < 0.05) == pytest.approx(0.683, abs=0.01)
    assert np.mean(np.isclose(np.abs(moves), 0.1)) == pytest.approx(0.0455, abs=0.005)


def test_the_walkers_obstacles_advance_and_the_first_does_if_none_has():
    children = mutate(categories(15, cyclic=True), [3] * 15)
    assert set(children.ravel()) == {3, 1}
    assert (children == 1).mean(axis=0) == pytest.approx([0.1 + 0.9**15] + [0.1] * 14, abs=0.01)


def test_other_categories_change_to_any_value_at_any_position():
    children = mutate(categories(4), [1] * 4)
    for value in (2, 3):
        assert (children == value).mean(axis=0) == pytest.approx((0.1 + 0.9**4 / 4) / 2, abs=0.01)


@given(spaces(), seeds, st.lists(st.integers(1, 700), min_size=1, max_size=4))
def test_fresh_cases_are_new_and_the_same_however_they_are_batched(space, seed, sizes):
    batched, at_once = (case_factory_for(spec_for(seed=seed), space) for _ in range(2))
    inputs = np.concatenate([batched.fresh(n, Phase.INITIAL).cases.inputs for n in sizes])
    assert len(np.unique(inputs, axis=0)) == len(inputs) == min(sum(sizes), space.size)
    assert np.array_equal(inputs, at_once.fresh(sum(sizes), Phase.INITIAL).cases.inputs)


@given(spaces(), seeds)
def test_a_mutant_carries_its_ancestry_and_its_parents_environment_seed(space, seed):
    case_factory = case_factory_for(spec_for(seed=seed, vary_env_seed=True), space)
    roots = fresh_entries(case_factory, 10)
    children = case_factory.mutants(roots[::-1])
    grandchildren = case_factory.mutants(Entries.of(children, results(children)))
    assert grandchildren.cases.ids.tolist() == list(range(20, 30))
    assert grandchildren.parents.tolist() == list(range(10, 20))
    assert grandchildren.roots.tolist() == list(range(9, -1, -1))
    assert set(grandchildren.generations) == {2}
    assert np.array_equal(grandchildren.cases.env_seeds, roots.env_seeds[::-1])
    assert len(set(roots.env_seeds)) == 10


def test_a_repeated_mutant_is_redrawn():
    case_factory = case_factory_for(spec_for(), UNIT)
    inputs = case_factory.mutants(fresh_entries(case_factory, 1)[np.zeros(5_000, int)]).cases.inputs
    assert {0, 1} & set(inputs[:, 0])
    assert len(np.unique(inputs)) == 5_000


def test_a_mutant_that_can_only_be_a_repeat_runs_anyway():
    case_factory = case_factory_for(spec_for(), categories(1))
    assert len(case_factory.mutants(fresh_entries(case_factory, 3))) == 3


def test_fresh_cases_end_when_the_environments_distribution_has_no_more():
    case_factory = case_factory_for(
        spec_for(), UNIT, lambda count, rng: rng.integers(2, size=(count, 1)) / 2
    )
    assert sorted(case_factory.fresh(10, Phase.SEARCH).cases.inputs[:, 0]) == [0, 0.5]


def test_examples_are_not_issued_and_leave_the_corpus_as_it_is():
    case_factory = case_factory_for(spec_for(), UNIT)
    assert len(np.unique(case_factory.examples(2_500, np.random.default_rng(0)))) == 2_500
    corpus, usual = (
        fresh_entries(case_factory, 5),
        fresh_entries(case_factory_for(spec_for(), UNIT), 5),
    )
    assert np.array_equal(corpus.ids, usual.ids)
    assert np.array_equal(corpus.inputs, usual.inputs)


@settings(max_examples=8)
@given(spaces(), seeds)
def test_even_an_untrained_generator_stays_in_the_space(space, seed):
    rng = np.random.default_rng(seed)
    generator = InputGenerator(space, 3e-4, rng)
    generator.start(space.sample(5, rng))
    assert space.contains(generator.sample(2)).all()
