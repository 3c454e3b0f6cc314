"""How often an envelope's limit is wrong, on failure curves that are known.

The coordinate runs from its nominal 0 to 1. A limit is *too far* if the rate is more than tolerable
anywhere up to it. That is *wrong* unless it happens in a window narrower than the result states.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from benchmarks.known_rates import observed
from benchmarks.measuring import Sheet
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.envelope.claim import window_rate
from policyfuzz_services.jobs.envelope.curves import Curves, usual_tests_per_ray
from policyfuzz_services.jobs.envelope.models import DEFAULT_TOLERATE, Side
from policyfuzz_services.jobs.envelope.sweep import Sweep
from policyfuzz_services.jobs.scores import ScoredCases

USUAL = int(np.ceil(usual_tests_per_ray(DEFAULT_TOLERATE)))
_BUDGETS = (20, 60, 170, USUAL)
_RUNS, _FIRST_SEED = 100, 50_000
_REAL = Coordinate.real("x", 0, 1).replace(nominal=0.0)


@dataclass(frozen=True)
class Problem:
    """A known failure rate as a function of one coordinate."""

    rate: Callable[[Array], Array]
    coordinate: Coordinate = _REAL

    @property
    def intolerable(self) -> Array:
        """The values at which too many cases fail. They are all in one stretch."""
        high = self.coordinate.high or 0
        values = np.linspace(0, high, 10_001 if self.coordinate.kind == "real" else int(high) + 1)
        return np.asarray(values[self.rate(values) > DEFAULT_TOLERATE])

    def is_too_far(self, side: Side) -> bool:
        """Returns whether the rate is intolerable anywhere up to the side's limit."""
        return side.limit is not None and bool((self.intolerable <= float(side.limit)).any())

    def is_wrong(self, side: Side) -> bool:
        """Returns whether the limit passes a window or a stretch that it claims to rule out."""
        if not self.is_too_far(side):
            return False
        values = self.intolerable
        is_deep = self.rate(values).min() >= window_rate(DEFAULT_TOLERATE)
        stated = side.window if is_deep else side.stretch
        return bool(values[-1] == side.end or np.ptp(values) >= (stated or 0))


def _window(middle: float, width: float, rate: float) -> Problem:
    """Returns a problem that fails at this rate in one window, and nowhere else."""
    return Problem(lambda x: rate * (abs(x - middle) <= width / 2 + 1e-9))


_INTEGERS = Coordinate(name="x", kind="integer", low=0, high=5, nominal=0)
PROBLEMS = {
    "never fails": Problem(lambda x: 0 * x),
    "fails in 1% everywhere": Problem(lambda x: 0 * x + 0.01),
    "fails in 5.5% everywhere": Problem(lambda x: 0 * x + 0.055),
    "cliff": Problem(lambda x: 1.0 * (x > 0.613)),
    "step to 6%": Problem(lambda x: 0.06 * (x > 0.613)),
    "steep slope": Problem(lambda x: expit(25 * (x - 0.7))),
    "gentle slope": Problem(lambda x: expit(7 * (x - 0.9))),
    "20% in a tenth": _window(0.437, 0.101, 0.2),
    "90% in a tenth": _window(0.437, 0.101, 0.9),
    "20% in three tenths": _window(0.437, 0.301, 0.2),
    "8% in half": _window(0.437, 0.5, 0.08),
    "20% at one of six integers": Problem(lambda x: 0.2 * (x == 3), _INTEGERS),
}


def measure(sheet: Sheet) -> None:
    for name, problem in PROBLEMS.items():
        for budget in _BUDGETS:
            sides = [side_of(problem, budget, _FIRST_SEED + run) for run in range(_RUNS)]
            wrong = 100 * np.mean(list(map(problem.is_wrong, sides)))
            sheet.below(f"{name}, {budget:,} tests a side", float(wrong), "% wrong", 5.01)
            if limits := [float(side.limit) for side in sides if side.limit is not None]:
                too_far = sum(map(problem.is_too_far, sides))
                whole = sum(side.beyond_range for side in sides)
                detail = (
                    f"{len(limits)} runs have one, {whole} the whole range, {too_far} too far; "
                    f"window {max(side.window or 0 for side in sides):.2g}"
                )
                sheet.figure("  median limit", float(np.median(limits)), "", detail)
            else:
                sheet.figure("  runs with a limit", 0, "")


def side_of(problem: Problem, budget: int, seed: int) -> Side:
    """Runs the product's search for a limit, with the known rate in place of episodes."""
    rng, space = np.random.default_rng([seed, budget]), InputSpace(coordinates=[problem.coordinate])

    def draw(count: int) -> Cases:
        return Cases.of(space.sample(count, rng), rng.integers(2**31, size=count))

    def observe(cases: Cases) -> ScoredCases:
        return observed(cases, rng.random(len(cases)) - problem.rate(cases.inputs[:, 0]))

    curves = Curves(
        Sweep(space, draw, observe, rng), ["crash rule"], DEFAULT_TOLERATE, budget, False
    )
    curves.measure()
    return curves.side(curves.rays[0])
