"""How often the gate of an estimate is wrong, on margins whose failure rates are known."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from benchmarks.known_rates import estimated, normal_inputs
from benchmarks.measuring import Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.estimate.job import apply_gate
from policyfuzz_services.jobs.estimate.models import EstimateOptions
from policyfuzz_services.jobs.estimate.notices import SUBSET_ASSUMPTION
from policyfuzz_services.jobs.estimate.sampling import MAX_DEFAULT_TESTS, choose_budget

_RUNS, _FIRST_SEED = 200, 70_000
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


_TOO_HIGH = {
    "5.1% for 5%, 100 tests": Problem(tail(0.051), EstimateOptions(at_most=0.05, tests=100)),
    "5.1% for 5%": Problem(tail(0.051), EstimateOptions(at_most=0.05)),
    "hidden 1.01% for 1%": Problem(hidden(0.0101), EstimateOptions(at_most=0.01)),
    "hidden 0.101% for 0.1%": Problem(hidden(1.01e-3), EstimateOptions(at_most=1e-3)),
    "hidden 0.101% for 0.1%, subset": Problem(
        hidden(1.01e-3), EstimateOptions(at_most=1e-3, method="subset", tests=30_000)
    ),
    "hidden 2e-4 for 1e-5": Problem(hidden(2e-4), EstimateOptions(at_most=1e-5)),
}
_LOW_ENOUGH = {
    "1% for 5%": Problem(tail(0.01), EstimateOptions(at_most=0.05)),
    "1e-5 for 0.1%": Problem(tail(1e-5), EstimateOptions(at_most=1e-3)),
    "1e-6 for 1e-5": Problem(tail(1e-6), EstimateOptions(at_most=1e-5)),
}


def measure(sheet: Sheet) -> None:
    for name, problem in _TOO_HIGH.items():
        usual, trusting = passes(problem, _RUNS)
        sheet.below(name, usual, "% pass", 5.01)
        if trusting != usual:
            sheet.figure(f"  with --accept {SUBSET_ASSUMPTION.code}", trusting, "% pass")
    for name, problem in _LOW_ENOUGH.items():
        usual, trusting = passes(problem, _RUNS)
        sheet.figure(name, usual, "% pass")
        if trusting != usual:
            sheet.figure(f"  with --accept {SUBSET_ASSUMPTION.code}", trusting, "% pass")


def passes(problem: Problem, runs: int) -> tuple[float, float]:
    """Returns the percentage of runs that pass: by default, and with subset simulation trusted."""
    budget, counts = choose_budget(problem.options, MAX_DEFAULT_TESTS), Counter[bool]()
    for seed in range(_FIRST_SEED, _FIRST_SEED + runs):
        sampler = estimated(normal_inputs(2), lambda c: problem.margin(c.inputs), budget, seed)
        for is_trusted in (False, True):
            accept = [SUBSET_ASSUMPTION.code] if is_trusted else []
            counts[is_trusted] += bool(
                apply_gate(sampler.estimate(), problem.options.at_most, accept).passed
            )
    return 100 * counts[False] / runs, 100 * counts[True] / runs
