"""Whole campaigns on the G1 humanoid, beside the plain loop and MuJoCo's own step."""

import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path

import mujoco
import numpy as np

from benchmarks.measuring import Sheet, campaign
from benchmarks.mujoco_alone import Recording, physics_rate, record
from benchmarks.sim2sim import PlainRobot, policy_file

_EXAMPLE = Path(__file__).parents[1] / "examples" / "robots" / "unitree_g1.yaml"
_STEPS, _EPISODES = 300, 20
_TESTS = "--tests=2304"
_COMMANDS = np.random.default_rng(0).uniform([-0.5, -0.3, -0.5], [1, 0.3, 0.5], (_EPISODES, 3))


def measure(sheet: Sheet) -> None:
    if not (data := os.environ.get("POLICYFUZZ_TEST_DATA")):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    folder = Path(data, "robots", "unitree_g1")
    options = [f"--scene={folder / 'scene.xml'}", f"--agent={policy_file(folder)}", "--trust-code"]
    baselines = [_plain_loop(folder), physics_rate(_recordings(folder))]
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


def _recordings(folder: Path) -> list[Recording]:
    """Plays episodes under the example's disturbances, and keeps those without a fall."""
    rng, recordings = np.random.default_rng(0), []
    for command in _COMMANDS:
        robot = PlainRobot(folder)
        robot.model.geom_friction[:, 0] = rng.uniform(0.3, 1.2)
        robot.model.body_mass[1] += rng.uniform(-1, 5)
        mujoco.mj_setConst(robot.model, robot.data)
        robot.reset(command)
        lag, kicked_at = int(rng.integers(21)), int(rng.integers(50, 200))
        recording = record(robot, _STEPS, lag, rng.uniform(-0.7, 0.7, 2), kicked_at)
        # A robot on the ground has many contacts, and a campaign never simulates that.
        if robot.data.qpos[2] > 0.5:
            recordings.append(recording)
    return recordings
