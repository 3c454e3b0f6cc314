"""What the files around a deployment file settle, and what is a guess without them."""

import pytest

from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.init.deployment import robot_draft
from policyfuzz_services.init.task_defaults import add_motion_file
from tests.init.deployments import drafted_keys, write
from tests.init.test_deployment_files import ISAAC_LAB, NAMES, POSE, terms

LEG = ("hip", "thigh", "calf")
UNITREE_ORDER = [f"{leg}_{joint}_joint" for leg in ("FR", "FL", "RR", "RL") for joint in LEG]
LEFT_FIRST = [f"{leg}_{joint}_joint" for leg in ("FL", "FR", "RL", "RR") for joint in LEG]
GO2 = ISAAC_LAB | {
    "joint_ids_map": [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8],
    "stiffness": 20,
    "damping": 1,
    "default_joint_pos": 0,
    "actions": {"JointPositionAction": {}},
}
MDP = "isaaclab.envs.mdp"
RL_SAR = {
    "model_name": "policy.pt",
    "observations": ["dof_pos", "actions"],
    "rl_kp": [10, 11, 12, 13],
    "rl_kd": 1,
    "action_scale": 0.25,
    "num_of_dofs": 4,
    "default_dof_pos": POSE,
    "ang_vel_scale": 1,
    "dof_pos_scale": 1,
    "dof_vel_scale": 1,
}
BASE = {"dt": 0.005, "decimation": 4, "num_of_dofs": 4, "default_dof_pos": POSE}


@pytest.mark.parametrize(
    ("folder", "scene", "is_guess"),
    [
        ("params", UNITREE_ORDER, False),
        ("deploy/robots/go2/params", LEFT_FIRST, False),
        ("params", LEFT_FIRST, True),
    ],
)
def test_motors_are_numbered_as_unitree_does(tmp_path, folder, scene, is_guess):
    robot, guessed = drafted_keys(write(tmp_path / folder / "deploy.yaml", GO2), scene)
    assert (robot["joints"], "joints" in guessed) == (LEFT_FIRST, is_guess)


def test_the_motors_of_training_come_before_unitree_s(tmp_path):
    write(tmp_path / "params/env.yaml", {"scene": {"robot": {"joint_sdk_names": LEFT_FIRST}}})
    robot, guessed = drafted_keys(write(tmp_path / "params/deploy.yaml", GO2), UNITREE_ORDER)
    assert (robot["joints"], guessed) == (UNITREE_ORDER, set())


@pytest.mark.parametrize(
    ("folder", "zero_below"), [("source/unitree_rl_lab", None), ("src/assets/robots", 0.1)]
)
def test_the_repository_settles_whether_a_phase_stops(tmp_path, folder, zero_below):
    (tmp_path / folder).mkdir(parents=True)
    document = GO2 | terms(gait_phase={"params": {"period": 0.6}})
    robot, guessed = drafted_keys(write(tmp_path / "a/deploy.yaml", document), UNITREE_ORDER)
    assert (robot["observation"][0].get("zero_below"), guessed) == (zero_below, set())


@pytest.mark.parametrize(
    ("name", "keys", "guesses"),
    [
        ("dance.bvh_60hz.csv", {"fps": 60, "joints": UNITREE_ORDER}, {"fps"}),
        ("dance.npz", {"joints": LEFT_FIRST}, set()),
    ],
)
def test_a_motion_that_nothing_names_is_a_guess(tmp_path, name, keys, guesses):
    (tmp_path / name).touch()
    file = write(tmp_path / "deploy.yaml", GO2 | terms(motion_command={}))
    robot, guessed = drafted_keys(file, UNITREE_ORDER)
    assert (robot["motion"], guessed) == ({"file": name} | keys, {"motion", "anchor"} | guesses)


@pytest.mark.parametrize(
    ("named", "given", "keys"),
    [
        ("a.csv", "b.CSV", {"fps": 60, "joints": UNITREE_ORDER}),
        ("a.csv", "b.npz", {}),
        ("a.npz", "b.npz", {"joints": LEFT_FIRST}),
        ("a.npz", "b.csv", {}),
    ],
)
def test_a_motion_of_another_format_has_its_own_rate_and_order(tmp_path, named, given, keys):
    state = {"policy_dir": "dance", "motion_file": named, "fps": 60, "time_end": 9}
    write(tmp_path / "config/config.yaml", {"FSM": {"Dance": state}})
    file = write(tmp_path / "dance/params/deploy.yaml", GO2 | terms(motion_command={}))
    scene = RobotInfo.model_construct(joints=UNITREE_ORDER, timestep=0.005)
    draft = robot_draft(file, "brain:act", tmp_path, lambda _: scene)
    add_motion_file(draft, motion := tmp_path / given)
    assert draft.env["robot"]["motion"] == {"file": motion, "between": [0, 9]} | keys


def test_a_given_motion_ends_the_guesses_about_the_one_that_it_replaces(tmp_path):
    (tmp_path / "a.csv").touch()
    file = write(tmp_path / "deploy.yaml", GO2 | terms(motion_command={}))
    scene = RobotInfo.model_construct(joints=UNITREE_ORDER, timestep=0.005)
    draft = robot_draft(file, "brain:act", tmp_path, lambda _: scene)
    add_motion_file(draft, tmp_path / "b.npz")
    assert set(draft.guesses) == {"anchor"}


def rl_sar(folder, changes, base=BASE | {"joint_names": NAMES}, joints=NAMES):
    if base:
        write(folder / "policy/dog/base.yaml", {"dog": base})
    file = write(folder / "policy/dog/gym/config.yaml", {"dog/gym": RL_SAR | changes})
    return drafted_keys(file, joints)


@pytest.mark.parametrize(
    ("changes", "due", "guesses"),
    [
        ({"joint_mapping": [1, 2, 3, 0]}, {"joints": NAMES[1:] + NAMES[:1], "decimation": 4}, []),
        (
            {"joint_names": list("abcd"), "joint_mapping": [3, 2, 1, 0]},
            {"joints": NAMES[::-1]},
            ["joints"],
        ),
        (
            {"joint_names": NAMES[::-1], "state_mapping": [3, 2, 1, 0]},
            {"joints": NAMES[::-1]},
            [],
        ),
        (
            {"framework": "isaacsim", "rows": 2, "cols": 2},
            {"joints": ["a_hip", "b_hip", "a_knee", "b_knee"], "kp": [10, 12, 11, 13]},
            [],
        ),
        (
            {"hip_scale_reduction": 0.5, "hip_scale_reduction_indices": [0, 2]},
            {"action_scale": [0.125, 0.25, 0.125, 0.25]},
            ["last_action"],
        ),
        (
            {"observations": ["g1_phase"], "observations_history": [2, 1, 0]},
            {
                "observation": [{"term": "phase", "period": 0.8, "offsets": 0.025}],
                "history": 3,
                "history_order": None,
                "history_start": "zeros",
            },
            [],
        ),
        ({"observations": ["lin_vel"]}, {"observation": ["linear_velocity"]}, ["linear_velocity"]),
        (
            {
                "observations": ["whole_body_tracking/motion_command"],
                "joint_mapping": [1, 2, 3, 0],
                "motion_file": "dance_60hz.csv",
            },
            {"motion": {"file": "dance_60hz.csv", "fps": 50, "joints": NAMES}},
            ["anchor"],
        ),
        ({"observations": ["RoboMimic_Deploy/phase"]}, {"motion": {"duration": 10}}, ["duration"]),
    ],
)
def test_rl_sar_s_keys_are_used(tmp_path, changes, due, guesses):
    robot, guessed = rl_sar(tmp_path, changes)
    assert ({key: robot.get(key) for key in due}, guessed) == (due, set(guesses))


@pytest.mark.parametrize(
    ("names", "guesses"), [(NAMES, set()), (list("abcd"), set()), (NAMES[::-1], {"joints"})]
)
def test_rl_sar_s_own_scene_is_found_and_numbers_the_motors(tmp_path, names, guesses):
    write(tmp_path / "src/rl_sar_zoo/dog_description/mjcf/scene.xml", {})
    write(tmp_path / "policy/dog/base.yaml", {"dog": BASE | {"joint_names": names}})
    file = write(tmp_path / "policy/dog/gym/config.yaml", {"dog/gym": RL_SAR})
    robot, guessed = drafted_keys(file, NAMES, scene=None)
    assert (robot["scene"].endswith("dog_description/mjcf/scene.xml"), guessed) == (True, guesses)


def test_rl_sar_holds_the_joints_that_only_the_base_has(tmp_path):
    base = BASE | {"num_of_dofs": 5, "default_dof_pos": [*POSE, 0.5], "fixed_kp": 90, "fixed_kd": 3}
    robot, _ = rl_sar(tmp_path, {}, base | {"joint_names": [*NAMES, "arm"]}, ["arm", *NAMES])
    assert robot["held_joints"] == {"arm": {"kp": 90, "kd": 3, "angle": 0.5}}


def test_the_length_of_a_phase_comes_from_rl_sar_s_state_machine(tmp_path):
    (source := tmp_path / "src/rl_sar/fsm_robot/fsm_dog.hpp").parent.mkdir(parents=True)
    states = (("other", 3), ("gym", 18.5))
    source.write_text(
        "".join(f'config_name = "{n}"; motion_length = {s}f; Run()' for n, s in states)
    )
    robot, guessed = rl_sar(tmp_path, {"observations": ["RoboMimic_Deploy/phase"]})
    assert (robot["motion"], guessed) == ({"duration": 18.5}, set())


@pytest.mark.parametrize(
    ("changes", "base", "named"),
    [
        ({}, None, "base.yaml"),
        ({"action_filter": 0.8}, BASE, "action_filter"),
        ({}, BASE | {"gear": 2}, "gear"),
        ({"observations": ["height_map"]}, BASE, "height_map"),
        ({"wheel_indices": [4]}, BASE, "wheel_indices"),
        ({"rl_kd": [1, 2]}, BASE, "rl_kd"),
        ({"joint_mapping": [0]}, BASE, "joint_mapping"),
        ({"observations": ["whole_body_tracking/motion_command"]}, BASE, "motion_file"),
    ],
)
def test_what_rl_sar_s_files_lack_or_add_is_named(tmp_path, changes, base, named):
    with pytest.raises(SetupError, match=named):
        rl_sar(tmp_path, changes, base)


def descriptors(folder, config=None, stiffness=20, count=1, **term):
    gravity = {"name": "projected_gravity", "full_path": f"{MDP}.projected_gravity", "shape": [3]}
    robot = {"joint_names": NAMES, "default_joint_pos": POSE, "default_joint_damping": 1}
    document = {
        "actions": [{"full_path": f"{MDP}.JointPositionAction", "joint_names": NAMES}],
        "articulations": {"robot": robot | {"default_joint_stiffness": stiffness}},
        "observations": {"policy": [gravity | term] * count},
        "scene": {"dt": 0.02, "physics_dt": 0.005},
    }
    if config:
        write(folder / "params/env.yaml", config)
    return drafted_keys(write(folder / "io_descriptors/IO_descriptors.yaml", document), NAMES)


def configured(**functions):
    group = {name: {"func": f"{MDP}:{function}"} for name, function in functions.items()}
    return {"observations": {"policy": group}}


def test_a_term_without_a_descriptor_comes_from_the_settings_of_training(tmp_path):
    scanner = {"prim_path": "/World/Robot/torso", "ray_alignment": "yaw"}
    scanner["pattern_cfg"] = {"resolution": 0.2, "size": [0.4, 0.3], "ordering": "yx"}
    scanner["offset"] = {"pos": [0.5, 0, 20]}
    config = configured(scan="height_scan", down="projected_gravity")
    config["observations"]["policy"]["history_length"] = 2
    robot, guessed = descriptors(tmp_path, config | {"scene": {"height_scanner": scanner}})
    scan = {"term": "height_scan", "history": 2, "x": [-0.2, 0, 0.2], "y": [-0.15, 0.05]}
    scan |= {"order": "y_fastest", "centre": [0.5, 0], "above": 20, "body": "torso", "offset": 0.5}
    assert (robot["observation"], robot["action_offset"], guessed) == ([scan, "gravity"], 0, set())


def test_a_second_command_without_a_name_is_not_taken_for_the_speeds(tmp_path):
    command = {"name": "generated_commands", "full_path": f"{MDP}.generated_commands", "shape": [3]}
    robot, guessed = descriptors(tmp_path, count=2, **command)
    names = [f"generated_commands_1_{index}" for index in range(3)]
    assert robot["observation"] == ["command", {"term": "command", "names": names}]
    assert guessed == {"command_generated_commands_1"}


def test_settings_of_training_that_cannot_be_read_are_not_passed_over(tmp_path):
    actuators = {"legs": {"joint_names_expr": [".*"], "stiffness": 55}}
    assert descriptors(tmp_path, {"scene": {"robot": {"actuators": actuators}}})[0]["kp"] == 55
    file = tmp_path / "params/env.yaml"
    file.write_text(file.read_text()[:-1])
    with pytest.raises(SetupError, match=r"env\.yaml, line 1.*move it away"):
        descriptors(tmp_path)


def test_histories_that_are_not_flattened_are_whole_frames(tmp_path):
    robot, _ = descriptors(tmp_path, overloads={"history_length": 3, "flatten_history_dim": False})
    assert (robot["observation"], robot["history"]) == (["gravity"], 3)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"stiffness": 0}, "default_joint_stiffness"),
        ({"extras": {"modifiers": [{"func": "bias"}]}}, "modifiers"),
        ({"config": configured(down="projected_gravity", feet="contacts")}, "feet"),
        ({"config": configured(spin="base_ang_vel")}, "different tasks"),
        ({"config": {"actions": {"legs": {}, "gripper": {}}}}, "gripper"),
    ],
)
def test_what_descriptors_lack_or_add_is_named(tmp_path, keys, named):
    with pytest.raises(SetupError, match=named):
        descriptors(tmp_path, **keys)


def test_the_motors_of_training_are_offered_to_a_scene_without_its_own(tmp_path):
    def offered(document):
        scene = RobotInfo.model_construct(joints=NAMES, timestep=0.005)
        file = write(tmp_path / "params/deploy.yaml", document)
        return robot_draft(file, "brain:act", tmp_path, lambda _: scene).scene_defaults

    assert offered(ISAAC_LAB) == {}
    tuned = ISAAC_LAB | {"stiffness": 40.2, "damping": 2.6}
    assert offered(tuned) == {"armature": pytest.approx(dict.fromkeys(NAMES, 0.01018), abs=1e-5)}
    knees = {"joint_names_expr": [".*_knee"], "armature": 0.03, "effort_limit_sim": {"a_.*": 9}}
    write(tmp_path / "params/env.yaml", {"scene": {"robot": {"actuators": {"knees": knees}}}})
    due = {"armature": {"a_knee": 0.03, "b_knee": 0.03}, "torque_limit": {"a_knee": 9}}
    assert offered(tuned) == due
