"""A toy in which moving on is rewarded, and a reckless agent walks over the edge.

Workers import this file, so what needs PyTorch is in `failing_agents.py`.
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Ledge(gymnasium.Env):
    observation_space = spaces.Box(-10, 10, (1,), np.float32)

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = (options or {}).get("start", 0.0)
        return np.array([self.place], np.float32), {}

    def step(self, action):
        move = 0.1 * float(np.ravel(action)[0])
        self.place += move
        fell = self.place > 1
        return np.array([self.place], np.float32), -1.0 if fell else move, fell, False, {}


def careful(observation):
    return [0.6 if observation[0] < 0.9 else 0.0]
