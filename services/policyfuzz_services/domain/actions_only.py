"""Trajectories of which only the actions are stored.

Their states and rewards are NaN on the way to the store, which no real episode's are.
"""

from dataclasses import replace

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories


def without_states(paths: Trajectories, marks: Array) -> Trajectories:
    """Returns the trajectories with only the actions of the marked episodes."""
    if not (rows := np.repeat(marks, paths.lengths)).any():
        return paths
    states, rewards = paths.states.copy(), paths.rewards.copy()
    states[rows], rewards[rows] = np.nan, np.nan
    return replace(paths, states=states, rewards=rewards)


def with_states_only(paths: Trajectories) -> Trajectories:
    """Returns the trajectories, with those emptied that have only their actions."""
    has_states = paths.lengths > 0
    has_states[has_states] = ~np.isnan(paths.rewards[paths.starts[has_states]])
    return paths if has_states.sum() == (paths.lengths > 0).sum() else paths.only(has_states)


def of_actions(actions: Array, state_size: int) -> Trajectories:
    """Returns one episode of which only the actions are known."""
    rows = len(actions) + 1
    return Trajectories(
        lengths=np.array([rows]),
        states=np.full((rows, state_size), np.nan, dtype=np.float32),
        actions=np.concatenate([np.zeros_like(actions, shape=(1, *actions.shape[1:])), actions]),
        rewards=np.full(rows, np.nan),
    )
