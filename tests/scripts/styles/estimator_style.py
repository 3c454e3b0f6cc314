"""Walks Go1 on a Kalman filter's estimate of its velocity, as it would have to on hardware.

Usage: python estimator_style.py ROBOT_FOLDER [--speed FORWARD SIDEWAYS TURN]
"""

import argparse
import time

import mujoco
import mujoco.viewer
import numpy as np
import onnxruntime as ort


class VelocityFilter:
    """Predicts with the accelerometer, and corrects with odometry, trusted less in turns."""

    def __init__(self, dt):
        self.dt = dt
        self.velocity = np.zeros(3)
        self.variance = 1.0

    def update(self, acceleration, gyro, odometry):
        self.velocity += self.dt * (acceleration - np.cross(gyro, self.velocity))
        self.variance += 0.01 * self.dt
        gain = self.variance / (self.variance + 0.002 * (1 + gyro @ gyro))
        self.velocity += gain * (odometry - self.velocity)
        self.variance *= 1 - gain


parser = argparse.ArgumentParser()
parser.add_argument("robot")
parser.add_argument("--speed", type=float, nargs=3, default=[0.6, 0.0, 0.0])
args = parser.parse_args()

model = mujoco.MjModel.from_xml_path(args.robot + "/scene.xml")
data = mujoco.MjData(model)
mujoco.mj_resetDataKeyframe(model, data, 0)
session = ort.InferenceSession(args.robot + "/policy.onnx")
estimator = VelocityFilter(model.opt.timestep)

vx, vy, yaw_rate = args.speed
home = data.qpos[7:].copy()
last_action = np.zeros(12)
step = 0

with mujoco.viewer.launch_passive(model, data) as viewer:
    while viewer.is_running():
        gravity = -data.body("trunk").xmat[6:]
        gyro = data.sensor("gyro").data
        acceleration = data.sensor("accelerometer").data + 9.81 * gravity
        estimator.update(acceleration, gyro, data.sensor("local_linvel").data)

        if step % 5 == 0:
            joints = [data.qpos[7:] - home, data.qvel[6:], last_action]
            obs = np.hstack([estimator.velocity, gyro, gravity, *joints, vx, vy, yaw_rate])
            last_action = session.run(None, {"obs": obs[None].astype(np.float32)})[0][0]
            data.ctrl[:] = home + 0.5 * last_action

        mujoco.mj_step(model, data)
        step += 1
        viewer.sync()
        time.sleep(model.opt.timestep)
