"""Runs a recipe with Stable-Baselines3 and leaves its checkpoints in a folder."""

import copy
from collections.abc import Callable
from pathlib import Path

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from policyfuzz_services.training.recipes import Recipe


def checkpoints(folder: Path) -> list[Path]:
    """Returns the finished checkpoints in training order; each is a folder in RL Zoo's style."""
    return sorted(folder.glob("step-*[0-9]"))


def steps_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def learn(recipe: Recipe, folder: Path, on_steps: Callable[[int], None]) -> None:
    """Trains up to the recipe's steps, going on from the last checkpoint in `folder` if any.

    A continued run starts with an empty replay buffer, so it differs from an unbroken one.
    """
    done = checkpoints(folder)
    if done and steps_of(done[-1]) >= recipe.steps:
        return
    torch.set_num_threads(1)
    # Adam's moments decay into denormal numbers, which are slow on many CPUs.
    torch.set_flush_denormal(True)
    algorithm = getattr(stable_baselines3, recipe.algorithm, None) or getattr(
        sb3_contrib, recipe.algorithm
    )
    env: VecEnv = make_vec_env(recipe.make_env, recipe.parallel_envs, seed=recipe.seed)
    model: BaseAlgorithm
    if done:
        if recipe.normalize:
            env = VecNormalize.load(str(done[-1] / "vecnormalize.pkl"), env)
        model = algorithm.load(done[-1] / "model.zip", env, device="cpu")
    else:
        if recipe.normalize:
            env = VecNormalize(env, gamma=recipe.settings["gamma"])
        settings = copy.deepcopy(dict(recipe.settings))
        model = algorithm("MlpPolicy", env, seed=recipe.seed, device="cpu", **settings)
    model.learn(
        recipe.steps - model.num_timesteps,
        callback=_Checkpoints(folder, recipe.checkpoint_every, on_steps),
        reset_num_timesteps=not done,
    )


class _Checkpoints(BaseCallback):
    def __init__(self, folder: Path, every: int, on_steps: Callable[[int], None]) -> None:
        super().__init__()
        self._folder = folder
        self._every = every
        self._on_steps = on_steps

    def _on_step(self) -> bool:
        self._on_steps(self.num_timesteps)
        if self.num_timesteps % self._every == 0:
            partial = self._folder / "partial"
            partial.mkdir(parents=True, exist_ok=True)
            self.model.save(partial / "model.zip")
            if statistics := self.model.get_vec_normalize_env():
                statistics.save(str(partial / "vecnormalize.pkl"))
            partial.rename(self._folder / f"step-{self.num_timesteps:09d}")
        return True
