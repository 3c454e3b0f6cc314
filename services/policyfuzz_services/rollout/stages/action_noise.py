"""Puts a little noise on a policy's actions."""

import numpy as np

from policyfuzz_services.domain.actions import Actions
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.policy_noise import Noise
from policyfuzz_services.domain.spaces import ACTION_MASK, Spaces, TensorSpec
from policyfuzz_services.rollout.stages.stage import Stage


def default_noise(action: TensorSpec) -> float:
    """A choice cannot change a little, so it changes seldom, yet often enough to have an effect."""
    return 0.001 if action.kind == "box" else 0.01


class ActionNoise(Stage):
    def __init__(self, spaces: Spaces, seeds: Array, size: float) -> None:
        """`size` is the deviation as a share of a real range, or the chance of a random choice."""
        self._spec, self._size = spaces.action, size
        self._actions = Actions(self._spec)
        # Apart from the noise that a stochastic policy takes from the same seeds.
        self._noise = Noise(~seeds)
        low, high = self._spec.bounds()
        self._span = np.where(np.isfinite(high - low), high - low, 1.0)
        is_masked = spaces.action_mask and self._actions.is_choice
        self._masks = np.ones((len(seeds), sum(self._spec.choices)), bool) if is_masked else None

    def observe(self, rows: Array, observations: Arrays) -> Arrays:
        if self._masks is not None:
            self._masks[rows] = observations[ACTION_MASK]
        return observations

    def act(self, rows: Array, actions: Array) -> Array:
        spec = self._spec
        if spec.kind == "box":
            shift = self._noise.normal(rows, spec.size).reshape(actions.shape)
            return self._actions.from_values(actions + self._size * self._span * shift)
        if self._actions.is_choice:
            scores = self._noise.uniform(rows, sum(spec.choices))
            masks = None if self._masks is None else self._masks[rows]
            drawn = self._actions.from_scores(scores, masks)
        else:
            drawn = self._actions.from_values(self._noise.uniform(rows, spec.size).round())
        is_random = self._noise.uniform(rows, spec.size).reshape(actions.shape) < self._size
        return np.where(is_random, drawn, actions)
