"""Estimates how much better than usual each step of an episode turned out."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.signal import lfilter
from stable_baselines3.common.torch_layers import create_mlp

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.jobs.repair.observations import decisions

_LAYERS = [128, 128]
_LEARNING_RATE = 1e-3
_BATCH = 256
_KEPT_SHARE, _LEAST_WEIGHT = 0.25, 0.2


class Steps(NamedTuple):
    rows: Array
    weights: torch.Tensor
    gains: torch.Tensor


class Critic:
    """Its own, since the agent's may be missing, and knows neither crashes nor the horizon."""

    def __init__(self, features: Array, discount: float, smoothing: float) -> None:
        self._mean, self._deviation = features.mean(axis=0), features.std(axis=0) + 1e-6
        self._discount, self._smoothing = discount, smoothing
        self._network = torch.nn.Sequential(*create_mlp(features.shape[1], 1, _LAYERS))
        self._optimiser = torch.optim.Adam(self._network.parameters(), _LEARNING_RATE, fused=True)

    def learn(self, paths: Trajectories, features: Array, rewards: Array) -> Steps:
        """Returns a sample of the decisions, with their advantages from before it saw them."""
        inputs = torch.from_numpy(np.clip((features - self._mean) / self._deviation, -10, 10))
        rows = decisions(paths)
        values, advantages = np.zeros(len(features)), np.zeros(len(features))
        with torch.no_grad():
            values[rows] = self._network(inputs[rows])[:, 0].numpy()
        fading = [1, -self._discount * self._smoothing]
        for span in paths.spans():
            surprises = rewards[span][1:] + self._discount * values[span][1:] - values[span][:-1]
            advantages[span][:-1] = lfilter([1], fading, surprises[::-1])[::-1]
        targets = torch.from_numpy(values + advantages).float()
        kept, weights, gains = sample_steps(torch.from_numpy(advantages[rows]).float())
        chosen = torch.from_numpy(rows)[kept]
        for batch in torch.randperm(len(kept)).split(_BATCH):
            self._optimiser.zero_grad()
            errors = self._network(inputs[chosen[batch]])[:, 0] - targets[chosen[batch]]
            (weights[batch] * errors.square()).mean().backward()
            self._optimiser.step()
        return Steps(chosen.numpy(), weights, gains)


def sample_steps(advantages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Draws steps by the size of their advantage, since most steps have almost no gradient.

    Returns:
        The steps, the weights that undo the bias of the draw, and their standardised advantages.
    """
    gains = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    sizes = gains.abs() / (gains.abs().mean() + 1e-8)
    chances = (_KEPT_SHARE * (sizes + _LEAST_WEIGHT)).clamp(max=1)
    kept = torch.bernoulli(chances).nonzero()[:, 0]
    return kept, chances.mean() / chances[kept], gains[kept]
