"""Runs a recipe with Stable-Baselines3 and leaves its checkpoints in a folder."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from policyfuzz_services.training.checkpoints import checkpoints, saving, steps_of
from policyfuzz_services.training.practising import practise_stage
from policyfuzz_services.training.recipes import Practice, Recipe, Stage


def learn(recipe: Recipe, folder: Path, on_steps: Callable[[int], None]) -> None:
    """Trains through the recipe's stages, going on from the last checkpoint in `folder` if any.

    Checkpoints hold no replay buffer, so a run that was interrupted differs from an unbroken one.
    """
    torch.set_num_threads(1)
    # Adam's moments decay into denormal numbers, which are slow on many CPUs.
    torch.set_flush_denormal(True)
    for stage in recipe.stages:
        done = checkpoints(folder)
        if done and steps_of(done[-1]) >= stage.until:
            continue
        if isinstance(stage, Practice):
            practise_stage(recipe, stage, folder, on_steps)
        else:
            model = _model(recipe, stage, done[-1] if done else None)
            model.learn(
                stage.until - model.num_timesteps,
                callback=_Checkpoints(folder, stage, model.num_timesteps, on_steps),
                reset_num_timesteps=not done,
            )


def _model(recipe: Recipe, stage: Stage, checkpoint: Path | None) -> Any:
    name = recipe.algorithm
    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    env: VecEnv
    if stage.is_vectorised:
        env = stage.make_env(stage.parallel_envs, recipe.seed + stage.until)
    else:
        env = make_vec_env(stage.make_env, stage.parallel_envs, seed=recipe.seed)
    settings = copy.deepcopy(dict(stage.settings))
    if checkpoint:
        if recipe.normalize:
            env = VecNormalize.load(str(checkpoint / "vecnormalize.pkl"), env)
        seed = recipe.seed + steps_of(checkpoint)
        # Left unset, the buffer's class follows from `n_steps`, as it did at first.
        changes = settings | {"seed": seed, "replay_buffer_class": None}
        return algorithm.load(checkpoint / "model.zip", env, "cpu", custom_objects=changes)
    if recipe.normalize:
        env = VecNormalize(env, gamma=settings["gamma"])
    return algorithm("MlpPolicy", env, seed=recipe.seed, device="cpu", **settings)


class _Checkpoints(BaseCallback):
    def __init__(
        self, folder: Path, stage: Stage, start: int, on_steps: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._folder = folder
        self._stage = stage
        self._updates_from = start + stage.refill
        self._on_steps = on_steps

    def _on_step(self) -> bool:
        self._on_steps(self.num_timesteps)
        if self._stage.refill:
            # `learning_starts` would fill the buffer with random actions instead of the policy's.
            updating = self.num_timesteps >= self._updates_from
            vars(self.model)["gradient_steps"] = self._stage.settings["gradient_steps"] * updating
        if (self._stage.until - self.num_timesteps) % self._stage.checkpoint_every == 0:
            with saving(self._folder, self.num_timesteps) as checkpoint:
                self.model.save(checkpoint / "model.zip")
                if statistics := self.model.get_vec_normalize_env():
                    statistics.save(str(checkpoint / "vecnormalize.pkl"))
        return True
