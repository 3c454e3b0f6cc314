"""Thompson sampling with fading memory, since an arm's yield falls as it uses up what it knows."""

import numpy as np

from policyfuzz_services.domain.batches import Array

# In pulls. An arm about which all is forgotten is taken for an average one, with this confidence.
_PRIOR = 20


class Bandit:
    saved = ("_pulls", "_reward", "_squared_reward")

    def __init__(self, arms: int, memory: int) -> None:
        """What is `memory` pulls old, of any arm, counts about a third."""
        self._memory = memory
        self._pulls, self._reward = np.zeros(arms), np.zeros(arms)
        self._squared_reward = 0.0

    def share(self, count: int, rng: np.random.Generator) -> Array:
        """Returns how many of `count` pulls go to each arm."""
        usual = (self._reward.sum() + 1) / (self._pulls.sum() + 2)
        won, lost = self._reward + _PRIOR * usual, self._pulls - self._reward + _PRIOR * (1 - usual)
        # The beta law is for rewards of 0 or 1. Many small ones of the same sum are surer evidence.
        weight = (self._reward.sum() + 1) / (self._squared_reward + 1)
        best = rng.beta(weight * won, weight * lost, (count, len(won))).argmax(axis=1)
        return np.bincount(best, minlength=len(won))

    def learn(self, arms: Array, reward: Array) -> None:
        """Takes the arm of each pull, and its reward from 0 to 1."""
        kept, size = np.exp(-len(arms) / self._memory), len(self._pulls)
        self._pulls = kept * self._pulls + np.bincount(arms, minlength=size)
        self._reward = kept * self._reward + np.bincount(arms, reward, minlength=size)
        self._squared_reward = kept * self._squared_reward + float(reward @ reward)
