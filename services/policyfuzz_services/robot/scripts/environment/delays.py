"""Delays of part of a policy step, for a script that takes one action in each step."""

import numpy as np

from policyfuzz_services.domain.batches import Array


class ActionInterpolator:
    """Gives a script the mean of the actions that a delayed joint would get during the step.

    The joint then gets the same impulse in each step, and with the same mean delay.
    """

    def __init__(self, count: int, size: int, substeps: int) -> None:
        self._substeps, self._shares = substeps, list[Array]()
        self._previous: list[Array] = []
        """For each disturbance, the actions that it was given in the step before."""
        self.given = np.zeros((count, size))
        """The actions that the scripts were given last."""

    def delay(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds a delay of `substeps` physics steps to these elements of the coming action."""
        self._shares.append(shares := np.zeros_like(self.given))
        shares[rows[:, None], columns] = substeps[:, None] / self._substeps

    def apply(self, rows: Array, actions: Array) -> Array:
        """Returns the actions under the delays of this step. Those with none stay exact."""
        while len(self._previous) < len(self._shares):
            self._previous.append(np.zeros_like(self.given))
        for shares, previous in zip(self._shares, self._previous, strict=False):
            delayed = actions + shares[rows] * (previous[rows] - actions)
            previous[rows], actions = actions, delayed
        self._shares.clear()
        self.given[rows] = actions
        return actions
