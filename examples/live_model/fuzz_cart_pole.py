"""Fuzzes a model straight after training it, and reads the crashes as an Arrow table."""

import gymnasium
from stable_baselines3 import PPO

import policyfuzz

model = PPO("MlpPolicy", "CartPole-v1", seed=0).learn(4_000)
campaign = policyfuzz.run(
    env=lambda: gymnasium.make("CartPole-v1"),
    agent=model,
    inputs={"angle": {"range": [-0.2, 0.2], "state": 2}, "spin": {"range": [-2, 2], "state": 3}},
    horizon=60,
    tests=500,
)
crashes = campaign.tests(crashes=True)
print(f"{len(crashes)} crashes, the first from {crashes['input'][0]}, in {campaign.path}")
