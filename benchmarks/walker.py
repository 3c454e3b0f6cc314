"""A whole walker campaign beside the plain loop, and the cost of one step in three simulators."""

import time
from collections.abc import Callable
from typing import Any

import envpool
import gymnasium
import numpy as np
from sb3_contrib import TQC
from stable_baselines3 import SAC

from benchmarks import measuring
from benchmarks.measuring import Sheet
from policyfuzz_services.domain.records import Cases, Outcome
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.simulation.environments.walker import make_walker
from policyfuzz_services.simulation.environments.walker.environment import HORIZON

_ENV_ID = "BipedalWalkerHardcore-v3"
_ROUNDS = 3


def measure(sheet: Sheet) -> None:
    env = gymnasium.make(_ENV_ID, max_episode_steps=HORIZON)
    if folder := measuring.third_party_walkers():
        unused = {"learning_rate": 0.0, "lr_schedule": lambda _: 0.0, "buffer_size": 1}
        model = SAC.load(folder / "sac.zip", custom_objects=unused)
    else:
        model = measuring.bundled_model("bipedal-walker-tqc", TQC, env)
    sheet.figure("plain loop", plain := measuring.plain_loop(model, env), "tests/s")
    run = measuring.campaign(*measuring.walker_options(), "--strategy=mdpfuzz", "--tests=20000")
    sheet.figure("mdpfuzz, embedded", run.rate, "tests/s")
    sheet.at_least("  over the plain loop", run.rate / plain, "times", 60)
    workers = [size for _, *others in run.megabytes for size in others]
    sheet.below("  the largest worker", max(workers), "MB", 500)
    sheet.figure("  the main process", max(own[0] for own in run.megabytes), "MB")

    # In turns, and the best round of each, so that a busy moment does not decide.
    simulators = (_gymnasium_step_time, _envpool_step_time, _policyfuzz_step_time)
    rounds = [[simulator(model) for simulator in simulators] for _ in range(_ROUNDS)]
    stock, pooled, ours = np.min(rounds, axis=0)
    sheet.figure("a step, resets included: Gymnasium", stock, "µs")
    sheet.figure("  EnvPool, on one thread", pooled, "µs")
    sheet.below("  policyfuzz", ours, "µs", pooled)


class _Stopwatch:
    """Adds up the time spent in the calls made through it, which leaves the policy out."""

    seconds = 0.0

    def __call__(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **named)
        self.seconds += time.perf_counter() - started
        return result


def _act(model: Any, observations: Any) -> Any:
    """Returns a Stable-Baselines3 model's deterministic actions."""
    return model.predict(observations, deterministic=True)[0]


def _gymnasium_step_time(model: Any) -> float:
    """Returns the microseconds that a step of Gymnasium's walker takes, resets included."""
    env, timed, steps = gymnasium.make(_ENV_ID, max_episode_steps=HORIZON), _Stopwatch(), 0
    for seed in range(6):
        observation, ended = timed(env.reset, seed=seed)[0], [False]
        while not any(ended):
            observation, _, *ended, _ = timed(env.step, _act(model, observation))
            steps += 1
    return 1e6 * timed.seconds / steps


def _envpool_step_time(model: Any) -> float:
    """Returns the microseconds that a step of EnvPool's walker takes, on one thread."""
    count = make_walker(EnvironmentSpec(name="bipedal-walker")).info.parallel_episodes
    pool, timed = envpool.make_gymnasium(_ENV_ID, num_envs=count, num_threads=1), _Stopwatch()
    observations = timed(pool.reset)[0]
    for _ in range(HORIZON):
        observations = timed(pool.step, _act(model, observations))[0]
    return 1e6 * timed.seconds / (count * HORIZON)


def _policyfuzz_step_time(model: Any) -> float:
    """Returns the microseconds that a step of policyfuzz's walker takes, resets included."""
    walker, whole = make_walker(EnvironmentSpec(name="bipedal-walker")), _Stopwatch()
    rows, steps = np.arange(walker.info.parallel_episodes), 0
    episodes = whole(
        walker.start, Cases.of(walker.sample(len(rows), np.random.default_rng(0)), rows)
    )
    step = episodes.first
    while (running := step.outcomes == Outcome.RUNNING).any():
        rows = rows[running]
        step = whole(episodes.step, rows, _act(model, step.states[running]))
        steps += len(rows)
    return 1e6 * whole.seconds / steps
