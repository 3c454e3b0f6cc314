"""Whole campaigns on the G1 humanoid, beside the plain loop and MuJoCo's own step."""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mujoco
import numpy as np

from benchmarks.measuring import WORKERS, Sheet, campaign
from benchmarks.sim2sim import PlainRobot, policy_file

_EXAMPLE = Path(__file__).parents[1] / "examples" / "robots" / "unitree_g1.yaml"
_STEPS, _EPISODES, _TURNS = 300, 20, 3
_COMMANDS = np.random.default_rng(0).uniform([-0.5, -0.3, -0.5], [1, 0.3, 0.5], (_EPISODES, 3))


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    folder = Path(data, "robots", "unitree_g1")
    options = [f"--scene={folder / 'scene.xml'}", f"--agent={policy_file(folder)}", "--trust-code"]
    plains, bounds, runs = [], [], []
    # In turns, since a machine's speed drifts.
    for _ in range(_TURNS):
        plains.append(_plain_rate(folder))
        with ProcessPoolExecutor(WORKERS) as processes:
            bounds.append(sum(processes.map(_physics_rate, [folder] * WORKERS)))
        runs.append(campaign(_EXAMPLE, *options, "--tests=3000"))
    plain, bound = statistics.median(plains), statistics.median(bounds)
    rate = statistics.median(run.action_rate for run in runs)
    sheet.figure("plain loop", plain, "steps/s")
    sheet.figure("mj_step alone, on all cores", bound, "steps/s")
    sheet.figure("portfolio, four disturbances", rate, "steps/s")
    sheet.at_least("  over the plain loop", rate / plain, "times", 5)
    sheet.at_least("  of mj_step alone", 100 * rate / bound, "%", 85)
    workers = [size for run in runs for sizes in run.megabytes for size in sizes[1:]]
    sheet.below("  the largest worker", max(workers), "MB", 1_000)


def _plain_rate(folder: Path) -> float:
    robot, started = PlainRobot(folder), time.perf_counter()
    for command in _COMMANDS:
        robot.reset(command)
        for _ in range(_STEPS):
            robot.step()
    return _STEPS * _EPISODES / (time.perf_counter() - started)


def _physics_rate(folder: Path) -> float:
    """Records the torques of walking, and then times only the native steps under them."""
    from mujoco.batch import Batch

    robot, whole = PlainRobot(folder), mujoco.mjtState.mjSTATE_INTEGRATION
    batch, torques = Batch(robot.model, _EPISODES, nthread=1), []
    for row, command in enumerate(_COMMANDS):
        robot.reset(command)
        mujoco.mj_getState(robot.model, robot.data, batch.state[row], whole)
        for _ in range(_STEPS):
            targets = robot.decide(robot.observe())
            for _ in range(robot.decimation):
                robot.physics_step(targets)
                torques.append(robot.data.ctrl.copy())
    controls = np.reshape(torques, (_EPISODES, -1, robot.model.nu))
    start, started, rounds = batch.state.copy(), time.perf_counter(), 4
    for _ in range(rounds):
        batch.state[:] = start
        batch.rollout(controls.shape[1], controls, record=())
    return rounds * _STEPS * _EPISODES / (time.perf_counter() - started)
