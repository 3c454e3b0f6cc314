"""What every simulation service must do, local or remote."""

from contextlib import closing

import numpy as np
import pytest

from policyfuzz_services.domain.errors import LimitError, NotFoundError, SetupError
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec, PolicySpec
from tests.support.services import rollout, toy
from tests.support.toys import line

CAR = EnvironmentSpec(name="mountain-car")
STARTS = Cases.of(np.array([[0.1], [0.31], [0.97], [0.5]]))


def test_an_environment_is_described_as_data(services):
    info = services.simulation.describe(CAR)
    position, velocity = info.input_space.coordinates
    assert (position.low, position.high, position.step, velocity.frozen) == (-0.6, -0.4, 0.05, True)
    assert (info.horizon, str(info.spaces)) == (200, "observations Box(2,) and actions Discrete(3)")


def test_an_unknown_environment_suggests_the_nearest(services):
    with pytest.raises(SetupError, match="did you mean 'mountain-car'"):
        services.simulation.describe(EnvironmentSpec(name="mountain_car"))


def test_samples_depend_on_the_seed_alone(services):
    first, again, other = (services.simulation.sample(CAR, 5, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_sample_beyond_the_limit_is_refused(services):
    with pytest.raises(LimitError, match="65536"):
        services.simulation.sample(CAR, 10**9, 0)


def test_reset_and_step_advance_only_the_rows_named(services):
    with closing(services.simulation.reset(EnvironmentSpec(**line()), STARTS)) as episodes:
        assert episodes.first.states[:, 0] == pytest.approx([0.1, 0.31, 0.97, 0.5])
        step = episodes.step(np.array([0, 2]), np.array([1, 1]))
        assert step.outcomes.tolist() == [Outcome.RUNNING, Outcome.CRASH]
        step = episodes.step(np.array([0, 1]), np.array([0, 0]))
        assert step.observations["observation"][:, 0] == pytest.approx([0.15, 0.31])
        with pytest.raises(SetupError, match="has ended"):
            episodes.step(np.array([2]), np.array([0]))


@pytest.mark.parametrize(
    ("rows", "actions", "message"),
    [
        ([1, 0], [0, 0], "increasing"),
        ([0], [0, 0], r"shape \(2,\)"),
        ([0], [2], "outside Discrete"),
    ],
)
def test_a_wrong_step_is_refused(services, rows, actions, message):
    episodes = services.simulation.reset(EnvironmentSpec(**line()), STARTS)
    with closing(episodes), pytest.raises(SetupError, match=message):
        episodes.step(np.array(rows), np.array(actions))


def test_a_case_outside_the_space_is_refused(services):
    with pytest.raises(SetupError, match="outside the input space"):
        rollout(services, line(), toy(services, "bold"), Cases.of(np.array([[1.5]])))


def test_an_unknown_policy_is_refused(services):
    with pytest.raises(NotFoundError, match="upload it first"):
        rollout(services, line(), PolicySpec(policy="0" * 64), STARTS)


def test_only_what_is_needed_comes_back(services):
    results = rollout(services, line(), toy(services, "bold"), STARTS, trajectories="crashes")
    assert results.steps.tolist() == [5, 5, 1, 5]
    assert results.trajectories.lengths.tolist() == [0, 0, 2, 0]
    assert results.final_states[2] == pytest.approx(1.02)
    assert results.descriptors is None


def test_the_pause_stops_just_the_episodes_marked(services):
    seen = []

    def judge(prefixes):
        seen.append(prefixes)
        return prefixes.ids == 1

    results = rollout(services, line(), toy(services, "bold"), STARTS, judge, pause_step=2)
    assert seen[0].ids.tolist() == [0, 1, 3]
    assert seen[0].states[0, :, 0] == pytest.approx([0.15, 0.2])
    assert results.outcomes.tolist() == [Outcome.PASS, Outcome.STOPPED, Outcome.CRASH, Outcome.PASS]
    assert results.steps.tolist() == [5, 2, 1, 5]


def test_results_and_prefixes_beyond_4_mb_arrive_whole(services):
    cases, agent = (
        Cases.of(services.simulation.sample(CAR, 2_000, 0)),
        services.bundled("mountain-car-ppo"),
    )
    results = rollout(
        services, CAR, agent, cases, lambda p: p.ids % 9 == 0, trajectories="all", pause_step=80
    )
    assert results.trajectories.nbytes > 4 * 2**20
    assert np.array_equal(
        results.trajectories.states[results.trajectories.starts], np.float32(cases.inputs)
    )
    assert np.array_equal(results.outcomes == Outcome.STOPPED, cases.ids % 9 == 0)


@pytest.mark.parametrize(
    ("fault", "policy", "message"),
    [
        ("raise", "timid", "The environment raised ZeroDivisionError: the gearbox jammed (toys.py"),
        ("nan reward", "timid", "The environment gave a reward that is NaN"),
        (None, "dizzy", "The policy returned NaN"),
    ],
)
def test_a_failure_is_an_error_on_its_own_case_and_never_a_crash(services, fault, policy, message):
    results = rollout(services, line(fault), toy(services, policy), STARTS, trajectories="all")
    assert results.outcomes.tolist() == [Outcome.PASS, Outcome.ERROR, Outcome.PASS, Outcome.PASS]
    assert results.errors[1].startswith(message)


def test_a_refused_case_is_invalid(services):
    results = rollout(services, line("refuse"), toy(services, "timid"), STARTS)
    assert results.outcomes.tolist() == [Outcome.PASS, Outcome.INVALID, Outcome.PASS, Outcome.PASS]
