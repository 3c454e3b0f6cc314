"""Delays of part of a policy step, for a script that observes and acts once in each step."""

import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.robot.scripts.harness.pilot import delayed_by_share


class DelayFilter:
    """Delays one value of each episode, such as its action, by part of a step."""

    def __init__(self, count: int, size: int) -> None:
        self._previous, self._results = np.zeros((2, count, size))

    def apply(self, rows: Array, shares: Array, values: Array) -> Array:
        """Takes one step, and returns the values as delayed by `shares` of a step."""
        results = delayed_by_share(shares, values, self._previous[rows], self._results[rows])
        self._previous[rows], self._results[rows] = values, results
        return results


class ActionDelayFilters:
    """The filters of all the disturbances that delay a batch's actions by part of a step."""

    def __init__(self, count: int, size: int, substeps: int) -> None:
        self._substeps, self._shares, self._filters = substeps, list[Array](), list[DelayFilter]()
        self.given = np.zeros((count, size))
        """The actions that the scripts were given last."""

    def delay(self, rows: Array, columns: Array, substeps: Array) -> None:
        """Adds a delay of `substeps` physics steps to these elements of the coming action."""
        self._shares.append(shares := np.zeros_like(self.given))
        shares[rows[:, None], columns] = substeps[:, None] / self._substeps
        if len(self._filters) < len(self._shares):
            self._filters.append(DelayFilter(*self.given.shape))

    def apply(self, rows: Array, actions: Array) -> Array:
        """Returns the actions under the delays of this step. Those with none stay exact."""
        for shares, delay_filter in zip(self._shares, self._filters, strict=False):
            actions = delay_filter.apply(rows, shares[rows], actions)
        self._shares.clear()
        self.given[rows] = actions
        return actions
