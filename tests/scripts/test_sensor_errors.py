"""Errors of sensors in the environment `script`, against the script with them written into it."""

import shutil

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases
from tests.scripts.test_environment import Bench
from tests.support.draws import Draws

pytestmark = pytest.mark.slow

# Go1 walks with a scaled gyro, and a clock in place of its sideways command.
SCRIPT = """
import sys
import mujoco, numpy as np, onnxruntime

model = mujoco.MjModel.from_xml_path(sys.argv[1])
data, offsets, bias = mujoco.MjData(model), np.zeros(12), 0
{errors}
mujoco.mj_resetDataKeyframe(model, data, 0)
mujoco.mj_forward(model, data)
policy = onnxruntime.InferenceSession("policy.onnx")
home, action, cmd = data.qpos[7:].copy(), np.zeros(12), np.array([0.5, 0.0, 0.0])
while True:
    sensors = [data.sensor("local_linvel").data, 0.8 * (data.sensor("gyro").data + bias)]
    gravity = -data.site("imu").xmat[6:]
    angles = data.qpos[7:] + offsets - home
    obs = np.hstack([*sensors, gravity, angles, data.qvel[6:], action, cmd])
    obs[46] = 0.1 * np.sin(9 * data.time)
    {change}
    action = policy.run(None, {{"obs": obs[None].astype(np.float32)}})[0][0]
    data.ctrl[:] = home + 0.5 * {action} - offsets
    mujoco.mj_step(model, data, nstep=5)
"""
TILT = {"kind": "imu_tilt", "roll": 3, "pitch": -2, "yaw": 4}
TURN = Rotation.from_euler("xyz", [3, -2, 4], degrees=True).as_quat(scalar_first=True).tolist()
TILTED = f"model.site('imu').quat, model.site_sameframe = {TURN}, 0"
OFFSET = {"kind": "encoder_offset", "spread": 0.05}
OFFSETS = (0.05 * Draws("it").spread("by", 13)[1:]).tolist()
BIAS = {"kind": "observation_bias", "by": 0.5, "units": "physical"}


@pytest.fixture
def script(local, robots, tmp_path_factory):
    def write(errors="", change="", action="action"):
        folder = tmp_path_factory.mktemp("script")
        text = SCRIPT.format(errors=errors, change=change, action=action)
        (folder / "sim2sim.py").write_text(text)
        shutil.copy(robots / "playground_go1" / "policy.onnx", folder)
        return Bench(local, folder, robots / "playground_go1" / "scene.xml")

    return write


def actions(bench, **disturbances):
    return bench.run(horizon=8, disturbances=disturbances)[0].trajectories.actions


def test_errors_give_the_episode_of_a_script_that_makes_them_itself(script):
    plain = script()
    errors = {
        "it": OFFSET,
        "imu": TILT,
        "bias": BIAS | {"only": "measured_angular_velocity"},
    }
    by_hand = f"{TILTED}; offsets, bias = np.array({OFFSETS}), 0.5"
    np.testing.assert_allclose(actions(plain, **errors), actions(script(by_hand)), atol=2e-4)
    assert np.abs(actions(plain, **errors) - actions(plain)).max() > 0.05
    groups = plain.services.simulation.environment(plain.spec().env)._inner.sensors.groups
    assert groups["measured"] == list(range(33))
    with pytest.raises(SetupError, match="cannot vary by physics steps"):
        actions(plain, it={"kind": "action_delay", "jitter": "8ms"})
    with pytest.raises(SetupError, match="input 46 was not recognised"):
        actions(plain, it=BIAS)


def test_errors_reach_euler_angles_a_quaternion_and_a_joint_s_sensor(script):
    sensor = (
        "spec = mujoco.MjSpec.from_file(sys.argv[1]); "
        "spec.add_sensor(name='hip', type=mujoco.mjtSensor.mjSENS_JOINTPOS, "
        "objtype=mujoco.mjtObj.mjOBJ_JOINT, objname=model.joint(1).name); "
        "model = spec.compile(); data = mujoco.MjData(model)"
    )
    change = (
        "q = data.sensor('orientation').data; "
        "obs[0:2] = np.arctan2(-gravity[1], -gravity[2]), np.arcsin(gravity[0]); "
        "obs[2], obs[45:48] = 0.1 * q[0], 0.1 * q[1:]; "
        "obs[9] = 2 * (data.sensor('hip').data[0] - home[0])"
    )
    bench, firsts = script(sensor, change), []
    for disturbances in ({"it": OFFSET, "imu": TILT}, {}):
        env = bench.spec(script={"command": []}, disturbances=disturbances).env
        episode = bench.services.simulation.reset(env, Cases.of(np.zeros((1, 1))))
        firsts.append(episode.first.observations["observation"][0, [0, 1, 2, 45, 46, 47, 9]])
        episode.close()
    assert firsts[1] == pytest.approx([0, 0, 0.1, 0, 0, 0, 0])
    due = [*np.radians([3, -2]), *np.multiply(0.1, TURN), 2 * OFFSETS[0]]
    assert firsts[0] == pytest.approx(due, abs=1e-4)


def test_errors_that_would_be_made_only_in_part_are_refused(script):
    unknown = script(change="obs[47] = 0.1 * data.qpos[4] * data.qpos[8]")
    for error in (TILT, OFFSET):
        with pytest.raises(SetupError, match="1 of the script's inputs"):
            actions(unknown, it=error)
    with pytest.raises(SetupError, match="no narrow clip"):
        actions(script(action="action.clip(-1, 1)"), it=OFFSET)
