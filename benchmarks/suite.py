"""How much of its speed G1 keeps under the whole suite `hardware`."""

import os
from contextlib import ExitStack

import psutil

from benchmarks.measuring import Sheet
from benchmarks.real_problems import RealProblem, example, opened
from policyfuzz_services.rollout.random_cases import draw_sample_block

_ROUNDS, _EPISODES, _WARMING_EPISODES = 2, 192, 2


def measure(sheet: Sheet) -> None:
    if not os.environ.get("POLICYFUZZ_TEST_DATA"):
        print("  skipped, since POLICYFUZZ_TEST_DATA is not set")
        return
    file, options = example("unitree_g1")
    options |= {"disturbances": {}, "env_seed": "vary"}
    with ExitStack() as stack:
        problems = [
            stack.enter_context(opened(file, options | {"suite": suite}, workers=1))
            for suite in ("off", "hardware")
        ]
        for problem in problems:
            _run(problem, _WARMING_EPISODES, 0)
        # In turns, since a machine's speed drifts.
        rounds = [[_run(one, _EPISODES, 1 + n) for one in problems] for n in range(_ROUNDS)]
    calm, disturbed = (
        sum(actions for actions, _ in runs) / sum(seconds for _, seconds in runs)
        for runs in zip(*rounds, strict=True)
    )
    entries = len(problems[1].spec.env.disturbances)
    sheet.figure("G1, undisturbed", calm, "steps/s", "for each CPU second")
    sheet.figure(f"with the suite's {entries} entries", disturbed, "steps/s", "for each CPU second")
    sheet.at_least("  of the undisturbed", 100 * disturbed / calm, "%", 70)


def _run(problem: RealProblem, episodes: int, block: int) -> tuple[int, float]:
    """Runs random cases, and returns their actions and the CPU seconds that they took."""
    cases = draw_sample_block(problem.runner.simulation, problem.spec, episodes, block)
    before = _cpu_seconds()
    actions = int(problem.run(cases).steps.sum())
    return actions, _cpu_seconds() - before


def _cpu_seconds() -> float:
    """Returns the CPU time so far of this process and of its workers."""
    process = psutil.Process()
    times = [member.cpu_times() for member in (process, *process.children(recursive=True))]
    return float(sum(spent.user + spent.system for spent in times))
