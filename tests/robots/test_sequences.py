"""Sequences of commands and kicks on a robot, and the default requirements under them."""

import numpy as np
import pytest

from benchmarks.sim2sim import PlainRobot
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from tests.robots.test_default_requirements import bad_policy, env_of
from tests.support.services import rollout

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
FORWARD = {"kind": "command", "forward": {"range": [-1, 1]}}


def episode(local, env, agent, values, **needs):
    space = local.simulation.describe(EnvironmentSpec(**env)).input_space
    inputs = [
        values.get(c.name, 1 if c.name.endswith("occurs") else None) for c in space.coordinates
    ]
    return rollout(local, env, agent, Cases.of(np.array([inputs], dtype=float)), **needs)


def test_the_command_that_started_last_wins_as_in_a_plain_loop(local, example, robots):
    disturbances = {
        "steer": FORWARD | {"times": 4, "at": 4, "every": 8},
        "veer": {"kind": "command", "forward": 0.2, "turn": 0.4, "at": 8, "lasts": 26},
        "nudge": {"kind": "kick", "velocity_y": 0.3, "after": "steer", "gap": "0.1s"},
    }
    values = {f"steer.{n}.forward": speed for n, speed in enumerate((-0.5, 0.9, 0, -0.3), 1)}
    spec = example("playground_go1")
    env = env_of(spec, {"forward": 0.5}, horizon=40, disturbances=disturbances)
    actual = episode(local, env, spec.agent, values | {"steer.3.occurs": 0}, trajectories="all")
    plain, expected = PlainRobot(robots / "playground_go1"), []
    plain.reset([0.5, 0, 0])
    for step in range(41):
        plain.command[0] = {4: -0.5, 8: 0.2, 12: 0.9, 28: -0.3}.get(step, plain.command[0])
        plain.command[2] = 0.4 * (8 <= step < 34)
        plain.data.qvel[1] += 0.3 * (step == 33)
        expected.append(plain.step())
    np.testing.assert_allclose(actual.trajectories.states, expected, atol=2e-3)


@pytest.mark.parametrize(("policy", "follows"), [("Go1", True), ("KeepsFirstCommand", False)])
@pytest.mark.parametrize(("every", "horizon"), [("1s", "3.5s"), ("0.4s", "3s")])
def test_a_reversal_must_be_followed_but_not_at_once(
    local, example, policy, follows, every, horizon
):
    steer = FORWARD | {"times": 3, "at": "0.5s", "every": every}
    env = env_of(
        example("playground_go1"), {"forward": 0.8}, horizon=horizon, disturbances={"steer": steer}
    )
    values = {f"steer.{n}.forward": speed for n, speed in enumerate((-0.8, 0.8, -0.8), 1)}
    results = episode(local, env, bad_policy(local, policy), values)
    assert (results.extras["margin_follows_command"][0] > 0) == follows


@pytest.mark.parametrize(("horizon", "codes"), [("3s", ["commands-too-brief"]), ("4s", [])])
def test_commands_that_cannot_be_judged_block_a_pass(local, horizon, codes):
    steer = FORWARD | {"times": 5, "at": "0.5s", "every": "0.5s"}
    env = EnvironmentSpec(name="quadruped", horizon=horizon, disturbances={"steer": steer})
    findings = local.simulation.examine(env, afterwards=False)
    assert [finding.notice.code for finding in findings if finding.notice] == codes
