"""One-step toys whose crashes all end alike, so that only their causes tell them apart."""

import gymnasium
import numpy as np
from gymnasium import spaces

UNIT = {"range": [0, 1]}
BALLS = np.array([[0.3] * 6, [0.7] * 6])


def named(name):
    return f"{__file__}:{name}"


def env(toy, inputs, **more):
    inputs = {name: values | {"option": name} for name, values in inputs.items()}
    spec = {"name": named("Toy"), "arguments": {"toy": toy}, "inputs": inputs}
    return spec | {"horizon": 1, "crash": "terminated"} | more


def slippery(rng, careful, grip, shove, at, load):
    """The limits blur with the seed, the time and the load, as a simulation's do."""
    blur = rng.normal(0, 0.02) + 0.02 * np.sin(40 * at) + 0.01 * np.sin(1e4 * load)
    return not 0.6 < grip + blur < 1.5 or shove + blur > 0.8


def windows(rng, careful, x, y, z):
    return 0.6 < x < 0.7 or 0.75 < x < 0.85 or y > 0.6 or (x < 0.1 and z < 0.15)


def balls(rng, careful, **inputs):
    point = [inputs[f"x{n}"] for n in range(6)]
    return np.linalg.norm(BALLS - point, axis=1).min() < 0.3


def amid_many(rng, careful, x3, x17, **others):
    return x3 > 0.6 and x17 < 0.4


def erratic(rng, careful, **inputs):
    return np.sin(1e4 * np.dot(list(inputs.values()), np.sqrt([2, 3, 5, 7]))) > 0.8


def late(rng, careful, latency, x):
    return latency > 0 or (x > 0.8 and not careful)


def stripes(rng, careful, x):
    return int(12 * x) % 2 == 1


def never(rng, careful, **inputs):
    return False


def tipping(rng, careful):
    """Without inputs: the seed decides whether it tips, and to which side."""
    return rng.choice([-1, 0, 1], p=[0.15, 0.7, 0.15])


class Toy(gymnasium.Env):
    observation_space = spaces.Box(-10, 10, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, toy):
        self.fails = globals()[toy]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inputs = options or {}
        return np.zeros(1, np.float32), {}

    def step(self, action):
        tilt = self.fails(self.np_random, action[0] > 0.5, **self.inputs)
        return np.float32([tilt]), 0.0, bool(tilt), False, dict(self.inputs)


def reckless(observation):
    return [0.0]


def careful(observation):
    return [1.0]
