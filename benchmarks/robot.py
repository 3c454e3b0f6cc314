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
_STEPS, _EPISODES, _TURNS, _ROUNDS = 300, 20, 2, 8
_TESTS = "--tests=2304"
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
        runs.append(campaign(_EXAMPLE, *options, "--strategy=mdpfuzz", _TESTS))
    default = campaign(_EXAMPLE, *options, _TESTS)
    plain, bound = statistics.median(plains), statistics.median(bounds)
    rate = statistics.median(run.action_rate for run in runs)
    sheet.figure("plain loop", plain, "steps/s")
    sheet.figure("mj_step alone, on all cores", bound, "steps/s")
    sheet.figure("mdpfuzz, four disturbances", rate, "steps/s")
    sheet.at_least("  over the plain loop", rate / plain, "times", 5)
    sheet.at_least("  of mj_step alone", 100 * rate / bound, "%", 85)
    sheet.figure("portfolio, the same", default.action_rate, "steps/s")
    sheet.figure("  of mj_step alone", 100 * default.action_rate / bound, "%")
    workers = [size for run in [*runs, default] for sizes in run.megabytes for size in sizes[1:]]
    sheet.below("  the largest worker", max(workers), "MB", 1_000)


def _plain_rate(folder: Path) -> float:
    robot, started = PlainRobot(folder), time.perf_counter()
    for command in _COMMANDS:
        robot.reset(command)
        for _ in range(_STEPS):
            robot.step()
    return _STEPS * _EPISODES / (time.perf_counter() - started)


def _physics_rate(folder: Path) -> float:
    """Records episodes under the example's disturbances, and times only MuJoCo's steps in them."""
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
    started = time.perf_counter()
    for batch, start, controls in recorded * _ROUNDS:
        batch.state[:] = start
        batch.rollout(controls.shape[1], controls, record=())
    return _ROUNDS * len(recorded) * _STEPS / (time.perf_counter() - started)
