"""Any Gymnasium environment: declared inputs, crash rules and wrappers."""

import gymnasium
import numpy as np
import pytest

from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.mountain_car import MountainCar
from policyfuzz_services.simulation.environments.registry import make_environment
from tests.support.services import rollout, toy
from tests.support.toys import line, named


def first_observation(local, values, **spec):
    episodes = local.simulation.reset(EnvironmentSpec(**spec), Cases.of(np.array([values])))
    return episodes.first.observations["observation"][0]


def test_with_nothing_declared_the_input_is_the_reset_seed(local):
    expected, _ = gymnasium.make("CartPole-v1").reset(seed=41)
    assert np.array_equal(first_observation(local, [41], name="CartPole-v1"), expected)


def test_options_arguments_attributes_and_choices_all_take_effect(local):
    inputs = {
        "start": {"range": [0, 1], "option": "start"},
        "speed": {"choices": [0.01, 0.1], "argument": "speed"},
        "drift": {"range": [-1, 1], "attribute": "drift"},
    }
    cases = Cases.of(np.array([[0.2, 1, -0.03]]))
    results = rollout(local, line(inputs=inputs), toy(local, "bold"), cases)
    assert results.final_states[0] == pytest.approx(0.2 + 5 * (0.1 - 0.03))


def test_the_start_state_is_set_before_a_frame_stack_fills(local):
    stack = {"name": "gymnasium.wrappers:FrameStackObservation", "arguments": {"stack_size": 3}}
    inputs = {"angle": {"range": [-0.2, 0.2], "state": 2}}
    frames = first_observation(local, [0.125], name="CartPole-v1", inputs=inputs, wrappers=[stack])
    assert frames[:, 2].tolist() == [0.125] * 3


def test_the_first_observation_is_rebuilt_from_the_state(local):
    inputs = {"angle": {"range": [-3, 3], "state": 0}}
    observation = first_observation(local, [1.0], name="Pendulum-v1", inputs=inputs)
    assert observation[:2] == pytest.approx([np.cos(1), np.sin(1)])


def test_setting_a_state_draws_no_complaint_from_gymnasiums_checker(local, recwarn):
    inputs = {"angle": {"range": [-0.2, 0.2], "state": 2}}
    env = {"name": "CartPole-v1", "arguments": {"disable_env_checker": False}}
    assert first_observation(local, [0.125], **env, inputs=inputs)[2] == 0.125
    assert not [warning for warning in recwarn if "Env.reset" in str(warning.message)]


def test_a_mujoco_state_can_be_set(local):
    inputs = {"lean": {"range": [-0.1, 0.1], "state": "qpos.2"}}
    assert first_observation(local, [0.0625], name="Hopper-v5", inputs=inputs)[1] == 0.0625


@pytest.mark.parametrize(
    ("rule", "crashed", "steps"),
    [
        ("terminated", [0, 0, 1], [5, 5, 3]),
        ("truncated", [1, 1, 0], [5, 5, 3]),
        ({"return_below": -2.5}, [0, 1, 1], [5, 5, 3]),
        ({"last_reward_below": -1}, [0, 0, 1], [5, 5, 3]),
        ({"info": "far"}, [0, 0, 1], [5, 5, 1]),
        ({"function": named("is_far")}, [0, 1, 1], [5, 2, 1]),
    ],
)
def test_each_crash_rule(local, rule, crashed, steps):
    cases = Cases.of(np.array([[0.0], [0.42], [0.87]]))
    results = rollout(local, line(crash=rule), toy(local, "bold"), cases)
    assert (results.crashed.tolist(), results.steps.tolist()) == (crashed, steps)


@pytest.mark.parametrize(
    "name",
    ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5", "Walker2d-v5"],
)
def test_under_a_default_rule_an_idle_agent_crashes(local, name):
    env = EnvironmentSpec(name=name)
    action = local.simulation.describe(env).spaces.action
    episodes = local.simulation.reset(env, Cases.of(np.array([[3.0]])))
    outcome = 0
    while not outcome:
        outcome = episodes.step(np.arange(1), np.zeros((1, *action.shape), action.dtype)).outcomes[
            0
        ]
    assert outcome == 2


def test_a_box2d_episode_does_not_depend_on_those_before_it(local):
    cases, agent = Cases.of(np.arange(4.0)[:, None]), toy(local, "bold")
    forward = rollout(local, "LunarLander-v3", agent, cases).trajectory_hashes
    backward = rollout(local, "LunarLander-v3", agent, cases[::-1]).trajectory_hashes
    assert forward.tolist() == backward.tolist()[::-1]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"name": "FrozenLake-v1"}, r"Add one of these lines[\s\S]*crash: terminated"),
        (line(horizon=None), "no time limit of its own"),
        (line(inputs={"start": {"range": [0, 1]}}), "where it takes effect"),
        (line(arguments={"sped": 1}), "unexpected keyword argument 'sped'"),
        ({"name": "Blackjack-v1", "crash": "terminated"}, "Tuple, which is not supported"),
        ({"name": "Cartpole-v1"}, "did you mean 'CartPole-v1'"),
        ({"name": "Hopper-v3"}, "retired. Its successor is Hopper-v4, and the newest is Hopper-v5"),
        ({"name": "LunarLander-v2"}, "retired. Its successor is LunarLander-v3;"),
    ],
)
def test_a_spec_that_cannot_work_says_why(local, spec, message):
    with pytest.raises(SetupError, match=message):
        local.simulation.describe(EnvironmentSpec(**spec))


def test_an_episode_too_large_to_record_is_refused(local):
    with pytest.raises(LimitError, match="shorter horizon"):
        local.simulation.describe(EnvironmentSpec(name="Humanoid-v5", horizon=100_000))


@pytest.mark.parametrize(
    "spec",
    [
        line(),
        {"name": "json:CartPole-v1"},
        {"name": "CartPole-v1", "wrappers": ["gymnasium.wrappers:FlattenObservation"]},
        {"name": "CartPole-v1", "crash": {"function": named("is_far")}},
    ],
)
def test_named_code_needs_trust(spec):
    with pytest.raises(SetupError, match="--trust-code"):
        make_environment(EnvironmentSpec(**spec), CodeAccess())


def test_an_installed_plug_in_adds_an_environment(tmp_path, monkeypatch):
    (metadata := tmp_path / "cars-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: cars\nVersion: 1\n")
    target = "policyfuzz_services.simulation.environments.mountain_car:MountainCar"
    (metadata / "entry_points.txt").write_text(f"[policyfuzz.environments]\nmy-car = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        make_environment(EnvironmentSpec(name="my-car", horizon=7), CodeAccess()).info.horizon == 7
    )


class Stubborn(MountainCar):
    def __init__(self, spec):
        super().__init__(EnvironmentSpec(name=spec.name))


def test_a_plug_in_that_ignores_its_spec_is_found_out(local, tmp_path, monkeypatch):
    (metadata := tmp_path / "cars-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: cars\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[policyfuzz.environments]\nstubborn = {__name__}:Stubborn\n"
        f"willing = {MountainCar.__module__}:MountainCar\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    stated = {"horizon": 7, "inputs": {"position": {"range": [0, 0.1]}}}
    assert local.simulation.examine(EnvironmentSpec(name="willing", **stated)) == []
    refusal, caution = local.simulation.examine(
        EnvironmentSpec(name="stubborn", crash="terminated", **stated)
    )
    assert not refusal.passed and "the horizon and the input 'position'" in refusal.detail
    assert caution.caution and "env.crash" in caution.detail
