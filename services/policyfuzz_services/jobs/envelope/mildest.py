"""Searches for the failing combination of the least severity.

Severity is a largest share, so the mildest failure tends to have every coordinate that matters
equally far out. The search therefore breeds the *sides* that the coordinates take, and tries each
choice of sides a little below the least severity that has failed.
"""

from typing import NamedTuple

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.jobs.triage import Share
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.jobs.envelope.sweep import Sweep, nearness_ranks
from policyfuzz_services.jobs.observations import Observed

_SEARCH_SHARE, _RECURRENCE_SHARE = 0.75, 0.15
_ROUNDS, _LEAST_ROUND = 10, 8
_PARENT_SHARE, _NEW_CIRCUMSTANCES = 0.25, 0.3
_MOST_RECURRENCES = 400


class MildestFailure(NamedTuple):
    observed: Observed
    recurs: Share


def search(sweep: Sweep, budget: int) -> Observed | None:
    count = int(_SEARCH_SHARE * budget)
    rounds = max(1, min(_ROUNDS, count // _LEAST_ROUND))
    parents, cut = list(sweep.mildest), 0.4
    for _ in range(rounds):
        if not (least := _least_severity(sweep)):
            break
        size = max(count // rounds, 1)
        severities = least * (1 - cut * sweep.rng.random(size)) if sweep.mildest else np.ones(size)
        observed = sweep.test(_children(sweep, parents, severities))
        # Smaller steps once large ones no longer fail.
        cut = cut if observed.failed.mean() > _PARENT_SHARE / 2 else max(0.6 * cut, 0.03)
        best = np.argsort(nearness_ranks(observed), kind="stable")[: int(_PARENT_SHARE * size) + 1]
        parents = [observed[best], *(own[:2] for own in sweep.mildest)]
    spare = budget - count - int(_RECURRENCE_SHARE * budget)
    return _simplified(sweep, spare) if sweep.mildest else None


def confirmed(sweep: Sweep, mildest: Observed | None, budget: int) -> MildestFailure | None:
    """Measures how often it recurs. The tests since the search may have found a milder one."""
    if not sweep.mildest:
        return None
    repeats = min(int(_RECURRENCE_SHARE * budget) + 1, _MOST_RECURRENCES)
    if mildest is None or _least_severity(sweep) < sweep.severities(mildest.cases.inputs).max():
        before = sweep.tests
        mildest = _simplified(sweep, repeats // 2)
        repeats -= sweep.tests - before
    again = sweep.test_at([sweep.columns], mildest.cases.inputs[[0] * repeats][:, sweep.columns])
    return MildestFailure(mildest, Share(count=again.failed.sum(), of=again.complete.sum()))


def _least_severity(sweep: Sweep) -> float:
    return float(sweep.severities(sweep.mildest[0].cases.inputs[:1]).max()) if sweep.mildest else 1


def _children(sweep: Sweep, parents: list[Observed], severities: Array) -> Cases:
    rng, count = sweep.rng, len(severities)
    cases = sweep.at_nominal(count)
    known = Observed.concatenate(parents).cases if parents else cases
    first, second = (known[rng.integers(len(known), size=count)] for _ in range(2))
    is_kept = rng.random(count) >= _NEW_CIRCUMSTANCES
    inputs = np.where(is_kept[:, None], first.inputs, cases.inputs)
    mixed = np.where(rng.random(inputs.shape) < 0.5, first.inputs, second.inputs)
    for column in sweep.columns:
        rays = [ray for ray in sweep.rays if ray.column == column]
        sides = np.full(count, -1)
        for number, ray in enumerate(rays):
            sides[ray.leads_to(mixed[:, column])] = number
        # One more side than there are rays leaves the coordinate at nominal.
        is_changed = rng.random(count) < np.where(sides < 0, 0.7, 0.7 / len(sweep.columns))
        weights = np.append(np.ones(len(rays)), 0.3)
        drawn = rng.choice(len(weights), count, p=weights / weights.sum())
        sides = np.where(is_changed, drawn, sides)
        inputs[:, column] = sweep.nominal[column]
        for number, ray in enumerate(rays):
            inputs[sides == number, column] = ray.within(severities[sides == number])
    return Cases.of(inputs, np.where(is_kept, first.env_seeds, cases.env_seeds))


def _simplified(sweep: Sweep, budget: int) -> Observed:
    """Puts coordinates back to nominal, one at a time, as long as it still fails."""
    mildest = sweep.mildest[0][:1]
    for column in sweep.columns[: max(budget, 0)]:
        inputs = mildest.cases.inputs.copy()
        if inputs[0, column] != sweep.nominal[column]:
            inputs[0, column] = sweep.nominal[column]
            without = sweep.test(Cases.of(inputs, mildest.cases.env_seeds))
            mildest = without if without.failed[0] else mildest
    return mildest
