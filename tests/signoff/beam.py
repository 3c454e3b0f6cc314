"""An environment whose failures are known exactly: one step, which falls if the strain passes 1."""

import json
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def named(name):
    return f"{__file__}:{name}"


class Beam(gymnasium.Env):
    """The strain is |load| + wind + the action, plus `gust` times a normal number of the seed."""

    observation_space = spaces.Box(-100, 100, (2,), np.float32)
    action_space = spaces.Box(-10, 10, (1,), np.float32)

    def __init__(self, gust=0.0):
        self.gust = gust

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        own = options or {}
        load = own.get("load", 0) * (2 if own.get("load", 0) < 0 else 1)
        self.strain = abs(load) + own.get("wind", 0) + 2 * (own.get("floor") == "ice")
        self.strain += self.gust * self.np_random.normal()
        return np.array([self.strain, own.get("paint", 0)], np.float32), {}

    def step(self, action):
        strain = self.strain + float(action[0])
        return np.array([strain, 0], np.float32), -strain, bool(strain > 1), True, {}


def steady(observation):
    return [0.0]


def twin(observation):
    return [1e-4]


def shaky(observation):
    return [0.3]


def hopeless(observation):
    return [5.0]


def lazy(observation):
    """Falls exactly where `steady` does, but with more strain elsewhere."""
    return [0.9 - observation[0] if observation[0] < 0.9 else 0.0]


def stiff(observation):
    return [-0.3]


def braced(observation):
    return [-1.8]


def jamming(observation):
    if observation[0] > 1.22:
        raise ZeroDivisionError("the <gearbox> jammed")
    return [0.0]


def misfit(observation):
    return [0.0, 0.0, 0.0]


def option(name, **values):
    return {name: {"option": name, **values}}


RANGES = option("load", range=[-1, 1.5], nominal=0) | option("wind", range=[0, 0.8], nominal=0)
SAFE = option("wind", range=[0, 0.5], nominal=0)
GAINS = "def extra(observation):\n    return {}\n"
"""The module that the agent of the fixture `own_agent` imports."""


def env(inputs=RANGES, gust=0.0, requirements=None):
    spec = {"name": named("Beam"), "arguments": {"gust": gust}, "horizon": 1, "inputs": inputs}
    return spec | {"crash": "terminated"} | ({"requirements": requirements} if requirements else {})


def file(inputs=RANGES, gust=0.0, requirements=None, **keys):
    """Writes a campaign file for the beam to the working directory, and returns its name."""
    document = {"env": env(inputs, gust, requirements), "agent": named("steady"), **keys}
    Path("beam.json").write_text(json.dumps(document))
    return "beam.json"


def codes(result, **fields):
    """Returns the codes of a JSON result's notices; with `fields`, of those that have them."""
    return [notice["code"] for notice in result["notices"] if fields.items() <= notice.items()]
