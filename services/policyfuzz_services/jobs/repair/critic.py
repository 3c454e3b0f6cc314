"""Estimates how much better than usual each step of an episode turned out."""

import numpy as np
import torch
from scipy.signal import lfilter
from stable_baselines3.common.torch_layers import create_mlp

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.jobs.repair.observations import decisions

_LAYERS = [128, 128]
_LEARNING_RATE = 1e-3
_BATCH = 512


class Critic:
    """Its own, since the agent's may be missing, and knows neither crashes nor the horizon."""

    def __init__(self, features: Array, discount: float, smoothing: float) -> None:
        self._mean, self._deviation = features.mean(axis=0), features.std(axis=0) + 1e-6
        self._discount, self._smoothing = discount, smoothing
        self._network = torch.nn.Sequential(*create_mlp(features.shape[1], 1, _LAYERS))
        self._optimiser = torch.optim.Adam(self._network.parameters(), _LEARNING_RATE, fused=True)

    def learn(self, paths: Trajectories, features: Array, rewards: Array) -> Array:
        """Returns the generalised advantage of each decision, from before it saw these episodes."""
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
        for batch in torch.from_numpy(rows)[torch.randperm(len(rows))].split(_BATCH):
            self._optimiser.zero_grad()
            (self._network(inputs[batch])[:, 0] - targets[batch]).square().mean().backward()
            self._optimiser.step()
        return np.asarray(advantages[rows])
