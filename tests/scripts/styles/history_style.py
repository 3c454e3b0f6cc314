"""Walks T1 with a torch module that takes the last four frames, which a deque keeps.

Usage: python history_style.py ROBOT_FOLDER
"""

import sys
import time
from collections import deque
from pathlib import Path

import mujoco
import mujoco.viewer
import numpy as np
import torch
from torch import nn

FRAME_SIZE = 47
FRAME_WEIGHTS = [0.01, 0.03, 0.06, 0.9]  # oldest first
KP = np.tile([200.0, 200, 200, 200, 50, 50], 2)
KD = np.tile([5.0, 5, 5, 5, 1, 1], 2)
DEFAULT_POSE = np.tile([-0.2, 0, 0, 0.4, -0.25, 0], 2)
KEYS = {265: (0, 0.1), 264: (0, -0.1), 263: (2, 0.1), 262: (2, -0.1)}  # GLFW's arrows

state = {"velocity": np.array([0.3, 0.0, 0.1]), "paused": False}


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = [FRAME_SIZE * len(FRAME_WEIGHTS), 256, 128, 128]
        layers = []
        for i in range(3):
            layers += [nn.Linear(sizes[i], sizes[i + 1]), nn.ELU()]
        self.mlp = nn.Sequential(*layers, nn.Linear(128, 12))

    def forward(self, frames):
        return self.mlp(frames)


def load_actor(file):
    """Widens the first layer of a policy for one frame, so that it reads a weighted mean."""
    weights = torch.jit.load(file).state_dict()
    weights["0.weight"] = torch.cat([weights["0.weight"] * w for w in FRAME_WEIGHTS], dim=1)
    actor = Actor()
    actor.mlp.load_state_dict(weights)
    return actor.eval()


def on_key(keycode):
    if keycode == 32:
        state["paused"] = not state["paused"]
    elif keycode in KEYS:
        axis, change = KEYS[keycode]
        state["velocity"][axis] += change


def get_frame(data, action):
    rotation = np.zeros(9)
    mujoco.mju_quat2Mat(rotation, data.qpos[3:7])
    phase = 2 * np.pi * 1.5 * data.time
    clock = np.array([np.cos(phase), np.sin(phase)]) * state["velocity"].any()
    parts = [-rotation[6:], data.qvel[3:6], state["velocity"], clock]
    parts += [data.qpos[7:] - DEFAULT_POSE, 0.1 * data.qvel[6:], action]
    return np.concatenate(parts).astype(np.float32)


def main():
    folder = Path(sys.argv[1])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    actor = load_actor(folder / "policy.pt").to(device)

    model = mujoco.MjModel.from_xml_path(str(folder / "scene.xml"))
    model.opt.timestep = 0.002
    data = mujoco.MjData(model)
    data.qpos[2], data.qpos[7:] = 0.72, DEFAULT_POSE

    frames = deque([np.zeros(FRAME_SIZE, np.float32)] * len(FRAME_WEIGHTS), len(FRAME_WEIGHTS))
    action = np.zeros(12)
    viewer = mujoco.viewer.launch_passive(model, data, key_callback=on_key, show_left_ui=False)
    while viewer.is_running():
        if not state["paused"]:
            frames.append(get_frame(data, action))
            with torch.inference_mode():
                stacked = torch.from_numpy(np.concatenate(frames)).to(device)
                action = actor(stacked[None])[0].clamp(-1, 1).cpu().numpy()
            for _ in range(10):
                data.ctrl[:] = KP * (DEFAULT_POSE + action - data.qpos[7:]) - KD * data.qvel[6:]
                mujoco.mj_step(model, data)
        viewer.sync()
        time.sleep(0.02)


if __name__ == "__main__":
    main()
