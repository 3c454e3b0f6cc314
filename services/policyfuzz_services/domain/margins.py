"""The margin of an episode, and the extras in which requirements report theirs."""

from collections.abc import Iterable

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays

BROKEN_AT = "broken_at"
MET_CRASH_RULE = "met_crash_rule"
UNBOUNDED = 1e9
"""Stands for an infinite margin, such as that of a condition that is only true or false."""
_JUST_BELOW = -1e-9


def margin_name(requirement: str) -> str:
    return f"margin_{requirement}"


def requirement_extras(requirements: Iterable[str]) -> list[str]:
    names = list(map(margin_name, requirements))
    return [*names, BROKEN_AT, MET_CRASH_RULE] if names else []


def least_margins(each: list[Array], returns: Array, crashed: Array) -> Array:
    """Below zero exactly for the crashes, unless there is nothing to go by but the returns."""
    if not each:
        return returns
    least = np.min(each, axis=0)
    return np.asarray(np.where(crashed, np.minimum(least, _JUST_BELOW), np.maximum(least, 0)))


def broken_names(requirements: Iterable[str], extras: Arrays, count: int) -> list[list[str]]:
    broken: list[list[str]] = [[] for _ in range(count)]
    for name in requirements:
        for row in np.flatnonzero(extras[margin_name(name)] < 0).tolist():
            broken[row].append(name)
    return broken


def failure_steps(extras: Arrays, steps: Array) -> Array:
    """Returns after how many steps each episode had failed; one runs on past a requirement."""
    return np.asarray(np.fmin(extras.get(BROKEN_AT, steps), steps), dtype=np.int64)
