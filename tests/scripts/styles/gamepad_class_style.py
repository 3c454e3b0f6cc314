"""Drives the wheeled M20 from a class, with a pygame gamepad and a log of each policy step.

Usage: python gamepad_class_style.py ROBOT_FOLDER
"""

import csv
import os
import sys
import time

import isaacgym  # noqa: F401
import mujoco
import mujoco.viewer
import numpy as np
import onnxruntime
import pygame
from wheeled_gym.envs import *  # noqa: F403
from wheeled_gym.utils import task_registry  # noqa: F401

LEGS = ["fl", "fr", "hl", "hr"]
# The policy has the legs' joints first and the wheels last, unlike the scene.
POLICY_JOINTS = [f"{leg}_{part}_joint" for leg in LEGS for part in ("hipx", "hipy", "knee")]
POLICY_JOINTS += [f"{leg}_wheel_joint" for leg in LEGS]


class Gamepad:
    def __init__(self):
        pygame.init()
        pygame.joystick.init()
        self.stick = pygame.joystick.Joystick(0)
        self.stick.init()
        print(f"Using {self.stick.get_name()}")

    def axes(self):
        pygame.event.pump()
        values = np.array([-self.stick.get_axis(axis) for axis in (1, 0, 3)])
        return np.where(np.abs(values) < 0.1, 0.0, values)

    def wants_to_quit(self):
        return bool(self.stick.get_button(7))


class Sim2Sim:
    dt = 0.001
    decimation = 20

    def __init__(self, folder):
        self.model = mujoco.MjModel.from_xml_path(os.path.join(folder, "scene.xml"))
        self.model.opt.timestep = self.dt
        self.data = mujoco.MjData(self.model)
        self.session = onnxruntime.InferenceSession(os.path.join(folder, "policy.onnx"))
        self.input_name = self.session.get_inputs()[0].name
        self.gamepad = Gamepad()

        self.qpos_ids = [self.model.joint(name).qposadr[0] for name in POLICY_JOINTS]
        self.qvel_ids = [self.model.joint(name).dofadr[0] for name in POLICY_JOINTS]
        self.motor_ids = [self.model.actuator(name).id for name in POLICY_JOINTS]
        self.default_pos = np.array([0, -0.6, 1.0] * 2 + [0, 0.6, -1.0] * 2 + [0] * 4)
        self.action_scale = np.array([0.125, 0.25, 0.25] * 4 + [5.0] * 4)
        self.kp = np.array([80.0] * 12 + [0.0] * 4)
        self.kd = np.array([2.0] * 12 + [0.6] * 4)
        self.max_command = np.array([1.0, 0.5, 0.8])

        self.command = np.zeros(3)
        self.action = np.zeros(16, dtype=np.float32)
        self.pos_target = self.default_pos.copy()
        self.vel_target = np.zeros(16)
        self.data.qpos[2] = 0.58
        self.data.qpos[self.qpos_ids] = self.default_pos
        mujoco.mj_forward(self.model, self.data)

    def get_observation(self):
        inverse, gravity = np.zeros(4), np.zeros(3)
        mujoco.mju_negQuat(inverse, self.data.qpos[3:7])
        mujoco.mju_rotVecQuat(gravity, np.array([0.0, 0.0, -1.0]), inverse)
        joint_pos = self.data.qpos[self.qpos_ids] - self.default_pos
        joint_pos[12:] = 0.0
        joint_vel = self.data.qvel[self.qvel_ids] * 0.05
        parts = [self.data.qvel[3:6] * 0.25, gravity, self.command, joint_pos, joint_vel]
        return np.concatenate([*parts, self.action]).astype(np.float32)

    def update_policy(self):
        self.command = self.gamepad.axes() * self.max_command
        obs = self.get_observation()
        self.action = self.session.run(None, {self.input_name: obs.reshape(1, -1)})[0].flatten()
        scaled = self.action * self.action_scale
        self.pos_target[:12] = self.default_pos[:12] + scaled[:12]
        self.vel_target[12:] = scaled[12:]

    def apply_torques(self):
        q, dq = self.data.qpos[self.qpos_ids], self.data.qvel[self.qvel_ids]
        torques = self.kp * (self.pos_target - q) + self.kd * (self.vel_target - dq)
        self.data.ctrl[self.motor_ids] = torques

    def run(self):
        os.makedirs("logs", exist_ok=True)
        with (
            open("logs/m20.csv", "w", newline="") as log,
            mujoco.viewer.launch_passive(self.model, self.data) as viewer,
        ):
            writer = csv.writer(log)
            writer.writerow(["time", "x", "y", "z", *POLICY_JOINTS])
            with viewer.lock():
                viewer.cam.type = mujoco.mjtCamera.mjCAMERA_TRACKING
                viewer.cam.trackbodyid = 1
            deadline = time.perf_counter()
            while viewer.is_running() and not self.gamepad.wants_to_quit():
                self.update_policy()
                for _ in range(self.decimation):
                    self.apply_torques()
                    mujoco.mj_step(self.model, self.data)
                writer.writerow([self.data.time, *self.data.qpos[:3], *self.action])
                print(f"\rcommand {self.command}, height {self.data.qpos[2]:.2f}", end="")
                viewer.sync()
                deadline += self.dt * self.decimation
                time.sleep(max(0.0, deadline - time.perf_counter()))
        pygame.quit()


if __name__ == "__main__":
    Sim2Sim(sys.argv[1]).run()
