"""A denoising diffusion model of points in [-1, 1]^n."""

import numpy as np
import torch

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.fuzzer.models import networks

_LEVELS = 25
_BETAS = np.linspace(np.sqrt(0.0004), np.sqrt(0.5), _LEVELS) ** 2
_SIGNAL = np.cumprod(1 - _BETAS)
_ANGLES = np.arange(_LEVELS)[:, None] / 10_000 ** (np.arange(8) / 8)
_TIME_CODES = np.hstack([np.sin(_ANGLES), np.cos(_ANGLES)])
_HIDDEN = (256, 512, 256)
_WEIGHT_DECAY = 0.01


class Diffusion:
    saved = ("_learner",)

    def __init__(self, size: int, learning_rate: float, rng: np.random.Generator) -> None:
        self._size = size
        self._rng = rng
        sizes = (size + _TIME_CODES.shape[1], *_HIDDEN, size)
        network = networks.initialised(lambda: networks.perceptron(*sizes), rng)
        optimiser = torch.optim.AdamW(
            network.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
        )
        self._learner = networks.Learner(network, optimiser)

    def train(self, points: Array, weights: Array, steps: int, batch: int) -> None:
        """Learns to predict the noise on the points, each one's error times its weight."""
        networks.use_one_thread()
        for _ in range(steps):
            rows = self._rng.integers(len(points), size=batch)
            levels = self._rng.integers(_LEVELS, size=batch)
            noise = self._rng.standard_normal((batch, self._size))
            signal = _SIGNAL[levels, None]
            noisy = np.sqrt(signal) * points[rows] + np.sqrt(1 - signal) * noise
            errors = torch.square(self._predict(noisy, levels) - networks.tensor(noise))
            self._learner.step((errors * networks.tensor(weights[rows, None])).mean())

    def sample(self, count: int) -> Array:
        networks.use_one_thread()
        points = self._rng.standard_normal((count, self._size))
        for level in reversed(range(_LEVELS)):
            with torch.no_grad():
                noise = self._predict(points, np.full(count, level)).numpy()
            beta = _BETAS[level]
            points = (points - beta * noise / np.sqrt(1 - _SIGNAL[level])) / np.sqrt(1 - beta)
            if level:
                points += np.sqrt(beta) * self._rng.standard_normal(points.shape)
        return points

    def _predict(self, noisy: Array, levels: Array) -> torch.Tensor:
        inputs = networks.tensor(np.hstack([noisy, _TIME_CODES[levels]]))
        noise: torch.Tensor = self._learner.network(inputs)
        return noise
