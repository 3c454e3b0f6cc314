"""Shares the simulated steps among arms, by their usual shares and their recent reward per step."""

import numpy as np

from policyfuzz_services.domain.batches import Array

_MEMORY_TESTS = 4_096
_LEAST, _MOST = 0.4, 8.0
# An arm's yield is taken for the mean one, with the confidence of this much reward.
_PRIOR_REWARD = 2.0


class StepShares:
    saved = ("_tests", "_steps", "_reward")

    def __init__(self, usual: Array) -> None:
        self._usual = usual
        self._tests, self._steps, self._reward = np.zeros((3, len(usual)))

    def weights(self) -> Array:
        """Returns the arms' shares of the tests, up to a factor."""
        expected = self._steps * self._reward.sum() / max(self._steps.sum(), 1)
        yields = (self._reward + _PRIOR_REWARD) / (expected + _PRIOR_REWARD)
        mean_cost = (self._steps.sum() + 1) / (self._tests.sum() + 1)
        costs = (self._steps + mean_cost) / (self._tests + 1)
        return np.asarray(self._usual * np.clip(yields, _LEAST, _MOST) / costs)

    def learn(self, arms: Array, steps: Array, reward: Array) -> None:
        """Takes the arm, the steps and the reward of each test."""
        kept, size = np.exp(-len(arms) / _MEMORY_TESTS), len(self._usual)
        self._tests = kept * self._tests + np.bincount(arms, minlength=size)
        # An episode that was refused at its reset has cost something too.
        self._steps = kept * self._steps + np.bincount(arms, np.maximum(steps, 1), size)
        self._reward = kept * self._reward + np.bincount(arms, reward, size)
