"""Walks Go1 as MuJoCo Playground does: the viewer steps the physics, and calls the controller.

Usage: python playground_style.py ROBOT_FOLDER
"""

import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime as ort
from hid_gamepad import Gamepad
from mujoco import viewer

ROBOT = Path(sys.argv[1])
CTRL_DT, SIM_DT = 0.02, 0.004


class Controller:
    def __init__(self, policy_file, home):
        self._session = ort.InferenceSession(policy_file, providers=["CPUExecutionProvider"])
        self._home = home
        self._previous = np.zeros(12, dtype=np.float32)
        self._ticks = 0
        self._gamepad = Gamepad(limits=(1.5, 0.8, 1.2))

    def observe(self, model, data):
        imu = data.site_xmat[model.site("imu").id].reshape(3, 3)
        parts = [
            data.sensor("local_linvel").data,
            data.sensor("gyro").data,
            -imu[2],
            data.qpos[7:] - self._home,
            data.qvel[6:],
            self._previous,
            self._gamepad.get_command(),
        ]
        return np.concatenate(parts).astype(np.float32)

    def control(self, model, data):
        self._ticks += 1
        if self._ticks % round(CTRL_DT / SIM_DT):
            return
        feed = {"obs": self.observe(model, data)[None]}
        self._previous = self._session.run(["continuous_actions"], feed)[0][0]
        data.ctrl[:] = self._home + 0.5 * self._previous


def load(model=None, data=None):
    mujoco.set_mjcb_control(None)
    model = mujoco.MjModel.from_xml_path((ROBOT / "scene.xml").as_posix())
    model.opt.timestep = SIM_DT
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    controller = Controller((ROBOT / "policy.onnx").as_posix(), data.qpos[7:].copy())
    mujoco.set_mjcb_control(controller.control)
    return model, data


if __name__ == "__main__":
    viewer.launch(loader=load)
