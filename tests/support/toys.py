"""Tiny environments and policies, some of which misbehave on purpose."""

import os
import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces


def named(name):
    """Returns the FILE:NAME by which a spec names an object of this module."""
    return f"{__file__}:{name}"


def line(fault=None, **changes):
    """Returns a spec for `Line`, whose one input is the start."""
    return {
        "name": named("Line"),
        "arguments": {"fault": fault} if fault else {},
        "horizon": 5,
        "inputs": {"start": {"range": [0, 1], "option": "start"}},
        "crash": "terminated",
        **changes,
    }


class Line(gymnasium.Env):
    """Action 1 moves right by 0.05, and beyond 1 is a cliff. A fault strikes in [0.3, 0.33]."""

    observation_space = spaces.Box(-10, 10, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, speed=0.05):
        self.fault = fault
        self.speed = speed
        self.drift = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.array([(options or {}).get("start", self.np_random.random())])
        self.faulty = self.fault == "always" or 0.3 <= self.state[0] <= 0.33
        if self.fault == "unseeded":
            self.state += random.random() / 100
        return self.state.astype(np.float32), {"invalid": self.faulty and self.fault == "refuse"}

    def step(self, action):
        self.state = self.state + self.speed * action + self.drift
        reward = -float(self.state[0])
        match self.faulty and self.fault:
            case "raise" | "always":
                raise ZeroDivisionError("the gearbox jammed")
            case "hang":
                time.sleep(600)
            case "exit":
                os._exit(7)
            case "nan reward":
                reward = float("nan")
            case "print":
                print("chatter")
        fell = bool(self.state[0] > 1)
        return self.state.astype(np.float32), reward, fell, False, {"far": self.state[0] > 0.9}


def bold(observation):
    return 1


def timid(observation):
    return 0


def careless(observation):
    """Saves the starts up to 0.9, which `bold` does not, and no others."""
    return int(observation[0] > 0.9)


def dizzy(observation):
    return float("nan") if 0.3 <= observation[0] <= 0.32 else 0


def rest_three(observation):
    return [0.0] * 3


def push_three(observation):
    return [-1.0] * 3


def is_far(observation, reward, terminated, truncated, info):
    return observation[0] > 0.5


class Noisy(gymnasium.Env):
    """Random observations in any space, for making models of every shape."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}
