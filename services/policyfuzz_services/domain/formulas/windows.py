"""Folds signals over a window that starts at each step, in time logarithmic in its width."""

from collections.abc import Callable

import numpy as np

from policyfuzz_services.domain.batches import Array


def shifted(values: Array, steps: int, fill: float | Array) -> Array:
    """Returns at each step the value `steps` later, or `fill` beyond the end."""
    if not steps:
        return values
    later = np.empty_like(values)
    kept = max(values.shape[-1] - steps, 0)
    later[..., :kept] = values[..., steps:]
    later[..., kept:] = fill
    return later


def folded(
    combine: Callable[[Array, Array], Array],
    neutral: float | Array,
    values: Array,
    first: int,
    last: float,
) -> Array:
    """At each step t, combines the values from t + first to t + last, cut at the end.

    `combine` is associative and takes the earlier operand first. Time is the last axis.
    """
    count = values.shape[-1]
    if last >= count - 1 and isinstance(combine, np.ufunc):
        return shifted(combine.accumulate(values[..., ::-1], axis=-1)[..., ::-1], first, neutral)
    width = int(min(last - first + 1, count))
    result, size = None, 1
    while width:
        if width & 1:
            part = shifted(values, first, neutral)
            result = part if result is None else combine(result, part)
            first += size
        if width := width >> 1:
            values = combine(values, shifted(values, size, neutral))
            size *= 2
    assert result is not None
    return result


def until(holds: Array, goal: Array, first: int, last: float) -> Array:
    """The margin of: `goal` is met within the window, and `holds` at every step before that."""
    neutral = np.array([-np.inf, np.inf]).reshape(2, 1, 1)
    reached = folded(_in_turn, neutral, np.stack([goal, holds]), 0, last - first)[0]
    if not first:
        return np.asarray(reached)
    before = folded(np.minimum, np.inf, holds, 0, first - 1)
    return np.asarray(np.minimum(before, shifted(reached, first, -np.inf)))


def _in_turn(earlier: Array, later: Array) -> Array:
    """Each is the margin of reaching the goal within a stretch, and of holding throughout it."""
    both = np.minimum(earlier[1], later)
    np.maximum(earlier[0], both[0], out=both[0])
    return np.asarray(both)
