"""What an operator offers: an id that this module registers, and a factory."""

import gymnasium
from gymnasium.envs.classic_control import MountainCarEnv


class Steep(MountainCarEnv):
    def __init__(self, gravity=0.0028, **more):
        super().__init__(**more)
        self.gravity = gravity


def make_steeper():
    return Steep(gravity=0.0029)


gymnasium.register("Steep-v0", entry_point=Steep, max_episode_steps=200)
