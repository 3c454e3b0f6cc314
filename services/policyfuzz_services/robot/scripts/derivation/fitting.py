"""Fits numbers to traced values, and rounds them to the decimals that their author wrote."""

from collections.abc import Callable, Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scripts.derivation.unexplained import Unexplained

TOLERANCE = 2e-5
"""The error that float32 leaves after a few operations, relative to the size of the operands."""
UNBOUNDED = 1e6
"""Stands for the open side of a clip."""
_ROUNDING, _MAX_DECIMALS = 1e-7, 12
_MAX_NAMED = 6
_TRIMMING_ROUNDS, _KEPT_SHARE = 6, 0.7


class NotDerivedError(SetupError):
    """No declared adapter was found that does what a script does."""

    def __init__(self, message: str, columns: Sequence[Unexplained] = ()) -> None:
        super().__init__(message)
        self.columns = list(columns)

    @classmethod
    def of(cls, columns: Sequence[Unexplained]) -> "NotDerivedError":
        """Returns the error for columns of the observation that no term explains."""
        return cls(" ".join(part.text for part in columns[:_MAX_NAMED]), columns)


def agree(first: Array | float, second: Array | float) -> Array:
    """Marks the values that are equal up to float32 rounding."""
    return np.asarray(np.abs(first - second) <= TOLERANCE * (1 + np.abs(second)))


def shortest(value: float, error: Callable[[float], float] | None = None) -> float:
    """Returns `value` with the fewest decimals that leave its `error` about as small.

    By default the error is the relative distance from the value itself.
    """
    error = error or (lambda rounded: abs(rounded - value) / (1 + abs(value)))
    allowed = 2 * error(value) + _ROUNDING
    candidates = (round(float(value), decimals) + 0.0 for decimals in range(_MAX_DECIMALS))
    return next((number for number in candidates if error(number) <= allowed), float(value))


def shortest_between(low: float, high: float) -> float:
    """Returns the number with the fewest decimals that is at least `low`, and less than `high`."""
    candidates = (round((low + high) / 2, decimals) for decimals in range(_MAX_DECIMALS))
    return next((number for number in candidates if low <= number < high), low)


def root_mean_square(values: Array) -> float:
    """Returns the root mean square of some values."""
    return float(np.sqrt(np.mean(np.square(values))))


def robust_fit(features: Array, values: Array) -> tuple[Array, Array]:
    """Returns the linear coefficients that fit most rows, and a mask of the rows that they fit."""
    kept = np.ones(len(values), bool)
    for _ in range(_TRIMMING_ROUNDS):
        coefficients = np.linalg.lstsq(features[kept], values[kept], rcond=None)[0]
        errors = np.abs(features @ coefficients - values)
        kept = errors <= np.quantile(errors, _KEPT_SHARE)
    return coefficients, kept


def fit_line(x: Array, y: Array) -> tuple[float, float]:
    """Returns the rounded slope and intercept of `y = slope * x + intercept`."""
    # The rounding of a float grows with its size.
    weights = 1 / (1 + np.abs(y))
    mean_x, mean_y = (float(np.average(v, weights=weights**2)) for v in (x, y))

    def error(slope: float, intercept: float) -> float:
        """Returns the line's typical relative error."""
        return root_mean_square((slope * x + intercept - y) * weights)

    spread = np.square(weights * (x - mean_x)).sum()
    exact = (weights**2 * (x - mean_x) * (y - mean_y)).sum() / max(spread, 1e-300)
    slope = shortest(exact, lambda slope: error(slope, mean_y - slope * mean_x))
    return slope, shortest(mean_y - slope * mean_x, lambda intercept: error(slope, intercept))


def one_or_each(values: Array) -> float | list[float]:
    """Returns numbers as a campaign file has them: one if all are equal, and else a list."""
    numbers: list[float] = np.asarray(values, float).tolist()
    return numbers[0] if len(set(numbers)) == 1 else numbers
