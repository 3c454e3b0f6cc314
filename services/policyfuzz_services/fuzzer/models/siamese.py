"""Networks that say whether two episodes will end alike, from how they began."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.fuzzer.models.networks import perceptron

COMPACT_STEPS = 20
_SUBSETS = 3
_FILTERS = (256, 256, 128)
_MEMORY = 256


class Siamese(nn.Module):
    """The encoder takes prefixes of shape (episodes, steps, state size)."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """Returns the logit that the episodes of two embeddings have the same outcome."""
        return torch.squeeze(self.head((first - second).abs()), -1)


def compact(steps: int, state_size: int) -> Siamese:
    encoder = nn.Sequential(nn.Flatten(), perceptron(steps * state_size, 128, 64))
    return Siamese(encoder, perceptron(64, 64, 1))


def full(subsets: Array, state_size: int, kernel_sizes: Sequence[int]) -> Siamese:
    return Siamese(_FullEncoder(subsets, state_size, kernel_sizes), perceptron(300, 512, 256, 1))


def draw_subsets(state_size: int, rng: np.random.Generator) -> Array:
    """Returns the channels that each convolutional branch of the full encoder reads."""
    size = max(1, 2 * state_size // 3)
    return np.stack([rng.permutation(state_size)[:size] for _ in range(_SUBSETS)])


class _FullEncoder(nn.Module):
    """Convolutions over random subsets of the channels, beside an LSTM; both run over time."""

    def __init__(self, subsets: Array, state_size: int, kernel_sizes: Sequence[int]) -> None:
        super().__init__()
        self._subsets: list[list[int]] = subsets.tolist()
        channels = (subsets.shape[1], *_FILTERS)

        def convolution(layer: int) -> nn.Module:
            return nn.Sequential(
                nn.Conv1d(channels[layer], channels[layer + 1], kernel_sizes[layer]),
                nn.BatchNorm1d(channels[layer + 1]),
                nn.LeakyReLU(),
            )

        self.own = nn.ModuleList(convolution(0) for _ in subsets)
        self.shared = nn.Sequential(convolution(1), convolution(2))
        self.memory = nn.LSTM(state_size, _MEMORY, batch_first=True)
        self.mapping = nn.Sequential(
            nn.Linear(len(subsets) * _FILTERS[-1] + _MEMORY, 500),
            nn.BatchNorm1d(500),
            nn.LeakyReLU(),
            nn.Linear(500, 300),
        )

    def forward(self, prefixes: torch.Tensor) -> torch.Tensor:
        by_channel = prefixes.transpose(1, 2)
        branches = [
            own(by_channel[:, subset]) for own, subset in zip(self.own, self._subsets, strict=True)
        ]
        # In one pass, so that the shared batch norms train on the statistics they later use.
        features = self.shared(torch.cat(branches)).mean(dim=2).chunk(len(branches))
        remembered = self.memory(prefixes)[0].mean(dim=1)
        embeddings: torch.Tensor = self.mapping(torch.cat([*features, remembered], dim=1))
        return embeddings
