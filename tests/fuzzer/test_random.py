import numpy as np
from scipy import stats

from policyfuzz_services.domain.input_space import InputSpace
from tests.fuzzer.scripted import UNIT, categories, play, session_of


def test_results_change_nothing():
    calm, stormy = session_of("random"), session_of("random")
    for _ in range(3):
        first = play(calm, 50)
        second = play(stormy, 50, returns=lambda x: -x[:, 0], crashed=lambda x: x[:, 0] > 0.5)
        assert np.array_equal(first.cases.inputs, second.cases.inputs)


def test_no_input_repeats_and_a_finite_space_ends():
    session = session_of("random", space=categories(4))
    inputs = np.concatenate([play(session, 30).cases.inputs for _ in range(3)])
    assert len(inputs) == len(np.unique(inputs, axis=0)) == 3**4
    assert not session.ask(30)


def test_the_marginals_are_uniform():
    space = InputSpace(coordinates=UNIT.coordinates + categories(1).coordinates)
    reals, kinds = session_of("random", space=space).ask(5_000).cases.inputs.T
    assert stats.kstest(reals, "uniform").pvalue > 0.01
    assert stats.chisquare([(kinds == kind).sum() for kind in (1, 2, 3)]).pvalue > 0.01
