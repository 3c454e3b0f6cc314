"""How often the screening of 25 coordinates finds planted causes, and how often it invents one.

Each coordinate has its nominal at 0 and runs to 1. The first ten also run to -1.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from benchmarks.known_rates import observed
from benchmarks.measuring import Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.envelope.models import Screening
from policyfuzz_services.jobs.envelope.screening import Capacity, screen
from policyfuzz_services.jobs.envelope.sweep import Sweep
from policyfuzz_services.jobs.scores import ScoredCases

_RUNS, _FIRST_SEED = 100, 50_000
# What an envelope of 4,000 tests gives its screening, and can then sweep.
_TESTS, _CAPACITY = 1_400, Capacity(usual=6, most=12)
_SPACE = InputSpace(
    coordinates=[
        Coordinate.real(f"x{n}", -1 if n < 10 else 0, 1).replace(nominal=0.0) for n in range(25)
    ]
)


@dataclass(frozen=True)
class Problem:
    """A known failure rate as a function of the coordinates' columns."""

    rate: Callable[[Array], Array]
    ends: dict[int, int]
    """The end of the side that matters, by the number of its coordinate."""

    @property
    def causes(self) -> set[tuple[str, int]]:
        """The sides that matter, each as its coordinate's name and its end."""
        return {(f"x{number}", end) for number, end in self.ends.items()}


def _pair(x: Array) -> Array:
    """Returns 1 where two coordinates are both far out, of which neither fails alone."""
    return np.asarray((x[2] < -0.6) * (x[17] > 0.6))


PROBLEMS = {
    "never fails": Problem(lambda x: 0 * x[0], {}),
    "fails in 30% anywhere": Problem(lambda x: 0 * x[0] + 0.3, {}),
    "one cliff": Problem(lambda x: x[3] > 0.6, {3: 1}),
    "only two together": Problem(_pair, {2: -1, 17: 1}),
    "only three together": Problem(lambda x: _pair(x) * (x[5] > 0.6), {2: -1, 5: 1, 17: 1}),
    "three cliffs and a pair": Problem(
        lambda x: _pair(x) + (x[11:14] > 0.7).any(axis=0), {2: -1, 11: 1, 12: 1, 13: 1, 17: 1}
    ),
    "six that add up": Problem(
        lambda x: expit(1.5 * x[12:18].sum(axis=0) - 6), dict.fromkeys(range(12, 18), 1)
    ),
    "a cliff and a step to 15%": Problem(
        lambda x: (x[3] > 0.6) + 0.15 * (x[20] > 0.5), {3: 1, 20: 1}
    ),
    "a pair beside 30% anywhere": Problem(lambda x: 0.3 + _pair(x), {2: -1, 17: 1}),
    "a window inside a range": Problem(lambda x: 0.9 * (abs(x[14] - 0.45) < 0.05), {14: 1}),
}


def measure(sheet: Sheet) -> None:
    for name, problem in PROBLEMS.items():
        runs = [screened(problem, _FIRST_SEED + run).effects for run in range(_RUNS)]
        swept = [{(e.coordinate, e.end) for e in effects if e.swept} for effects in runs]
        named = [{(e.coordinate, e.end) for e in effects if e.matters} for effects in runs]
        found = sum(sides >= problem.causes for sides in swept)
        sheet.at_least(f"{name}: all causes swept", 100 * found / _RUNS, "%", 90)
        invented = sum(bool(sides - problem.causes) for sides in named)
        sheet.below("  another side is said to matter", 100 * invented / _RUNS, "%", 10)


def screened(problem: Problem, seed: int, suspects: Collection[str] = ()) -> Screening:
    """Runs the product's screening, with the known rate in place of episodes.

    The margins tell only whether a case fails, which is the hardest case.
    """
    rng = np.random.default_rng(seed)

    def draw(count: int) -> Cases:
        return Cases.of(_SPACE.sample(count, rng), rng.integers(2**31, size=count))

    def observe(cases: Cases) -> ScoredCases:
        return observed(cases, 0.5 - (rng.random(len(cases)) < problem.rate(cases.inputs.T)))

    return screen(Sweep(_SPACE, draw, observe, rng), _TESTS, _CAPACITY, ["crash rule"], suspects)
