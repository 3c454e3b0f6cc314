"""How often the gate of an estimate is wrong, on margins whose failure rates are known."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import binom

from benchmarks.known_rates import estimated, normal_inputs
from benchmarks.measuring import Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.statistics import ALPHA
from policyfuzz_services.jobs.estimate.budget import MAX_DEFAULT_TESTS, Budget, choose_budget
from policyfuzz_services.jobs.estimate.gate import apply_gate
from policyfuzz_services.jobs.estimate.models import Estimate, EstimateOptions

_RUNS, _FIRST_SEED = 100, 70_000
Margin = Callable[[Array], Array]


@dataclass(frozen=True)
class Problem:
    """A margin with a known failure rate, and the options of the estimate on it."""

    margin: Margin
    options: EstimateOptions


def tail(rate: float) -> Margin:
    """Returns a margin that falls steadily toward its failures."""
    return lambda x: -ndtri(rate) - x[:, 0]


def hidden(rate: float, decoy: float = 1e-6) -> Margin:
    """Returns a margin that leads to a far rarer tail, and shows nothing of a window that fails."""
    return lambda x: np.where(abs(ndtr(x[:, 1]) - 0.3) < rate / 2, -1, tail(decoy)(x))


def half_hidden(rate: float) -> Margin:
    """Returns a margin that leads to half of the failures, and shows nothing of the others."""
    return hidden(rate / 2, decoy=rate / 2)


_TOO_HIGH = {
    "5.1% for 5%, 100 tests": Problem(tail(0.051), EstimateOptions(at_most=0.05, tests=100)),
    "5.1% for 5%": Problem(tail(0.051), EstimateOptions(at_most=0.05)),
    "hidden 1.01% for 1%": Problem(hidden(0.0101), EstimateOptions(at_most=0.01)),
    "0.505% for 0.5%": Problem(tail(5.05e-3), EstimateOptions(at_most=5e-3)),
    "half hidden 0.505% for 0.5%": Problem(half_hidden(5.05e-3), EstimateOptions(at_most=5e-3)),
    "hidden 0.101% for 0.1%": Problem(hidden(1.01e-3), EstimateOptions(at_most=1e-3)),
    "hidden 2e-4 for 1e-5": Problem(hidden(2e-4), EstimateOptions(at_most=1e-5, tests=8_000)),
}
_LOW_ENOUGH = {
    "1% for 5%": Problem(tail(0.01), EstimateOptions(at_most=0.05)),
    "1e-5 for 0.1%": Problem(tail(1e-5), EstimateOptions(at_most=1e-3)),
}
# The rate, the limit, and the most tests.
_NEAR_THE_LIMIT = [(1e-4, 1e-3, 30_000), (5e-4, 1e-3, 30_000), (7.5e-4, 1e-3, 50_000)]
_FEW_RUNS = 10


def measure(sheet: Sheet) -> None:
    for name, problem in _TOO_HIGH.items():
        sheet.below(name, passes(problem, _RUNS), "% pass", 5.01)
    for name, problem in _LOW_ENOUGH.items():
        sheet.figure(name, passes(problem, _FEW_RUNS), "% pass")
    measure_saving(sheet)


def measure_saving(sheet: Sheet) -> None:
    """Prints the tests with which strata pass nine runs in ten, beside those of plain sampling."""
    for rate, limit, most in _NEAR_THE_LIMIT:
        budget = Budget(plain=most, rare=most, limit=limit, may_stop=True)
        runs = [_gated(tail(rate), budget, limit, run) for run in range(_FEW_RUNS)]
        tests = sorted(run.episodes if run.passed else math.inf for run in runs)
        sheet.figure(f"{rate:.3%} for {limit:.1%}", tests[int(0.9 * _FEW_RUNS) - 1], "tests")
        sheet.figure("  plain sampling", plain_tests(rate, limit), "tests")


def plain_tests(rate: float, limit: float) -> int:
    """Returns the fewest plain random cases with which `rate` passes in nine runs of ten."""
    tests = np.arange(100, 1_000_000, 100)
    most_failures = binom.ppf(ALPHA / 2, tests, limit) - 1
    return int(tests[binom.cdf(most_failures, tests, rate) >= 0.9][0])


def passes(problem: Problem, runs: int) -> float:
    """Returns the percentage of runs that pass."""
    budget, limit = choose_budget(problem.options, MAX_DEFAULT_TESTS), problem.options.at_most
    return 100 * np.mean([_gated(problem.margin, budget, limit, run).passed for run in range(runs)])


def _gated(margin: Margin, budget: Budget, limit: float | None, run: int) -> Estimate:
    """Returns one run's estimate with its gate."""
    sampler = estimated(normal_inputs(2), lambda c: margin(c.inputs), budget, _FIRST_SEED + run)
    return apply_gate(sampler.estimate(), limit, [])
