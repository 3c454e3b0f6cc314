"""A robot's ONNX policy: what its metadata records, and a history as a second input."""

import json

import gymnasium
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.services import PolicyStart
from tests.agent.conftest import plain_returns
from tests.support.policies import act

LEGS = "".join(
    f'<body pos="{x} 0 0"><joint name="{name}_joint" axis="0 1 0"/>'
    '<geom type="capsule" fromto="0 0 0 0 0 -.2" size=".03"/></body>'
    for name, x in (("front", 0.2), ("hind", -0.2))
)
SCENE = f"""<mujoco><worldbody><geom type="plane" size="0 0 1"/>
<body pos="0 0 .3"><freejoint/><geom type="box" size=".2 .1 .03"/>{LEGS}</body></worldbody>
<actuator><motor joint="front_joint"/><motor joint="hind_joint"/></actuator></mujoco>"""
METADATA = {
    "run_path": "lab/run-7",
    "joint_names": "hind,front",
    "joint_stiffness": "40.179,20.000",
    "joint_damping": "2.558,1.000",
    "default_joint_pos": "-0.312,0.000",
    "action_scale": "0.075,0.500",
    "command_names": "twist",
    "observation_names": "projected_gravity,joint_vel",
    "observation_terms_scale": "1.000,0.050;0.100",
    "observation_terms_clip": "-inf;inf,-5.000;5.000",
    "observation_terms_history_length": "0.000,0.000",
    "observation_terms_flatten_history_dim": "1.000,1.000",
}
VELOCITIES = {"term": "joint_velocities", "scale": [0.05, 0.1], "clip": 5}
# The same, before the exporter rounded it.
ROBOT = {
    "joints": ["hind_joint", "front_joint"],
    "kp": [40.17923, 20],
    "kd": [2.55789, 1],
    "default_pose": [-0.3124, 0],
    "action_scale": [0.0745, 0.5],
    "observation": ["gravity", VELOCITIES],
}
FRAME = 5


def write_linear(file, inputs, metadata):
    """The action is the joined inputs times the weights, which are returned."""
    size = sum(np.prod(shape) for shape in inputs.values())
    weights = np.random.default_rng(0).normal(size=(size, 2)).astype("f4")
    nodes = [helper.make_node("Flatten", [name], [f"flat {name}"]) for name in inputs]
    nodes.append(helper.make_node("Concat", [f"flat {name}" for name in inputs], ["all"], axis=1))
    nodes.append(helper.make_node("MatMul", ["all", "weights"], ["actions"]))
    *given, action = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, *shape])
        for name, shape in (inputs | {"actions": [2]}).items()
    )
    graph = helper.make_graph(
        nodes, "policy", given, [action], [numpy_helper.from_array(weights, "weights")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, file)
    return weights


@pytest.fixture
def robot(prepare, tmp_path):
    (scene := tmp_path / "scene.xml").write_text(SCENE)

    def prepared(keys, metadata=METADATA, inputs=None, **agent):
        weights = write_linear(file := tmp_path / "p.onnx", inputs or {"obs": [FRAME]}, metadata)
        env = {"name": "robot", "robot": {"scene": str(scene), **keys}}
        made = prepare(env=env, agent={"source": file, **agent})
        made.weights = weights
        return made

    return prepared


def test_metadata_fills_what_the_file_leaves_unset(robot):
    made = robot({})
    filled = made.spec.env.robot
    assert filled.joints == ROBOT["joints"]
    assert (filled.kp, filled.kd) == ([40.179, 20], [2.558, 1])
    assert (filled.default_pose, filled.action_scale) == ([-0.312, 0], [0.075, 0.5])
    assert filled.observation == robot(ROBOT, {}).spec.env.robot.observation
    assert not made.cautions
    bare_terms = robot({"observation": ["gravity", "joint_velocities"]})
    assert bare_terms.spec.env.robot == filled


def test_a_fault_of_the_file_is_not_blamed_on_a_key_that_the_metadata_has(robot):
    with pytest.raises(SetupError, match="no joint 'middle'"):
        robot({"joints": ["hind_joint", "middle"]})


def test_rounding_is_no_contradiction_and_the_file_wins(robot):
    made = robot(ROBOT)
    assert made.spec.env.robot.kp == ROBOT["kp"]
    assert not made.spec.agent.notices
    assert not robot(ROBOT | {"kd": [2.6, 1], "action_scale": [0.07, 0.5]}).cautions
    for change in ({"kd": [2.5, 1]}, {"action_scale": [0.1, 0.5]}):
        assert robot(ROBOT | change).cautions == {"record-contradicted": "blocks-gate"}


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"kp": 40.179}, "joint_stiffness"),
        ({"kd": 0}, "joint_damping"),
        ({"default_pose": 0}, "default_joint_pos"),
        ({"action_scale": [0.5, 0.075]}, "action_scale"),
        ({"observation": [VELOCITIES, "gravity"]}, "observation_names"),
        ({"observation": ["angular_velocity", VELOCITIES]}, "observation_names"),
        ({"observation": ["gravity", VELOCITIES | {"scale": 1}]}, "observation_terms_scale"),
        ({"observation": ["gravity", VELOCITIES | {"clip": 1}]}, "observation_terms_clip"),
        ({"action_offset": 0}, "default_joint_pos"),
        (
            {"observation": ["gravity", VELOCITIES | {"joints": ROBOT["joints"][::-1]}]},
            "joint_names",
        ),
        ({"history": 2}, "observation_terms_history_length"),
    ],
)
def test_a_contradiction_blocks_the_gate_until_its_key_is_ignored(robot, change, key):
    made = robot(ROBOT | change)
    assert made.cautions == {"record-contradicted": "blocks-gate"}
    assert [facts["key"] for facts in made.facts("record-contradicted")] == [key]
    assert not robot(ROBOT | change, ignore=[key]).cautions


def test_another_order_of_joints_is_named_with_both_orders(robot):
    (facts,) = robot({"joints": ["front_joint", "hind_joint"]}).facts("record-contradicted")
    assert (facts["recorded"], facts["given"]) == ("[hind, front]", "[front_joint, hind_joint]")


def test_what_the_metadata_leaves_open_or_adds_blocks_the_gate(robot):
    early = {key: value for key, value in METADATA.items() if "terms" not in key}
    assert robot({}, early).cautions == {"observation-guessed": "blocks-gate"}
    assert not robot(ROBOT, early | {"author": "me", "torch_version": "2"}).cautions
    made = robot(ROBOT, METADATA | {"action_filter": "0.8", "joint_damping": "soft"})
    assert made.cautions == {"record-unused": "blocks-gate"}
    assert set(made.facts("record-unused")[0]["keys"]) == {"action_filter", "joint_damping"}
    with pytest.raises(SetupError, match="does not know foot_contact"):
        robot({}, early | {"observation_names": "projected_gravity,foot_contact"})


def test_a_clip_is_applied_without_other_metadata_and_in_any_environment(robot, prepare, tmp_path):
    assert robot(ROBOT, {"clip_actions": "0.1"}).spec.env.robot.action_clip == [-0.1, 0.1]
    weights = write_linear(file := tmp_path / "arm.onnx", {"obs": [10]}, {"clip_actions": "0.1"})
    due = plain_returns(gymnasium.make("Reacher-v5"), lambda seen: (seen @ weights).clip(-0.1, 0.1))
    assert due == prepare(env={"name": "Reacher-v5", "crash": "terminated"}, agent=file).returns()


@pytest.mark.parametrize(
    "metadata",
    [
        {"observation_terms_scale": "1.0,0.5"},
        {"obs_normalizer_path": "statistics.npz"},
        {"kp": "[1, 2]", "joint_stiffness": METADATA["joint_stiffness"]},
    ],
)
def test_a_key_that_cannot_be_used_is_named(robot, metadata):
    assert robot(ROBOT, metadata).facts("record-unused")[0]["keys"] == [next(iter(metadata))]


def test_gains_that_an_exporter_could_not_read_are_neither_used_nor_checked(robot):
    motors = {"joint_stiffness": "1.000,1.000", "joint_damping": "-0.000,-0.000"}
    assert not robot(ROBOT, METADATA | motors).cautions


def test_holosoma_s_json_gives_the_rate_and_terms_in_alphabetical_order(robot):
    terms = {"projected_gravity": {"scale": 1}, "dof_vel": {"scale": 0.05, "clip": None}}
    config = {
        "robot": {
            "dof_names": ["hind_joint", "front_joint"],
            "init_state": {"default_joint_angles": {"front_joint": 0.1, "hind_joint": 0.2}},
            "control": {"action_scale": 0.25, "clip_actions": True, "action_clip_value": 100},
        },
        "simulator": {"config": {"sim": {"fps": 200, "control_decimation": 8}}},
        "observation": {"groups": {"actor_obs": {"terms": terms, "history_length": 1}}},
    }
    values = {"dof_names": config["robot"]["dof_names"], "kp": [30, 10], "kd": [2, 1]}
    values |= {"experiment_config": config, "robot_urdf": "<robot/>", "iteration": 9}
    metadata = {key: json.dumps(value) for key, value in values.items()}
    made = robot({}, metadata)
    filled = made.spec.env.robot
    assert (filled.kp, filled.default_pose, filled.action_scale) == ([30, 10], [0.2, 0.1], [0.25])
    assert (filled.decimation, filled.action_clip) == (20, [-100, 100])
    scales = [(term.term, term.scale) for term in filled.observation]
    assert scales == [("joint_velocities", [0.05]), ("gravity", [1])]
    assert not made.cautions
    assert robot({"decimation": 10}, metadata).cautions == {"record-contradicted": "blocks-gate"}


@pytest.mark.parametrize(
    ("keys", "shape", "split"),
    [
        ({"history": 3}, [15], lambda frames: (frames[2], frames)),
        (
            {"history": 3, "history_order": "newest_first"},
            [3, 5],
            lambda frames: (frames[0], frames),
        ),
        ({"history": 4}, [15], lambda frames: (frames[3], frames[:3])),
        ({"history": 3}, [5, 3], lambda frames: (frames[2], frames.T)),
        ({"history": 2}, [5], lambda frames: (frames[1], frames[0])),
    ],
)
def test_a_second_input_takes_the_history(robot, local, keys, shape, split):
    inputs = {"obs": [FRAME], "past": shape}
    assert robot(ROBOT | keys, {}, inputs).cautions == {"history-input-guessed": "blocks-gate"}
    made = robot(ROBOT | keys, {}, inputs, onnx={"inputs": {"past": "observation"}})
    assert not made.cautions
    spaces, seeds = local.simulation.describe(made.spec.env).spaces, np.zeros(2, np.uint64)
    session = local.agent.open(PolicyStart(policy=made.spec.agent, spaces=spaces, seeds=seeds))
    seen = np.random.default_rng(1).normal(size=(2, keys["history"], FRAME)).astype("f4")
    due = [np.concatenate([part.ravel() for part in split(row)]) @ made.weights for row in seen]
    np.testing.assert_allclose(act(session, seen.reshape(2, -1)), due, atol=1e-5)


def test_a_history_that_the_file_lacks_is_refused_with_its_length(robot):
    with pytest.raises(SetupError, match=r"robot\.history to 3 .* or to 4"):
        robot(ROBOT, {}, {"obs": [FRAME], "past": [3 * FRAME]})
