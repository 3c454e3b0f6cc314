"""Whole MountainCar campaigns beside the plain loop, the mdpfuzz package and the bare products."""

import io
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from mdpfuzz.executor import Executor
from mdpfuzz.mdpfuzz import Fuzzer
from stable_baselines3 import DQN
from threadpoolctl import threadpool_limits

from benchmarks.measuring import WORKERS, Sheet, bundled_model, campaign, plain_loop, play
from tests.support.stack import Stack

OPTIONS = ("--env=mountain-car", "--tests=200000")


def measure(sheet: Sheet) -> None:
    env = gymnasium.make("MountainCar-v0")
    model = bundled_model("mountain-car-dqn", DQN, env)
    sheet.figure("plain loop", plain := plain_loop(model, env), "tests/s")
    sheet.figure("the mdpfuzz package", _package_rate(model, env), "tests/s")

    random = campaign(*OPTIONS, "--strategy=random")
    sheet.figure("random, embedded", random.rate, "tests/s")
    sheet.at_least("  over the plain loop", random.rate / plain, "times", 120)
    floor = WORKERS / (_product_seconds(model) * random.steps / random.summary["tests"])
    sheet.figure("the matrix products alone", floor, "tests/s")
    sheet.figure("  of which random reaches", 100 * random.rate / floor, "%")

    guided = campaign(*OPTIONS, "--strategy=mdpfuzz")
    sheet.figure("mdpfuzz, embedded", guided.rate, "tests/s")
    sheet.at_least("  past its initial phase", 100 * guided.past_initial_phase, "%", 50)
    sheet.at_least("  of random's rate", 100 * guided.rate / random.rate, "%", 60)

    with tempfile.TemporaryDirectory() as store, Stack(Path(store), WORKERS, forked=False) as stack:
        for tests, repeats, least in ((200_000, 2, 90), (4_000, 7, 80)):
            options = ("--env=mountain-car", f"--tests={tests}", "--strategy=random")
            # In turns, since the machine's speed drifts.
            pairs = [
                (campaign(*options).rate, campaign(*options, f"--server={stack.server}").rate)
                for _ in range(repeats)
            ]
            embedded, served = np.median(pairs, axis=0)
            sheet.figure(f"random, {tests:,} tests, embedded", embedded, "tests/s")
            sheet.figure("  through six services", served, "tests/s")
            sheet.at_least("  of the embedded rate", 100 * served / embedded, "%", least)


def _product_seconds(model: DQN) -> float:
    """Returns the time for one row of the network's three products, at the best of several batch
    sizes.
    """
    layers = [p.detach().numpy().T.copy() for p in model.q_net.parameters() if p.ndim == 2]
    times = []
    with threadpool_limits(1):
        for rows in (128, 256, 512, 1_024) * 20:
            batch = np.ones((rows, 2), dtype=np.float32)
            started = time.perf_counter()
            for _ in range(10):
                batch @ layers[0] @ layers[1] @ layers[2]
            times.append((time.perf_counter() - started) / 10 / rows)
    return min(times)


def _package_rate(model: DQN, env: gymnasium.Env[Any, Any]) -> float:
    """Returns the tests per second of the mdpfuzz package on MountainCar."""
    executor = _Harness(model, env)
    fuzzer = Fuzzer(random_seed=0, k=10, tau=0.01, gamma=0.01, executor=executor)
    started = time.perf_counter()
    with redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
        fuzzer.fuzzing_no_coverage(30, model, test_budget=300)
    return executor.tests / (time.perf_counter() - started)


class _Harness(Executor):
    """The executor for MountainCar that the mdpfuzz package asks its users to write."""

    def __init__(self, model: DQN, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(sim_steps=200, env_seed=0)
        self.model, self.env, self.tests = model, env, 0

    def generate_input(self, rng: np.random.Generator) -> Any:
        return np.array([rng.uniform(-0.6, -0.4), 0.0])

    def generate_inputs(self, rng: np.random.Generator, n: int) -> Any:
        return np.array([self.generate_input(rng) for _ in range(n)])

    def mutate(self, input: Any, rng: np.random.Generator, **_: Any) -> Any:
        return np.array([np.clip(input[0] + rng.normal(0, 0.05), -0.6, -0.4), 0.0])

    def load_policy(self) -> DQN:
        return self.model

    def execute_policy(self, input: Any, policy: DQN) -> tuple[float, bool, Any, float]:
        started = time.perf_counter()
        self.tests += 1
        observation, _ = self.env.reset(options={"low": input[0], "high": input[0]})
        total, states = play(policy, self.env, observation)
        return total, states[-1][0] < 0.5, np.array(states), time.perf_counter() - started
