"""An ordinary Gymnasium environment, with no fast path of its own, beside the plain loop."""

import tempfile
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import PPO

from benchmarks.measuring import Sheet, campaign, plain_loop


def measure(sheet: Sheet) -> None:
    torch.set_num_threads(1)
    model = PPO("MlpPolicy", "CartPole-v1", seed=0).learn(20_000)
    sheet.figure("plain loop", plain := plain_loop(model, gymnasium.make("CartPole-v1")), "tests/s")
    with tempfile.TemporaryDirectory() as folder:
        model.save(agent := Path(folder, "ppo.zip"))
        run = campaign("--env=CartPole-v1", f"--agent={agent}", "--tests=4000", "--force")
    sheet.figure("random, embedded", run.rate, "tests/s")
    sheet.at_least("  over the plain loop", run.rate / plain, "times", 10)
