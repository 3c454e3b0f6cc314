"""Reads what a spec gives for one parameter: a fixed value, or one that varies."""

import math
from typing import Any

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.spaces import Coordinate
from policyfuzz_services.domain.times import Clock, seconds_in
from policyfuzz_services.domain.values import Varying
from policyfuzz_services.rollout.disturbances.base import Parameter

_AMOUNT_KEYS = ("range", "normal", "choices", "step", "nominal")


class Amount:
    def __init__(self, name: str, parameter: Parameter, written: Any, clock: Clock) -> None:
        self._name, self._parameter, self._clock = name, parameter, clock
        self.varies = isinstance(written, dict)
        if isinstance(written, list) and not parameter.takes_any:
            raise SetupError(
                f"{name!r} should be a number; to vary it, write {{range: {written!r:.60}}} or "
                f"{{choices: {written!r:.60}}}."
            )
        keys = dict(written) if self.varies else {"choices": [written]}
        amounts = [each for key in _AMOUNT_KEYS if key in keys for each in _listed(keys[key])]
        self._in_seconds = parameter.is_time and any(seconds_in(a) is not None for a in amounts)
        self._labels = _listed(keys.get("choices", []))
        if not (parameter.takes_any and self._labels):
            for key in (key for key in _AMOUNT_KEYS if keys.get(key) is not None):
                numbers = [self._number(each, key) for each in _listed(keys[key])]
                keys[key] = numbers if isinstance(keys[key], list) else numbers[0]
        if parameter.is_time and not self._in_seconds and not self._labels:
            keys["integer"] = True
        self._varying = self._within_limits(Varying.parse(keys, f"In {name!r}"))

    def coordinate(self, name: str, neutral: Any) -> Coordinate:
        varying, parameter = self._varying, self._parameter
        if self._in_seconds and varying.choices:
            labels = [f"{seconds:g}s" for seconds in varying.choices]
        else:
            labels = [f"{c:.15g}" if isinstance(c, float) else "" for c in varying.choices]
        coordinate = varying.coordinate(name)
        coordinate = coordinate.replace(
            labels=[new or old for new, old in zip(labels, coordinate.labels, strict=True)],
            role="circumstance" if parameter.is_circumstance else "disturbance",
            unit="s" if self._in_seconds else "",
        )
        if parameter.is_circumstance or coordinate.nominal is not None:
            return coordinate
        return coordinate.replace(nominal=self._nearest(neutral))

    def column(self, stored: Array) -> Array:
        """Returns what a disturbance gets for these elements of inputs; zeros if it is fixed."""
        values = stored
        if choices := self._varying.choices:
            table = np.fromiter(choices, object if self._parameter.takes_any else np.float64)
            values = table[stored.astype(np.int64)]
        elif self._varying.integer and self._parameter.takes_any:
            values = stored.astype(np.int64)
        if not self._parameter.is_time:
            return values
        parts = self._clock.substeps if self._parameter.is_delay else 1
        return self._clock.to_steps(values, self._in_seconds, parts)

    def ends(self) -> Array:
        """Returns the elements of inputs that are worth trying out: each choice, or both bounds."""
        choices = self._varying.choices
        return np.arange(len(choices), dtype=float) if choices else np.array(self._varying.bounds)

    def _number(self, value: Any, key: str) -> float:
        if self._in_seconds and (seconds := seconds_in(value)) is not None:
            return seconds
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        is_time = self._parameter.is_time
        if not math.isfinite(number) or (is_time and key != "normal" and not number.is_integer()):
            due = (
                "a whole number of steps, or a time such as 0.5s or 40ms" if is_time else "a number"
            )
            raise SetupError(f"{self._name!r} should be {due}, not {value!r:.60}.")
        return number * self._clock.step_seconds if self._in_seconds and number else number

    def _within_limits(self, varying: Varying) -> Varying:
        if self._parameter.takes_any:
            return varying
        unit = self._clock.step_seconds if self._in_seconds else 1
        least, most = self._parameter.least * unit, self._parameter.most * unit
        if varying.normal and not varying.range and least <= varying.normal[0] <= most:
            low, high = varying.bounds
            varying = varying.replace(range=[max(low, least), min(high, most)])
        numbers: Any = varying.choices or varying.bounds
        if min(numbers) < least or max(numbers) > most:
            shown = "s" if self._in_seconds else ""
            allowed = (
                f"from {least:g} to {most:g}{shown}" if most < math.inf else f"{least:g} or more"
            )
            worst = min(numbers) if min(numbers) < least else max(numbers)
            raise SetupError(f"{self._name!r} should be {allowed}, not {worst:g}{shown}.")
        return varying

    def _nearest(self, neutral: Any) -> float | None:
        varying = self._varying
        if neutral in varying.choices:
            return float(varying.choices.index(neutral))
        choices: Any = varying.choices
        if not all(isinstance(each, int | float) for each in (neutral, *choices)):
            return 0.0 if choices else None
        if choices:
            return float(np.argmin(np.abs(np.array(choices, dtype=float) - neutral)))
        return float(np.clip(round(neutral) if varying.integer else neutral, *varying.bounds))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
