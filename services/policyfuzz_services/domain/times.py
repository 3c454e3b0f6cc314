"""Durations as users write them, and their conversion into an episode's steps."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError

_SECONDS_PER_UNIT = {
    "ms": Decimal("0.001"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), Decimal(3_600)),
    **dict.fromkeys(("d", "day", "days"), Decimal(86_400)),
}
_AMOUNT_AND_UNIT = re.compile(r"((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z]+)\s*")
_MAX_DURATION_CHARACTERS = 100
# Beyond every horizon, and small enough that two such numbers add up within an int64.
_MAX_STEPS = 2**61


def parse_duration(value: Any) -> float | None:
    """Returns the seconds in a text with units, such as "40ms", "1.5 s", "15m" or "1h30m".

    Anything else gives None. So does a bare number, which means steps in an episode and seconds
    elsewhere.
    """
    if not isinstance(value, str) or len(value) >= _MAX_DURATION_CHARACTERS:
        return None
    text = value.strip().lower()
    unsigned = text[1:] if text.startswith(("+", "-")) else text
    parts = _AMOUNT_AND_UNIT.findall(unsigned)
    has_known_units = all(unit in _SECONDS_PER_UNIT for _, unit in parts)
    if not parts or not has_known_units or _AMOUNT_AND_UNIT.sub("", unsigned):
        return None
    seconds = sum(Decimal(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in parts)
    return float(-seconds if text.startswith("-") else seconds)


def horizon_in_steps(seconds: float, step_seconds: float | None) -> int:
    """Converts a horizon from seconds to steps, and refuses one outside the limits."""
    steps = Clock(step_seconds).steps(Time(seconds, in_seconds=True))
    if not 0 < steps <= limits.HORIZON:
        raise LimitError(f"The horizon is {steps:,} steps; it may be from 1 to {limits.HORIZON:,}.")
    return steps


@dataclass(frozen=True)
class Time:
    """A time within an episode, in steps or in simulated seconds."""

    amount: float
    in_seconds: bool = False


@dataclass
class Clock:
    """Converts times within an episode from simulated seconds to steps."""

    known: float | None
    """The seconds that one step takes; None if the environment does not say."""
    substeps: int = 1
    """The physics steps within one step."""
    is_used: bool = False
    """Whether anything has relied on the length of a step."""

    @property
    def step_seconds(self) -> float:
        """The seconds that one step takes. Reading an unknown length raises `SetupError`."""
        if self.known is None:
            raise SetupError(
                "The environment does not say how long a step takes; give times in steps, or "
                "declare env.step_seconds."
            )
        self.is_used = True
        return self.known

    def steps(self, time: Time) -> int:
        """Returns a time as the nearest whole number of steps."""
        return int(self.to_steps(np.array(time.amount), time.in_seconds))

    def to_steps(self, amounts: Array, in_seconds: bool, parts: int = 1) -> Array:
        """Converts times to whole numbers of steps, or of the given `parts` of a step.

        A time is rounded to the nearest, and a half to the even one.
        """
        steps = amounts / (self.step_seconds / parts) if in_seconds else amounts * parts
        return np.asarray(np.rint(np.minimum(steps, _MAX_STEPS)), dtype=np.int64)
