"""Recognises a gait's clock in a column, and the size of command below which a column is off."""

from dataclasses import dataclass, replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.derivation.fitting import (
    agree,
    root_mean_square,
    shortest,
    shortest_between,
)
from policyfuzz_services.robot.scripts.derivation.sources import Samples

COMMAND_NORM = "norm(command)"
_MEASURES = (
    *(COMMAND_NORM, "norm(command[:2])", "max(abs(command))", "max(abs(command[:2]))"),
    *("norm(command[:2]) + abs(command[2])", "max(norm(command[:2]), abs(command[2]))"),
    *("sum(abs(command))", *(f"abs(command[{axis}])" for axis in range(3))),
)
_FEWEST_STEPS, _REFINEMENTS = 10, 4


@dataclass(frozen=True)
class Gate:
    """The condition on the command under which a column has its usual value."""

    measure: str
    threshold: float

    def __str__(self) -> str:
        return f"({self.measure} > {self.threshold:g})"


@dataclass(frozen=True, kw_only=True)
class Clock:
    """A column that is `scale * sin(2 * pi * (time / period + offset))` while its gate is open."""

    period: float
    offset: float
    scale: float
    gate: Gate | None = None
    resting: float = 0.0
    """The column's value while the gate is closed."""
    pauses: bool = False
    """Whether its time stands still while the gate is closed."""


class Gates:
    """Finds the conditions on the command that switch columns off."""

    def __init__(self, samples: Samples) -> None:
        self._measures = {m: samples.evaluate({"expression": m})[:, 0] for m in _MEASURES}
        self.sizes = self._measures[COMMAND_NORM]
        """The size of the command in each row."""

    def find(self, open_rows: Array, closed_rows: Array) -> Gate | None:
        """Returns a gate that is open and closed in these rows of the samples, if there is one."""
        for measure, values in self._measures.items():
            low, high = float(values[closed_rows].max()), float(values[open_rows].min())
            if low < high:
                return Gate(measure, shortest_between(low, high) if low else 0.0)
        return None


def fit_clock(column: Array, rows: Array, samples: Samples, gates: Gates) -> Clock | None:
    """Returns the clock that has the values `column` in these rows of the samples, if any."""
    steps, at_rest = samples.steps[rows], column[gates.sizes[rows] == 0]
    is_gated = len(at_rest) > _FEWEST_STEPS and not np.ptp(at_rest)
    is_running = column != at_rest[0] if is_gated else np.ones(len(column), bool)
    # Of three successive values of any sine, the outer ones sum to a fixed multiple of the middle.
    inner = 1 + np.flatnonzero(
        is_running[:-2] & is_running[1:-1] & is_running[2:] & (steps[2:] == steps[:-2] + 2)
    )
    if len(inner) < _FEWEST_STEPS:
        return None
    sums, middles = column[inner - 1] + column[inner + 1], column[inner]
    cosine = sums @ middles / (2 * middles @ middles + 1e-300)
    if not (abs(cosine) < 1 and agree(2 * cosine * middles / 4, sums / 4).all()):
        return None
    seconds = samples.setup.robot.step_seconds
    rate = np.arccos(cosine) / (2 * np.pi * seconds)

    def fit(steps: Array) -> tuple[Clock, Array]:
        """Returns the clock that counts these steps, and marks the rows in which it is wrong."""
        clock = refine_clock(steps[is_running] * seconds, column[is_running], rate)
        turns = steps * seconds / clock.period + clock.offset
        return clock, ~agree(clock.scale * np.sin(2 * np.pi * turns), column)

    clock, differs = fit(steps)
    if is_gated and (differs & is_running).any():
        is_resting = gates.sizes < gates.sizes[rows[is_running]].min()
        rests = np.cumsum(is_resting) - is_resting
        rests -= rests[np.arange(len(rests)) - samples.steps]
        clock, differs = fit(steps - rests[rows])
        clock = replace(clock, pauses=True)
    if (differs & is_running).any():
        return None
    if not differs.any():
        return clock
    gate = gates.find(rows[is_running], rows[differs])
    if not gate or (clock.pauses and gate.measure != COMMAND_NORM):
        return None
    return replace(clock, gate=gate, resting=shortest(at_rest[0]))


def refine_clock(times: Array, values: Array, rate: float) -> Clock:
    """Returns the sine through these values, whose frequency is about `rate`."""

    def fit(rate: float) -> tuple[Array, Array, Array]:
        """Returns the sine and cosine at a frequency, their best weights, and what is left."""
        waves = np.column_stack([wave(2 * np.pi * rate * times) for wave in (np.sin, np.cos)])
        weights = np.linalg.lstsq(waves, values, rcond=None)[0]
        return waves, weights, values - waves @ weights

    def error(rate: float) -> float:
        """Returns the typical error of the best sine of a frequency."""
        return root_mean_square(fit(rate)[2])

    for _ in range(_REFINEMENTS):
        waves, (of_sine, of_cosine), left = fit(rate)
        slope = 2 * np.pi * times * (waves @ np.array([-of_cosine, of_sine]))
        rate += np.linalg.lstsq(np.column_stack([waves, slope]), left, rcond=None)[0][2]
    period = shortest(1 / rate, lambda period: error(1 / period) if period else np.inf)
    # The script's author wrote one of the two.
    if len(str(rate := shortest(rate, error))) < len(str(period)) and rate:
        period = float(f"{1 / rate:.12g}")
    of_sine, of_cosine = fit(1 / period)[1]
    offset = round(np.arctan2(of_cosine, of_sine) / (2 * np.pi), 7) % 1
    scale = round(np.hypot(of_sine, of_cosine), 6)
    return Clock(period=period, offset=shortest(offset) % 1, scale=shortest(scale))
