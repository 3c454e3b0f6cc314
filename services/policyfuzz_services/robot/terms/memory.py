"""What signals remember of each episode from one step to the next."""

from collections.abc import Callable

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.state import RobotState


class SignalMemory:
    """The running values of a batch's signals. Each advances once a step, however often it is read.

    A signal that is read at all is read after every step, so none misses one.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._values: dict[str, Array] = {}
        self._steps: dict[str, Array] = {}
        self._rings: dict[str, Array] = {}

    def advanced(
        self,
        name: str,
        state: RobotState,
        shape: tuple[int, ...],
        advance: Callable[[RobotState, Array], Array],
    ) -> Array:
        """Returns a running value, which starts as zeros of `shape` in each episode.

        `advance` is given the present state and the last value, and returns the next.
        """
        if name not in self._values:
            self._values[name] = np.zeros((self._count, *shape))
            self._steps[name] = np.zeros(self._count, np.int64)
        # A delayed observation passes an earlier state, which must not count as a step.
        values, steps, now = self._values[name], self._steps[name], state.batch.state
        if (now.steps > steps[now.rows]).any():
            values[now.rows], steps[now.rows] = advance(now, values[now.rows]), now.steps
        return np.asarray(values[state.rows])

    def exchange(self, name: str, state: RobotState, values: Array, steps: int) -> Array:
        """Keeps this step's values, and returns those of `steps` steps ago; at first, zeros."""
        if name not in self._rings:
            self._rings[name] = np.zeros((steps, self._count, *values.shape[1:]))
        ring, places = self._rings[name], (state.steps % steps, state.rows)
        earlier, ring[places] = ring[places], values
        return np.asarray(earlier)
