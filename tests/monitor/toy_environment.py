"""A toy whose crashes can be foreseen, but not from the level of one sensor."""

import gymnasium
import numpy as np
from gymnasium import spaces

HORIZON, WARNING = 40, 14


class Mast(gymnasium.Env):
    """Two sensors follow the same wind, and drift apart once a crack has opened."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        weak = (options or {}).get("load", 0) > 0.75
        self.snaps_at = self.np_random.integers(28, HORIZON) if weak else np.inf
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 0.0, bool(self.steps >= self.snaps_at), False, {}

    def observe(self):
        wind, left = self.np_random.normal(), self.snaps_at - self.steps
        return np.array([wind, wind + (left <= WARNING) + 8 * (left < 3)], np.float32)


def idle(observation):
    return 0


def subject(tests):
    env = {
        "name": f"{__file__}:Mast",
        "horizon": HORIZON,
        "inputs": {"load": {"range": [0, 1], "option": "load"}},
        "crash": "terminated",
    }
    return {
        "env": env,
        "agent": f"{__file__}:idle",
        "env_seed": "vary",
        "tests": tests,
        "workers": 1,
        "force": True,
    }
