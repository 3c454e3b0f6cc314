"""TodyNet, the study's classifier: temporal graph convolutions over a window of 25 steps."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_SLICES = 4
_PADDING = (1, 2)
_KERNELS = (9, 5, 3)
_CHANNELS = (1, 64, 128, 256)
_POOLED_SHARE = 0.2
_DROPOUT = 0.5
_WEIGHT_DECAY, _PATIENCE = 1e-4, 50


class TodyNet(nn.Module):
    """Maps [batch, steps, features] to the logit of a crash less that of a pass.

    Each feature is a node. Inside, tensors are [batch, nodes, time, channels]: with the channels
    last, nearly all the work is matrix products that need no copy.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        nodes = [max(1, round(features * (1 - _POOLED_SHARE * depth))) for depth in range(4)]
        # Choosing the strongest edges passes no gradient back, so these stay as they are drawn.
        self.sources = nn.Parameter(nn.init.xavier_uniform_(torch.empty(_SLICES, features, 1)))
        self.targets = nn.Parameter(nn.init.xavier_uniform_(torch.empty(_SLICES, 1, features)))
        self.register_buffer("edges", _strongest_edges((self.sources @ self.targets).detach()))
        sizes = zip(_KERNELS, itertools.pairwise(_CHANNELS), itertools.pairwise(nodes), strict=True)
        self.blocks = nn.ModuleList(_Block(*size) for size in sizes)
        self.head = nn.Linear(_CHANNELS[-1], 2)

    def forward(self, steps: Tensor) -> Tensor:
        signal, edges = functional.pad(steps.transpose(1, 2), _PADDING)[..., None], self.edges
        for block in self.blocks:
            signal, edges = block(signal, edges)
        logits: Tensor = self.head(signal.mean(dim=(1, 2)))
        return logits[:, 1] - logits[:, 0]


def fit(
    windows: Tensor,
    crashed: Tensor,
    epochs: int,
    batch_size: int,
    learning_rate: float,
    progress: Callable[[float], None],
) -> TodyNet:
    """Returns the last epoch's network."""
    network = TodyNet(windows.shape[2])
    optimiser = torch.optim.Adam(network.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.5, _PATIENCE)
    for epoch in range(epochs):
        batches, right = torch.randperm(len(windows)).split(batch_size), 0
        for number, batch in enumerate(batches):
            progress((epoch + number / len(batches)) / epochs)
            logits = network(windows[batch])
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, crashed[batch].float()).backward()
            optimiser.step()
            right += int(((logits > 0) == crashed[batch]).sum())
        plateau.step(right)
    return network


def _strongest_edges(weights: Tensor) -> Tensor:
    """For each slice, as many edges as there are nodes, none from a node to itself."""
    nodes = weights.shape[1]
    flat = weights.masked_fill(torch.eye(nodes, dtype=torch.bool), -torch.inf).flatten(1)
    return torch.zeros_like(flat).scatter(1, flat.topk(nodes).indices, 1.0).view_as(weights)


class _Block(nn.Module):
    def __init__(self, kernel: int, channels: tuple[int, int], nodes: tuple[int, int]) -> None:
        super().__init__()
        width = channels[1]
        self.over_time = nn.Conv2d(*channels, (1, kernel), padding=(0, kernel // 2))
        self.epsilon = nn.Parameter(torch.zeros(()))
        self.per_slice = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(_SLICES))
        self.pool = nn.Conv2d(*nodes, (kernel, 1), padding=(kernel // 2, 0))
        self.tap_weights = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(kernel, 1)))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, signal: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        signal = _channels_last(self.over_time(_channels_first(signal)))
        signal = self.pool(self._graph_step(signal, edges))
        signal = functional.relu(_channels_last(self.norm(_channels_first(signal))))
        assignment = (self.pool.weight[..., 0] @ self.tap_weights)[..., 0]
        return functional.dropout(
            signal, _DROPOUT, self.training
        ), assignment @ edges @ assignment.T

    def _graph_step(self, signal: Tensor, edges: Tensor) -> Tensor:
        scale = edges.sum(dim=2).clamp(min=1).rsqrt()
        own = (1 + self.epsilon) * torch.eye(edges.shape[1])
        mixing = own + scale[:, :, None] * edges * scale[:, None, :]
        slices, mapped = signal.chunk(_SLICES, dim=2), []
        for index, linear in enumerate(self.per_slice):
            mixed = (mixing[index] @ slices[index].flatten(2)).view_as(slices[index])
            mapped.append(linear(mixed + slices[index - 1] if index else mixed))
        return torch.cat(mapped, dim=2)


def _channels_first(signal: Tensor) -> Tensor:
    return signal.permute(0, 3, 1, 2)


def _channels_last(signal: Tensor) -> Tensor:
    return signal.permute(0, 2, 3, 1)
