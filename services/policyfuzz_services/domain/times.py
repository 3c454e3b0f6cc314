"""Times within an episode, which are written in steps or in simulated seconds."""

import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError

_PER_SECOND = {"ms": 1_000, **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1)}
_WITH_UNIT = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([a-z]+)\s*")
_NEVER = 2**62


def parse_duration(value: Any) -> float | None:
    """Reads a time with a unit, such as 0.1s or 40ms; anything else gives None."""
    is_short_text = isinstance(value, str) and len(value) < 100
    found = _WITH_UNIT.fullmatch(value.lower()) if is_short_text else None
    if not found or found[2] not in _PER_SECOND:
        return None
    return float(Decimal(found[1]) / _PER_SECOND[found[2]])


def horizon_in_steps(seconds: float, step_seconds: float | None) -> int:
    steps = Clock(step_seconds).steps(Time(seconds, in_seconds=True))
    if not 0 < steps <= limits.HORIZON:
        raise LimitError(f"The horizon is {steps:,} steps; it may be from 1 to {limits.HORIZON:,}.")
    return steps


@dataclass(frozen=True)
class Time:
    amount: float
    in_seconds: bool = False


@dataclass
class Clock:
    """How much simulated time a step takes, if that is known."""

    known: float | None
    substeps: int = 1
    is_used: bool = False

    @property
    def step_seconds(self) -> float:
        if self.known is None:
            raise SetupError(
                "The environment does not say how long a step takes; give times in steps, or "
                "declare env.step_seconds."
            )
        self.is_used = True
        return self.known

    def steps(self, time: Time) -> int:
        return int(self.to_steps(np.array(time.amount), time.in_seconds))

    def to_steps(self, amounts: Array, in_seconds: bool, parts: int = 1) -> Array:
        """Rounds to the nearest of the `parts` of a step, and a half to the even one."""
        steps = amounts / (self.step_seconds / parts) if in_seconds else amounts * parts
        return np.asarray(np.rint(np.minimum(steps, _NEVER // 2)), dtype=np.int64)
