"""Problems whose failure rates are known: a margin as a function of standard normal inputs.

Four-branch and the RP problems are from the literature on structural reliability.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.estimate.budget import Budget
from policyfuzz_services.jobs.estimate.normal_space import NormalSpace
from policyfuzz_services.jobs.estimate.sampling import Sampler
from policyfuzz_services.jobs.scores import ScoredCases


@dataclass(frozen=True)
class KnownRate:
    """A margin over `dim` standard normal inputs, and the rate at which it falls below 0."""

    dim: int
    margin: Callable[[Array], Array]
    rate: float


def _four_branch(x: Array) -> Array:
    """Returns the margin of the four-branch problem."""
    along, across = np.abs(x[:, 0] + x[:, 1]) / 2**0.5, np.abs(x[:, 0] - x[:, 1])
    return np.asarray(np.minimum(3 + 0.1 * across**2 - along, 7 / 2**0.5 - across))


def _plane(rate: float) -> KnownRate:
    """Returns a problem in 100 dimensions that fails beyond a plane, at this rate."""
    return KnownRate(100, lambda x: -ndtri(rate) - x.sum(axis=1) / 10, rate)


PROBLEMS = {
    "four-branch": KnownRate(2, _four_branch, 2.2228e-3),
    "RP25": KnownRate(
        2,
        lambda x: np.maximum(x[:, 0] ** 2 - 8 * x[:, 1] + 16, x[:, 1] - 16 * x[:, 0] + 32),
        4.1486e-5,
    ),
    "RP89": KnownRate(
        2, lambda x: np.minimum(8 - x[:, 0] ** 2 - x[:, 1], 6 - x[:, 0] / 5 - x[:, 1]), 5.43e-3
    ),
    "RP111": KnownRate(2, lambda x: 12.5 - np.abs(x[:, 0] * x[:, 1]), 7.65e-7),
    **{f"plane {rate:.0e}": _plane(rate) for rate in (1e-3, 1e-5, 1e-6, 1e-7)},
}


def normal_inputs(dim: int) -> InputSpace:
    """Returns an input space of so many standard normal coordinates."""
    one = Coordinate.real("x", -8, 8).replace(normal=[0, 1])
    return InputSpace(coordinates=[one.replace(name=f"x{n}") for n in range(dim)])


def estimated(
    space: InputSpace, margins: Callable[[Cases], Array], budget: Budget, seed: int
) -> Sampler:
    """Runs the product's estimate with a function in place of episodes."""
    rng = np.random.default_rng(seed)

    def draw(count: int) -> Cases:
        return Cases.of(space.sample(count, rng), rng.integers(2**31, size=count))

    def random() -> Iterator[Cases]:
        while True:
            yield draw(4_096)

    checks = observed(cases := draw(1), margins(cases)).margins.shape[1]
    names = [f"check {n}" for n in range(checks)]
    sampler = Sampler(random(), lambda cases: observed(cases, margins(cases)), names)
    sampler.measure(budget, NormalSpace(space, draw, is_declared=True), rng)
    return sampler


def observed(cases: Cases, margins: Array) -> ScoredCases:
    """Returns scores for cases with these margins, in which no two episodes are identical."""
    columns, every = margins.reshape(len(cases), -1), np.ones(len(cases), dtype=bool)
    return ScoredCases(
        cases=cases,
        complete=every,
        returns=columns[:, 0],
        margins=columns,
        broken=columns < 0,
        has_rule_margin=every,
        episode_hashes=cases.hashes(),
    )
