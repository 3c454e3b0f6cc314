"""`init` writes campaign files that run as they are."""

import re
import shutil
from pathlib import Path

import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.robot.quadruped import robot_settings
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.yaml_files import read_yaml
from tests.support.services import rollout

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
JOINTS = [
    f"{leg}_{joint}"
    for leg in ("front_left", "front_right", "rear_left", "rear_right")
    for joint in ("hip", "thigh", "knee")
]


def spec_of(local, file, **options):
    setup = Setup.of(file, options, trust_code=True)
    return setup.spec(local.metrics.put_policy, local.simulation.describe)


@pytest.mark.slow
def test_legged_gym_s_file_in_a_clone_gives_a_robot_that_walks(cli, local, third_party):
    source, clone = third_party.parent / "robots/unitree_g1", Path("clone")
    shutil.copytree(source, clone / "resources/robots/g1_description")
    for file, place in (
        ("g1.yaml", "deploy/configs/g1.yaml"),
        ("policy.pt", "deploy/pre_train/g1/motion.pt"),
    ):
        (clone / place).parent.mkdir(parents=True)
        shutil.copy(source / file, clone / place)
    written = cli("init", clone / "deploy/configs/g1.yaml", "--out=sub/g1.yaml", "--json").json
    assert written["file"] == "sub/g1.yaml"
    guesses = [n["facts"]["key"] for n in written["notices"] if n["code"] == "unconfirmed-setting"]
    assert guesses == list(read_yaml(Path("sub/g1.yaml"))["unconfirmed"])
    assert guesses == ["observation", "period"]
    assert read_yaml(Path("sub/g1.yaml"))["agent"] == "../clone/deploy/pre_train/g1/motion.pt"
    spec = spec_of(local, "sub/g1.yaml", suite="off")
    # A robot's default requirements make it a crash not to follow the command.
    inputs = local.simulation.sample(spec.env, 4, 0)
    assert not rollout(local, spec.env, spec.agent, Cases.of(inputs)).crashed.any()


@pytest.mark.slow
def test_isaac_lab_s_file_maps_joints_and_gains(cli):
    by_depth = [leg * 3 + depth for depth in range(3) for leg in range(4)]
    Path("deploy.yaml").write_text(f"""
joint_ids_map: {by_depth}
step_dt: 0.02
stiffness: {list(range(20, 32))}
damping: {[0.5] * 12}
default_joint_pos: {[0] * 4 + [0.75] * 4 + [-1.5] * 4}
commands: {{base_velocity: {{ranges: {{lin_vel_x: [0, 1], lin_vel_y: [0, 0], heading: null}}}}}}
actions:
  JointPositionAction: {{scale: {[0.25] * 12}, offset: {[0] * 4 + [0.75] * 4 + [-1.5] * 4}}}
observations:
  base_ang_vel: {{params: {{}}, clip: [-100, 100], scale: [0.2, 0.2, 0.2], history_length: 5}}
  gait_phase: {{params: {{period: 0.6}}, clip: null, scale: [1, 1], history_length: 1}}
""")
    cli("init", "deploy.yaml", "--scene", quadruped.SCENE, "--agent=quadruped-ppo")
    robot = read_yaml(Path("campaign.yaml"))["env"]["robot"]
    assert robot["joints"] == [JOINTS[index] for index in by_depth]
    assert robot["kp"] == [20 + index for index in by_depth]
    assert (robot["decimation"], robot["command"]["forward"]) == (4, {"range": [0, 1]})
    assert robot["observation"] == [
        {"term": "angular_velocity", "scale": 0.2, "clip": [-100, 100], "history": 5},
        {"term": "phase", "period": 0.6},
    ]
    assert (
        "17 values (angular_velocity 3 x 5, phase 2)"
        in cli("check", "campaign.yaml", status=2).stdout
    )


def test_a_file_for_another_robot_is_refused(cli, third_party):
    file = third_party.parent / "robots/unitree_mjlab" / "deploy.yaml"
    assert "give it with --scene" in cli("init", file, status=2).stderr
    said = cli("init", file, "--scene", quadruped.SCENE, "--agent=quadruped-ppo", status=2).stderr
    assert "up to number 29" in said
    assert not Path("campaign.yaml").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "horizon"), [("mountain-car", 200), ("zoo/ppo/CartPole-v1_1", 40)]
)
def test_the_file_runs_as_it_is(cli, third_party, source, horizon):
    cli("init", third_party / source if "/" in source else source)
    summary = cli("run", "campaign.yaml", "--tests=8", f"--horizon={horizon}", "--json").json
    assert summary["tests"] == 8
    assert "unconfirmed" not in read_yaml(Path("campaign.yaml"))
    assert "exists" in cli("init", "mountain-car", status=2).stderr


def test_the_quadruped_s_file_spells_out_the_built_in_one(cli, local):
    cli("init", "quadruped")
    written = spec_of(local, "campaign.yaml")
    built_in = spec_of(local, None, env="quadruped", suite="hardware")
    assert not written.agent.notices
    assert written.env.disturbances == built_in.env.disturbances
    assert robot_settings(written.env) == robot_settings(built_in.env)
    assert written.agent.policy == local.simulation.describe(built_in.env).default_agent


def test_a_guessed_crash_rule_reaches_the_spec(cli, local):
    cli("init", "own.py:make", "--agent=mountain-car-dqn")
    assert list(read_yaml(Path("campaign.yaml"))["unconfirmed"]) == ["crash", "horizon"]
    setup = Setup.of("campaign.yaml", {}, trust_code=False)
    notices = setup.spec(local.metrics.put_policy, local.simulation.describe).agent.notices
    assert [(n.code, n.is_blocking) for n in notices] == [("unconfirmed-setting", True)] * 2

    # Deleting the entries, as the notices say, leaves the heading.
    file = Path("campaign.yaml")
    file.write_text(re.sub(r"(?<=^unconfirmed:\n)(  .*\n)+", "", file.read_text(), flags=re.M))
    assert read_yaml(file)["unconfirmed"] is None
    assert not Setup.of(file, {}, trust_code=False).stated.unconfirmed
