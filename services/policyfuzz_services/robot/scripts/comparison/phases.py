"""Compares the term `phase` with the gait's clock that a script or a log shows."""

from collections.abc import Callable, Iterator

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.comparison.differences import (
    Difference,
    format_list,
    format_numbers,
    is_only_rounded,
)
from policyfuzz_services.robot.scripts.comparison.table import Table, Values
from policyfuzz_services.robot.scripts.derivation.clocks import refine_clock
from policyfuzz_services.robot.terms.registry import OBSERVATIONS
from policyfuzz_services.robot.terms.spec import Term

_FEWEST_STEPS, _SPECTRUM_SIZE = 12, 1 << 15
_HARMLESS_STEPS = 1.5
_AT_REST = {False: "runs on at rest", True: "stops at rest"}
_SAME_SHARE = 0.02
"""Shares of a period that are this close together are taken to be the same in a log."""


def phase_differences(
    term: Term, recorded: Values, table: Table, differ: Callable[..., Difference]
) -> list[Difference] | None:
    """Returns how a phase term differs from recorded columns; None if they show no steady clock.

    `differ` makes a difference of the term from what differs, its key and both values.
    """
    keys = dict(OBSERVATIONS.find("phase").parameter_model.model_validate(term.parameters))
    seconds, is_log = table.setup.robot.step_seconds, table.recording.is_log
    steps = table.samples.steps[table.rows] - term.age
    is_still = np.append(
        False, ~np.diff(recorded.numbers, axis=0).any(axis=1) & (np.diff(steps) == 1)
    )
    is_still |= np.roll(is_still, -1) | ~recorded.numbers.any(axis=1)
    if (~is_still).sum() < _FEWEST_STEPS:
        return None if (~is_still).any() else _gate_differences(term, is_still, table, differ)
    running = Values(recorded.numbers[~is_still], recorded.rounding, recorded.is_known)
    fits = (
        (pauses, period, _fit_waves(times, running, period, seconds / 2 if is_log else 0.0))
        for pauses in (keys["pauses"], not keys["pauses"])
        for period, times in _clocks(keys["period"], pauses, steps, is_still, running, table)
    )
    pauses, period, waves = next((fit for fit in fits if fit[2] is not None), (False, 0.0, None))
    if waves is None:
        return None
    found, scales = [], np.resize(term.scale, recorded.width)
    if pauses != keys["pauses"]:
        # That only changes the foot with which the robot sets off again.
        texts = (_AT_REST[stops] for stops in (keys["pauses"], pauses))
        found.append(differ("clock", "pauses", *texts, True))
    if period != keys["period"]:
        texts = (f"{format_numbers(value)}s" for value in (keys["period"], period))
        is_harmless = is_only_rounded(keys["period"], period)
        found.append(differ("period", "period", *texts, is_harmless))
    if not np.allclose(np.abs(waves), np.abs(scales), rtol=_SAME_SHARE if is_log else 1e-4):
        found.append(
            differ("scale", "scale", *map(format_numbers, (scales, np.abs(waves).round(4))))
        )
    shares = np.angle(waves * np.sign(scales)) / (2 * np.pi)
    found += _shift_differences(keys, shares, is_log, _HARMLESS_STEPS * seconds / period, differ)
    return found + _gate_differences(term, is_still, table, differ, recorded)


def _clocks(
    stated: float, pauses: bool, steps: Array, is_still: Array, running: Values, table: Table
) -> Iterator[tuple[float, Array]]:
    """Yields the stated period and a fitted one, each with the times that the clock may count."""
    seconds, rests = table.setup.robot.step_seconds, np.cumsum(is_still * pauses)
    run_starts = np.append(True, np.diff(steps) != 1)
    rests = rests - np.maximum.accumulate((rests - is_still * pauses) * run_starts)
    counted = (steps - rests)[~is_still]
    clocks = [counted * seconds]
    if (times := table.recording.times) is not None:
        clocks.append(((times - times[0])[table.rows] - rests * seconds)[~is_still])
    for period in (stated, _fit_period(counted, running.numbers[:, 0], seconds)):
        yield from ((period, clock) for clock in clocks)


def _fit_period(steps: Array, values: Array, seconds: float) -> float:
    """Returns the period of the sine that comes closest to these values."""
    series = np.bincount(steps, values) / np.maximum(np.bincount(steps), 1)
    size = max(_SPECTRUM_SIZE, 8 * len(series))
    peak = 1 + np.abs(np.fft.rfft(series, size))[1:].argmax()
    return refine_clock(steps * seconds, values, peak / (size * seconds)).period


def _fit_waves(times: Array, recorded: Values, period: float, jitter: float) -> Array | None:
    """Returns each column's amplitude and phase as a complex number; None if it is no such sine.

    A deployment may read its clock at any moment of a step, and so be off by `jitter` seconds.
    """
    angles = 2 * np.pi * times / period
    basis = np.column_stack([np.sin(angles), np.cos(angles)])
    weights = np.linalg.lstsq(basis, recorded.numbers, rcond=None)[0]
    waves = weights[0] + 1j * weights[1]
    # A clock in float32 loses digits as it runs.
    allowed = np.abs(waves) * (2 * np.pi * jitter / period + 1e-4)
    return waves if recorded.agrees(basis @ weights, allowed).all() else None


def _shift_differences(
    keys: dict[str, list[float]],
    shares: Array,
    is_log: bool,
    harmless_share: float,
    differ: Callable[..., Difference],
) -> list[Difference]:
    """Returns how the stated waves and offsets differ from each column's share of the period."""
    offsets, stated = np.array(keys["offsets"], float), list(map(str, keys["order"]))
    same = _SAME_SHARE if is_log else 1e-4
    for order in (stated, stated[::-1]):
        expected = (np.array([[0.25 * (wave == "cos")] for wave in order]) + offsets).ravel()
        shifts = _wrapped(shares - expected)
        if (np.abs(_wrapped(shifts - shifts[0])) > same).any():
            continue
        found = [differ("order", "order", format_list(stated), format_list(order))] * (
            order != stated
        )
        # A log may begin at any moment of the gait.
        if abs(shifts[0]) > same and not is_log:
            file, script = map(format_numbers, (offsets, ((offsets + shifts[0]) % 1).round(4)))
            found.append(differ("start", "offsets", file, script, abs(shifts[0]) <= harmless_share))
        return found
    expected = (np.array([[0.25 * (wave == "cos")] for wave in stated]) + offsets).ravel()
    shares = shares + (expected[0] - shares[0]) * is_log
    texts = (f"sines at {format_numbers(s.round(3) % 1)} of the period" for s in (expected, shares))
    return [differ("waves", "offsets", *texts)]


def _gate_differences(
    term: Term,
    is_still: Array,
    table: Table,
    differ: Callable[..., Difference],
    recorded: Values | None = None,
) -> list[Difference]:
    """Returns how the term and the recording differ in when the clock rests, and at what."""
    commands = table.evaluate(Term(term="command", age=term.age))
    if not commands.is_known.all():
        return []
    sizes, bound = np.linalg.norm(commands.numbers, axis=1), term.parameters.get("zero_below")
    rests = sizes <= (-1 if bound is None else bound)
    if (rests != is_still).any():
        script = "never"
        if is_still.any():
            script = f"at commands up to {format_numbers(sizes[is_still].max())}"
        if is_still.any() and not is_still.all():
            script += f" and not at {format_numbers(sizes[~is_still].min())}"
        file = "never" if bound is None else f"at commands up to {bound:g}"
        return [differ("rest", "zero_below", file, script)]
    expected = table.evaluate(term).numbers * term.scale
    if recorded and not recorded.agrees(expected)[rests].all():
        texts = (format_numbers(values[rests][0]) for values in (expected, recorded.numbers))
        return [differ("value at rest", "resting", *texts)]
    return []


def _wrapped(shares: Array) -> Array:
    """Returns shares of a period between -0.5 and 0.5."""
    return np.asarray((shares + 0.5) % 1 - 0.5)
