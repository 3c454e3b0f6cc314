"""A policy that is Python code."""

from collections.abc import Callable
from typing import Any

import numpy as np

from policyfuzz_services.agent.actions import Actions, refuse_nan
from policyfuzz_services.core.batches import Array, Arrays
from policyfuzz_services.core.errors import EpisodeError, SetupError, describe
from policyfuzz_services.core.services import PolicyStart
from policyfuzz_services.core.spaces import OBSERVATION


class FunctionPolicy:
    """A function from one observation to one action, or a class of such, made once per episode."""

    def __init__(self, target: Any) -> None:
        if not callable(target):
            raise SetupError(
                f"A policy in Python is a function or a class, not a {type(target).__name__}."
            )
        self._target = target

    def open(self, start: PolicyStart) -> "FunctionSession":
        return FunctionSession(self._target, start)


class FunctionSession:
    def __init__(self, target: Any, start: PolicyStart) -> None:
        self._target = target
        self._instances: dict[int, Callable[[Any], Any]] = {}
        self._is_dict = start.spaces.is_dict
        self._actions = Actions(start.spaces.action)

    def act(self, rows: Array, observations: Arrays) -> Array:
        # Copies, because the caller records these arrays.
        copies = {name: batch.copy() for name, batch in observations.items()}
        try:
            chosen = [
                self._function(row)(self._observation(copies, index))
                for index, row in enumerate(rows.tolist())
            ]
            output = np.array(chosen, dtype=np.float64)
        except Exception as error:
            raise EpisodeError(f"The policy raised {describe(error)}.") from error
        refuse_nan(output, observations)
        return self._actions.from_values(output)

    def close(self) -> None:
        self._instances.clear()

    def _function(self, row: int) -> Callable[[Any], Any]:
        if row not in self._instances:
            self._instances[row] = (
                self._target() if isinstance(self._target, type) else self._target
            )
        return self._instances[row]

    def _observation(self, observations: Arrays, index: int) -> Any:
        if self._is_dict:
            return {name: batch[index] for name, batch in observations.items()}
        return observations[OBSERVATION][index]
