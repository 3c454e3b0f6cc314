"""Stacks the frames that a policy has seen, for single terms or for the whole observation."""

from collections.abc import Sequence

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError
from policyfuzz_services.domain.robot import RobotSpec


class Layout:
    """For each element of the observation, its column in a frame and its age in steps."""

    def __init__(self, spec: RobotSpec, sizes: Sequence[int]) -> None:
        lengths = [term.history for term in spec.observation]
        if (size := spec.history * int(np.dot(lengths, sizes))) > limits.ROBOT_OBSERVATION:
            raise LimitError(
                f"The observation has {size:,} values; the limit is {limits.ROBOT_OBSERVATION:,}."
            )
        order = -1 if spec.history_order == "oldest_first" else 1
        edges = np.cumsum([0, *sizes])
        self.ages, self.columns = np.array(
            [
                (whole + age, column)
                for whole in range(spec.history)[::order]
                for length, first, end in zip(lengths, edges, edges[1:], strict=False)
                for age in range(length)[::order]
                for column in range(first, end)
            ]
        ).T
        self.frame_size, self.repeats = edges[-1], spec.history_start == "repeat"


class History:
    def __init__(self, layout: Layout, count: int) -> None:
        self._layout, self._length = layout, int(layout.ages.max()) + 1
        self._frames = np.zeros((count, self._length, layout.frame_size), np.float32)
        self._steps = np.zeros(count, np.int64)

    def add(self, rows: Array, frames: Array) -> Array:
        """Returns the observations."""
        layout, steps = self._layout, self._steps[rows]
        if self._length == 1:
            return frames
        if layout.repeats and not steps.all():
            self._frames[rows[steps == 0]] = frames[steps == 0, None]
        self._frames[rows, steps % self._length] = frames
        self._steps[rows] += 1
        places = (steps[:, None] - layout.ages) % self._length
        return np.asarray(self._frames[rows[:, None], places, layout.columns])
