"""A toy with three planted failure regions, each of which ends in its own way."""

import gymnasium
import numpy as np
from gymnasium import spaces

HOSTILE = "<i>ice & \x07'snow'"
INPUTS = {
    "x": {"range": [0, 1], "option": "x"},
    "wind": {"range": [-1, 1], "option": "wind"},
    "load": {"range": [0, 9], "integer": True, "option": "load"},
    "surface": {"choices": ["tar", "sand", HOSTILE], "option": "surface"},
    "colour": {"choices": [0, 1], "option": "colour"},
}


def named(name):
    return f"{__file__}:{name}"


def env(**changes):
    spec = {"name": named("Hazards"), "horizon": 6, "inputs": INPUTS, "crash": "terminated"}
    return spec | changes


class Hazards(gymnasium.Env):
    """The observation is the tilt, the heat, the wind, the colour and x. A high action brakes."""

    observation_space = spaces.Box(-10, 10, (5,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.case = options or {"x": self.np_random.random(), "load": 0, "surface": "tar"}
        carried = [self.case.get(name, 0) for name in ("wind", "colour", "x")]
        self.state = np.array([0, 0, *carried], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        x, reckless = self.case["x"], action[0] < 0.5
        drift = np.zeros(2)
        if (0.1 <= x <= 0.2 and reckless) or 0.2 < x < 0.25:
            drift[0] = 0.3 + 0.02 * self.state[2]
        elif x >= 0.8 and self.case["surface"] == HOSTILE and reckless:
            drift[0] = -0.3
        elif 0.3 <= x <= 0.6 and self.case["load"] >= 5 and action[0] == 0:
            # The largest region, but the least change of the action escapes it.
            drift[1] = 0.3
        self.state[:2] += drift + self.np_random.normal(0, 0.01, 2)
        return self.state.copy(), 0.0, bool(np.abs(self.state[:2]).max() > 1), False, {}


def reckless(observation):
    return [0.0]


def careful(observation):
    return [1.0]


def half_mended(observation):
    return [float(observation[4] < 0.25)]


def jamming(observation):
    if observation[4] > 0.97:
        raise ZeroDivisionError("the <gearbox> jammed")
    return [0.0]
