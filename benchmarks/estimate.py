"""Estimates of rare failures: against known rates, OpenTURNS, and a long plain run."""

import importlib.util
import warnings
from typing import Any

import numpy as np

import policyfuzz
from benchmarks.known_rates import PROBLEMS, KnownRate, estimated, normal_inputs
from benchmarks.measuring import WORKERS, Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.estimate.sampling import Budget

_TESTS, _RUNS, _QUICK_RUNS = 20_000, 100, 10
_FIRST_SEED = 1_000
_RAREST_PLAIN = 2e-6
_SPREAD = {"normal": [1, 0.02], "range": [0.5, 1.5]}
_REAL: dict[str, Any] = {
    "env": "mountain-car",
    "inputs": {"position": {"range": [-0.6, -0.52]}},
    "disturbances": {
        "engine": {"kind": "attribute", "path": "force", "scale": _SPREAD},
        "hill": {"kind": "attribute", "path": "gravity", "scale": _SPREAD},
    },
    "requirements": {"clear of the wall": "always(position > -1.098)"},
}
_REAL_RUNS, _PLAIN_TESTS = 10, 1_000_000


def measure(sheet: Sheet) -> None:
    for name, problem in PROBLEMS.items():
        on_known(sheet, name, problem, _QUICK_RUNS if sheet.is_quick else _RUNS)
    if not sheet.is_quick:
        on_real(sheet)


def on_known(sheet: Sheet, name: str, problem: KnownRate, runs: int) -> None:
    """Prints how often the intervals hold a known rate, beside OpenTURNS if that is installed."""
    seeds = range(_FIRST_SEED, _FIRST_SEED + runs)
    own = np.array([_policyfuzz(problem, seed) for seed in seeds])
    covered, near = _coverage_and_nearness(own, problem.rate)
    sheet.at_least(f"{name}, intervals that hold the rate", covered, "%", 90)
    if 5e-7 < problem.rate < _RAREST_PLAIN:
        sheet.at_least("  within a factor of 2", near, "%", 90)
    else:
        sheet.figure("  within a factor of 2", near, "%")
    sheet.figure("  median width of the interval", float(np.median(own[:, 2] / own[:, 1])), "times")
    if importlib.util.find_spec("openturns"):
        other = np.array([_openturns(problem, seed) for seed in seeds])
        covered, near = _coverage_and_nearness(other, problem.rate)
        tests = f"in {other[:, 3].mean():,.0f} tests"
        sheet.figure("  OpenTURNS, intervals that hold it", covered, "%", tests)
        sheet.figure("  OpenTURNS, within a factor of 2", near, "%")


def _coverage_and_nearness(runs: Array, rate: float) -> tuple[float, float]:
    """Returns the percentages of runs that hold the rate, and that lie within a factor of 2."""
    estimates, low, high = runs.T[:3]
    is_near = (estimates >= rate / 2) & (estimates <= 2 * rate)
    return float(100 * np.mean((low <= rate) & (rate <= high))), float(100 * is_near.mean())


def _policyfuzz(problem: KnownRate, seed: int) -> tuple[float, ...]:
    """Returns policyfuzz's estimate of a known rate, and the ends of its interval."""
    budget, space = Budget(plain=_TESTS, subset=_TESTS), normal_inputs(problem.dim)
    found = estimated(space, lambda cases: problem.margin(cases.inputs), budget, seed).overall
    return found.rate * found.reliable, max(found.low, 1e-300), found.high


def _openturns(problem: KnownRate, seed: int) -> tuple[float, ...]:
    """Returns the estimate, the interval and the tests of OpenTURNS's subset sampling.

    It has its defaults, and levels of a size that takes as many tests as policyfuzz does.
    """
    import openturns as ot

    ot.RandomGenerator.SetSeed(seed)
    margin = ot.PythonFunction(
        problem.dim, 1, func_sample=lambda x: problem.margin(np.asarray(x))[:, None]
    )
    inputs = ot.RandomVector(ot.Normal(problem.dim))
    event = ot.ThresholdEvent(ot.CompositeRandomVector(margin, inputs), ot.Less(), 0.0)
    sampling = ot.SubsetSampling(event)
    levels = int(np.ceil(-np.log10(problem.rate)))
    sampling.setBlockSize(100)
    sampling.setMaximumOuterSampling(_TESTS // levels // 100)
    sampling.run()
    result = sampling.getResult()
    rate, half = result.getProbabilityEstimate(), 1.96 * result.getStandardDeviation()
    return rate, rate - half, rate + half, margin.getEvaluationCallsNumber()


def on_real(sheet: Sheet, workers: int = WORKERS) -> None:
    """Prints how estimates of a disturbed MountainCar agree with a million plain tests."""
    options = _REAL | {"workers": workers}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain = policyfuzz.estimate(method="monte-carlo", tests=_PLAIN_TESTS, **options)
        runs = [policyfuzz.estimate(tests=_TESTS, seed=1 + n, **options) for n in range(_REAL_RUNS)]
    bounds = f"{1e6 * plain.low:.0f} to {1e6 * plain.high:.0f}"
    sheet.figure(f"{_PLAIN_TESTS:,} plain tests", 1e6 * plain.rate, "in 1e6", bounds)
    rates = np.array([own.rate * own.reliable for own in runs])
    spread = f"{1e6 * rates.min():.0f} to {1e6 * rates.max():.0f}"
    sheet.figure(f"  mean of {_REAL_RUNS} runs of {_TESTS:,}", 1e6 * rates.mean(), "in 1e6", spread)
    agreeing = sum(own.reliable and own.low <= plain.rate <= own.high for own in runs)
    sheet.at_least("  intervals that hold the plain rate", agreeing, "", 0.9 * _REAL_RUNS)
    # Plain sampling reaches a relative variance v with 1 / (rate * v) tests.
    variance = np.mean((rates / plain.rate - 1) ** 2)
    sheet.figure("  plain tests for the same error", int(1 / (plain.rate * variance)), "tests")
    sheet.figure("  over the estimate's", 1 / (plain.rate * variance * _TESTS), "times")
