"""Runs agents on the same cases, and drops those that clearly fail more often than another.

The agents are compared a few times, by McNemar's exact test. The error rate is split over those
comparisons and over all ordered pairs, so an agent that is among the best is called worse with a
probability of at most `ALPHA`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.intervals import ALPHA, interval, mean_difference, rate_difference
from policyfuzz_services.domain.jobs.compare import Differences, Ranked
from policyfuzz_services.domain.jobs.estimate import FailureRate
from policyfuzz_services.domain.margins import UNBOUNDED
from policyfuzz_services.domain.paired import Paired
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.observations import Scores

_EARLY_COMPARISONS, _EARLY_SHARE = 4, 0.2
_LEAST_CASES = 20


@dataclass
class Entrant:
    name: str
    run: Callable[[Cases], Scores]
    scores: Scores | None = None
    worse: bool = False
    alpha: float = ALPHA
    """The two-sided error rate of its last comparison with each other agent."""

    @property
    def known(self) -> Scores:
        assert self.scores is not None
        return self.scores

    @property
    def order(self) -> tuple[bool, float, float]:
        own = self.known[self.known.complete]
        return (self.worse, own.failed.mean(), -own.returns.mean()) if own else (True, 1, 0)


def race(
    entrants: Sequence[Entrant], cases: Cases, after_round: Callable[[int], None] = lambda _: None
) -> None:
    """`after_round` gets the number of cases that the agents still in the race have run."""
    early = [len(cases) >> halvings for halvings in range(_EARLY_COMPARISONS, 0, -1)]
    early = [size for size in early if size >= _LEAST_CASES]
    shares = [_EARLY_SHARE / len(early) for _ in early]
    pairs, start = len(entrants) * (len(entrants) - 1), 0
    for end, share in zip([*early, len(cases)], [*shares, 1 - sum(shares)], strict=True):
        left, one_sided = [own for own in entrants if not own.worse], share * ALPHA / pairs
        for own in left:
            new = own.run(cases[start:end])
            own.scores = Scores.concatenate([own.scores, new]) if own.scores else new
        for own in left:
            own.alpha = 2 * one_sided
            own.worse = any(_paired(other, own).p_worse <= one_sided for other in left)
        after_round(start := end)


def ranked(entrants: Sequence[Entrant], names: Sequence[str]) -> list[Ranked]:
    """`names` are those of the crash rule and the requirements."""
    first, *others = sorted(entrants, key=lambda own: own.order)
    return [_ranked(own, first, names) for own in (first, *others)]


def _common(first: Entrant, second: Entrant) -> tuple[Scores, Scores]:
    size = min(len(first.known), len(second.known))
    rows = np.flatnonzero(first.known.complete[:size] & second.known.complete[:size])
    return first.known[rows], second.known[rows]


def _paired(first: Entrant, second: Entrant) -> Paired:
    return Paired.of(*(own.failed for own in _common(first, second)))


def _ranked(own: Entrant, first: Entrant, names: Sequence[str]) -> Ranked:
    scores, is_dropped = own.known[own.known.complete], len(own.known) < len(first.known)

    def rate(failed: Array) -> FailureRate:
        # An agent that was dropped for its failures needs the stricter level of that comparison.
        low, high = interval(int(failed.sum()), len(failed), own.alpha if is_dropped else ALPHA)
        return FailureRate(rate=failed.mean(), low=low, high=high)

    margins = _margins(scores, names)
    return Ranked(
        agent=own.name,
        **rate(scores.failed).model_dump(exclude={"reliable"}),
        mean_return=scores.returns.mean(),
        tests=len(scores),
        failures=scores.failed.sum(),
        dropped=is_dropped,
        worse=own.worse,
        rates=dict(zip(names, map(rate, scores.broken.T), strict=True)),
        mean_margins={name: each.mean() for name, each in _bounded(margins).items()},
        least_margins={name: each.min() for name, each in _bounded(margins).items()},
        differences=None if own is first else _differences(*_common(first, own), names, own.alpha),
    )


def _margins(scores: Scores, names: Sequence[str]) -> dict[str, Array]:
    """NaN where a margin is infinite; without a margin of its own, the crash rule has none."""
    margins = np.where(np.abs(scores.margins) < UNBOUNDED, scores.margins, np.nan)
    margins[~scores.has_rule_margin, 0] = np.nan
    return dict(zip(names, margins.T, strict=True))


def _bounded(margins: dict[str, Array]) -> dict[str, Array]:
    known = {name: each[~np.isnan(each)] for name, each in margins.items()}
    return {name: each for name, each in known.items() if len(each)}


def _differences(first: Scores, own: Scores, names: Sequence[str], alpha: float) -> Differences:
    rates = [
        rate_difference(int(np.sum(after & ~before)), int(np.sum(before & ~after)), len(own), alpha)
        for before, after in [
            (first.failed, own.failed),
            *zip(first.broken.T, own.broken.T, strict=True),
        ]
    ]
    before, after = _margins(first, names), _margins(own, names)
    shifts = _bounded({name: after[name] - before[name] for name in names})
    return Differences(
        rate=rates[0],
        mean_return=mean_difference(own.returns - first.returns, alpha),
        rates=dict(zip(names, rates[1:], strict=True)),
        mean_margins={n: found for n in shifts if (found := mean_difference(shifts[n], alpha))},
    )
