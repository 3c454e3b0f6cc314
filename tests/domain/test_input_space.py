import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.input_space import InputSpace, Varying
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.fuzzer.case_factory import Mutation


def space_of(keys):
    return InputSpace(coordinates=[Varying.parse(keys, "It").coordinate("it")])


def drawn(keys, count=20_000):
    return space_of(keys).sample(count, np.random.default_rng(0))[:, 0]


@pytest.mark.parametrize(
    ("keys", "due"),
    [
        ({"range": [2, 5]}, stats.uniform(2, 3)),
        ({"range": [0.01, 100], "log": True}, stats.loguniform(0.01, 100)),
        ({"normal": [3, 0.5]}, stats.norm(3, 0.5)),
        ({"normal": [0, 0.4], "range": [-0.2, 2]}, stats.truncnorm(-0.5, 5, 0, 0.4)),
        ({"normal": [0, 1], "range": [6, 7]}, stats.truncnorm(6, 7)),
    ],
)
def test_random_cases_follow_the_distribution(keys, due):
    assert stats.kstest(drawn(keys), due.cdf).pvalue > 0.01


def test_choices_are_drawn_by_weight():
    shares = np.bincount(drawn({"choices": [5, 6, 7, 8], "weights": [90, 9, 0, 1]}).astype(int))
    assert shares / 20_000 == pytest.approx([0.9, 0.09, 0, 0.01], abs=0.005)
    assert shares[2] == 0


@given(st.floats(1e-6, 1e3), st.floats(1.01, 1e6), st.booleans())
def test_draws_and_mutants_stay_in_a_logarithmic_range(low, factor, integer):
    bounds = np.ceil([low, low * factor + 1]) if integer else np.array([low, low * factor])
    space = space_of({"range": bounds.tolist(), "log": True, "integer": integer})
    rng = np.random.default_rng(0)
    parents = space.sample(200, rng)
    assert space.contains(parents).all()
    assert space.contains(Mutation(space)(parents, rng)).all()


def test_a_mutant_on_a_logarithmic_range_stays_near_a_small_parent():
    mutate = Mutation(space_of({"range": [1e-4, 1], "log": True}))
    assert np.median(mutate(np.full((999, 1), 1e-3), np.random.default_rng(0))) < 2e-3


def test_nominal_values_and_severity(local):
    disturbances = {
        "shove": {"kind": "push", "force_x": {"range": [-50, 100]}, "at": {"range": ["1s", "5s"]}},
        "floor": {"kind": "friction", "scale": {"range": [0.2, 0.8]}},
        "ice": {"kind": "friction", "value": {"range": [0.1, 3]}},
        "lag": {"kind": "action_delay", "by": {"choices": [4, 2, 1], "nominal": 2}},
    }
    env = EnvironmentSpec(name="Hopper-v5", disturbances=disturbances)
    space = local.simulation.describe(env).input_space
    nominal = {each.name: each.nominal for each in space.coordinates}
    assert nominal == {
        "shove.force_x": 0,
        "shove.at": None,
        "floor.scale": 0.8,
        "ice.value": 2,
        "lag.by": 1,
    }
    inputs = [[0, 5, 0.8, 2, 1], [-25, 1, 0.8, 2, 1], [25, 1, 0.35, 2, 1], [0, 1, 0.8, 2, 2]]
    assert space.severity(np.array(inputs)) == pytest.approx([0, 0.5, 0.75, 1])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"range": [0, 1], "log": True}, "above 0"),
        ({"normal": [0, 0]}, "deviation above 0"),
        ({"choices": [1, 2], "weights": [1]}, "one weight for each"),
        ({"range": [0, 1], "nominal": 2}, "never takes"),
    ],
)
def test_a_contradiction_is_refused(keys, said):
    with pytest.raises(SetupError, match=said):
        space_of(keys)
