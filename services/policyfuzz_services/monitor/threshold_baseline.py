"""The baseline that a monitor has to beat: a plain threshold on one number of the observation."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from pydantic import Field

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Model

Side = Literal["above", "below", "beyond"]


class ThresholdBaseline(Model):
    column: int = Field(ge=0)
    side: Side
    level: float = 0.0
    """What `signal` has to exceed."""

    def signal(self, episode: Array) -> Array:
        return _signal(episode[:, self.column], self.side)

    def __str__(self) -> str:
        level = -self.level if self.side == "below" else self.level
        return f"observation[{self.column}] {self.side} {'±' * (self.side == 'beyond')}{level:.3g}"


def best_tripwire(
    crashes: Sequence[Array], passes: Sequence[Array], columns: int, lead: int, rate: float
) -> ThresholdBaseline:
    """Picks the column and the side that warn of the most crashes in time; the level is left."""

    def peaks(episodes: Sequence[Array], side: Side) -> Array:
        return np.array([_signal(rows[:, :columns], side).max(axis=0) for rows in episodes])

    in_time = [rows[: len(rows) - lead] for rows in crashes if len(rows) > lead]
    sides = get_args(Side)
    caught = [
        (peaks(in_time, side) > np.quantile(peaks(passes, side), 1 - rate, axis=0)).sum(axis=0)
        for side in sides
    ]
    side, column = divmod(int(np.argmax(caught)), columns)
    return ThresholdBaseline(column=column, side=sides[side])


def _signal(values: Array, side: Side) -> Array:
    return values if side == "above" else -values if side == "below" else np.abs(values)
