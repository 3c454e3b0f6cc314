"""Whole campaigns on the G1 humanoid, beside the plain loop and MuJoCo's own step."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from benchmarks.measuring import WORKERS, Sheet, campaign
from benchmarks.sim2sim import PlainRobot, policy_file
from policyfuzz_services.domain.batches import Array

_EXAMPLE = Path(__file__).parents[1] / "examples" / "robots" / "unitree_g1.yaml"
_STEPS, _EPISODES, _ROUNDS = 300, 20, 3
_TESTS = "--tests=2304"
_COMMANDS = np.random.default_rng(0).uniform([-0.5, -0.3, -0.5], [1, 0.3, 0.5], (_EPISODES, 3))
_Recorded = tuple[Any, Array, Array]
"""A batch, its states at the start, and its controls."""


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    folder = Path(data, "robots", "unitree_g1")
    options = [f"--scene={folder / 'scene.xml'}", f"--agent={policy_file(folder)}", "--trust-code"]
    baselines = [_plain_loop(folder), _physics_alone(folder)]
    run = campaign(_EXAMPLE, *options, "--strategy=mdpfuzz", _TESTS, baselines=baselines)
    plain, bound = run.baselines
    sheet.figure("plain loop", plain, "steps/s")
    sheet.figure("mj_step alone, on all cores", bound, "steps/s")
    sheet.figure("mdpfuzz, four disturbances", run.action_rate, "steps/s")
    sheet.at_least("  over the plain loop", run.action_rate / plain, "times", 5)
    sheet.at_least("  of mj_step alone", 100 * run.action_rate / bound, "%", 85)
    default = campaign(_EXAMPLE, *options, _TESTS, baselines=baselines[1:])
    sheet.figure("portfolio, the same", default.action_rate, "steps/s")
    sheet.figure("  of mj_step alone", 100 * default.action_rate / default.baselines[0], "%")
    workers = [size for sizes in run.megabytes + default.megabytes for size in sizes[1:]]
    sheet.below("  the largest worker", max(workers), "MB", 1_000)


def _plain_loop(folder: Path) -> Callable[[], float]:
    """Returns a function that gives the steps per second of one episode in the plain loop."""
    robot, commands = PlainRobot(folder), itertools.cycle(_COMMANDS)

    def rate() -> float:
        robot.reset(next(commands))
        started = time.perf_counter()
        for _ in range(_STEPS):
            robot.step()
        return _STEPS / (time.perf_counter() - started)

    return rate


def _physics_alone(folder: Path) -> Callable[[], float]:
    """Returns a function that gives the steps per second of MuJoCo alone, on all cores."""
    recorded = _recorded_episodes(folder)
    shares = [itertools.cycle(recorded[core::WORKERS]) for core in range(WORKERS)]

    def on_one_core(episodes: Iterator[_Recorded]) -> float:
        started = time.perf_counter()
        for batch, start, controls in itertools.islice(episodes, _ROUNDS):
            batch.state[:] = start
            batch.rollout(controls.shape[1], controls, record=())
        return _ROUNDS * _STEPS / (time.perf_counter() - started)

    def rate() -> float:
        # MuJoCo releases the interpreter's lock.
        with ThreadPoolExecutor(WORKERS) as threads:
            return sum(threads.map(on_one_core, shares))

    return rate


def _recorded_episodes(folder: Path) -> list[_Recorded]:
    """Plays episodes under the example's disturbances, so that MuJoCo alone can step them again."""
    from mujoco.batch import Batch

    rng, whole, recorded = np.random.default_rng(0), mujoco.mjtState.mjSTATE_INTEGRATION, []
    for command in _COMMANDS:
        robot = PlainRobot(folder)
        model, data = robot.model, robot.data
        model.geom_friction[:, 0] = rng.uniform(0.3, 1.2)
        model.body_mass[1] += rng.uniform(-1, 5)
        mujoco.mj_setConst(model, data)
        robot.reset(command)
        # Each row is one step of the episode.
        batch, torques = Batch(model, _STEPS, nthread=1), []
        pending, kicked_at = [robot.pose] * rng.integers(21), rng.integers(50, 200)
        for step in range(_STEPS):
            data.qvel[:2] += rng.uniform(-0.7, 0.7, 2) * (step == kicked_at)
            mujoco.mj_getState(model, data, batch.state[step], whole)
            pending += [robot.decide(robot.observe())] * robot.decimation
            for _ in range(robot.decimation):
                robot.physics_step(pending.pop(0))
                torques.append(data.ctrl.copy())
        # A robot on the ground has many contacts, and a campaign never simulates that.
        if data.qpos[2] > 0.5:
            recorded.append(
                (batch, batch.state.copy(), np.reshape(torques, (_STEPS, -1, model.nu)))
            )
    return recorded
