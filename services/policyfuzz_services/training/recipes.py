"""How each bundled agent is trained, and which of its checkpoints is kept."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium

from policyfuzz_services.jobs.repair.practice import PracticeSettings
from policyfuzz_services.robot.quadruped import SETTINGS, STAIRS_SCAN
from policyfuzz_services.training.walker_task import RacingWalker, forward_speeds, gentle_walker


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A stage of training with Stable-Baselines3, which ends at the step count `until`.

    Each stage after the first starts from the last checkpoint before it.
    """

    make_env: Callable[..., Any]
    parallel_envs: int
    until: int
    checkpoint_every: int
    settings: Mapping[str, Any]
    # Steps without updates at the start, while the replay buffer fills again.
    refill: int = 0
    # Whether `make_env` takes a count and a seed, and returns all the environments as one VecEnv.
    is_vectorised: bool = False


@dataclass(frozen=True, kw_only=True)
class PolicyGradientStage:
    """A stage of training with the policy gradient of `repair`. It counts episodes, not steps."""

    until: int
    checkpoint_every: int
    settings: PracticeSettings
    # The share of fresh cases with the environment seed 0, which campaigns use by default.
    seed_0_share: float = 0


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that `policyfuzz train` needs to make one bundled agent."""

    benchmark: str
    algorithm: str
    seed: int
    stages: tuple[Stage | PolicyGradientStage, ...]
    # The other keys of the environment in which checkpoints are tried.
    env: Mapping[str, Any] = field(default_factory=dict)
    # The bundled agent with which the first stage begins. Added observations get zero weights.
    start: str | None = None
    normalize: bool = False
    # An agent under test should fail now and then, so the checkpoint is chosen by its failure rate.
    target_failure_rate: float
    accepted_failure_rates: tuple[float, float]
    # Lower bounds on the medians of per-episode extras: standing still never fails, yet is useless.
    least_medians: Mapping[str, float] = field(default_factory=dict)
    # The last `candidates` checkpoints are tried, each on `trials` random cases.
    candidates: int
    trials: int
    # A candidate has the mean weights of this many checkpoints in a row, which evens out the noise
    # of the last updates.
    averaged: int = 1


def _walker_first_stage(until: int, fall_reward: float) -> Stage:
    """Returns the stage in which a walker learns to walk, with a mild penalty for a fall."""
    return Stage(
        make_env=partial(gentle_walker, fall_reward=fall_reward),
        parallel_envs=8,
        until=until,
        checkpoint_every=20_000,
        settings={
            "policy_kwargs": {"net_arch": [256, 256], "optimizer_kwargs": {"fused": True}},
            "gradient_steps": 2,
            "n_steps": 3,
            "learning_rate": 7.3e-4,
            "batch_size": 256,
            "tau": 0.01,
            "ent_coef": 0.01,
            "learning_starts": 10_000,
        },
    )


def _distance_stage(
    until: int, fall_reward: float, learning_rate: float, seed_0_share: float = 0
) -> Stage:
    """Returns a stage that rewards a walker for distance on random courses.

    Updates cost far more than the fast walker's steps, so each gets more fresh data.
    """
    return Stage(
        make_env=partial(
            RacingWalker, reward_per_metre=6.0, fall_reward=fall_reward, seed_0_share=seed_0_share
        ),
        parallel_envs=32,
        until=until,
        checkpoint_every=80_000,
        settings={"gradient_steps": 2, "learning_rate": learning_rate},
        refill=32_000,
    )


def _speed_stage(
    until: int,
    crash_penalty: float,
    target_kl: float,
    final_kl_share: float = 1,
    seed_0_share: float = 0,
) -> PolicyGradientStage:
    """Returns a policy gradient stage that rewards a walker for speed alone.

    A validator must get farther than the agent did.
    """
    settings = PracticeSettings(
        rewards=partial(forward_speeds),
        crash_penalty=crash_penalty,
        target_kl=target_kl,
        final_kl_share=final_kl_share,
        kl_to_previous=0,
        kl_to_original=0,
    )
    return PolicyGradientStage(
        until=until, checkpoint_every=2_000, settings=settings, seed_0_share=seed_0_share
    )


def _make_quadruped_task(count: int, seed: int) -> Any:
    """Returns the vector environment of `count` quadrupeds."""
    # Imported late, since only the quadruped's recipes need MuJoCo.
    from policyfuzz_services.training.quadruped_task import QuadrupedTask

    return QuadrupedTask(count, seed)


def _quadruped_stage(until: int, learning_rate: float) -> Stage:
    """Returns a PPO stage in which the quadruped learns to trot."""
    return Stage(
        make_env=partial(_make_quadruped_task),
        is_vectorised=True,
        parallel_envs=256,
        until=until,
        checkpoint_every=512_000,
        settings={
            "policy_kwargs": {"net_arch": [96, 96], "log_std_init": -0.9},
            "n_steps": 25,
            "batch_size": 1_600,
            "n_epochs": 5,
            "gamma": 0.98,
            "learning_rate": learning_rate,
        },
    )


def _make_stairs_task(count: int, seed: int) -> Any:
    """Returns the vector environment of `count` quadrupeds on stairs."""
    from policyfuzz_services.training.stairs_task import StairsTask

    return StairsTask(count, seed)


def _stairs_stage(until: int, learning_rate: float) -> Stage:
    """Returns a PPO stage in which the quadruped learns to climb stairs that it scans."""
    stage = _quadruped_stage(until, learning_rate)
    return replace(stage, make_env=partial(_make_stairs_task), checkpoint_every=256_000)


_walker_recipe = partial(Recipe, benchmark="bipedal-walker", trials=250, averaged=5)


RECIPES = {
    "quadruped-ppo": Recipe(
        benchmark="quadruped",
        algorithm="PPO",
        seed=0,
        stages=(_quadruped_stage(3_072_000, 1e-3), _quadruped_stage(4_608_000, 3e-4)),
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.0),
        candidates=2,
        trials=100,
    ),
    "quadruped-stairs-ppo": Recipe(
        benchmark="quadruped",
        env={
            "robot": {
                "observation": [*SETTINGS["observation"], STAIRS_SCAN],
                "command": {"forward": {"range": [0.4, 0.7]}},
            },
            "disturbances": {"stairs": {"kind": "steps", "height": {"range": [-0.06, 0.06]}}},
        },
        algorithm="PPO",
        seed=0,
        start="quadruped-ppo",
        stages=(
            _stairs_stage(1_024_000, 1e-3),
            _stairs_stage(3_584_000, 7e-4),
            _stairs_stage(4_608_000, 2e-4),
        ),
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.2),
        candidates=2,
        trials=100,
    ),
    "mountain-car-dqn": Recipe(
        benchmark="mountain-car",
        algorithm="DQN",
        seed=0,
        stages=(
            Stage(
                make_env=partial(gymnasium.make, "MountainCar-v0"),
                parallel_envs=1,
                until=120_000,
                checkpoint_every=2_000,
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
            ),
        ),
        target_failure_rate=0.015,
        accepted_failure_rates=(0.005, 0.05),
        candidates=30,
        trials=2_000,
    ),
    "mountain-car-ppo": Recipe(
        benchmark="mountain-car",
        algorithm="PPO",
        seed=0,
        stages=(
            Stage(
                make_env=partial(gymnasium.make, "MountainCar-v0"),
                parallel_envs=16,
                until=480_000,
                checkpoint_every=32_000,
                settings={
                    "n_steps": 16,
                    "batch_size": 64,
                    "n_epochs": 4,
                    "gamma": 0.99,
                    "gae_lambda": 0.98,
                },
            ),
        ),
        normalize=True,
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.0),
        candidates=5,
        trials=2_000,
    ),
    "bipedal-walker-tqc": _walker_recipe(
        algorithm="TQC",
        seed=1,
        stages=(
            _walker_first_stage(until=180_000, fall_reward=-10),
            _distance_stage(until=340_000, fall_reward=-20, learning_rate=5e-4),
            _distance_stage(until=420_000, fall_reward=-80, learning_rate=3e-4),
            _distance_stage(until=900_000, fall_reward=-100, learning_rate=4e-4, seed_0_share=0.3),
        ),
        target_failure_rate=0.03,
        accepted_failure_rates=(0.005, 0.08),
        least_medians={"distance": 21.0},
        candidates=2,
    ),
    "bipedal-walker-fast": _walker_recipe(
        algorithm="TQC",
        seed=0,
        start="bipedal-walker-tqc",
        stages=(
            _speed_stage(until=60_000, crash_penalty=0.4, target_kl=0.05),
            _speed_stage(until=140_000, crash_penalty=1.2, target_kl=0.04, final_kl_share=0.1),
            _speed_stage(
                until=170_000, crash_penalty=2, target_kl=0.02, final_kl_share=0.1, seed_0_share=0.3
            ),
        ),
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.03),
        least_medians={"distance": 30.0},
        candidates=1,
    ),
    "bipedal-walker-sac": _walker_recipe(
        algorithm="SAC",
        seed=2,
        stages=(
            _walker_first_stage(until=540_000, fall_reward=-20),
            _distance_stage(until=860_000, fall_reward=-20, learning_rate=5e-4),
            _distance_stage(until=1_340_000, fall_reward=-100, learning_rate=2e-4),
            _distance_stage(
                until=1_740_000, fall_reward=-100, learning_rate=2e-4, seed_0_share=0.3
            ),
        ),
        target_failure_rate=0.0,
        accepted_failure_rates=(0.0, 0.02),
        least_medians={"distance": 21.0},
        candidates=2,
    ),
}
