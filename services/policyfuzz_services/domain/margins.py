"""The margin of an episode, and the extras in which requirements report theirs."""

from collections.abc import Iterable, Mapping, Sized

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Results

BROKEN_AT = "broken_at"
MET_CRASH_RULE = "met_crash_rule"
COVERAGE_PREFIX = "coverage_"
# No requirement can have these names.
OF_CRASH_RULE, OF_RETURN = "crash rule", "episode return"
UNBOUNDED = 1e9
"""Stands for an infinite margin, such as that of a condition that is only true or false."""
JUST_BELOW = -1e-9
"""The margin of a failure that has no size, such as `x < 0` with x exactly 0."""


def margin_name(requirement: str) -> str:
    return f"margin_{requirement}"


def coverage_names(requirement: str, conjuncts: int) -> list[str]:
    """Returns the names of the extras that hold the `Coverage` of a requirement's conjuncts."""
    name = COVERAGE_PREFIX + requirement
    return [name] if conjuncts == 1 else [f"{name}.{place + 1}" for place in range(conjuncts)]


def requirement_extras(conjuncts: Mapping[str, Sized]) -> list[str]:
    """`conjuncts` are those of each requirement."""
    coverage = [
        extra for name, own in conjuncts.items() for extra in coverage_names(name, len(own))
    ]
    return [*map(margin_name, conjuncts), BROKEN_AT, MET_CRASH_RULE, *coverage] if conjuncts else []


def least_margins(each: list[Array], returns: Array, crashed: Array) -> Array:
    """Below zero exactly for the crashes, unless there is nothing to go by but the returns."""
    if not each:
        return returns
    least = np.min(each, axis=0)
    return np.asarray(np.where(crashed, np.minimum(least, JUST_BELOW), np.maximum(least, 0)))


def named_margins(requirements: Iterable[str], results: Results) -> Arrays:
    """Returns the margin of the crash rule, or else the return, and then each requirement's."""
    own = results.rule_margins
    has_own = own is not None and not np.isnan(own).all()
    first = {OF_CRASH_RULE: own} if own is not None and has_own else {OF_RETURN: results.returns}
    each = first | {name: results.extras[margin_name(name)] for name in requirements}
    return {name: np.clip(margins, -UNBOUNDED, UNBOUNDED) for name, margins in each.items()}


def failure_marks(requirements: Iterable[str], results: Results) -> list[Array]:
    """Marks the episodes that failed on each of the `named_margins`."""
    each = [results.extras[margin_name(name)] < 0 for name in requirements]
    return [results.extras[MET_CRASH_RULE] == 1 if each else results.crashed, *each]


def broken_names(requirements: Iterable[str], extras: Arrays, count: int) -> list[list[str]]:
    broken: list[list[str]] = [[] for _ in range(count)]
    for name in requirements:
        for row in np.flatnonzero(extras[margin_name(name)] < 0).tolist():
            broken[row].append(name)
    return broken


def failure_steps(extras: Arrays, steps: Array) -> Array:
    """Returns after how many steps each episode had failed; one runs on past a requirement."""
    return np.asarray(np.fmin(extras.get(BROKEN_AT, steps), steps), dtype=np.int64)
