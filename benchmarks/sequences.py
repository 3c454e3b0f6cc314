"""Three small kicks fell a humanoid where no single one of their size does.

The default strategy searches both. Every single kick has exactly the size of the sequence's
largest, in any direction, at any of the sequence's times and under the same commands, and its
episode lasts a second longer.
"""

import math
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import WORKERS, Sheet
from benchmarks.real_problems import RealProblem, example, opened
from benchmarks.search_loop import search
from benchmarks.sim2sim import PlainRobot
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Varying
from policyfuzz_services.domain.records import Cases, Results
from policyfuzz_services.fuzzer.service import LocalSession

KICKS = {"booster_t1": 0.37, "unitree_g1": 0.32}
"""The largest change of each robot's speed along either axis, in m/s."""
# At its example's top speed of 1 m/s, single kicks of this size already fell G1.
_COMMANDS = {"unitree_g1": {"forward": Varying(range=[-0.5, 0.5])}}
SEQUENCE = {"times": 3, "at": {"range": ["0.4s", "0.8s"]}, "gap": {"range": ["0.3s", "0.6s"]}}
SINGLE = {"at": {"range": ["0.4s", "2s"]}}
_TESTS, _SEEDS = 2_000, range(1, 6)
_STEP_SECONDS, _STEPS = 0.02, 150


def measure(sheet: Sheet, workers: int = WORKERS) -> None:
    """Searches each robot with sequences and with single kicks, and checks a fall by hand."""
    if not os.environ.get("POLICYFUZZ_TEST_DATA"):
        print("  Skipped, since POLICYFUZZ_TEST_DATA is not set.")
        return
    for name in KICKS:
        print(f" {name}", flush=True)
        with kicked(name, KICKS[name], SEQUENCE, "3s", workers) as problem:
            found = [_first_falls(problem, seed) for seed in _SEEDS]
            random_falls = len(problem.random_failures(_TESTS, _SEEDS[0]))
        firsts = [falls.ids[0] + 1 if len(falls) else math.inf for falls in found]
        sheet.below("tests to a fall, median of 5 searches", statistics.median(firsts), "", _TESTS)
        sheet.figure("tests to a fall, slowest search", float(max(firsts)), "")
        sheet.figure(f"falls in {_TESTS:,} random sequences", random_falls, "")
        if not len(falls := Cases.concatenate(found).inputs):
            continue
        confirmed = _confirmed_by_hand(name, falls[: len(_SEEDS)])
        sheet.at_least("of up to 5 falls, those that a plain loop repeats", confirmed, "", 1)
        size = max(math.hypot(*kick) for fall in falls for kick in _kicks(fall).values())
        sheet.figure("largest kick of any fall", size, "m/s")
        with kicked(name, 1.01 * size, SINGLE, "4s", workers) as problem:
            sheet.below(
                f"falls in {_TESTS:,} single kicks of that size",
                _single_falls(problem, size),
                "",
                1,
            )


@contextmanager
def kicked(
    name: str, largest: float, timing: dict[str, Any], horizon: str, workers: int
) -> Iterator[RealProblem]:
    """Yields a robot that is kicked at these times, and judged on falls alone."""
    file, options = example(name)
    speed = {"range": [-largest, largest]}
    shove = {"kind": "kick", "velocity_x": speed, "velocity_y": speed, **timing}
    options |= {"horizon": horizon, "requirements": {}, "disturbances": {"shove": shove}}
    with opened(file, options, workers) as problem:
        env = problem.spec.env
        command = env.robot.command | _COMMANDS.get(name, {})
        env = env.replace(robot=env.robot.replace(command=command))
        yield replace(problem, spec=problem.spec.replace(env=env))


def _first_falls(problem: RealProblem, seed: int) -> Cases:
    """Returns the falls of the first batch of a search that has any."""
    for cases, results in problem.batches("portfolio", _TESTS, seed):
        if len(falls := cases[results.crashed]):
            break
    return falls


def _single_falls(problem: RealProblem, size: float) -> int:
    """Returns the falls in a search whose kicks are all scaled to `size`."""

    def test(cases: Cases, session: LocalSession) -> Results:
        inputs = cases.inputs.copy()
        headings = np.arctan2(inputs[:, 4], inputs[:, 3])
        inputs[:, 3], inputs[:, 4] = size * np.cos(headings), size * np.sin(headings)
        return problem.run(replace(cases, inputs=inputs), needs=session.strategy.needs)

    spec = problem.spec.replace(strategy="portfolio", tests=_TESTS, seed=_SEEDS[0])
    batches = search(problem.runner.simulation, spec, test)
    return sum(int(results.crashed.sum()) for _, results in batches)


def _kicks(case: Array) -> dict[int, Array]:
    """Returns a case's kicks by their steps. After the command, each has x, y and its time."""
    events = case[3:].reshape(-1, 3)
    steps = np.rint(events[:, 2] / _STEP_SECONDS).astype(int).cumsum()
    return dict(zip(steps.tolist(), events[:, :2], strict=True))


def _confirmed_by_hand(name: str, cases: Array) -> int:
    """Counts the cases whose kicks fell the robot in a plain loop together, and none alone."""
    robot = PlainRobot(Path(os.environ["POLICYFUZZ_TEST_DATA"], "robots", name))

    def falls(command: Array, kicks: dict[int, Array]) -> bool:
        robot.reset(command)
        standing = robot.data.qpos[2]
        # A second more, since a campaign already ends an episode when the fall is certain.
        for step in range(_STEPS + 50):
            robot.data.qvel[:2] += kicks.get(step, 0)
            robot.step()
        return bool(robot.data.qpos[2] < standing / 2)

    return sum(
        falls(case[:3], _kicks(case))
        and not any(falls(case[:3], dict([kick])) for kick in _kicks(case).items())
        for case in cases
    )
