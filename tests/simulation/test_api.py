"""What Stable-Baselines3 trains on runs, and any other breach of Gymnasium's API is named."""

import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.environment import FrameSelection
from policyfuzz_services.domain.errors import CannotDrawError, EpisodeError, SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.user_code import as_episode_error
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder
from tests.support import faulty_environments
from tests.support.services import rollout


def run(services, name, **changes):
    agent = services.stored(function_bundle(faulty_environments.named("steer")))
    return rollout(
        services, faulty_environments.spec(name, **changes), agent, Cases.of(np.c_[range(6)])
    )


@pytest.mark.parametrize("name", ["SeedOnly", "Arrays"])
def test_a_bent_api_gives_the_plain_loop_s_episodes(local, name):
    expected = [
        faulty_environments.plain_return(getattr(faulty_environments, name)(), seed)
        for seed in range(6)
    ]
    assert run(local, name).returns == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("NoSeed", "takes no seed, as in the old Gym API"),
        ("BareReset", r"should return \(observation, info\)"),
        ("FourValues", "returns 4 values, as in the old Gym API"),
        ("Misshapen", r"with shape \(1,\), but gives \(2,\)"),
    ],
)
def test_a_breach_is_a_set_up_error_that_names_it(local, name, message):
    with pytest.raises(SetupError, match=message):
        run(local, name)


def test_filming_a_class_with_no_constructor_asks_for_render_mode(local):
    env, case = EnvironmentSpec(**faulty_environments.spec("Boat")), Cases.of(np.zeros((1, 1)))
    footage = local.simulation.film(
        env, case, np.zeros(3, np.int64), FrameSelection(most_per_second=10)
    )
    with pytest.raises(CannotDrawError, match="render_mode"):
        next(footage.pictures)


def test_an_option_needs_a_reset_that_takes_it(local):
    with pytest.raises(SetupError, match="takes no options, but an input is declared"):
        run(local, "SeedOnly", inputs={"start": {"range": [0, 9], "option": "start"}})


@pytest.mark.parametrize(
    "rule", [{"function": faulty_environments.named("margin")}, {"info": "depth"}]
)
def test_a_signed_number_is_not_taken_for_a_truth_value(local, rule):
    with pytest.raises(SetupError, match="should be true or false"):
        run(local, "Labelled", crash=rule)


def test_a_count_is(local):
    results = run(local, "Boat", crash={"function": faulty_environments.named("count")})
    starts = np.array([faulty_environments.Boat().reset(seed=seed)[0][0] for seed in range(6)])
    assert 0 < results.crashed.sum() < 6
    assert results.crashed.tolist() == (starts - 0.05 > 0.5).tolist()


def test_an_exception_is_blamed_on_the_code_that_raised_it(local):
    (error, *_) = run(
        local, "Boat", crash={"function": faulty_environments.named("faulty_rule")}
    ).errors
    assert error.startswith("The crash function raised KeyError: 'depth' (faulty_environments.py")
    with pytest.raises(EpisodeError, match=r"^The environment raised AttributeError"):
        as_episode_error()(lambda: StateEncoder(None))()
    with pytest.raises(EpisodeError, match=r"^policyfuzz itself raised AttributeError"):
        as_episode_error()(StateEncoder)(None)
