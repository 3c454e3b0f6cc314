"""A car that must stop before a wall, and two drivers."""

import gymnasium
import numpy as np

SECONDS_PER_STEP = 0.1
DECELERATION = {"dry": 8.0, "wet": 5.5, "snow": 3.5}
ROLL, BRAKE = range(2)


class Braking(gymnasium.Env):
    """The observation is the gap in metres and the speed in metres a second."""

    observation_space = gymnasium.spaces.Box(-10, 200, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, road="dry"):
        self.deceleration = DECELERATION[road]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gap, self.speed = options["gap"], options["speed"]
        return np.float32([self.gap, self.speed]), {}

    def step(self, action):
        self.speed = max(0.0, self.speed - action * self.deceleration * SECONDS_PER_STEP)
        self.gap -= self.speed * SECONDS_PER_STEP
        collided = self.gap <= 0
        ended = collided or self.speed == 0
        # A return that falls as the agent nears failure is what guides the search.
        reward = self.gap if ended else 0.0
        return np.float32([self.gap, self.speed]), reward, ended, False, {"collided": collided}


def fair_weather_driver(observation):
    gap, speed = observation
    return BRAKE if gap < 8 + speed**2 / (2 * 4.5) else ROLL


def emergency_stop(observation):
    return BRAKE
