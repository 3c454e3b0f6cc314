"""A pipeline in the form that LEAPP 0.7 exports, against a loop that computes it in NumPy."""

import hashlib

import mujoco
import numpy as np
import onnx
import pytest
import safetensors.numpy

from policyfuzz_services.campaign_file.setup import Setup
from policyfuzz_services.domain.errors import SetupError
from tests.init.deployments import drafted_keys, play, write

JOINTS = ["wheel", "knee", "hip"]
SCENE = """<mujoco><option timestep=".005"/><default><joint axis="0 1 0" armature=".02"/></default>
<worldbody><geom type="plane" size="0 0 1"/><body pos="0 0 1"><freejoint/><geom size=".1"/>
<body pos=".2 0 0"><joint name="hip"/><geom pos="0 0 -.2" size=".03"/></body>
<body pos="-.2 0 0"><joint name="knee"/><geom pos="0 0 -.2" size=".03"/></body>
<body pos="0 .2 0"><joint name="wheel"/><geom size=".05"/></body></body></worldbody>
<actuator><motor joint="hip"/><motor joint="knee"/><motor joint="wheel"/></actuator></mujoco>"""
# The encoder adds its step count to a number that it remembers.
ENCODER = """encoder (float[1,3] q, float[1,4] quat, int64[1] count_in)
    => (float[1,3] code, int64[1] count_out) <float[4,3] w = {1,0,0, 0,9,0, 0,0,1, 0.1,0.2,0.3},
    int64[1] one = {1}, float[1] rate = {0.05}> {
  turned = MatMul(quat, w)  steps = Cast<to=1>(count_in)  clock = Mul(steps, rate)
  code = Sum(q, turned, clock)  count_out = Add(count_in, one) }"""
ACTOR = """actor (float[1,3] code, float[1,3] last_action_in) => (float[1,2] legs, float[1,1] wheel,
    float[1,3] last_action_out, float[1,3] kp, float[1,3] kd) <float[1] half = {0.5},
    float[2] pose = {0.3, -0.4}, int64[2] parts = {2, 1}, float[1,3] p = {0, 7, 9},
    float[1,3] d = {0.1, 0.2, 0.3}> {
  mixed = Sub(code, last_action_in)  last_action_out = Sin(mixed)
  scaled = Mul(last_action_out, half)  moved, wheel = Split<axis=1>(scaled, parts)
  legs = Add(moved, pose)  kp = Identity(p)  kd = Identity(d) }"""


def tensor(name, size, kind=None, elements=None, connection=None):
    keys = {"name": name, "dtype": "float32", "shape": [1, size], "type": "tensor", "kind": kind}
    return keys | {"element_names": elements and [elements], "isaaclab_connection": connection}


@pytest.fixture
def export(tmp_path):
    """The YAML document of two graphs, which are saved with their initial values."""
    count = {"dtype": "int64", "shape": "[1]"}
    xyzw = ["qx", "qy", "qz", "qw"]
    models = {
        "encoder": {
            "inputs": [
                tensor("q", 3, "state/joint/position", JOINTS),
                tensor("quat", 4, "state/body/rotation", xyzw, "state:robot:root_quat_w"),
                count | {"name": "count_in"},
            ],
            "outputs": [tensor("code", 3), count | {"name": "count_out"}],
        },
        "actor": {
            "inputs": [tensor("code", 3), tensor("last_action_in", 3)],
            "outputs": [
                tensor("legs", 2, "target/joint/position", ["hip", "knee"]),
                tensor("wheel", 1, "target/joint/velocity", ["wheel"]),
                tensor("last_action_out", 3),
                *(tensor(kind, 3, kind, JOINTS) for kind in ("kp", "kd")),
            ],
        },
    }
    for name, text in (("encoder", ENCODER), ("actor", ACTOR)):
        data = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]>{text}')
        (tmp_path / f"{name}.onnx").write_bytes(data := data.SerializeToString())
        keys = {"model_path": f"{name}.onnx", "sha256sum": hashlib.sha256(data).hexdigest()}
        models[name]["parameters"] = keys | {"backend": "onnx"}
    initial = {"encoder/count_in": np.array([2]), "actor/last_action_in": np.full((1, 3), 0.2, "f")}
    safetensors.numpy.save_file(initial, tmp_path / "initial.safetensors")
    pipeline = {
        "configs": {"frequency": 100},
        "data_flow": {"encoder/code": ["actor/code"]},
        "feedback_flow": {
            "encoder/count_out": ["encoder/count_in"],
            "actor/last_action_out": ["actor/last_action_in"],
        },
        "initial_values": "initial.safetensors",
        "inputs": {"encoder": ["q", "quat"]},
        "outputs": {"actor": ["legs", "wheel", "kp", "kd"]},
    }
    return {"models": models, "pipeline": pipeline, "system information": {}}


def saved(folder, export):
    """Saves the document with its sections at the start of a line, as LEAPP does."""
    sections = {key: write(folder / "part", value).read_text() for key, value in export.items()}
    (file := folder / "task.yaml").write_text("".join(f"{k}: {v}\n" for k, v in sections.items()))
    return file


@pytest.mark.slow
def test_a_pipeline_equals_a_plain_loop(tmp_path, local, export):
    (scene := tmp_path / "scene.xml").write_text(SCENE)
    lag = {"lag": {"kind": "action_delay", "by": "10ms"}}
    file, start = saved(tmp_path, export), {"start": {"height": 1}}
    written, results = play(local, file, 20, start, lag, scene=scene)
    assert "unconfirmed" not in written
    assert written["env"]["robot"]["default_pose"] == [0.3, -0.4, 0]

    model = mujoco.MjModel.from_xml_string(SCENE)
    data, action, due = mujoco.MjData(model), np.full(3, 0.2), []
    data.qpos[7:] = late = pose = np.array([0.3, -0.4, 0])
    for count in range(2, 22):
        w, x, y, z = data.qpos[3:7]
        code = data.qpos[:6:-1] + [x, 9 * y, z] + w * np.array([0.1, 0.2, 0.3]) + 0.05 * count
        action = np.sin(code - action)
        due.append(0.5 * action)
        for _ in range(2):
            data.ctrl = [9, 7, 0] * (late - data.qpos[7:]) - [0.3, 0.2, 0.1] * data.qvel[6:]
            data.ctrl[2] += 0.1 * late[2]
            mujoco.mj_step(model, data)
        late = pose + 0.5 * action
    np.testing.assert_allclose(results.trajectories.actions[1:], due, atol=1e-5)

    campaign = tmp_path / "campaign.yaml"
    campaign.write_text(campaign.read_text().replace("[hip, knee, wheel]", "[knee, hip, wheel]"))
    with pytest.raises(SetupError, match=r"robot\.joints"):
        Setup.of(campaign, {}, False).spec(local.metrics.put_policy, local.simulation.describe)


def test_an_input_whose_frame_is_not_named_is_a_guess(tmp_path, export):
    export["models"]["encoder"]["inputs"][1]["isaaclab_connection"] = None
    del export["pipeline"]["configs"]
    assert drafted_keys(saved(tmp_path, export), JOINTS)[1] == {"quat", "decimation"}


@pytest.mark.parametrize(
    ("place", "change", "named"),
    [
        (("encoder", "parameters"), {"backend": "jit"}, "onnx-dynamo"),
        (("encoder", "parameters"), {"sha256sum": "0"}, "sha256sum"),
        (("encoder", "parameters"), {"model_path": "gone.onnx"}, "gone.onnx"),
        (("encoder", "inputs", 1), {"isaaclab_connection": "state:cube:root_quat_w"}, "quat"),
        (("encoder", "inputs", 1), {"element_names": None}, "quat"),
        (("actor", "outputs", 1), {"kind": "target/body/position"}, "actor/wheel"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, export, place, change, named):
    keys = export["models"]
    for key in place:
        keys = keys[key]
    keys |= change
    with pytest.raises(SetupError, match=named):
        drafted_keys(saved(tmp_path, export), JOINTS)
