"""The default strategy on planted faults and on rare real failures, and its speed.

The quick form has one problem of each planted family, and no real ones.
"""

import joblib
import numpy as np
from scipy.stats import binomtest, mannwhitneyu

from benchmarks import planted, planted_runs, real_problems
from benchmarks.measuring import WORKERS, Sheet
from benchmarks.strategies import compare_rates
from policyfuzz_services.domain.batches import Array

PUBLISHED = ("mdpfuzz", "mdpfuzz-gmm", "curefuzz", "gmodel", "seqdivfuzz", "qdfuzz")
_PLAIN = "plain CMA-ES"
_ON_PLANTED = ("portfolio", _PLAIN, "mdpfuzz", "qdfuzz")
_PLANTED_TESTS, _PLANTED_SEEDS = 20_000, 5
_REAL_TESTS, _REAL_SEEDS, _LEAST_RANDOM_TESTS = 400, 10, 300


def measure(sheet: Sheet) -> None:
    on_planted(sheet, 1 if sheet.is_quick else _PLANTED_SEEDS)
    for name in () if sheet.is_quick else real_problems.available():
        with real_problems.real_problem(name) as problem:
            _first_failures(sheet, name, problem)
            _causes(sheet, name, problem)
    options = ["--env=mountain-car", "--tests=50000"]
    compare_rates(sheet, "MountainCar", options, {"portfolio": 60})


def _seeds(count: int) -> range:
    """Returns so many of the seeds that are kept for reporting."""
    return range(planted.FIRST_REPORTING_SEED, planted.FIRST_REPORTING_SEED + count)


def _tests_to_faults(family: str, seed: int, strategy: str) -> Array:
    """Returns the tests that a strategy takes to reach each fault of one planted problem."""
    problem = planted.problem(family, seed)
    if strategy == _PLAIN:
        batches = planted_runs.restarted_cma_es(problem, _PLANTED_TESTS, seed)
    else:
        batches = planted_runs.tested_inputs(problem, strategy, _PLANTED_TESTS, seed)
    return planted_runs.tests_to_faults(problem, batches)


def on_planted(sheet: Sheet, seeds: int) -> None:
    """Prints how many planted faults each strategy finds, in so many problems of each family."""
    found: dict[str, list[int]] = {strategy: [] for strategy in _ON_PLANTED}
    faults, run = 0, joblib.delayed(_tests_to_faults)
    for family in planted.FAMILIES:
        for strategy, own in found.items():
            runs = (run(family, seed, strategy) for seed in _seeds(seeds))
            tests = np.array(joblib.Parallel(WORKERS)(runs))
            own += np.isfinite(tests).sum(axis=1).tolist()
            median = np.median(tests.min(axis=1))
            first = f"the first after {median:,.0f} tests" if np.isfinite(median) else ""
            sheet.figure(f"{family}, {strategy}", sum(own[-seeds:]), f"of {tests.size}", first)
        lead = sum(found["portfolio"][-seeds:]) - sum(found[_PLAIN][-seeds:])
        sheet.at_least(f"  portfolio's lead over {_PLAIN}", lead, "faults", 0)
        faults += tests.size
    sheet.at_least("all faults, portfolio", 100 * sum(found["portfolio"]) / faults, "%", 90)
    for strategy in _ON_PLANTED[1:]:
        leads = np.subtract(found["portfolio"], found[strategy])
        ahead, behind = int((leads > 0).sum()), int((leads < 0).sum())
        p = binomtest(ahead, ahead + behind).pvalue if ahead + behind else 1
        verdict = f"portfolio ahead on {ahead} problems, behind on {behind}; sign test p = {p:.1g}"
        sheet.figure(f"all faults, {strategy}", 100 * sum(found[strategy]) / faults, "%", verdict)


def _first_failures(sheet: Sheet, name: str, problem: real_problems.RealProblem) -> None:
    """Prints the tests up to the first failure of a real problem, for portfolio and for random."""
    seeds = _seeds(_REAL_SEEDS)
    own = [problem.first_failure("portfolio", _REAL_TESTS, seed) for seed in seeds]
    median = float(np.median(own))
    sheet.figure(f"{name}, first failure of portfolio", median, "tests")
    # `random` stops there, so its median and the ratio are lower bounds.
    most = int(np.clip(10 * median, _LEAST_RANDOM_TESTS, 10 * _REAL_TESTS))
    failures = [problem.random_failures(most, seed) for seed in seeds]
    random = [each.min(initial=most + 1) for each in failures]
    rate = 1_000 * sum(map(len, failures)) / (most * len(seeds))
    sheet.below(f"  failures in {most * len(seeds):,} random cases", rate, "in 1,000", 1)
    p = mannwhitneyu(np.minimum(own, most + 1), random).pvalue
    sheet.figure("  first failure of random, at least", np.median(random), "tests", f"p = {p:.1g}")
    sheet.at_least("  over portfolio's", np.median(random) / median, "times", 10)


def _causes(sheet: Sheet, name: str, problem: real_problems.RealProblem) -> None:
    """Prints how many causes of failure each strategy finds in a real problem."""
    counts = {}
    for strategy in (*PUBLISHED, "portfolio"):
        crashes = problem.crashes(strategy, _REAL_TESTS, planted.FIRST_REPORTING_SEED)
        counts[strategy] = len(problem.causes(crashes))
        sheet.figure(f"{name}, {strategy}", counts[strategy], "causes", f"{len(crashes)} crashes")
    best = max(counts[strategy] for strategy in PUBLISHED)
    sheet.at_least("  portfolio beside the best", counts["portfolio"], "causes", max(1, 2 * best))
