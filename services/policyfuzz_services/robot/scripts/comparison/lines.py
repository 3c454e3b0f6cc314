"""Finds the recorded columns that are a term's elements, scaled, shifted or clipped."""

from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.comparison.table import Values
from policyfuzz_services.robot.scripts.derivation.fitting import root_mean_square, shortest

_LEAST_CORRELATION, _FEWEST_ROWS, _MOST_TRIALS = 0.5, 8, 4
_LOOSE_SHARE = 0.35
"""A loose fit may be off by this share of what the value changes in a policy step."""
_LOOSE_SCALE = 0.05


@dataclass(frozen=True)
class Line:
    """A recorded column that is `scale * (element + offset)`, within any clip."""

    element: int
    scale: float
    offset: float


def find_lines(
    term: Values, scales: Array, recorded: Values, rows: Array, is_loose: bool = False
) -> list[Line | None]:
    """Returns for each recorded column the element of a term that it shows, if any.

    The lines are fitted to the `rows` of a mask. The term's own `scales` are kept where they fit.
    With `is_loose`, the column may have been measured a little earlier than the term's state.
    """
    first, second = (v.numbers[rows] - v.numbers[rows].mean(axis=0) for v in (term, recorded))
    sizes = np.outer(*(np.linalg.norm(values, axis=0) for values in (first, second)))
    correlations = (
        np.abs(first.T @ second) / (sizes + 1e-300) * np.outer(term.varies, recorded.varies)
    )
    lines = []
    for column, likeness in enumerate(correlations.T):
        likeliest = np.argsort(-likeness.round(9), kind="stable")[:_MOST_TRIALS]
        y = Values(recorded.numbers[rows, column], recorded.rounding[column], np.array(True))
        fits = (
            _fit_line(e, term.numbers[rows, e], term.rounding[e], scales[e], y, is_loose)
            for e in likeliest[likeness[likeliest] > _LEAST_CORRELATION].tolist()
        )
        lines.append(next(filter(None, fits), None))
    return lines


def _fit_line(
    element: int, x: Array, rounding: float, stated: float, y: Values, is_loose: bool
) -> Line | None:
    """Returns the plainest line from the values `x` to the column `y`, if any fits."""
    low, high = y.numbers.min(), y.numbers.max()
    is_inner = (y.numbers > low) & (y.numbers < high)
    # A command has few values, so its extremes are needed, and are unlikely to be a clip.
    if is_inner.sum() < _FEWEST_ROWS or not np.ptp(x[is_inner]) > 0:
        is_inner[:] = True
    inner_x, inner_y = x[is_inner], y.numbers[is_inner]
    slope = float(np.cov(inner_x, inner_y)[0, 1] / inner_x.var(ddof=1))

    def fits(scale: float, offset: float) -> bool:
        """Whether a line gives the column."""
        expected = (scale * (x + offset)).clip(low, high)
        if not is_loose:
            return bool(y.agrees(expected, abs(scale) * rounding).all())
        allowed = _LOOSE_SHARE * abs(scale) * root_mean_square(np.diff(x))
        is_near = abs(scale / slope - 1) < _LOOSE_SCALE
        return is_near and root_mean_square(expected - y.numbers) < allowed

    def best_offset(scale: float) -> float:
        """Returns the offset that fits best with a scale."""
        return float(np.mean(inner_y / scale - inner_x))

    if not (slope and fits(slope, best_offset(slope))):
        return None
    rounded = [stated, -stated, *(float(f"{slope:.{digits}g}") for digits in range(1, 8)), slope]
    scale = next(number for number in rounded if number and fits(number, best_offset(number)))
    exact = best_offset(scale)
    offsets = [0.0, *(round(exact, decimals) for decimals in range(1, 7)), shortest(exact)]
    return Line(element, scale, next((number for number in offsets if fits(scale, number)), exact))
