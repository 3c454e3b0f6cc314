"""What a monitor sees: a row for the reset and for each step, and windows of the latest rows.

A row is the recorded state followed by the action that led to it; after a reset that is zero.
"""

from collections.abc import Sequence

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.environment import EnvironmentInfo
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.simulation.environments.gymnasium.states import StateEncoder

# An infinite observation is legal, but a network would turn it into NaN.
_LARGEST = np.float32(1e9)


def monitored_spaces(info: EnvironmentInfo) -> Spaces:
    """If an environment records another state than its observation, a monitor takes that state."""
    if len(StateEncoder(info.spaces).low) == info.state_size:
        return info.spaces
    state = TensorSpec(
        name=OBSERVATION,
        kind="box",
        dtype="float32",
        shape=(info.state_size,),
        low=info.state_low,
        high=info.state_high,
    )
    return info.spaces.replace(observations=[state])


def rows_of(states: Array, actions: Array) -> Array:
    rows = np.concatenate([states, actions.reshape(len(actions), -1)], axis=1, dtype=np.float32)
    return np.asarray(np.minimum(np.maximum(rows, -_LARGEST), _LARGEST))


class Tape:
    """Episodes end to end, from which windows are cut."""

    def __init__(self, episodes: Sequence[Array]) -> None:
        self.lengths = np.array([len(episode) for episode in episodes])
        self.starts = np.cumsum(self.lengths) - self.lengths
        self.rows = np.concatenate(episodes)

    def windows(self, episodes: Array, steps: Array, length: int) -> Array:
        """Returns the `length` rows up to each step, oldest first; the reset's row fills gaps."""
        reach = np.maximum(steps[:, None] + np.arange(1 - length, 1), 0)
        return np.asarray(self.rows.take(self.starts[episodes, None] + reach, axis=0))
