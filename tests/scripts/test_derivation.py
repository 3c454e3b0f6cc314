"""`init` derives a script's adapter, and keeps the script where no adapter is proved."""

import copy
import json

import mujoco
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from ruamel.yaml import YAML

import policyfuzz
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.derivation import derive
from policyfuzz_services.robot.scripts.replay import load_setup, new_batch
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.terms.frames import ObservationFrame

# Go1 stands on its servos, so any small network will do as its policy.
SCRIPT = """
import sys
import mujoco, numpy as np, onnxruntime
m = mujoco.MjModel.from_xml_path(sys.argv[1])
d = mujoco.MjData(m)
mujoco.mj_resetDataKeyframe(m, d, 0)
mujoco.mj_forward(m, d)
policy = onnxruntime.InferenceSession("policy.onnx")
home, action, cmd = d.qpos[7:].copy(), np.zeros(12), np.array([0.3, 0.0, 0.0])
target = home.copy()
{setup}
while True:
    w, x, y, z = d.qpos[3:7]
    gravity = np.array([2 * (w * y - x * z), -2 * (y * z + w * x), 1 - 2 * (w * w + z * z)])
    {observe}
    action = policy.run(None, {{"obs": np.float32(obs)[None]}})[0][0]
    {act}
    for _ in range(5):
        {substep}
        mujoco.mj_step(m, d)
"""
PLAIN = {
    "setup": "",
    "observe": "obs = np.r_[gravity, cmd, d.qpos[7:] - home]",
    "act": "target = home + 0.5 * action",
    "substep": "d.ctrl[:] = target",
}
PLAIN_MOTORS = (
    "m.actuator_biastype[:] = m.actuator_ctrllimited[:] = 0; m.actuator_gainprm[:, 0] = 1"
)


def write_policy(file, size, seed=0):
    weights = np.random.default_rng(seed).normal(0, 0.05 / size**0.5, (size, 12)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "weights"], ["action"])],
        "policy",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, size])],
        [helper.make_tensor_value_info("action", TensorProto.FLOAT, [1, 12])],
        [numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), file
    )


@pytest.fixture
def write_script(tmp_path, monkeypatch, robots):
    """Returns a function that writes sim.py with some lines replaced, and returns its arguments."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(derive, "_FITTED_SECONDS", 3)
    monkeypatch.setattr(derive, "_PROVED_SECONDS", 8)

    def write(size=18, **lines):
        write_policy(tmp_path / "policy.onnx", size)
        (tmp_path / "sim.py").write_text(SCRIPT.format(**PLAIN | lines))
        return [str(robots / "playground_go1" / "scene.xml")]

    return write


@pytest.fixture
def init(write_script, tmp_path):
    """Returns a function that gives the result of `init` on a script, and the file's keys."""

    def run(size=18, command="cmd", **lines):
        args = write_script(size, **lines)
        result = policyfuzz.init("sim.py", args=args, command=command, trust_code=True)
        return result, YAML(typ="safe").load(tmp_path / "campaign.yaml")

    return run


@pytest.mark.slow
def test_the_numbers_of_a_script_come_back_as_its_author_wrote_them(init):
    result, file = init(
        size=2 * 38,
        setup=f"{PLAIN_MOTORS}; m.dof_armature[6:] = 0.02; d.qpos[2] = 0.3; old = np.zeros(38)\n"
        "moved = 0.004; "
        "order = np.r_[3:6, 0:3, 9:12, 6:9]; d.ctrl[:] = 0; mujoco.mj_step(m, d)",
        observe="speed = np.linalg.norm(cmd); angle = 2 * np.pi * 1.5 * moved; "
        "moved += 0.02 * (speed > 0.1); "
        "new = np.r_[d.sensor('gyro').data * 0.25, d.qpos[[4, 5, 6, 3]], "
        "cmd.clip(-0.7, 0.7) * (speed > 0.2) * [2, 2, 0.25], (d.qpos[7:] - home)[order], "
        "action.clip(-4, 4), np.array([np.cos(angle), np.sin(angle)]) * (speed > 0.1), 1, "
        "d.qvel[8].clip(-6, 6) / 20]; obs, old = np.r_[new, old], new",
        act="target[order] = 0.2 * target[order] + 0.8 * (home[order] + action.clip(-4, 4) / 4)",
        substep="d.ctrl[:] = (32.5 * (target - d.qpos[7:]) - 0.5 * d.qvel[6:]).clip(-20, 20)",
    )
    robot = file["env"]["robot"]
    assert (result.adapter, result.reason, file["agent"]) == ("declared", None, "policy.onnx")
    assert "unconfirmed" not in file
    assert robot["joints"][:4] == [
        "FL_hip_joint",
        "FL_thigh_joint",
        "FL_calf_joint",
        "FR_hip_joint",
    ]
    assert robot["default_pose"][:4] == [-0.1, 0.9, -1.8, 0.1]
    stated = {
        "kp": 32.5,
        "kd": 0.5,
        "torque_limit": 20,
        "action_scale": 0.25,
        "action_clip": 4,
        "history": 2,
        "history_order": "newest_first",
        "history_start": "zeros",
        "actions": [{"term": "position", "smoothing": 0.2}],
        "start": {"keyframe": "home", "height": 0.3, "physics_steps": 1},
    }
    assert {key: robot[key] for key in stated} == stated
    assert set(robot["armature"].values()) == {0.02}
    assert robot["command"]["turn"] == {"range": [-0.7, 0.7]}
    clock = {"period": "0.666666666667s", "order": ["cos", "sin"], "offsets": [0.006]}
    assert robot["observation"] == [
        {"term": "angular_velocity", "stale": True, "scale": 0.25},
        {"expression": "[quaternion[1:4], quaternion[0]]"},
        {"expression": "command * (norm(command) > 0.2)", "clip": 0.7, "scale": [2, 2, 0.25]},
        "joint_positions",
        "last_action",
        {"term": "phase", **clock, "zero_below": 0.1, "pauses": True},
        {"term": "constant", "value": [1]},
        {"term": "joint_velocities", "joints": ["FR_calf_joint"], "clip": 6, "scale": 0.05},
    ]


@pytest.mark.slow
def test_columns_that_only_look_like_terms_are_named(write_script, cli, tmp_path):
    args = write_script(
        size=10,
        setup="smooth = np.zeros(3)",
        observe="smooth = 0.9 * smooth + 0.1 * cmd; period = 0.8 if d.time < 5 else 0.5; "
        "obs = np.r_[gravity, smooth, np.sin(2 * np.pi * d.time / period), d.qvel[0], "
        "d.qpos[7] + np.random.normal(0, 0.001), d.qvel[5]]",
    )
    ran = cli("init", "sim.py", "--trust-code", "--json", "--", *args)
    document = json.loads(ran.stdout)
    assert (document["adapter"], document["command"]) == ("script", ["cmd"])
    assert sorted(c for part in document["unexplained"] for c in part["columns"]) == [3, 4, 5, 6, 8]
    env = YAML(typ="safe").load(tmp_path / "campaign.yaml")["env"]
    assert (env["name"], env["robot"]["action_scale"]) == ("script", 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "word"),
    [
        ({"act": "target = home + 0.5 * action * (gravity[2] < -0.7)"}, "torque"),
        ({"substep": "d.ctrl[:] = target; d.xfrc_applied[1, 2] = 5 * (d.time > 4)"}, "push"),
    ],
    ids=["safety stop", "late hidden force"],
)
def test_what_a_calm_run_hides_fails_the_proof(init, lines, word):
    result, file = init(command=(), size=15, observe="obs = np.r_[gravity, d.qpos[7:]]", **lines)
    assert (result.adapter, file["env"]["name"]) == ("script", "script")
    assert word in result.reason


@pytest.mark.slow
def test_a_safety_stop_that_ends_the_script_is_left_unconfirmed(init):
    result, file = init(act="target = home + 0.5 * action\n    if gravity[2] > -0.97: break")
    assert (result.adapter, list(file["unconfirmed"])) == ("declared", ["endings"])


@pytest.mark.slow
def test_a_clock_that_a_typed_command_stops_is_found_to_pause(init):
    result, file = init(
        size=7,
        command="stdin",
        setup="import select; clock, cmd = 0.0, np.zeros(3)\n"
        "def listen():\n"
        "    if select.select([sys.stdin], [], [], 0)[0]: cmd[:] = np.float64(input().split())",
        observe="listen(); obs = np.r_[gravity, cmd, np.sin(2 * np.pi * clock) * cmd.any()]",
        substep="d.ctrl[:] = target; clock += 0.008 * cmd.any(); listen()",
    )
    assert result.adapter == "declared"
    clock = {"period": "0.5s", "order": ["sin"], "zero_below": 0, "pauses": True}
    assert file["env"]["robot"]["observation"][-1] == {"term": "phase", **clock}


@pytest.mark.slow
def test_a_script_that_changes_some_time_after_a_stop_is_kept(init):
    result, _ = init(
        setup="has_walked, rested = False, 0",
        act="has_walked |= cmd.any(); rested = 0 if cmd.any() else rested + has_walked; "
        "target = home + 0.5 * action * (rested < 50)",
    )
    assert result.adapter == "script"


@pytest.mark.slow
def test_an_action_that_is_added_to_a_motion_is_derived(init, tmp_path):
    angles = np.tile([0.1, 0.9, -1.8, -0.1, 0.9, -1.8], 2)
    angles = angles + 0.05 * np.sin(np.arange(100)[:, None] * np.linspace(0.05, 0.2, 12))
    motion = np.hstack([np.tile([0, 0, 0.278, 0, 0, 0, 1], (100, 1)), angles])
    np.savetxt(tmp_path / "motion.csv", motion, delimiter=",")
    result, file = init(
        size=27,
        command=(),
        setup="frames = iter(np.loadtxt(open('motion.csv'), delimiter=',')[:, 7:])",
        observe="frame = next(frames); obs = np.r_[gravity, frame, d.qpos[7:] - home]",
        act="target = frame + 0.25 * action",
    )
    robot = file["env"]["robot"]
    assert (result.adapter, robot["motion"]["fps"]) == ("declared", 50)
    assert (robot["actions"], robot["action_scale"]) == ([{"term": "residual"}], 0.25)


@pytest.mark.slow
def test_meshes_that_a_script_reads_from_other_folders_become_assets(
    write_script, robots, tmp_path
):
    write_script()
    meshes = {"base": tmp_path / "a/base.obj", "tip": tmp_path / "b/tip.obj"}
    for file in meshes.values():
        file.parent.mkdir()
        file.write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n")
    (tmp_path / "scene.xml").write_text(
        f'''<mujoco><include file="{robots / "playground_go1/scene.xml"}"/>
        <asset><mesh file="gone/base.obj"/><mesh file="gone/tip.obj"/></asset><worldbody>
        <geom type="mesh" mesh="base" pos="9 0 0" contype="1"/>
        <geom type="mesh" mesh="tip" pos="0 9 0" contype="1"/></worldbody></mujoco>'''
    )
    read = "{f.name: f.read_bytes() for f in sorted(__import__('pathlib').Path().glob('?/*.obj'))}"
    script = tmp_path / "sim.py"
    script.write_text(script.read_text().replace("sys.argv[1]", f"'scene.xml', {read}"))
    assert policyfuzz.init(script, command="cmd", trust_code=True).adapter == "declared"
    assert YAML(typ="safe").load(tmp_path / "campaign.yaml")["env"]["robot"]["assets"] == ["b", "a"]


@pytest.mark.slow
def test_against_names_what_a_script_does_late_or_beside_its_torques(write_script, tmp_path):
    write_policy(tmp_path / "standing.onnx", 18, seed=1)
    args = write_script(
        setup="m.jnt_axis[1] *= -1; walking = policy\n"
        "standing = onnxruntime.InferenceSession('standing.onnx')",
        observe="obs = np.r_[gravity, cmd * (1 + (d.time > 7)), d.qpos[7:] - home]; "
        "policy = walking if cmd.any() else standing",
        substep="d.ctrl[:] = target; d.xfrc_applied[1, 2] = 20",
    )
    keys = {"scene": args[0], "decimation": 5, "action_scale": 0.5, "start": {"keyframe": "home"}}
    keys |= {"observation": ["gravity", "command", "joint_positions"]}
    env = {"name": "robot", "horizon": "8s", "robot": keys}
    findings = policyfuzz.check(
        env=env, agent="policy.onnx", against="sim.py", args=args, command="cmd", trust_code=True
    )
    named = [f.notice.facts["key"].removeprefix("env.") for f in findings if not f.passed]
    assert named == ["robot.observation[1]", "disturbances", "robot.scene", "agent"]


def test_a_script_runs_only_when_it_is_trusted(tmp_path):
    (script := tmp_path / "sim.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match="--trust-code"):
        policyfuzz.init(script, tmp_path / "out.yaml")
    assert list(tmp_path.iterdir()) == [script]


def test_the_options_of_a_script_go_with_no_other_source(tmp_path):
    with pytest.raises(SetupError, match="--keep-script"):
        policyfuzz.init("CartPole-v1", tmp_path / "out.yaml", keep_script=True)


def test_stale_terms_first_steps_and_late_targets_are_those_of_a_plain_loop(robots):
    stale = [{"term": "sensor", "name": "gyro", "stale": True}, {"term": "gravity", "stale": True}]
    keys = {"scene": str(robots / "playground_go1" / "scene.xml"), "observation": stale}
    keys |= {"decimation": 5, "action_scale": 0.5, "target_delay": 1}
    setup = load_setup(RobotSpec(**keys, start={"keyframe": "home", "physics_steps": 3}))
    batch, model, data = new_batch(setup, 1), setup.robot.model, copy.copy(setup.robot.start)
    frame = ObservationFrame(setup.spec, batch.reset())
    data.ctrl[:] = setup.robot.default_pose
    mujoco.mj_step(model, data, 3)
    for action in np.random.default_rng(0).normal(size=(4, 1, 12)):
        expected = np.r_[data.sensor("gyro").data, -data.body("trunk").xmat[6:]]
        np.testing.assert_allclose(frame.read(batch.state)[0], expected, atol=1e-6)
        batch.step(np.arange(1), action)
        mujoco.mj_step(model, data)
        data.ctrl[:] = setup.robot.default_pose + 0.5 * action[0]
        mujoco.mj_step(model, data, 4)
