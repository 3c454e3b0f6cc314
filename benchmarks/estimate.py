"""Estimates of rare failures: against known rates, subset simulation, and long plain runs."""

import os
import warnings

import numpy as np

import policyfuzz
from benchmarks import rare_problems
from benchmarks.known_rates import PROBLEMS, KnownRate, estimated, normal_inputs
from benchmarks.measuring import WORKERS, Sheet
from policyfuzz_services.domain.statistics import clopper_pearson_interval
from policyfuzz_services.jobs.estimate.budget import Budget
from policyfuzz_services.jobs.estimate.models import Estimate, Method

_RUNS, _QUICK_RUNS, _SUBSET_RUNS, _FIRST_SEED = 100, 10, 20, 1_000
_REAL_SEEDS, _LEAST_SAVING = (1,), 10


def measure(sheet: Sheet) -> None:
    for name, problem in PROBLEMS.items():
        on_known(sheet, name, problem, _QUICK_RUNS if sheet.is_quick else _RUNS)
    if sheet.is_quick:
        return
    for name, real in rare_problems.PROBLEMS.items():
        if real.robot == "quadruped" or os.environ.get("POLICYFUZZ_TEST_DATA"):
            on_real(sheet, name, real)


def on_known(sheet: Sheet, name: str, problem: KnownRate, runs: int) -> None:
    """Prints how often the intervals hold a known rate, and how wide they are."""
    found = [estimate_known(problem, run) for run in range(runs)]
    covered = np.mean([own.low <= problem.rate <= own.high for own in found])
    sheet.at_least(f"{name}, intervals that hold the rate", 100 * covered, "%", 90)
    sheet.figure(
        "  by importance sampling", 100 * np.mean([bool(own.strata) for own in found]), "%"
    )
    if 5e-7 < problem.rate < 2e-6:
        sheet.at_least("  within a factor of 2", _near(found, problem.rate), "%", 90)
    else:
        sheet.figure("  within a factor of 2", _near(found, problem.rate), "%")
    sheet.figure("  median width of the interval", _width(found, problem.rate), "rates")
    subset = [estimate_known(problem, run, "subset") for run in range(min(runs, _SUBSET_RUNS))]
    sheet.figure("  the same with --method subset", _width(subset, problem.rate), "rates")


def estimate_known(problem: KnownRate, run: int, method: Method | None = None) -> Estimate:
    """Returns one run's estimate of a known rate, on a budget that suits its rarity."""
    tests = 2_000 if problem.rate >= 1e-3 else 20_000
    budget, space = Budget(plain=tests, rare=tests, method=method), normal_inputs(problem.dim)
    sampler = estimated(space, lambda c: problem.margin(c.inputs), budget, _FIRST_SEED + run)
    return sampler.estimate()


def _near(found: list[Estimate], rate: float) -> float:
    """Returns the percentage of the estimates that are reliable and within a factor of 2."""
    return float(
        100 * np.mean([own.reliable and rate / 2 <= own.rate <= 2 * rate for own in found])
    )


def _width(found: list[Estimate], rate: float) -> float:
    """Returns the median width of the intervals, over the true rate."""
    return float(np.median([own.high - own.low for own in found]) / rate)


def on_real(sheet: Sheet, name: str, problem: rare_problems.RareProblem) -> None:
    """Prints the tests that an estimate saves on a real robot, and whether it is right."""
    low, high = clopper_pearson_interval(problem.failures, problem.tests)
    bounds = f"{1e4 * low:.1f} to {1e4 * high:.1f}"
    rate = 1e4 * problem.failures / problem.tests
    sheet.figure(f"{name}, {problem.tests:,} plain tests", rate, "in 1e4", bounds)
    file, options = problem.setup()
    for seed in _REAL_SEEDS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = policyfuzz.estimate(
                file, tests=problem.budget, seed=seed, workers=WORKERS, trust_code=True, **options
            )
        bounds = f"{1e4 * found.low:.1f} to {1e4 * found.high:.1f}"
        sheet.figure(f"  {found.episodes:,} tests, seed {seed}", 1e4 * found.rate, "in 1e4", bounds)
        overlap = 1e4 * (min(found.high, high) - max(found.low, low))
        sheet.at_least("    overlap of the two intervals", overlap, "in 1e4", 0)
        saving = (found.equivalent_tests or found.tests) / found.episodes
        if problem.is_learnable:
            sheet.at_least("    plain tests for the same width", saving, "times", _LEAST_SAVING)
        else:
            sheet.figure("    plain tests for the same width", saving, "times")
