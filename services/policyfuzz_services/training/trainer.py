"""Trains an agent through the stages of its recipe, and leaves the checkpoints in a folder."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.sb3_checkpoint import read_checkpoint
from policyfuzz_services.agent.conversion.sb3_export import export_checkpoint
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, PolicySpec
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset
from policyfuzz_services.jobs.repair.practice import PracticeTraining
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy, save_checkpoint
from policyfuzz_services.rollout.evaluator import Evaluator
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.torch_seeding import seeded_torch
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.training.recipes import PolicyGradientStage, Recipe, Stage
from policyfuzz_services.wiring.embedded import embedded_backends


def run_recipe(recipe: Recipe, folder: Path, on_steps: Callable[[int], None]) -> None:
    """Trains through the recipe's stages, going on from the last checkpoint in `folder` if any.

    Checkpoints hold no replay buffer, so a run that was interrupted differs from an unbroken one.
    """
    torch.set_num_threads(1)
    # Adam's moments decay into denormal numbers, which are slow on many CPUs.
    torch.set_flush_denormal(True)
    for stage in recipe.stages:
        existing = saved_checkpoints(folder)
        if existing and checkpoint_steps(existing[-1]) >= stage.until:
            continue
        if isinstance(stage, PolicyGradientStage):
            _run_policy_gradient_stage(recipe, stage, folder, on_steps)
        else:
            model = _create_model(recipe, stage, existing[-1] if existing else None)
            model.learn(
                stage.until - model.num_timesteps,
                callback=_StageCallback(folder, stage, model.num_timesteps, on_steps),
                reset_num_timesteps=not existing,
            )


def saved_checkpoints(folder: Path) -> list[Path]:
    """Returns the folders of a run's finished checkpoints, in training order."""
    return sorted(folder.glob("step-*[0-9]"))


def checkpoint_steps(checkpoint: Path) -> int:
    """Returns the number of steps or episodes after which a checkpoint was saved."""
    return int(checkpoint.name.removeprefix("step-"))


@contextmanager
def _new_checkpoint(folder: Path, steps: int) -> Iterator[Path]:
    """Yields a folder to fill, which becomes the checkpoint for `steps` when the block ends."""
    (partial := folder / "partial").mkdir(parents=True, exist_ok=True)
    yield partial
    partial.rename(folder / f"step-{steps:09d}")


def _run_policy_gradient_stage(
    recipe: Recipe, stage: PolicyGradientStage, folder: Path, on_episodes: Callable[[int], None]
) -> None:
    """Runs a policy gradient stage from the last checkpoint, or from the recipe's first agent."""
    assert recipe.start
    if existing := saved_checkpoints(folder):
        start = checkpoint_steps(existing[-1])
        bundle = export_checkpoint(read_checkpoint(existing[-1] / "model.zip", trust_code=False))
    else:
        start, bundle = 0, Bundle.from_bytes(bundled_agents()[recipe.start].read_bytes())
    with (
        embedded_backends(folder, CodeAccess()) as backends,
        Runner(backends.simulation, backends.workers) as runner,
        seeded_torch(recipe.seed + start),
    ):
        agent = PolicySpec(policy=backends.metrics.put_policy(bundle.to_bytes()))
        env = EnvironmentSpec(name=recipe.benchmark, **recipe.env)
        spec = CampaignSpec(
            env=env, agent=agent, validator=agent, strategy="random", vary_env_seed=True
        )
        splits = _MixedSplits(
            seed_0_share=stage.seed_0_share,
            evaluator=Evaluator(resolve(spec, backends), runner),
            policies=backends.metrics,
            agent=LocalAgent(backends.metrics.get_policy, CodeAccess()),
            seed=recipe.seed + start,
            held_out_size=2_000,
        )
        trainable = TrainablePolicy(bundle, splits.info, CodeAccess())
        crashes = splits.selection[splits.run(splits.spec.agent, splits.selection).crashed]
        dataset, episodes, saved = Dataset(crashes, crashes[:0]), stage.until - start, start
        for share in PracticeTraining(trainable, splits, dataset, episodes, stage.settings).run():
            on_episodes(episode := start + round(share * episodes))
            if episode >= saved + stage.checkpoint_every or episode == stage.until:
                with _new_checkpoint(folder, saved := episode) as checkpoint:
                    save_checkpoint(trainable, splits.info.spaces, checkpoint / "model.zip")


@dataclass(frozen=True, kw_only=True)
class _MixedSplits(CaseSplits):
    """Case splits in which a share of the fresh cases has the environment seed 0."""

    seed_0_share: float

    def draw_training_cases(self, count: int, rng: np.random.Generator) -> Cases:
        """Draws new cases, and gives the first `seed_0_share` of them the environment seed 0."""
        cases = super().draw_training_cases(count, rng)
        is_varied = np.arange(len(cases)) >= self.seed_0_share * len(cases)
        return replace(cases, env_seeds=cases.env_seeds * is_varied)


def _create_model(recipe: Recipe, stage: Stage, checkpoint: Path | None) -> Any:
    """Returns a stage's Stable-Baselines3 model: loaded from `checkpoint`, or new without one."""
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
        seed = recipe.seed + checkpoint_steps(checkpoint)
        # Left unset, the buffer's class follows from `n_steps`, as it did at first.
        changes = settings | {"seed": seed, "replay_buffer_class": None}
        return algorithm.load(checkpoint / "model.zip", env, "cpu", custom_objects=changes)
    if recipe.normalize:
        env = VecNormalize(env, gamma=settings["gamma"])
    model = algorithm("MlpPolicy", env, seed=recipe.seed, device="cpu", **settings)
    if recipe.start:
        _copy_weights(Bundle.from_bytes(bundled_agents()[recipe.start].read_bytes()), model.policy)
    return model


def _copy_weights(bundle: Bundle, policy: torch.nn.Module) -> None:
    """Makes a new policy act as the bundle does, with zero weights on any further observations.

    The policy keeps its own exploration noise, since training has worn the bundle's down.
    """
    for name, tensor in policy.state_dict().items():
        if name != "log_std":
            weights = torch.tensor(bundle.arrays[f"weights/{name}"])
            tensor.zero_()[..., : weights.shape[-1]] = weights


class _StageCallback(BaseCallback):
    """Reports progress, pauses updates while the replay buffer refills, and saves checkpoints."""

    def __init__(
        self, folder: Path, stage: Stage, start: int, on_steps: Callable[[int], None]
    ) -> None:
        super().__init__()
        self._folder, self._stage, self._on_steps = folder, stage, on_steps
        self._updates_from = start + stage.refill

    def _on_step(self) -> bool:
        """Reports the steps, pauses or resumes updates, and saves a checkpoint if one is due."""
        self._on_steps(self.num_timesteps)
        if self._stage.refill:
            # `learning_starts` would fill the buffer with random actions instead of the policy's.
            is_refilling = self.num_timesteps < self._updates_from
            gradient_steps = 0 if is_refilling else self._stage.settings["gradient_steps"]
            vars(self.model)["gradient_steps"] = gradient_steps
        if (self._stage.until - self.num_timesteps) % self._stage.checkpoint_every == 0:
            with _new_checkpoint(self._folder, self.num_timesteps) as checkpoint:
                self.model.save(checkpoint / "model.zip")
                if statistics := self.model.get_vec_normalize_env():
                    statistics.save(str(checkpoint / "vecnormalize.pkl"))
        return True
