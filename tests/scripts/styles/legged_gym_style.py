"""Walks Unitree's G1 as legged_gym's deployments do: one loop at the top level, in real time.

Usage: python legged_gym_style.py ROBOT_FOLDER
"""

import argparse
import time

import mujoco
import mujoco.viewer
import numpy as np
import torch
import yaml


def projected_gravity(quat):
    w, x, y, z = quat
    return np.array([2 * (w * y - x * z), -2 * (y * z + w * x), 1 - 2 * (w * w + z * z)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("robot", help="the folder with g1.yaml, scene.xml and policy.pt")
    args = parser.parse_args()

    with open(f"{args.robot}/g1.yaml") as f:
        config = yaml.safe_load(f)
    dt = config["simulation_dt"]
    n = config["num_actions"]
    kps = np.array(config["kps"], dtype=np.float32)
    kds = np.array(config["kds"], dtype=np.float32)
    default_angles = np.array(config["default_angles"], dtype=np.float32)
    cmd_scale = np.array(config["cmd_scale"], dtype=np.float32)
    cmd = np.array(config["cmd_init"], dtype=np.float32)

    m = mujoco.MjModel.from_xml_path(f"{args.robot}/scene.xml")
    d = mujoco.MjData(m)
    m.opt.timestep = dt
    policy = torch.jit.load(f"{args.robot}/policy.pt")

    obs = np.zeros(config["num_obs"], dtype=np.float32)
    action = np.zeros(n, dtype=np.float32)
    target = default_angles.copy()
    counter = 0

    with mujoco.viewer.launch_passive(m, d) as viewer:
        start = time.time()
        while viewer.is_running() and time.time() - start < config["simulation_duration"]:
            tick = time.time()
            d.ctrl[:] = kps * (target - d.qpos[7:]) - kds * d.qvel[6:]
            mujoco.mj_step(m, d)
            counter += 1

            if counter % config["control_decimation"] == 0:
                phase = 2 * np.pi * (counter * dt % 0.8) / 0.8
                obs[0:3] = d.qvel[3:6] * config["ang_vel_scale"]
                obs[3:6] = projected_gravity(d.qpos[3:7])
                obs[6:9] = cmd * cmd_scale
                obs[9 : 9 + n] = (d.qpos[7:] - default_angles) * config["dof_pos_scale"]
                obs[9 + n : 9 + 2 * n] = d.qvel[6:] * config["dof_vel_scale"]
                obs[9 + 2 * n : 9 + 3 * n] = action
                obs[-2:] = np.sin(phase), np.cos(phase)
                action = policy(torch.from_numpy(obs).unsqueeze(0)).detach().numpy().squeeze()
                target = default_angles + action * config["action_scale"]

            viewer.sync()
            left = dt - (time.time() - tick)
            if left > 0:
                time.sleep(left)
