"""The robot environment, on the built-in quadruped."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.robot.quadruped import AGENT, DISTURBANCES, SETTINGS
from policyfuzz_services.robot.scene.packing import pack_scene
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.files import bundled_agents
from tests.support.robots import try_only
from tests.support.services import rollout, services_in

pytestmark = pytest.mark.usefixtures("brief_repeatability_check")
SEEN = []


def remember(observation):
    SEEN.append(observation.copy())
    return np.full(12, 0.01 * len(SEEN), np.float32)


def clock(state):
    assert state.model.nu == 12
    return [state.time, state.qpos[2] - state.height]


def env_of(robot=(), **env):
    return {"name": "quadruped", "robot": {"command": {"forward": 0.6}, **dict(robot)}, **env}


def walk(services, robot=(), seeds=(0,), **env):
    cases = Cases.of(np.array(seeds, float)[:, None])
    agent = services.bundled(AGENT)
    return rollout(services, env_of(robot, **env), agent, cases, trajectories="all")


def seen_by_policy(local, robot, **env):
    SEEN.clear()
    policy = local.stored(function_bundle(f"{__name__}:remember"))
    results = rollout(local, env_of(robot, horizon=5, **env), policy, Cases.of(np.zeros((1, 1))))
    assert results.errors == [""]
    return np.array(SEEN)


def test_it_follows_its_command(services):
    results = walk(services)
    assert results.passed[0]
    assert results.extras["distance"][0] == pytest.approx(3.6, rel=0.15)


@pytest.mark.slow
def test_an_episode_does_not_depend_on_its_batch(local):
    disturbances = DISTURBANCES | {
        "late": {"kind": "observation_delay", "by": {"choices": ["0ms", "5ms"]}},
        "bumps": {"kind": "rough_ground", "height": {"choices": [0, 0.03]}},
        "hill": {"kind": "slope", "degrees": {"choices": [0, 8]}},
        "weak": {"kind": "motor_strength", "scale": {"choices": [1, 0.7]}},
    }
    env = {"name": "quadruped", "disturbances": disturbances, "horizon": "3s"}
    env["requirements"] = {"it": "mean(foot_slip + power) < 1e3"}
    inputs = local.simulation.sample(EnvironmentSpec(**env), 8, 0)
    cases, agent = Cases.of(inputs, np.arange(8)), local.bundled(AGENT)
    together = rollout(local, env, agent, cases)
    for row in range(8):
        alone = rollout(local, env, agent, cases[row : row + 1])
        assert alone.trajectory_hashes[0] == together.trajectory_hashes[row]
        for name, column in alone.extras.items():
            np.testing.assert_array_equal(column[0], together.extras[name][row])


@pytest.mark.parametrize(
    ("robot", "expected"),
    [
        ({"history": 3}, [[0, 7, 0, 7, 0, 7], [0, 7, 0, 7, 1, 7], [0, 7, 1, 7, 2, 7]]),
        ({"history": 2, "history_start": "zeros"}, [[0, 0, 0, 7], [0, 7, 1, 7], [1, 7, 2, 7]]),
        (
            {"history": 2, "history_order": "newest_first"},
            [[0, 7, 0, 7], [1, 7, 0, 7], [2, 7, 1, 7]],
        ),
        ({"each": 3}, [[0, 0, 0, 7], [0, 0, 1, 7], [0, 1, 2, 7]]),
        ({"clip": 1.5}, [[0, 1.5], [1, 1.5], [1.5, 1.5]]),
    ],
)
def test_history_and_clipping(local, robot, expected):
    robot = dict(robot)
    steps = {"function": f"{__name__}:clock", "scale": [50, 0], "history": robot.pop("each", 1)}
    seen = seen_by_policy(local, robot | {"observation": [steps, 7]})
    is_height = np.all(seen == 0, axis=0)
    kept = [c for c in range(seen.shape[1]) if not is_height[c]]
    np.testing.assert_allclose(seen[:3, kept], expected, atol=1e-5)


def test_a_history_keeps_the_noise_that_was_seen_and_the_policy_s_own_action(local):
    disturbances = {
        "noise": {"kind": "observation_noise", "deviation": 0.1, "only": "gravity"},
        "weak": {"kind": "action_scale", "by": 0.5},
    }
    robot = {"observation": {"terms": ["gravity", "last_action"], "history": 2}}
    seen = seen_by_policy(local, robot, disturbances=disturbances)
    np.testing.assert_array_equal(seen[1:, :15], seen[:-1, 15:])
    assert seen[:, 15].std() > 0.02
    np.testing.assert_allclose(seen[:, 18], 0.01 * np.arange(5))


@pytest.mark.slow
def test_steps_and_rough_ground_carry_the_robot(local):
    ground = {"ground": "always(qpos[2] - height < 1)", "least": "always(qpos[2] - height > -1)"}
    for kind, keys, top, last in (
        ("steps", {"height": 0.01, "count": 3}, 0.03, 0),
        ("steps", {"height": -0.01, "count": 3}, 0.03, 0),
        ("rough_ground", {"height": 0.012}, 0.011, 0),
    ):
        results = walk(local, disturbances={"it": {"kind": kind, **keys}}, requirements=ground)
        assert results.passed[0]
        assert 1 - results.extras["margin_ground"][0] == pytest.approx(top, abs=0.002)
        assert results.extras["margin_least"][0] - 1 == pytest.approx(last, abs=1e-6)
    wall = walk(local, disturbances={"it": {"kind": "steps", "height": 0.3}})
    assert wall.crashed[0]
    assert wall.extras["distance"][0] < 1.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("robot", "disturbance", "broken"),
    [
        ({}, {"kind": "action_noise", "deviation": 0.7}, "no_shaking"),
        ({}, {"kind": "action_scale", "by": 0}, "follows_command"),
        ({"kp": 400, "kd": 2}, {"kind": "motor_strength", "scale": 0.5}, "no_saturation"),
        (
            {"action_offset": [0, 0.75, -1.5] * 3 + [0, 0.75, 2]},
            {"kind": "slope", "degrees": 0},
            "off_joint_limits",
        ),
    ],
)
def test_a_default_requirement_catches_its_fault(local, robot, disturbance, broken):
    results = walk(local, robot, disturbances={"it": disturbance})
    assert results.extras[f"margin_{broken}"][0] < 0


def test_default_requirements_can_be_removed(local):
    def names(requirements):
        env = EnvironmentSpec(name="quadruped", requirements=requirements)
        return list(local.simulation.describe(env).requirements)

    assert names({}) == []
    assert names({"no_shaking": None, "own": "always(tilt < 1)"}) == [*names(None)[1:], "own"]


@pytest.mark.parametrize(
    ("robot", "message"),
    [
        ({"kp": [1, 2, 3]}, "robot.kp has 3 numbers, but the policy drives 12"),
        ({"joints": ["front_left_hp"]}, "no joint 'front_left_hp'.*front_left_hip"),
        ({"joints": ["front_left_hip"] * 12}, "driven twice"),
        ({"observation": ["gravty"]}, "gravity"),
        (
            {"observation": [{"term": "command", "scale": [1, 2]}]},
            "has 3 values, but its scale has 2",
        ),
        ({"observation": ["phase"]}, "needs `period`"),
        ({"observation": [{"term": "sensor", "name": "gyro"}]}, "no sensor 'gyro'"),
        ({"start": {"keyframe": "home"}}, "no keyframe 'home'"),
        ({"command": {"forwards": 1}}, "forward"),
        ({"command": {"forward": {"range": [1, 0]}}}, "lower bound first"),
    ],
)
def test_a_wrong_setting_is_named(local, robot, message):
    with pytest.raises(SetupError, match=message):
        local.simulation.describe(EnvironmentSpec.parse(env_of(robot), "It"))


def test_a_simulation_that_blows_up_is_an_error(local):
    assert (
        "blew up" in walk(local, disturbances={"it": {"kind": "push", "force_x": 1e14}}).errors[0]
    )


@pytest.mark.slow
def test_a_served_campaign_has_the_embedded_digest(tmp_path):
    digests = set()
    for over_grpc in (False, True):
        with services_in(tmp_path / str(over_grpc), over_grpc) as services:
            scene = services.campaigns.upload(pack_scene(quadruped.SCENE))
            robot = SETTINGS | {"stored_scene": scene}
            env = {"name": "robot", "robot": robot, "disturbances": DISTURBANCES}
            env["horizon"] = "4.5s"
            agent = services.bundled(AGENT)
            options = {"tests": 20, "batch_size": 10, "force": True}
            summary = services.run(env=env, agent=agent, **options)
            assert summary.crashes
            digests.add(summary.digest)
    assert len(digests) == 1


@pytest.mark.slow
def test_a_campaign_keeps_its_scene_and_the_commands_work_on_it(cli, monkeypatch):
    for variable in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(variable, raising=False)
    try_only(monkeypatch, "^$")
    shutil.copy(quadruped.SCENE, "dog.xml")
    env = {"name": "robot", "robot": SETTINGS | {"scene": "dog.xml"}, "horizon": "3s"}
    env["disturbances"] = {"shove": {"kind": "kick", "velocity_y": {"range": [0, 3]}, "at": "1s"}}
    agent = str(bundled_agents()[AGENT])
    Path("dog.json").write_text(json.dumps({"env": env, "agent": agent}))
    options = ("--strategy=random", "--tests=20", "--batch-size=20")
    summary = cli("run", "dog.json", *options, "--out=out", "--json").json
    assert 0 < summary["crashes"] < 20
    Path("dog.xml").unlink()
    assert cli("replay", "out", "--all", "--json").json["identical"] == summary["crashes"]
    assert "shove.velocity_y" in cli("triage", "out", "--cases=20", "--reruns=1").stdout
    cli("regress", "out", "--agent", agent, "--cases=10", "--margin=50%")
    assert "needs a screen" in cli("replay", "out", "--view", status=2).stderr


def test_the_preflight_gives_sizes_term_by_term(cli):
    Path("dog.json").write_text(
        json.dumps({"env": env_of({"observation": ["gravity", "command"]})})
    )
    assert (
        "6 values (gravity 3, command 3)"
        in cli("check", "dog.json", "--strategy=random", status=2).stdout
    )


@pytest.mark.slow
def test_the_preflight_says_that_uneven_ground_may_be_the_cause(cli, monkeypatch):
    try_only(monkeypatch, "^$")
    step = '<worldbody><geom type="box" size="0.1 5 0.1" pos="1 0 0" contype="1"/>'
    Path("dog.xml").write_text(quadruped.SCENE.read_text().replace("<worldbody>", step))
    robot = SETTINGS | {"scene": "dog.xml", "kp": 0.1, "command": {"forward": 0.5}}
    agent = str(bundled_agents()[AGENT])
    file = {"env": {"name": "robot", "robot": robot}, "agent": agent}
    Path("dog.json").write_text(json.dumps(file))
    message = " ".join(cli("check", "dog.json", "--strategy=random", status=2).stdout.split())
    assert "the robot falls" in message and "ground is more than a plane" in message
