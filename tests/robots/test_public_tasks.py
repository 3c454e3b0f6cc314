"""A spin kick, a wheeled robot and a hand that other people trained, against plain loops."""

import numpy as np
import pytest

from benchmarks.sim2sim_tasks import PlainHand, PlainSpinKick, PlainWheeledRobot
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.support.services import rollout

pytestmark = pytest.mark.slow
ERRORS = ("anchor_height_error", "gravity_error", "limb_height_error")
SPEEDS = ("forward_speed", "sideways_speed", "turn_speed")


@pytest.fixture(scope="module")
def spin_kick(local, robots):
    """The spec of the spin kick, with all that its policy's file records left out."""
    robot = {"scene": str(robots / "g1_spinkick/scene.xml"), "decimation": 4, "task": "tracking"}
    options = {
        "env": {"name": "robot", "robot": robot},
        "agent": robots / "g1_spinkick/policy.onnx",
    }
    return Setup.of(None, options, False).spec(local.metrics.put_policy, local.simulation.describe)


def play(local, spec, inputs, robot=(), **keys):
    """Returns undisturbed episodes' results, and each one's signals by name."""
    env = spec.env.model_dump(exclude={"horizon", "horizon_seconds"}) | {"disturbances": {}} | keys
    env["robot"] |= dict(robot)
    names = local.simulation.describe(EnvironmentSpec.parse(env, "")).recorded_signals
    cases = Cases.of(np.array(inputs, float))
    results = rollout(local, env, spec.agent, cases, trajectories="all", signals=True)
    paths = results.trajectories
    return results, [
        dict(zip(names, paths.signals[span][1:].T, strict=True)) for span in paths.spans()
    ]


@pytest.mark.parametrize("frame", [0, 90])
def test_the_spin_kicks_first_second_is_that_of_a_plain_loop(local, spin_kick, robots, frame):
    plain = PlainSpinKick(robots / "g1_spinkick")
    plain.reset(frame)
    expected = [(plain.step(), plain.errors()) for _ in range(51)]
    motion = spin_kick.env.robot.motion.model_dump() | {"start_frame": frame}
    results, (signals,) = play(local, spin_kick, [[0]], {"motion": motion}, horizon=51)
    observations, errors = zip(*expected, strict=True)
    np.testing.assert_allclose(results.trajectories.states[:-1], observations, atol=1e-3)
    np.testing.assert_allclose(np.transpose([signals[name] for name in ERRORS]), errors, atol=1e-4)


def test_the_spin_kick_lands_then_is_lost_and_then_falls_as_the_delay_grows(local, spin_kick):
    lag = {"lag": {"kind": "action_delay", "by": {"choices": ["0ms", "20ms", "40ms"]}}}
    results, (on_time, late, _) = play(local, spin_kick, [[0], [1], [2]], disturbances=lag)
    assert [on_time[name].max() for name in ERRORS] == pytest.approx(
        [0.054, 0.174, 0.188], abs=2e-3
    )
    assert late["limb_height_error"].max() == pytest.approx(0.281, abs=2e-3)
    assert results.passed.tolist() == [True, False, False]
    assert (results.extras["margin_follows_motion"] < 0).tolist() == [False, True, True]
    assert results.extras["fell"].tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("name", "loop", "inputs", "steps"),
    [
        ("deeprobotics_m20", PlainWheeledRobot, [0.5, 0.1, -0.2], 50),
        ("leap_hand", PlainHand, [1, 0.5, -2], 20),
    ],
)
def test_an_examples_first_second_is_that_of_a_plain_loop(
    local, example, robots, name, loop, inputs, steps
):
    plain = loop(robots / name)
    plain.reset(inputs)
    expected = [plain.step() for _ in range(steps + 1)]
    results, _ = play(local, example(name), [inputs], horizon=steps)
    np.testing.assert_allclose(results.trajectories.states, expected, atol=1e-4)


def test_the_wheeled_robot_rolls_well_but_hardly_turns_on_the_spot(local, example):
    commands = [[0.7, 0, 0], [-0.5, 0, 0], [0, 0, 0.5]]
    results, signals = play(local, example("deeprobotics_m20"), commands, horizon="6s")
    means = [[episode[name][100:].mean() for name in SPEEDS] for episode in signals]
    np.testing.assert_allclose(means, [[0.67, 0, 0], [-0.36, 0, 0], [0, 0, 0.14]], atol=0.02)
    assert (results.extras["margin_follows_command"] < 0).tolist() == [False, False, True]


def test_the_hand_reaches_its_goals_without_dropping_the_cube(local, example):
    spec = example("leap_hand")
    goals = np.random.default_rng(0).uniform(-1, 1, (5, 3)) * [3.14, 1.57, 3.14]
    results, _ = play(local, spec, goals, horizon="20s")
    least_angles = 0.4 - results.extras["margin_succeeds"]
    assert np.median(least_angles) < 0.28
    assert (results.extras["drop_margin"] > 0).all()
    still = {"still": {"kind": "action_scale", "by": 0}}
    results, _ = play(local, spec, goals, horizon="2s", disturbances=still)
    assert results.crashed.all() and (results.extras["margin_succeeds"] < 0).all()
