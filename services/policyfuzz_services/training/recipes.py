"""How each bundled agent is trained, and which of its checkpoints is kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium

_STOCK_FALL_REWARD = -100


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that `policyfuzz train` needs to make one bundled agent."""

    benchmark: str
    algorithm: str
    make_env: Callable[[], gymnasium.Env[Any, Any]]
    parallel_envs: int
    steps: int
    checkpoint_every: int
    seed: int
    settings: Mapping[str, Any]
    normalize: bool = False
    # An agent under test should fail now and then, so the checkpoint is chosen by its failure rate.
    target_failure_rate: float
    accepted_failure_rates: tuple[float, float]
    # Lower bounds on the medians of per-episode extras: standing still never fails, yet is useless.
    least_medians: Mapping[str, float]
    # The last `candidates` checkpoints are tried, each on `trials` random cases.
    candidates: int
    trials: int


def _mountain_car() -> gymnasium.Env[Any, Any]:
    return gymnasium.make("MountainCar-v0")


def _walker(fall_reward: float) -> Callable[[], gymnasium.Env[Any, Any]]:
    def soften(reward: SupportsFloat) -> SupportsFloat:
        # The stock penalty teaches a young policy to stand still.
        return fall_reward if reward == _STOCK_FALL_REWARD else reward

    def make() -> gymnasium.Env[Any, Any]:
        env = gymnasium.make("BipedalWalkerHardcore-v3", max_episode_steps=400)
        return gymnasium.wrappers.TransformReward(env, soften)

    return make


_WALKER_SETTINGS = {
    "policy_kwargs": {"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}},
    "gradient_steps": 2,
    "n_steps": 3,
    "learning_rate": 7.3e-4,
    "batch_size": 256,
    "tau": 0.01,
    "ent_coef": 0.01,
    "learning_starts": 10_000,
}

RECIPES = {
    "mountain-car-dqn": Recipe(
        benchmark="mountain-car",
        algorithm="DQN",
        make_env=_mountain_car,
        parallel_envs=1,
        steps=120_000,
        checkpoint_every=2_000,
        seed=0,
        settings={
            "policy_kwargs": {"net_arch": [256, 256]},
            "learning_rate": 4e-3,
            "gamma": 0.99,
            "batch_size": 128,
            "buffer_size": 10_000,
            "learning_starts": 1_000,
            "train_freq": 16,
            "gradient_steps": 8,
            "target_update_interval": 600,
            "exploration_fraction": 0.2,
            "exploration_final_eps": 0.07,
        },
        target_failure_rate=0.015,
        accepted_failure_rates=(0.005, 0.05),
        least_medians={},
        candidates=30,
        trials=2_000,
    ),
    "mountain-car-ppo": Recipe(
        benchmark="mountain-car",
        algorithm="PPO",
        make_env=_mountain_car,
        parallel_envs=16,
        steps=480_000,
        checkpoint_every=32_000,
        seed=0,
        settings={
            "n_steps": 16,
            "batch_size": 64,
            "n_epochs": 4,
            "gamma": 0.99,
            "gae_lambda": 0.98,
        },
        normalize=True,
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.0),
        least_medians={},
        candidates=30,
        trials=2_000,
    ),
    "bipedal-walker-tqc": Recipe(
        benchmark="bipedal-walker",
        algorithm="TQC",
        make_env=_walker(fall_reward=-10),
        parallel_envs=8,
        steps=500_000,
        checkpoint_every=20_000,
        seed=1,
        settings=_WALKER_SETTINGS,
        target_failure_rate=0.03,
        accepted_failure_rates=(0.005, 0.08),
        least_medians={"distance": 22.0},
        candidates=10,
        trials=250,
    ),
    "bipedal-walker-sac": Recipe(
        benchmark="bipedal-walker",
        algorithm="SAC",
        make_env=_walker(fall_reward=-20),
        parallel_envs=8,
        steps=1_000_000,
        checkpoint_every=20_000,
        seed=2,
        settings=_WALKER_SETTINGS,
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.02),
        least_medians={"distance": 22.0},
        candidates=10,
        trials=250,
    ),
}
