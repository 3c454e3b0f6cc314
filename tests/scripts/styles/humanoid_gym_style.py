"""Walks Booster's T1 as humanoid-gym's descendants do: a function, a counted loop and classes.

Usage: python humanoid_gym_style.py --robot ROBOT_FOLDER
"""

import argparse
import math
import os

import mujoco
import mujoco_viewer
import numpy as np
import torch
from scipy.spatial.transform import Rotation as R
from tqdm import tqdm

DEVICE = "cuda:0"


class cmd:
    vx = 0.4
    vy = 0.0
    dyaw = 0.0


class Cfg:
    class sim:
        duration = 60.0
        dt = 0.002
        decimation = 10

    class robot:
        kps = np.array([200, 200, 200, 200, 50, 50] * 2, dtype=np.double)
        kds = np.array([5, 5, 5, 5, 1, 1] * 2, dtype=np.double)
        default_q = np.array([-0.2, 0, 0, 0.4, -0.25, 0] * 2, dtype=np.double)
        height = 0.72

    class policy:
        gait_frequency = 1.5
        dof_vel_scale = 0.1
        clip_observations = 18.0
        clip_actions = 1.0


def read_state(data):
    """Returns the joints' angles and speeds, and the IMU's readings."""
    rotation = R.from_quat(data.sensor("orientation").data[[1, 2, 3, 0]])
    gravity = rotation.apply([0.0, 0.0, -1.0], inverse=True)
    omega = data.sensor("angular-velocity").data.copy()
    return data.qpos[-12:].copy(), data.qvel[-12:].copy(), gravity, omega


def run_mujoco(policy, xml_path, cfg):
    model = mujoco.MjModel.from_xml_path(xml_path)
    model.opt.timestep = cfg.sim.dt
    data = mujoco.MjData(model)
    data.qpos[2] = cfg.robot.height
    data.qpos[-12:] = cfg.robot.default_q
    mujoco.mj_step(model, data)

    viewer = mujoco_viewer.MujocoViewer(model, data)
    viewer.cam.distance = 3.0
    viewer.cam.lookat[:] = data.qpos[:3]

    action = np.zeros(12)
    target_q = cfg.robot.default_q.copy()
    tau_limit = model.actuator_ctrlrange[:, 1]

    for step in tqdm(range(int(cfg.sim.duration / cfg.sim.dt)), desc="Simulating"):
        q, dq, gravity, omega = read_state(data)

        if step % cfg.sim.decimation == 0:
            walking = cmd.vx != 0 or cmd.vy != 0 or cmd.dyaw != 0
            phase = 2 * math.pi * cfg.policy.gait_frequency * step * cfg.sim.dt
            obs = np.zeros([1, 47], dtype=np.float32)
            obs[0, 0:3] = gravity
            obs[0, 3:6] = omega
            obs[0, 6] = cmd.vx
            obs[0, 7] = cmd.vy
            obs[0, 8] = cmd.dyaw
            obs[0, 9] = math.cos(phase) * walking
            obs[0, 10] = math.sin(phase) * walking
            obs[0, 11:23] = q - cfg.robot.default_q
            obs[0, 23:35] = dq * cfg.policy.dof_vel_scale
            obs[0, 35:47] = action
            obs = np.clip(obs, -cfg.policy.clip_observations, cfg.policy.clip_observations)

            action[:] = policy(torch.tensor(obs, device=DEVICE))[0].detach().cpu().numpy()
            action = np.clip(action, -cfg.policy.clip_actions, cfg.policy.clip_actions)
            target_q = cfg.robot.default_q + action

        tau = cfg.robot.kps * (target_q - q) - cfg.robot.kds * dq
        data.ctrl = np.clip(tau, -tau_limit, tau_limit)
        mujoco.mj_step(model, data)
        viewer.render()

    viewer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--robot", required=True, help="the folder with scene.xml and policy.pt")
    args = parser.parse_args()

    policy = torch.jit.load(os.path.join(args.robot, "policy.pt"), map_location=DEVICE)
    run_mujoco(policy.to(DEVICE), os.path.join(args.robot, "scene.xml"), Cfg())
