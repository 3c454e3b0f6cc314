"""`init` with a policy and a scene: from the policy's metadata, or else as a template."""

import json
import math
import pickle
import re
import zipfile
from pathlib import Path

import mujoco
import numpy as np
import pytest

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.init.generate import write_campaign_file
from policyfuzz_services.init.policy_sizes import torch_sizes
from policyfuzz_services.robot.loading import load_robot
from policyfuzz_services.runtime import quadruped
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.runtime.yaml_files import read_yaml
from tests.agent.test_onnx_metadata import write_linear
from tests.init.policy_files import swaying, write_policy
from tests.init.test_command import JOINTS
from tests.robots.conftest import robots as robots
from tests.support.services import rollout

POSE = np.array([0, 0.75, -1.5] * 4)
BY_DEPTH = [JOINTS[leg * 3 + depth] for depth in range(3) for leg in range(4)]
WALKING = "base_lin_vel,base_ang_vel,projected_gravity,joint_pos,joint_vel,actions,command"
TRACKING = "command,motion_anchor_ori_b,base_ang_vel,joint_pos,joint_vel,actions"
SCENE = quadruped.SCENE.read_text()
BASE = re.search(r'<body name="(\w+)"', SCENE)[1]


def listed(values):
    return ",".join(v if isinstance(v, str) else f"{v:.3f}" for v in values)


def metadata(terms=WALKING, joints=JOINTS, **more):
    keys = {
        "joint_names": listed(joints),
        "joint_stiffness": listed(20.0 + JOINTS.index(joint) for joint in joints),
        "joint_damping": listed([0.5] * 12),
        "default_joint_pos": listed(POSE[JOINTS.index(joint)] for joint in joints),
        "action_scale": "0.25",
        "command_names": "twist",
        "observation_names": terms,
    }
    if "motion" in terms:
        keys |= {"command_names": "motion", "anchor_body_name": BASE, "body_names": BASE}
    return keys | more


def reference_of(local, env):
    return load_robot(env, CodeAccess(), local.metrics.get_policy).setup.task.reference


@pytest.fixture
def init(local, tmp_path):
    """Runs `init`, and returns the file's keys, and its spec if the policy needs no trust."""

    def run(policy, scene=quadruped.SCENE, motion=None):
        if isinstance(scene, str):
            (tmp_path / "scene.xml").write_text(scene)
            scene = tmp_path / "scene.xml"
        (out := tmp_path / "campaign.yaml").unlink(missing_ok=True)
        services = local.metrics.put_policy, local.simulation.describe
        write_campaign_file(str(policy), out, None, scene, motion, *services)
        keys = read_yaml(out)
        run.guesses, run.env = list(keys.get("unconfirmed", ())), keys["env"]
        run.spec = lambda **options: Setup.of(out, options, trust_code=False).spec(*services)
        run.blocking = lambda: {n.code for n in run.spec().agent.notices if n.can_block}
        return keys["env"]["robot"]

    return run


@pytest.fixture
def file(tmp_path):
    return tmp_path / "p.onnx"


@pytest.mark.slow
def test_the_spin_kick_needs_no_edit(init, local, robots):
    robot = init(robots / "g1_spinkick/policy.onnx", robots / "g1_spinkick/scene.xml")
    assert (init.guesses, init.blocking()) == ([], set())
    assert (robot["timestep"], robot["decimation"], init.env["horizon"]) == (0.005, 4, "4.62s")
    assert robot["motion"] == {"anchor": "torso_link", "start_frame": {"range": [0, 57]}}
    assert init.spec().env.disturbances["shove"].parameters["at"] == {"range": ["0s", "2.73s"]}
    spec = init.spec(suite="off")
    assert not rollout(local, spec.env, spec.agent, Cases.of(np.array([[0], [57.0]]))).crashed.any()


@pytest.mark.slow
def test_a_campaign_file_may_leave_all_to_a_tracking_policy(init, local, robots):
    init(policy := robots / "g1_spinkick/policy.onnx", scene := robots / "g1_spinkick/scene.xml")
    written = init.spec().env.robot

    def spec_of(**keys):
        options = {
            "env": {"name": "robot", "robot": {"scene": str(scene), **keys}},
            "agent": policy,
        }
        return Setup.of(None, options, False).spec(
            local.metrics.put_policy, local.simulation.describe
        )

    filled = spec_of()
    assert not [notice for notice in filled.agent.notices if notice.can_block]
    for key in ("joints", "kp", "default_pose", "action_scale", "decimation", "observation"):
        assert getattr(filled.env.robot, key) == getattr(written, key)
    assert filled.env.robot.motion.stored == written.motion.stored
    notices = spec_of(decimation=2, motion={"anchor": "pelvis"}, kd={".*": 1}).agent.notices
    contradicted = [n.facts["key"] for n in notices if n.code == "record-contradicted"]
    assert contradicted == ["joint_damping", "joint_vel", "anchor_body_name"]


def test_a_velocity_policy_is_mapped_by_name(init, file):
    scales = listed([2, 0.25, 1, 1, 0.05, 1]) + ",2.000;2.000;0.250"
    keys = metadata(joints=BY_DEPTH, observation_terms_scale=scales)
    robot = init(write_policy(file, 48, 12, keys))
    assert (robot["joints"], robot["kp"][:5]) == (BY_DEPTH, [20, 23, 26, 29, 21])
    assert robot["timestep"] * robot["decimation"] == pytest.approx(0.02)
    assert robot["observation"][-2:] == ["last_action", {"term": "command", "scale": [2, 2, 0.25]}]
    assert list(robot["command"]) == ["forward", "sideways", "turn"]
    assert (init.guesses, init.blocking()) == (["linear_velocity"], {"unconfirmed-setting"})


@pytest.mark.parametrize(("deviations", "guesses"), [(None, ["scale"]), (0.1, ["scale"]), (2, [])])
def test_only_a_normaliser_shows_that_an_early_file_has_no_scales(init, file, deviations, guesses):
    keys = metadata(WALKING.partition(",")[2])
    init(write_policy(file, 45, 12, keys, deviations=deviations))
    assert init.guesses == guesses


@pytest.mark.parametrize(
    ("site", "sensors", "terms", "guesses"),
    [
        ('pos=".1 0 0"', True, ["imu_lin_vel", "angular_velocity"], []),
        ('euler="0 0 1.5"', True, ["imu_lin_vel", "imu_ang_vel"], []),
        (
            'euler="0 0 1.5"',
            False,
            ["linear_velocity", "angular_velocity"],
            ["linear_velocity", "angular_velocity"],
        ),
    ],
)
def test_mjlab_reads_the_imu(init, file, site, sensors, terms, guesses):
    scene = re.sub(r"<sensor>.*</sensor>|<site [^>]*>", "", SCENE, flags=re.S)
    scene = re.sub(r"(<freejoint[^>]*>)", rf'\1<site name="imu" {site}/>', scene)
    both = '<gyro name="imu_ang_vel" site="imu"/><velocimeter name="imu_lin_vel" site="imu"/>'
    scene = scene.replace("</mujoco>", f"<sensor>{both * sensors}</sensor></mujoco>")
    robot = init(write_policy(file, 48, 12, metadata(), deviations=2), scene)
    assert [t if isinstance(t, str) else t["name"] for t in robot["observation"][:2]] == terms
    assert init.guesses == guesses


@pytest.mark.parametrize(("fps", "guesses"), [(50, []), (25, []), (30, ["decimation"])])
def test_a_motion_s_velocities_give_the_rate(init, file, fps, guesses):
    tables = swaying(POSE, 20 * fps + 1, fps)
    robot = init(write_policy(file, 69, 12, metadata(TRACKING), tables, deviations=2))
    assert robot["timestep"] * robot["decimation"] == pytest.approx(1 / fps)
    assert init.guesses == guesses
    # A long motion is searched along its whole length.
    assert (init.env["horizon"], robot["motion"]["start_frame"]) == ("6s", {"range": [0, 14 * fps]})


def test_the_history_of_a_motion_s_command_stacks_angles_and_velocities_together(init, file):
    keys = metadata(TRACKING, observation_history_lengths="2,1,3,1,1,1")
    robot = init(write_policy(file, 99, 12, keys, swaying(POSE, 60), deviations=2))
    older = [{"term": f"motion_joint_{name}", "age": 1} for name in ("angles", "velocities")]
    assert robot["observation"][:4] == [*older, "motion_joint_angles", "motion_joint_velocities"]
    assert robot["observation"][5] == {"term": "angular_velocity", "history": 3}
    assert not init.blocking()


def test_a_motion_outside_the_policy_is_asked_for(init, file, tmp_path):
    write_policy(file, 69, 12, metadata(TRACKING), deviations=2)
    with pytest.raises(SetupError, match="--motion"):
        init(file)
    arrays = swaying(POSE, 31)
    columns = arrays["body_pos_w"][:, 0], np.roll(arrays["body_quat_w"][:, 0], -1, 1)
    np.savetxt(
        motion := tmp_path / "m.csv", np.hstack([*columns, arrays["joint_pos"]]), delimiter=","
    )
    assert init(file, motion=motion)["motion"]["file"] == "m.csv"
    assert (init.guesses, init.env["horizon"]) == (["fps"], "1s")
    with pytest.raises(SetupError, match="--motion goes with"):
        init(write_policy(file, 48, 12, metadata()), motion=motion)


def test_holosoma_s_walking_policy_has_alphabetical_terms_and_two_clocks(init, local, file):
    names = ("sin_phase", "cos_phase", "command_lin_vel", "command_ang_vel", "dof_vel")
    terms = {
        name: {"func": f"holosoma.managers.observation.terms.locomotion:{name}"} for name in names
    }
    gait = {"func": "holosoma.managers.command.terms.locomotion:LocomotionGait"}
    config = {
        "robot": {
            "dof_names": JOINTS,
            "init_state": {"default_joint_angles": dict(zip(JOINTS, POSE, strict=True))},
            "control": {"action_scale": 0.25},
        },
        "simulator": {"config": {"sim": {"fps": 200, "control_decimation": 8}}},
        "observation": {"groups": {"actor_obs": {"terms": terms, "history_length": 2}}},
        "command": {"setup_terms": {"gait": gait | {"params": {"gait_period": 0.8}}}},
    }
    ranges = {"lin_vel_x": [0, 2], "lin_vel_y": [0, 0], "ang_vel_yaw": [-1, 1], "heading": [0, 3]}
    keys = {"dof_names": JOINTS, "kp": [20] * 12, "kd": [1] * 12, "experiment_config": config}
    keys = {key: json.dumps(value) for key, value in (keys | {"command_ranges": ranges}).items()}
    robot = init(write_policy(file, 38, 12, keys))
    assert robot["command"] == {
        "forward": {"range": [0, 2]},
        "sideways": 0,
        "turn": {"range": [-1, 1]},
    }
    kinds = [
        term.get("names") or term.get("order") or term["term"] for term in robot["observation"]
    ]
    assert kinds == [["turn"], ["forward", "sideways"], ["cos"], "joint_velocities", ["sin"]]
    assert (robot["observation"][2]["period"], robot["history_start"]) == (0.8, "zeros")
    assert robot["timestep"] * robot["decimation"] == pytest.approx(0.04)
    assert not init.blocking()
    assert local.simulation.describe(init.spec().env).spaces.observations[0].size == 38


def test_an_early_file_of_holosoma_s_gets_its_controller_s_defaults(init, file, robots):
    scene = robots / "g1_spinkick/scene.xml"
    kick = init(robots / "g1_spinkick/policy.onnx", scene)
    keys = {"dof_names": kick["joints"], "kp": kick["kp"], "kd": kick["kd"]}
    robot = init(write_policy(file, 100, 29, {k: json.dumps(v) for k, v in keys.items()}), scene)
    # Both frameworks took this pose from BeyondMimic.
    assert (robot["default_pose"], robot["action_scale"]) == (kick["default_pose"], 0.25)
    assert robot["observation"][:2] == ["last_action", {"term": "angular_velocity", "scale": 0.25}]
    assert (init.guesses, init.blocking()) == (["experiment_config"], {"unconfirmed-setting"})


def test_holosoma_s_motion_puts_the_base_beneath_its_anchor(init, local, file):
    """The anchor is a thigh, whose poses are found by a plain loop over the base's."""
    model, arrays = mujoco.MjModel.from_xml_path(str(quadruped.SCENE)), swaying(POSE, 40)
    data, thigh = mujoco.MjData(model), model.joint(JOINTS[1]).bodyid[0]
    qpos = np.hstack([arrays["body_pos_w"][:, 0], arrays["body_quat_w"][:, 0], arrays["joint_pos"]])
    poses = []
    for data.qpos[:] in qpos:
        mujoco.mj_kinematics(model, data)
        poses.append([*data.xpos[thigh], *np.roll(data.xquat[thigh], -1)])
    tables = {name: arrays[name] for name in ("joint_pos", "joint_vel")}
    tables |= dict(
        zip(("ref_pos_xyz", "ref_quat_xyzw"), np.hsplit(np.array(poses), [3]), strict=True)
    )
    keys = {"dof_names": json.dumps(JOINTS), "anchor_body_name": model.body(thigh).name}
    init(write_policy(file, 69, 12, keys, tables))
    reference = reference_of(local, init.spec().env)
    np.testing.assert_allclose(reference.qpos, qpos, atol=1e-5)


def test_a_table_s_columns_are_in_the_scene_s_order(init, local, file, tmp_path):
    arrays = swaying(POSE, 31)
    columns = arrays["body_pos_w"][:, 0], np.roll(arrays["body_quat_w"][:, 0], -1, 1)
    np.savetxt(motion := tmp_path / "m.csv", np.hstack([*columns, arrays["joint_pos"]]))
    init(write_policy(file, 69, 12, metadata(TRACKING, BY_DEPTH)), motion=motion)
    reference = reference_of(local, init.spec().env)
    np.testing.assert_allclose(reference.qpos[0, 7:], arrays["joint_pos"][0])
    by_depth = arrays["joint_pos"][:, list(map(JOINTS.index, BY_DEPTH))]
    np.savetxt(motion, np.hstack([*columns, by_depth]))
    with pytest.raises(SetupError, match=r"robot\.motion\.joints"):
        init(file, motion=motion)


def test_metadata_without_terms_still_gives_the_joints(init, file):
    robot = init(write_policy(file, 45, 12, metadata("", BY_DEPTH)))
    assert (robot["joints"], init.guesses) == (BY_DEPTH, ["observation"])
    assert init.blocking() == {"unconfirmed-setting"}


def test_a_template_has_a_group_for_each_input(init, local, file):
    write_linear(file, {"obs": [15], "history": [6, 15]}, {})
    assert init(file)["observation_groups"]["history"]["history"] == 6
    spaces = local.simulation.describe(init.spec().env).spaces
    assert {space.name: space.shape for space in spaces.observations} == {
        "obs": (15,),
        "history": (6, 15),
    }


def test_an_unknown_term_or_size_is_never_confirmed(init, local, file):
    keys = metadata(
        "projected_gravity,foot_contact,command,joint_vel", observation_terms_scale="1,1,1,1"
    )
    robot = init(write_policy(file, 22, 12, keys))
    assert robot["observation"][1] == {"term": "constant", "value": [0] * 4}
    assert init.guesses == ["observation"]
    init(
        write_policy(
            file, 50, 12, keys | {"observation_names": "actions,joint_pos,command,joint_vel"}
        )
    )
    assert init.guesses == ["observation"]
    with pytest.raises(SetupError, match="none for 'tail'"):
        init(write_policy(file, 22, 12, keys | {"joint_names": listed([*JOINTS[1:], "tail"])}))


def test_joints_that_are_observed_and_not_driven_are_held(init, file):
    keys = metadata(WALKING.partition(",")[2], action_joint_names=listed(JOINTS[:11]))
    robot = init(write_policy(file, 44, 11, keys, deviations=2))
    assert robot["held_joints"] == {JOINTS[11]: {"kp": 31, "kd": 0.5, "angle": -1.5}}
    assert robot["observation"][2] == {"term": "joint_positions", "joints": JOINTS}
    assert not init.blocking()


def test_a_bare_scene_gets_the_motors_that_mjlab_s_gains_imply(init, file):
    armature, limits = 0.0101775, np.array([88, 25, 5] * 4)
    kp = armature * (20 * math.pi) ** 2
    keys = metadata(
        joint_stiffness=listed([kp] * 12),
        joint_damping=listed([80 * math.pi * armature] * 12),
        action_scale=listed(0.25 * limits / kp),
    )
    write_policy(file, 48, 12, keys)
    assert not init(file).keys() & {"armature", "torque_limit", "integrator"}
    robot = init(
        file, re.sub(r'<actuator>.*</actuator>|(armature|ctrlrange)="[^"]*"', "", SCENE, flags=re.S)
    )
    assert list(robot["armature"].values()) == pytest.approx([armature] * 12, rel=1e-4)
    assert list(robot["torque_limit"].values()) == pytest.approx(limits, rel=0.01)


@pytest.mark.parametrize(
    ("name", "task", "size"),
    [
        ("deeprobotics_m20", "locomotion", 57),
        ("leap_hand", "manipulation", 57),
        ("playground_go1", "locomotion", 48),
    ],
)
def test_a_template_loads_with_the_policy_s_size_and_decides_nothing(
    init, local, robots, name, task, size
):
    robot = init(robots / name / "policy.onnx", robots / name / "scene.xml")
    assert robot["task"] == task
    assert {"joints", "decimation", "default_pose", "kp", "actions", "observation"} <= {
        *init.guesses
    }
    assert local.simulation.describe(init.spec().env).spaces.observations[0].size == size
    assert "unconfirmed-setting" in init.blocking()


@pytest.mark.parametrize("size", [5, 45 * 5, 53, 235])
def test_a_template_has_any_size(init, local, file, size):
    init(write_policy(file, size, 12))
    assert local.simulation.describe(init.spec().env).spaces.observations[0].size == size


@pytest.mark.parametrize("name", ["unitree_g1", "booster_t1"])
def test_torchscript_s_sizes_are_read_without_trust(robots, name):
    sizes = torch_sizes(robots / name / "policy.pt")
    assert (list(sizes.inputs.values()), sizes.actions) == ([(47,)], 12)


def test_reading_sizes_calls_nothing_that_a_pickle_names(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with zipfile.ZipFile(file := tmp_path / "p.pt", "w") as archive:
        archive.writestr("p/data.pkl", pickle.dumps(Touches()))
    assert torch_sizes(file).actions is None
    assert not (tmp_path / "touched").exists()
