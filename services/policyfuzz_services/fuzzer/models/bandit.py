"""Thompson sampling with fading memory, since an arm's yield falls as it uses up what it knows."""

import numpy as np

from policyfuzz_services.domain.batches import Array

# In pulls. An arm about which all is forgotten is taken for an average one, with this confidence.
_PRIOR = 20


class Bandit:
    saved = ("_pulls", "_pay", "_squared_pay")

    def __init__(self, arms: int, memory: int) -> None:
        """What is `memory` pulls old, of any arm, counts about a third."""
        self._memory = memory
        self._pulls, self._pay = np.zeros(arms), np.zeros(arms)
        self._squared_pay = 0.0

    def share(self, count: int, rng: np.random.Generator) -> Array:
        """Returns how many of `count` pulls go to each arm."""
        usual = (self._pay.sum() + 1) / (self._pulls.sum() + 2)
        won, lost = self._pay + _PRIOR * usual, self._pulls - self._pay + _PRIOR * (1 - usual)
        # The beta law is for pay of 0 or 1. Many small pays with the same sum are surer evidence.
        weight = (self._pay.sum() + 1) / (self._squared_pay + 1)
        best = rng.beta(weight * won, weight * lost, (count, len(won))).argmax(axis=1)
        return np.bincount(best, minlength=len(won))

    def learn(self, arms: Array, pay: Array) -> None:
        """Takes the arm of each pull, and its pay from 0 to 1."""
        kept, size = np.exp(-len(arms) / self._memory), len(self._pulls)
        self._pulls = kept * self._pulls + np.bincount(arms, minlength=size)
        self._pay = kept * self._pay + np.bincount(arms, pay, minlength=size)
        self._squared_pay = kept * self._squared_pay + float(pay @ pay)
