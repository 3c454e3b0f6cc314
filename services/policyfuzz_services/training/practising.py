"""Trains a bundled agent further by the policy gradient that `repair` uses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.checkpoint import read_checkpoint
from policyfuzz_services.agent.conversion.export import export
from policyfuzz_services.agent.service import LocalAgent
from policyfuzz_services.campaign.backends import Backends
from policyfuzz_services.campaign.resolve import resolve
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec, PolicySpec
from policyfuzz_services.jobs.repair import algorithms
from policyfuzz_services.jobs.repair.case_splits import CaseSplits
from policyfuzz_services.jobs.repair.dataset import Dataset
from policyfuzz_services.jobs.repair.practice import practise
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.rollout.runner import Runner
from policyfuzz_services.runtime.bundled import bundled_agents
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.seeding import repeatably
from policyfuzz_services.training.checkpoints import checkpoints, saving, steps_of
from policyfuzz_services.training.recipes import Practice, Recipe
from policyfuzz_services.wiring.embedded import embedded

_FIRST_CASES = 1_000


@dataclass(frozen=True, kw_only=True)
class _MixedSplits(CaseSplits):
    seed_0_share: float

    def fresh(self, count: int, rng: np.random.Generator) -> Cases:
        cases = super().fresh(count, rng)
        is_varied = np.arange(len(cases)) >= self.seed_0_share * len(cases)
        return replace(cases, env_seeds=cases.env_seeds * is_varied)


def practise_stage(
    recipe: Recipe, stage: Practice, folder: Path, on_episodes: Callable[[int], None]
) -> None:
    """Goes on from the last checkpoint in `folder`, or else from the recipe's bundled agent."""
    assert recipe.start
    if done := checkpoints(folder):
        start, bundle = steps_of(done[-1]), export(read_checkpoint(done[-1] / "model.zip", False))
    else:
        start, bundle = 0, Bundle.from_bytes(bundled_agents()[recipe.start].read_bytes())
    torch.set_num_threads(1)
    with (
        embedded(folder, CodeAccess()) as backends,
        Runner(backends.simulation, backends.workers) as runner,
        repeatably(recipe.seed + start),
    ):
        splits = _splits(recipe, stage, bundle, backends, runner, recipe.seed + start)
        trainable = TrainablePolicy(bundle, splits.info, CodeAccess())
        crashes = splits.selection[splits.run(splits.spec.agent, splits.selection).crashed]
        dataset, episodes, saved = Dataset(crashes, crashes[:0]), stage.until - start, start
        for share in practise(trainable, splits, dataset, episodes, stage.settings):
            on_episodes(now := start + round(share * episodes))
            if now >= saved + stage.checkpoint_every or now == stage.until:
                with saving(folder, saved := now) as checkpoint:
                    algorithms.save(trainable, splits.info.spaces, checkpoint / "model.zip")


def _splits(
    recipe: Recipe, stage: Practice, bundle: Bundle, backends: Backends, runner: Runner, seed: int
) -> CaseSplits:
    agent = PolicySpec(policy=backends.metrics.put_policy(bundle.to_bytes()))
    env = EnvironmentSpec(name=recipe.benchmark)
    spec = CampaignSpec(
        env=env, agent=agent, validator=agent, strategy="random", vary_env_seed=True
    )
    manifest = resolve(spec, backends)
    return _MixedSplits(
        seed_0_share=stage.seed_0_share,
        spec=manifest.spec,
        info=manifest.environment,
        runner=runner,
        policies=backends.metrics,
        agent=LocalAgent(backends.metrics.get_policy, CodeAccess()),
        seed=seed,
        held_out_size=2 * _FIRST_CASES,
    )
