"""Real policies, described in each format, against loops that follow the formats' own code."""

import shutil

import mujoco
import numpy as np
import onnx
import pytest

from benchmarks.sim2sim_tasks import PlainLoop, PlainSpinKick, PlainWheeledRobot
from tests.init.deployments import play, write

pytestmark = pytest.mark.slow
COMMAND = {"forward": 0.6, "sideways": 0.1, "turn": -0.2}
MDP = "isaaclab.envs.mdp"


@pytest.fixture(scope="module")
def robots(third_party):
    return third_party.parent / "robots"


@pytest.fixture(scope="module")
def spin_kick(robots):
    return PlainSpinKick(robots / "g1_spinkick")


def joint_names(model):
    return [model.joint(joint).name for joint in model.actuator_trnid[:, 0]]


def copy_policy(source, target, outputs):
    """Copies a policy as a plain actor, with neither a motion nor metadata."""
    target.parent.mkdir(parents=True, exist_ok=True)
    onnx.utils.extract_model(source, target, ["obs"], outputs)
    model = onnx.load(target)
    del model.metadata_props[:]
    onnx.save(model, target)


def unitree_repository(folder, robots, plain, playback):
    """Lays the spin kick out as Unitree's repositories do, and returns its deploy.yaml."""
    source, robot = robots / "g1_spinkick", folder / "deploy/robots/g1"
    scenes, policy = folder / "src/assets/robots/unitree_g1/xmls", robot / "config/policy/kick/v0"
    shutil.copytree(source, scenes)
    (scenes / "scene.xml").rename(scenes / "scene_g1.xml")
    copy_policy(source / "policy.onnx", policy / "exported/policy.onnx", ["actions"])
    other = {"policy_dir": "config/policy/other", "motion_file": "other.csv"}
    state = {"policy_dir": "config/policy/kick/", "transitions": {"Passive": "B"}} | playback
    write(robot / "config/config.yaml", {"FSM": {"_": {}, "Other": other, "Kick": state}})
    sizes = {"motion_command": 58, "motion_anchor_ori_b": 6, "base_ang_vel": 3}
    sizes |= dict.fromkeys(("joint_pos_rel", "joint_vel_rel", "last_action"), 29)
    terms = {name: {"params": {}, "clip": None, "scale": [1] * n} for name, n in sizes.items()}
    for name in ("motion_command", "motion_anchor_ori_b"):
        terms[name]["params"] = {"command_name": "motion"}
    action = {"joint_names": [".*"], "scale": plain._scale, "offset": plain.pose, "joint_ids": None}
    document = {
        "joint_ids_map": list(range(29)),
        "step_dt": 0.02,
        "stiffness": plain.model.actuator_gainprm[:, 0],
        "damping": -plain.model.actuator_biasprm[:, 2],
        "default_joint_pos": plain.pose,
        "commands": {},
        "actions": {"JointPositionAction": action},
        "observations": terms,
    }
    return write(policy / "params/deploy.yaml", document)


def motion_arrays(plain):
    return {key: np.array([frame[key] for frame in plain.motion]) for key in plain.motion[0]}


def test_a_tracking_deploy_yaml_with_an_npz_equals_a_plain_loop(tmp_path, local, robots, spin_kick):
    playback = {"motion_file": "config/kick.npz", "time_start": 0.0, "time_end": 1000.0}
    file = unitree_repository(tmp_path, robots, spin_kick, playback)
    arrays = motion_arrays(spin_kick)
    np.savez(tmp_path / "deploy/robots/g1/config/kick.npz", fps=[50], **arrays)
    written, results = play(local, file, 231)
    assert "unconfirmed" not in written
    spin_kick.reset()
    due = [spin_kick.step() for _ in range(50)]
    # The file names no bodies, so the torso's pose comes from the joints' angles.
    np.testing.assert_allclose(results.trajectories.states[:50], due, atol=5e-3)
    assert results.passed.all() and results.steps.tolist() == [231]


def test_a_csv_is_played_at_its_rate_and_within_its_times(tmp_path, local, robots, spin_kick):
    """The file has 100 rows a second, and a second before and after the part that is played."""
    playback = {"motion_file": "kick.csv", "fps": 100, "time_start": 1, "time_end": 5.62}
    file = unitree_repository(tmp_path, robots, spin_kick, playback)
    arrays = motion_arrays(spin_kick)
    xyzw = np.roll(arrays["body_quat_w"][:, 0], -1, axis=1)
    rows = np.hstack([arrays["body_pos_w"][:, 0], xyzw, arrays["joint_pos"]])
    padded = np.pad(rows.repeat(2, axis=0), [(100, 100), (0, 0)], "edge")
    np.savetxt(tmp_path / "deploy/robots/g1/kick.csv", padded, delimiter=",")
    written, results = play(local, file, 400)
    assert "unconfirmed" not in written
    states = results.trajectories.states
    np.testing.assert_allclose(states[:, :29], arrays["joint_pos"], atol=1e-5)
    speeds = np.gradient(arrays["joint_pos"], 0.02, axis=0)
    np.testing.assert_allclose(states[:, 29:58], speeds, atol=1e-3)
    spin_kick.reset()
    np.testing.assert_allclose(states[0, 58:], spin_kick.observe()[58:], atol=1e-3)
    assert results.passed.all()


def rl_sar_repository(folder, robots, **changes):
    """Lays the M20 out as rl_sar does, with its motors in another order than the scene's."""
    source, plain = robots / "deeprobotics_m20", PlainWheeledRobot(robots / "deeprobotics_m20")
    shutil.copytree(source, folder / "robot")
    names = [name.upper().replace("JOINT", "joint") for name in joint_names(plain.model)[::-1]]
    base = {"dt": 0.005, "decimation": 4, "num_of_dofs": 16, "default_dof_pos": [0] * 16}
    write(folder / "policy/m20/base.yaml", {"m20": base | {"joint_names": names}})
    keys = {
        "model_name": "actor.onnx",
        "num_observations": 57,
        "observations": ["ang_vel", "gravity_vec", "commands", "dof_pos", "dof_vel", "actions"],
        "observations_history": [],
        "clip_obs": 100.0,
        "clip_actions_lower": [-100] * 16,
        "clip_actions_upper": [100] * 16,
        "rl_kp": [80] * 12 + [0] * 4,
        "rl_kd": [2] * 12 + [0.6] * 4,
        "action_scale": [0.125, 0.25, 0.25] * 4 + [5] * 4,
        "wheel_indices": [12, 13, 14, 15],
        "ang_vel_scale": 0.25,
        "dof_pos_scale": 1,
        "dof_vel_scale": 0.05,
        "commands_scale": [1, 1, 1],
        "torque_limits": [70] * 16,
        "default_dof_pos": plain.pose,
        "joint_mapping": [15 - motor for motor in plain._ORDER],
    }
    file = write(folder / "policy/m20/lab/config.yaml", {"m20/lab": keys | changes})
    shutil.copy(source / "policy.onnx", file.with_name("actor.onnx"))
    plain.reset(list(COMMAND.values()))
    return file, plain


M20_START = {"command": COMMAND, "start": {"height": 0.58}, "timestep": 0.001, "decimation": 20}


def test_an_rl_sar_config_equals_a_plain_loop(tmp_path, local, robots):
    file, plain = rl_sar_repository(tmp_path, robots)
    written, results = play(local, file, 50, M20_START, scene=tmp_path / "robot/scene.xml")
    assert "unconfirmed" not in written
    due = [plain.step() for _ in range(51)]
    np.testing.assert_allclose(results.trajectories.states, due, atol=1e-4)


@pytest.mark.parametrize(
    ("ages", "priority"), [([0, 1, 2], "time"), ([0, 0, 3], "time"), ([2, 1, 0], "term")]
)
def test_rl_sar_s_histories_and_clips_are_those_of_its_buffer(
    tmp_path, local, robots, ages, priority
):
    low, high = -np.linspace(0.05, 0.3, 16), np.linspace(0.3, 0.05, 16)
    changes = {"observations_history": ages, "observations_history_priority": priority}
    changes |= {"clip_actions_lower": low, "clip_actions_upper": high, "clip_obs": 0.9}
    file, plain = rl_sar_repository(tmp_path, robots, **changes)
    # Each element of the stack has its own weights, so the actions show any that is misplaced.
    weights = "0.1 * np.sin(np.outer(range(1, 17), range(1, 172)))"
    brain = tmp_path / f"{tmp_path.name}.py"
    brain.write_text(f"import numpy as np\ndef act(seen):\n    return {weights} @ seen")
    _, results = play(
        local, file, 8, M20_START, agent=f"{brain}:act", scene=tmp_path / "robot/scene.xml"
    )

    frames, due = [np.zeros(57)] * 4, []
    for _ in range(8):
        frames.insert(0, plain.observe().clip(-0.9, 0.9))
        past = np.array([frames[age] for age in ages])
        parts = np.split(past, [3, 6, 9, 25, 41] if priority == "term" else [], axis=1)
        stack = np.concatenate([part.ravel() for part in parts])
        due.append(0.1 * np.sin(np.outer(range(1, 17), range(1, 172))) @ stack)
        plain._action = due[-1].clip(low, high)
        for _ in range(20):
            plain.physics_step(plain.pose + ([0.125, 0.25, 0.25] * 4 + [5] * 4) * plain._action)
    np.testing.assert_allclose(results.trajectories.actions[1:], due, atol=1e-4)


class PlainGo1(PlainLoop):
    """The Go1 with Isaac Lab's terms, whose linear velocity is that of the base and not the IMU."""

    timestep, decimation = 0.004, 5

    def __init__(self, folder):
        super().__init__(folder)
        mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        self.pose = self.data.qpos[7:].copy()
        # Isaac Lab's PD law has no bounds on its targets.
        self.model.actuator_ctrllimited[:] = False
        self.model.actuator_biasprm[:, 2] = -0.1

    def observe(self):
        data, turn = self.data, np.empty(9)
        mujoco.mju_quat2Mat(turn, data.qpos[3:7])
        base = [data.qvel[:3] @ turn.reshape(3, 3), data.qvel[3:6], -turn[6:]]
        joints = [data.qpos[7:] - self.pose, data.qvel[6:], self._action]
        return np.concatenate([*base, *joints, list(COMMAND.values())]).astype(np.float32)

    def decide(self, observation):
        return self.pose + 0.5 * self._act(observation)


def test_io_descriptors_with_their_run_equal_a_plain_loop(tmp_path, local, robots):
    """The articulation orders its joints by depth, and has no gains, as for explicit actuators."""
    source = robots / "playground_go1"
    plain = PlainGo1(source)
    names, by_depth = joint_names(plain.model), np.arange(12).reshape(4, 3).T.ravel()
    sizes = {"base_lin_vel": 3, "base_ang_vel": 3, "projected_gravity": 3, "joint_pos_rel": 12}
    sizes |= {"joint_vel_rel": 12, "last_action": 12, "generated_commands": 3}
    overloads = {"clip": None, "scale": None, "history_length": 0, "flatten_history_dim": True}
    terms = [
        {"name": name, "full_path": f"{MDP}.observations.{name}", "shape": [size]}
        | {"overloads": overloads, "extras": {"modifiers": None}, "dtype": "torch.float32"}
        | ({"joint_names": names} if name.startswith("joint") else {})
        for name, size in sizes.items()
    ]
    action = {"full_path": f"{MDP}.actions.joint_actions.JointPositionAction", "clip": None}
    action |= {"joint_names": names, "scale": 0.5, "offset": plain.pose.astype(np.float32)}
    robot = {"joint_names": np.take(names, by_depth), "default_joint_pos": plain.pose[by_depth]}
    robot |= {f"default_joint_{key}": [0] * 12 for key in ("stiffness", "damping", "vel")}
    document = {"actions": [action], "articulations": {"robot": robot}}
    document |= {"observations": {"policy": terms}}
    document["scene"] = {"dt": 0.02, "physics_dt": 0.005, "decimation": 4}
    file = write(tmp_path / "io_descriptors/IO_descriptors.yaml", document)
    motors = {"joint_names_expr": [".*"], "stiffness": {".*_joint": 35}, "damping": 0.1}
    ranges = {"lin_vel_x": "!!python/tuple [0.4, 1]", "heading": [-3, 3]}
    config = {"scene": {"robot": {"actuators": {"legs": motors}}}}
    write(tmp_path / "params/env.yaml", config | {"commands": {"twist": {"ranges": ranges}}})
    (tmp_path / "exported").mkdir()
    shutil.copy(source / "policy.onnx", tmp_path / "exported")
    start = {"command": COMMAND, "start": {"height": 0.278}}
    written, results = play(local, file, 50, start, scene=source / "scene.xml")
    assert "unconfirmed" not in written
    assert written["env"]["robot"]["command"] == {"forward": {"range": [0.4, 1]}}
    due = [plain.step() for _ in range(51)]
    np.testing.assert_allclose(results.trajectories.states, due, atol=1e-3)
