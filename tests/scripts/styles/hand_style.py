"""Has the LEAP hand turn a cube toward a goal, which can be dragged in the viewer.

Usage: python hand_style.py ROBOT_FOLDER
"""

import sys
import time
from pathlib import Path

import mujoco
import mujoco.viewer
import numpy as np
import onnxruntime as ort

folder = Path(sys.argv[1])
model = mujoco.MjModel.from_xml_path(str(folder / "scene.xml"))
model.opt.timestep = 0.002
data = mujoco.MjData(model)
policy = ort.InferenceSession(str(folder / "policy.onnx"))
low, high = model.actuator_ctrlrange.T


def rotation(sensor):
    matrix = np.zeros(9)
    mujoco.mju_quat2Mat(matrix, data.sensor(sensor).data)
    return matrix.reshape(3, 3)


def observe(last_action):
    angles = data.qpos[:16]
    offset = data.sensor("palm_position").data - data.sensor("cube_position").data
    error = rotation("cube_orientation") @ rotation("cube_goal_orientation").T
    parts = [angles, angles - data.ctrl, offset, error[1:].ravel(), last_action]
    return np.concatenate(parts).astype(np.float32)


mujoco.mj_resetDataKeyframe(model, data, 0)
data.mocap_quat[0] = [np.cos(0.6), 0, 0, np.sin(0.6)]
action = np.zeros(16)

with mujoco.viewer.launch_passive(model, data) as viewer:
    while viewer.is_running():
        action = policy.run(None, {"obs": observe(action)[None]})[0][0]
        data.ctrl[:] = np.clip(data.ctrl + 0.5 * action, low, high)
        for _ in range(25):
            mujoco.mj_step(model, data)
        if data.sensor("cube_position").data[2] < -0.05:
            sys.exit(f"Dropped the cube after {data.time:.1f} s")
        viewer.sync()
        time.sleep(0.05)
