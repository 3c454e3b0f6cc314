"""The plain loop for three public robots: one policy call a step, and the PD law in NumPy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import onnxruntime
import torch

ROBOTS = ("unitree_g1", "booster_t1", "playground_go1")
_LEGS = {
    "unitree_g1": ([-0.1, 0, 0, 0.3, -0.2, 0], [100, 100, 100, 150, 40, 40], [2, 2, 2, 4, 2, 2]),
    "booster_t1": ([-0.2, 0, 0, 0.4, -0.25, 0], [200, 200, 200, 200, 50, 50], [5, 5, 5, 5, 1, 1]),
}
_HEIGHTS = {"unitree_g1": 0.793, "booster_t1": 0.72}


def policy_file(folder: Path) -> Path:
    """Returns the policy in a public robot's folder."""
    return next(folder.glob("policy.*"))


class PlainRobot:
    """One of `ROBOTS`, simulated with MuJoCo alone as its makers' deployment scripts do."""

    def __init__(self, folder: Path) -> None:
        self.name, self._file = folder.name, policy_file(folder)
        self.model = mujoco.MjModel.from_xml_path(str(folder / "scene.xml"))
        self.data = mujoco.MjData(self.model)
        self._is_go1 = self.name == "playground_go1"
        self.decimation, self.model.opt.timestep = (5, 0.004) if self._is_go1 else (10, 0.002)
        torch.set_num_threads(1)

    def reset(self, command: Any) -> None:
        """Puts the robot in its standing pose with a new policy state, under a velocity command."""
        model, data = self.model, self.data
        if self._is_go1:
            mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
            self.pose = data.qpos[7:].copy()
        else:
            mujoco.mj_resetData(model, data)
            self.pose, self._kp, self._kd = (np.tile(each, 2) for each in _LEGS[self.name])
            data.qpos[2], data.qpos[7:] = _HEIGHTS[self.name], self.pose
        self.command, self.steps = np.array(command, dtype=float), 0
        self._action, self._policy = np.zeros(12), self._new_policy()

    def observe(self) -> np.ndarray:
        """Returns the observation that the robot's policy expects."""
        data, gravity, inverse = self.data, np.zeros(3), np.zeros(4)
        mujoco.mju_negQuat(inverse, data.qpos[3:7])
        mujoco.mju_rotVecQuat(gravity, np.array([0, 0, -1.0]), inverse)
        spin, angles, speeds = data.qvel[3:6], data.qpos[7:] - self.pose, data.qvel[6:]
        if self._is_go1:
            mujoco.mj_forward(self.model, data)
            sensed = [data.sensor(name).data for name in ("local_linvel", "gyro")]
            terms = [*sensed, gravity, angles, speeds, self._action, self.command]
        elif self.name == "unitree_g1":
            phase = 2 * np.pi * self.steps * 0.02 / 0.8
            terms = [0.25 * spin, gravity, self.command * [2, 2, 0.25], angles, 0.05 * speeds]
            terms += [self._action, [np.sin(phase), np.cos(phase)]]
        else:
            phase = 2 * np.pi * self.steps * 0.02 / 0.666667
            clock = np.array([np.cos(phase), np.sin(phase)]) * self.command.any()
            terms = [gravity, spin, self.command, clock, angles, 0.1 * speeds, self._action]
        return np.concatenate(terms).astype(np.float32)

    def decide(self, observation: np.ndarray) -> np.ndarray:
        """Calls the policy, and returns the targets of the joints."""
        self._action = self._policy(observation[None])[0].astype(float)
        if self.name == "booster_t1":
            self._action = self._action.clip(-1, 1)
        scale = {"unitree_g1": 0.25, "booster_t1": 1, "playground_go1": 0.5}[self.name]
        self.steps += 1
        return self.pose + scale * self._action

    def physics_step(self, targets: np.ndarray) -> None:
        """Advances MuJoCo by one step, with the joints driven toward the targets."""
        data = self.data
        if self._is_go1:
            data.ctrl = targets
        else:
            data.ctrl = self._kp * (targets - data.qpos[7:]) - self._kd * data.qvel[6:]
        mujoco.mj_step(self.model, data)

    def step(self) -> np.ndarray:
        """Runs one control step, and returns the observation that the policy was given."""
        targets = self.decide(observation := self.observe())
        for _ in range(self.decimation):
            self.physics_step(targets)
        return observation

    def _new_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        """Loads the policy anew, since a recurrent one keeps its state."""
        if self._is_go1:
            session = onnxruntime.InferenceSession(self._file)
            return lambda observation: session.run(None, {"obs": observation})[0]
        module = torch.jit.load(self._file)
        return torch.no_grad()(lambda observation: module(torch.from_numpy(observation)).numpy())
