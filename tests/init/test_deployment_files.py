"""Every key of a deployment file is used, known to be irrelevant, or refused by name."""

import mujoco
import numpy as np
import pytest

import policyfuzz
from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.environment import RobotInfo
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.init.deployment import robot_draft
from tests.init.deployments import drafted_keys, write
from tests.support.services import rollout

NAMES = ["a_hip", "a_knee", "b_hip", "b_knee"]
POSE = [0.1, 0.2, 0.3, 0.4]
ALL = "!!python/object/apply:builtins.slice [null, null, null]"
ISAAC_LAB = {
    "joint_ids_map": [0, 2, 1, 3],
    "step_dt": 0.02,
    "stiffness": [10, 11, 12, 13],
    "damping": [1, 1, 1, 1],
    "default_joint_pos": POSE,
    "actions": {"JointPositionAction": {"scale": [0.25] * 4, "offset": POSE, "joint_ids": None}},
    "observations": {"projected_gravity": {"params": {}, "scale": [1, 1, 1]}},
}
LEGGED_GYM = {
    "simulation_dt": 0.002,
    "control_decimation": 10,
    "kps": [20] * 4,
    "kds": [0.5] * 4,
    "default_angles": POSE,
    "ang_vel_scale": 0.25,
    "dof_pos_scale": 1,
    "dof_vel_scale": 0.05,
    "action_scale": 0.25,
    "cmd_scale": [2, 2, 0.25],
    "num_obs": 21,
}


def action(name="JointPositionAction", **keys):
    return {"actions": {name: ISAAC_LAB["actions"]["JointPositionAction"] | keys}}


def terms(**observations):
    return {"observations": observations}


def picking(**asset):
    return {"params": {"asset_cfg": {"name": "robot", **asset}}}


@pytest.fixture
def drafted(tmp_path):
    """Returns the keys under `robot` as they are read back, and the keys that are guesses."""

    def draft(document, joints=NAMES, joint_ids=None):
        return drafted_keys(write(tmp_path / "deploy.yaml", document), joints, joint_ids)

    return draft


@pytest.mark.parametrize(
    ("change", "due", "guesses"),
    [
        ({}, {"joints": ["a_hip", "b_hip", "a_knee", "b_knee"], "kp": [10, 12, 11, 13]}, []),
        (action(joint_ids=ALL), {"default_pose": POSE, "action_offset": None}, []),
        (action(joint_ids="slice(None, None, None)"), {"default_pose": POSE}, []),
        (
            action(joint_ids=[3, 2, 1, 0], scale=[1, 2, 3, 4], offset=POSE[::-1])
            | terms(joint_pos_rel={}),
            {
                "joints": ["b_knee", "a_knee", "b_hip", "a_hip"],
                "default_pose": POSE[::-1],
                "kp": [13, 11, 12, 10],
                "action_offset": None,
                "observation": [
                    {"term": "joint_positions", "joints": ["a_hip", "b_hip", "a_knee", "b_knee"]}
                ],
            },
            [],
        ),
        (
            action(joint_ids=[0, 1], joint_names=[".*_hip"], scale=0.5, offset=[0, 0]),
            {
                "joints": ["a_hip", "b_hip"],
                "action_offset": 0,
                "held_joints": {
                    "a_knee": {"kp": 11, "kd": 1, "angle": 0.3},
                    "b_knee": {"kp": 13, "kd": 1, "angle": 0.4},
                },
            },
            ["held_joints"],
        ),
        (action("joint_pos", offset=0.0), {"action_offset": None}, ["action_offset"]),
        (action("joint_pos", offset=0.0, use_default_offset=False), {"action_offset": 0}, []),
        (action(clip=[[-np.inf, np.inf]] * 4), {"target_clip": None}, []),
        (action(clip=[[-100, 100]] * 4), {"target_clip": [[-100, 100]]}, []),
        (
            action(clip=[[-1, 1]] * 3 + [[0, np.inf]]),
            {"target_clip": [[-1, 1]] * 3 + [[0, 1e9]]},
            [],
        ),
        (
            {
                "commands": {
                    "twist": {"ranges": {"lin_vel_x": [0, 1], "heading": "!!python/tuple [-3, 3]"}}
                }
            }
            | terms(command={"params": {"command_name": "twist"}}),
            {"command": {"forward": {"range": [0, 1]}}, "observation": ["command"]},
            [],
        ),
        (
            terms(joint_pos={}, joint_vel={}, actions={}),
            {"observation": ["joint_positions", "joint_velocities", "last_action"]},
            ["joint_positions"],
        ),
        (
            terms(joint_pos={}, joint_vel_rel={}),
            {"observation": ["joint_angles", "joint_velocities"]},
            ["joint_angles"],
        ),
        (
            terms(joint_pos={"func": "isaaclab.envs.mdp.observations:joint_pos_rel"}),
            {"observation": ["joint_positions"]},
            [],
        ),
        (
            terms(joint_pos={"func": "!!python/name:isaaclab.envs.mdp.joint_pos_rel ''"}),
            {"observation": ["joint_positions"]},
            [],
        ),
        (
            terms(joint_vel_rel=picking(joint_ids=[2, 0], body_ids=ALL, body_names=None)),
            {"observation": [{"term": "joint_velocities", "joints": ["a_knee", "a_hip"]}]},
            [],
        ),
        (
            terms(joint_pos_rel=picking(joint_names=["b_.*", "a_hip"], preserve_order=True)),
            {"observation": [{"term": "joint_positions", "joints": ["b_hip", "b_knee", "a_hip"]}]},
            [],
        ),
        (
            terms(gait_phase={"params": {"period": 0.6}}),
            {"observation": [{"term": "phase", "period": 0.6}]},
            ["zero_below"],
        ),
        (
            terms(base_ang_vel={"params": {"sensor_name": "robot/gyro"}}),
            {"observation": [{"term": "sensor", "name": "gyro"}]},
            [],
        ),
        (
            terms(
                obs={"use_gym_history": True, "last_action": {"params": {}, "history_length": 3}}
            ),
            {"observation": ["last_action"], "history": 3},
            [],
        ),
        (
            terms(scale_first=True, base_ang_vel={"scale": 0.25, "clip": [-1, 2]}, last_action={}),
            {
                "observation": [
                    {"term": "angular_velocity", "scale": 0.25, "clip": [-4, 8]},
                    "last_action",
                ]
            },
            [],
        ),
        (
            terms(base_ang_vel={"scale": [1, 2, 3], "clip": [-1, 2]}, scale_first=True),
            {"observation": [{"term": "angular_velocity", "scale": [1, 2, 3]}], "clip": [-1, 2]},
            ["clip"],
        ),
        (
            terms(base_velocity={"func": "mdp:generated_commands", "scale": [1, 1, 1, 2]})
            | {"commands": {"twist": {"ranges": {"lin_vel_x": [0, 1], "height": [0.5, 0.7]}}}},
            {
                "command": {"forward": {"range": [0, 1]}, "height": {"range": [0.5, 0.7]}},
                "observation": [
                    {
                        "term": "command",
                        "scale": [1, 1, 1, 2],
                        "names": ["forward", "sideways", "turn", "height"],
                    }
                ],
            },
            ["command_twist"],
        ),
        (
            terms(lean_command={"params": {"command_name": "lean"}, "scale": [1, 1]}),
            {"command": {"lean_0": 0, "lean_1": 0}},
            ["command_lean"],
        ),
        (
            terms(height_scan={"params": {}, "clip": [-1, 1], "scale": [1] * 187}),
            {"observation": [{"term": "height_scan", "clip": [-1, 1], "offset": 0.5}]},
            ["height_scan"],
        ),
        (
            terms(
                obs={"actions": {}},
                past={"use_gym_history": True, "actions": {"history_length": 4}},
                critic={"secret": {}},
            ),
            {
                "observation_groups": {
                    "obs": ["last_action"],
                    "past": {"terms": ["last_action"], "history": 4},
                }
            },
            [],
        ),
        (
            terms(motion_command={"scale": [1] * 4 + [2] * 4, "history_length": 2}),
            {
                "task": "tracking",
                "observation": [
                    {"term": "motion_joint_angles", "age": 1},
                    {"term": "motion_joint_velocities", "scale": 2, "age": 1},
                    {"term": "motion_joint_angles"},
                    {"term": "motion_joint_velocities", "scale": 2},
                ],
            },
            ["anchor"],
        ),
        (
            {
                "stiffness": [10, 0, 12, 0],
                "actions": {
                    "JointPositionAction": {"joint_ids": [0, 1], "offset": POSE[:2]},
                    "JointVelocityAction": {"joint_ids": [2], "scale": 5},
                    "JointEffortAction": {"joint_ids": [3], "scale": 9},
                },
            }
            | terms(
                joint_pos_rel_without_wheel={"params": {"wheel_asset_cfg": {"joint_ids": [2]}}},
                last_action={"params": {"action_name": "JointVelocityAction"}},
            ),
            {
                "kp": [10, 12, 0, 0],
                "kd": [1, 1, 1, 1],
                "actions": [
                    "position",
                    {"term": "speed", "joints": ["a_knee"]},
                    {"term": "torque", "joints": ["b_knee"]},
                ],
                "action_scale": [1, 1, 5, 9],
                "action_offset": None,
                "observation": [
                    {"term": "joint_positions", "zeroed": ["a_knee"]},
                    {"term": "expression", "expression": "last_action[2:3]"},
                ],
            },
            [],
        ),
        (
            action("RelativeJointPositionAction", scale=0.5, offset=0),
            {"kp": 0, "action_scale": [5, 6, 5.5, 6.5], "action_offset": None},
            [],
        ),
    ],
)
def test_isaac_lab_s_keys_are_used(drafted, change, due, guesses):
    robot, guessed = drafted(ISAAC_LAB | change)
    assert {key: robot.get(key) for key in due} == due
    assert guessed == {"joints", *guesses}


def test_named_joints_confirm_the_order_of_the_motors(drafted):
    named = action(joint_names=["a_hip", "b_hip", "a_knee", "b_knee"])
    assert drafted(ISAAC_LAB | named)[1] == set()


@pytest.mark.parametrize("joints", [NAMES, ["a_hip", "a_knee", "gap", "b_hip", "b_knee"]])
@pytest.mark.parametrize(
    ("motors", "stiffness", "kp", "is_guess"),
    [
        ([0, 1, 3, 4], [10, 11, 12, 13], [10, 11, 12, 13], False),
        ([0, 3, 1, 4], [10, 11, 0, 12, 13], [10, 12, 11, 13], False),
        ([0, 3, 1, 4], [10, 11, 12, 13], [10, 12, 11, 13], True),
    ],
)
def test_a_map_may_skip_motors(drafted, joints, motors, stiffness, kp, is_guess):
    robot, guessed = drafted(ISAAC_LAB | {"joint_ids_map": motors, "stiffness": stiffness}, joints)
    assert robot["joints"] == [NAMES[sorted(motors).index(motor)] for motor in motors]
    assert (robot["kp"], "kp" in guessed) == (kp, is_guess)


@pytest.mark.parametrize(
    ("change", "due", "guesses"),
    [
        ({"cmd_init": [1, 0, 0], "msg_type": "hg"}, {"decimation": 10, "joints": None}, []),
        ({"num_obs": 23}, {"history": None}, ["period"]),
        ({"num_obs": 23, "gait_period": 0.6}, {"history": None}, []),
        ({"num_obs": 21 * 8}, {"history": 8}, ["history"]),
        ({"num_obs": 21 * 8, "num_single_obs": 24}, {"history": 7}, ["history"]),
        ({"frame_stack": 5}, {"history": 5}, ["history"]),
        ({"num_obs": 21 + 187, "frame_stack": 8}, {"history": 8}, ["history", "period"]),
        ({"num_obs": 24 + 187}, {"history": None}, ["height_scan"]),
        ({"num_obs": 21 + 187, "frame_stack": 1}, {"history": None}, ["height_scan"]),
        ({"kps": [20, 0, 20, 0]}, {"kp": [20, 0, 20, 0]}, ["wheels"]),
        ({"clip_actions": 4, "clip_observations": 18}, {"action_clip": 4, "clip": 18}, []),
        (
            {"simulation_dt": None, "control_decimation": None, "control_dt": 0.01},
            {"timestep": 0.005, "decimation": 2},
            [],
        ),
        ({"simulation_dt": None}, {"timestep": 0.005, "decimation": 10}, ["decimation"]),
        (
            {"max_cmd": [1, 0, 2]},
            {"command": {"forward": {"range": [-1, 1]}, "sideways": 0, "turn": {"range": [-2, 2]}}},
            [],
        ),
        ({"leg_joint2motor_idx": [2, 3, 0, 1]}, {"joints": NAMES[2:] + NAMES[:2]}, ["joints"]),
        ({"leg_joint2motor_idx": [7, 3, 0, 9]}, {"joints": None}, []),
    ],
)
def test_legged_gym_s_keys_are_used(drafted, change, due, guesses):
    robot, guessed = drafted(LEGGED_GYM | change)
    assert {key: robot.get(key) for key in due} == due
    assert guessed == {"observation", *guesses}


def test_legged_gym_orders_joints_as_the_scene_lists_them(drafted):
    robot, guessed = drafted(LEGGED_GYM, joint_ids=[3, 4, 1, 2])
    assert (robot["joints"], "joints" in guessed) == (NAMES[2:] + NAMES[:2], True)


@pytest.mark.parametrize(("joint_ids", "is_guess"), [([1, 2, 3, 4], False), ([3, 4, 1, 2], True)])
def test_legged_gym_s_lists_follow_the_named_joints_into_the_policy_s_order(
    drafted, joint_ids, is_guess
):
    order = NAMES[1:] + NAMES[:1]
    names = {"mujoco_joint_names": NAMES, "model_joint_names": order}
    lists = {"kps": [10, 11, 12, 13], "dof_vel_scale": [1, 2, 3, 4]}
    robot, guessed = drafted(LEGGED_GYM | names | lists, joint_ids=joint_ids)
    assert (robot["joints"], robot["kp"], robot["kd"]) == (order, [11, 12, 13, 10], 0.5)
    assert robot["default_pose"] == POSE[1:] + POSE[:1]
    assert {"term": "joint_velocities", "scale": [2, 3, 4, 1]} in robot["observation"]
    assert ("joints" in guessed) == is_guess


def test_the_arms_of_a_real_robot_are_held(drafted):
    motors = {"leg_joint2motor_idx": [1, 2, 3, 4], "arm_waist_joint2motor_idx": [0]}
    arms = {"arm_waist_kps": [30], "arm_waist_kds": [3], "arm_waist_target": [0.5]}
    robot, _ = drafted(LEGGED_GYM | motors | arms, ["on: 1", *NAMES])
    assert robot["joints"] == NAMES
    assert robot["held_joints"] == {"on: 1": {"kp": 30, "kd": 3, "angle": 0.5}}


@pytest.mark.parametrize(
    ("document", "named"),
    [
        (LEGGED_GYM | {"model_joint_names": NAMES}, "mujoco_joint_names"),
        (LEGGED_GYM | {"mujoco_joint_names": [*"abcd"], "model_joint_names": [*"abcd"]}, "'a'"),
        (ISAAC_LAB | {"action_filter": 0.8, "lag": 2}, "'action_filter', 'lag'"),
        (ISAAC_LAB | action("JointVelocityAction"), "JointVelocityAction"),
        (ISAAC_LAB | action("JointEffortAction"), "JointEffortAction"),
        (ISAAC_LAB | action("JointPositionToLimitsAction"), "JointPositionToLimitsAction"),
        (ISAAC_LAB | action("joint_pos", class_type="mdp:JointEffortAction"), "joint_pos"),
        (ISAAC_LAB | action(alpha=0.2), "actions.JointPositionAction.alpha"),
        (ISAAC_LAB | action(scale=[1, 1]), "actions.JointPositionAction.scale"),
        (ISAAC_LAB | action(joint_ids=[0, 4]), "actions.JointPositionAction.joint_ids"),
        (ISAAC_LAB | action(joint_ids=[0, 2], joint_names=[".*_hip"]), "joint_names"),
        (ISAAC_LAB | {"stiffness": [1, 2, 3]}, "stiffness"),
        (ISAAC_LAB | {"joint_ids_map": [0, 1, 1, 2]}, "joint_ids_map"),
        (ISAAC_LAB | {"commands": {"twist": {"ranges": {"height": [1, 0]}}}}, "ranges.height"),
        (ISAAC_LAB | {"commands": {"twist": {"deadband": 0.1}}}, "commands.twist.deadband"),
        (ISAAC_LAB | terms(height_scan={"params": {"topic": "map"}}), "params.topic"),
        (ISAAC_LAB | terms(height_scan={"scale": [1] * 100}), "height_scan.scale"),
        (ISAAC_LAB | terms(last_action={"size": 5}), "last_action has 5"),
        (ISAAC_LAB | terms(last_action={}, newest_first=True), "newest_first"),
        (ISAAC_LAB | terms(last_action={"func": "own:smoothed"}), "smoothed"),
        (ISAAC_LAB | terms(last_action={"delay": 1}), "observations.last_action.delay"),
        (ISAAC_LAB | terms(last_action={"modifiers": [{"func": "x"}]}), "modifiers"),
        (ISAAC_LAB | terms(last_action={"params": {"action_name": "arm"}}), "action_name"),
        (ISAAC_LAB | terms(joint_pos_rel={"params": {"period": 1}}), "params.period"),
        (ISAAC_LAB | terms(joint_pos_rel={"scale": [1] * 6}), "joint_pos_rel.scale"),
        (ISAAC_LAB | terms(base_ang_vel=picking(body_names=["torso"])), "asset_cfg.body_names"),
        (ISAAC_LAB | terms(gait_phase={"params": {"offset": 0.5}}), "params.offset"),
        (
            ISAAC_LAB | terms(use_gym_history=True, actions={"history_length": 2}, joint_vel={}),
            "use_gym_history",
        ),
        (LEGGED_GYM | {"hip_scale_reduction": 0.5}, "hip_scale_reduction"),
        (LEGGED_GYM | {"num_obs": 21 + 187}, "frame_stack: 8"),
        (LEGGED_GYM | {"num_actions": 3}, "num_actions"),
        (LEGGED_GYM | {"control_dt": 0.01}, "control_dt"),
        (LEGGED_GYM | {"period": 0.5}, "period"),
        (LEGGED_GYM | {"cmd_scale": [2, 2, 2, 2]}, "cmd_scale"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(drafted, document, named):
    with pytest.raises(SetupError, match=r"deploy\.yaml: ") as refusal:
        drafted(document)
    assert named in str(refusal.value)


def test_a_tag_runs_no_code(drafted, tmp_path):
    mark = tmp_path / "ran"
    with pytest.raises(SetupError, match=r"os\.mkdir"):
        drafted(ISAAC_LAB | {"step_dt": f"!!python/object/apply:os.mkdir ['{mark}']"})
    assert not mark.exists()


def test_a_policy_that_stands_in_for_the_named_one_is_a_guess(tmp_path):
    file = write(tmp_path / "g1.yaml", LEGGED_GYM | {"policy_path": "best.pt"})
    scene = RobotInfo.model_construct(joints=NAMES, joint_ids=[1, 2, 3, 4], timestep=0.005)
    for name, is_guess in (("old.pt", True), ("best.pt", False)):
        (tmp_path / name).touch()
        draft = robot_draft(file, None, tmp_path / "scene.xml", lambda _: scene)
        assert (draft.agent.name, "agent" in draft.guesses) == (name, is_guess)


def test_the_written_robot_equals_a_plain_loop(tmp_path, local):
    """The policy drives three joints out of order, sees others, and has its targets clipped."""
    legs = "".join(
        f'<body pos="{x} {y} 0"><joint name="{name}" axis="0 1 0" armature=".01"/>'
        '<geom pos="0 0 -.2" size=".03" mass=".2"/></body>'
        for name, x, y in zip(NAMES, (0.2, 0.2, -0.2, -0.2), (0.1, -0.1, 0.1, -0.1), strict=True)
    )
    motors = "".join(f'<motor joint="{name}"/>' for name in NAMES)
    (scene := tmp_path / "scene.xml").write_text(
        '<mujoco><option timestep=".002"/><worldbody><geom type="plane" size="0 0 1"/>'
        f'<body pos="0 0 .3"><freejoint/><geom size=".05" mass="1"/>{legs}</body></worldbody>'
        f"<actuator>{motors}</actuator></mujoco>"
    )
    driven, shown, bounds = [3, 0, 1], [2, 3], np.array([[0.3, 0.45], [-1, 1], [-np.inf, 0.25]])
    pose, to_motor = np.array(POSE), np.array(ISAAC_LAB["joint_ids_map"])
    document = (
        ISAAC_LAB
        | action(joint_ids=driven, scale=0.5, offset=pose[driven].tolist(), clip=bounds.tolist())
        | terms(joint_pos_rel=picking(joint_ids=shown), joint_vel_rel={"scale": 0.05})
    )
    file = write(tmp_path / "deploy.yaml", document)
    (brain := tmp_path / "brain.py").write_text("def act(seen):\n    return 0.5 + seen[[0, 1, 4]]")
    policyfuzz.init(file, out := tmp_path / "campaign.yaml", agent=f"{brain}:act", scene=scene)
    spec = Setup.of(out, {}, False).spec(local.metrics.put_policy, local.simulation.describe)
    env = {"name": "robot", "horizon": 15, "requirements": {}}
    env["robot"] = spec.env.robot.model_dump() | {"start": {"height": 0.25}}
    found = rollout(local, env, spec.agent, Cases.of(np.zeros((1, 1))), trajectories="all")

    model = mujoco.MjModel.from_xml_path(str(scene))
    data, due = mujoco.MjData(model), []
    data.qpos[2], data.qpos[7 + to_motor] = 0.25, pose
    for _ in range(15):
        relative, speeds = data.qpos[7 + to_motor] - pose, data.qvel[6 + to_motor]
        due.append(np.concatenate([relative[shown], 0.05 * speeds]))
        targets = pose.copy()
        targets[driven] = np.clip(pose[driven] + 0.5 * (0.5 + due[-1][[0, 1, 4]]), *bounds.T)
        for _ in range(10):
            errors = targets[np.argsort(to_motor)] - data.qpos[7:]
            data.ctrl = ISAAC_LAB["stiffness"] * errors - data.qvel[6:]
            mujoco.mj_step(model, data)
    np.testing.assert_allclose(found.trajectories.states[:15], due, atol=1e-5)
