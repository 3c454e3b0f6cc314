"""Trains hopper.zip: PPO on Hopper-v5, rewarded for an upright torso, under mild disturbances.

python train.py [STEPS] [FILE]
"""

import sys
from collections import deque

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


class Practice(gymnasium.Wrapper):
    """Varies friction and lag, shoves the torso now and then, and asks for 2 m/s upright."""

    def __init__(self, env):
        super().__init__(env)
        self._friction = env.unwrapped.model.geom_friction[:, 0].copy()

    def reset(self, **arguments):
        first = self.env.reset(**arguments)
        scale = self.np_random.uniform(0.6, 1.4)
        lag = self.np_random.choice(3, p=[0.6, 0.3, 0.1])
        self._pending = deque([np.zeros(3)] * lag)
        self.unwrapped.model.geom_friction[:, 0] = scale * self._friction
        return first

    def step(self, action):
        force = self.unwrapped.data.body("torso").xfrc_applied
        if self.np_random.random() < (0.08 if force[0] else 0.005):
            force[0] = 0 if force[0] else self.np_random.uniform(-80, 80)
        self._pending.append(action)
        observation, _, terminated, truncated, info = self.env.step(self._pending.popleft())
        speed = min(info["x_velocity"], 2.0)
        reward = 1 + speed - 60 * observation[1] ** 2 - 0.02 * np.square(action).sum()
        return observation, reward, terminated, truncated, info


def fold_normalisation(model, statistics):
    """Moves the scaling of observations into the first layers, so that the file stands alone."""
    mean = torch.tensor(statistics.mean, dtype=torch.float32)
    deviation = torch.tensor(np.sqrt(statistics.var + 1e-8), dtype=torch.float32)
    networks = model.policy.mlp_extractor
    with torch.no_grad():
        for layer in (networks.policy_net[0], networks.value_net[0]):
            layer.weight /= deviation
            layer.bias -= layer.weight @ mean


def main(steps="5e6", file="hopper.zip"):
    torch.set_num_threads(1)
    envs = make_vec_env("Hopper-v5", 16, seed=0, wrapper_class=Practice)
    envs = VecNormalize(envs, gamma=0.995, clip_obs=np.inf)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=512,
        batch_size=512,
        n_epochs=8,
        learning_rate=lambda left: 5e-4 * left,
        gamma=0.995,
        policy_kwargs={"log_std_init": -1},
        seed=0,
        verbose=1,
    )
    model.learn(int(float(steps)))
    fold_normalisation(model, envs.obs_rms)
    model.save(file, exclude=["_last_obs", "_last_original_obs", "learning_rate", "lr_schedule"])


if __name__ == "__main__":
    main(*sys.argv[1:])
