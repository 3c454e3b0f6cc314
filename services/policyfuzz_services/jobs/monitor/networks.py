"""The monitors' two networks, and their training.

`EarlyWarningNet`, the default, learns from the steps well before each crash. `TodyNet` is the
study's classifier: temporal graph convolutions over a window of 25 steps.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn
from torch.nn import functional

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.jobs.monitor.models import TrainingOptions
from policyfuzz_services.monitor.model import JoinedEpisodes

EARLY_WINDOW = 17
_LAGS = (0, 3, 8, 16)
_LAYERS = [256, 128]
_LEARNING_RATE, _WEIGHT_DECAY, _INPUT_NOISE = 2e-3, 0.05, 0.2
_UPDATES_PER_EPOCH, _EPISODES_PER_BATCH = 100, 32
# A pass is judged by its riskiest steps, which are sought among all its steps once an epoch.
_RISKY_STEPS, _RANDOM_STEPS, _CRASH_STEPS = 4, 8, 12
_ALL_STEPS_LOSS_WEIGHT = 0.5
# In units of the lead. Much earlier, most crashes still look like passes.
_WARNING_SPAN = (0.8, 1.6)

# TodyNet's published settings.
_SLICES = 4
_PADDING = (1, 2)
_KERNELS = (9, 5, 3)
_CHANNELS = (1, 64, 128, 256)
_POOLED_SHARE = 0.2
_DROPOUT = 0.5
_TODYNET_DECAY, _PLATEAU_PATIENCE = 1e-4, 50


class EarlyWarningNet(nn.Module):
    """A small perceptron on four recent steps, normalised as in the training episodes."""

    def __init__(self, training: JoinedEpisodes) -> None:
        """Builds the layers, and takes the inputs' scaling from the training episodes."""
        super().__init__()
        rows = torch.from_numpy(training.rows)
        self._mean, self._deviation = rows.mean(0), rows.std(0) + 1e-6
        self._longest = float(training.lengths.max())
        self._places = torch.tensor([EARLY_WINDOW - 1 - lag for lag in _LAGS])
        self.layers = nn.Sequential(*create_mlp(len(_LAGS) * rows.shape[1] + 1, 1, _LAYERS))

    def forward(self, rows: Tensor, steps: Tensor) -> Tensor:
        """Returns the logit of a coming crash, for windows and the numbers of their last steps."""
        inputs = ((rows[:, self._places] - self._mean) / self._deviation).clamp(-8, 8).flatten(1)
        if self.training:
            inputs = inputs + _INPUT_NOISE * torch.randn_like(inputs)
        clock = 4 * (steps[:, None] / self._longest).clamp(max=1) - 2
        logits: Tensor = self.layers(torch.cat([inputs, clock], dim=1))
        return logits[:, 0]


def fit_early_warning(
    crashes: Sequence[Array],
    passes: Sequence[Array],
    lead: int,
    epochs: int,
    progress: Callable[[float], None],
) -> EarlyWarningNet:
    """Trains a network to give one alarm `lead` steps before each crash, and none in a pass.

    Each crash must have more than `lead` rows.
    """
    nearest, furthest = (round(share * lead) for share in _WARNING_SPAN)
    joined = JoinedEpisodes([*crashes, *passes])
    lengths = joined.lengths
    network, rng = EarlyWarningNet(joined), np.random.default_rng(int(torch.randint(2**31, ())))
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * _UPDATES_PER_EPOCH)

    def logits_at(episodes: Array, steps: Array) -> Tensor:
        """Returns the network's logits at a row of steps in each of these episodes."""
        windows = joined.windows(np.repeat(episodes, steps.shape[1]), steps.ravel(), EARLY_WINDOW)
        flat: Tensor = network(torch.from_numpy(windows), torch.tensor(steps.ravel()).float())
        return flat.view(steps.shape)

    for epoch in range(epochs):
        progress(epoch / epochs)
        network.eval()
        candidates = len(crashes) + rng.permutation(len(passes))[: _UPDATES_PER_EPOCH * 16]
        with torch.no_grad():
            risks = [logits_at(n[None], np.arange(lengths[n])[None])[0] for n in candidates]
        riskiest = np.array([np.resize(r.argsort(descending=True), _RISKY_STEPS) for r in risks])
        priorities = torch.stack([risk.max() for risk in risks]).sigmoid().double().numpy() + 0.1
        chances = priorities / priorities.sum()
        network.train()
        for _ in range(_UPDATES_PER_EPOCH):
            crashing = rng.integers(len(crashes), size=_EPISODES_PER_BATCH)
            leads = rng.integers(nearest, furthest + 1, size=(len(crashing), _CRASH_STEPS))
            crash_logits = logits_at(crashing, np.maximum(lengths[crashing, None] - 1 - leads, 0))
            drawn = rng.choice(len(candidates), _EPISODES_PER_BATCH, p=chances)
            passing = candidates[drawn]
            anywhere = rng.integers(lengths[passing, None], size=(len(passing), _RANDOM_STEPS))
            pass_logits = logits_at(passing, np.hstack([riskiest[drawn], anywhere]))
            optimiser.zero_grad()
            (_episode_loss(crash_logits, sign=-1) + _episode_loss(pass_logits, sign=1)).backward()
            optimiser.step()
            schedule.step()
    return network


class TodyNet(nn.Module):
    """A graph network in which each feature of a window is a node.

    Inside, tensors are [batch, nodes, time, channels]: with the channels last, nearly all the work
    is matrix products that need no copy.
    """

    def __init__(self, features: int) -> None:
        """Builds the learnt graphs over `features` nodes, the blocks and the output layer."""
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
        """Returns the logit of a crash less that of a pass, for [batch, steps, features]."""
        signal, edges = functional.pad(steps.transpose(1, 2), _PADDING)[..., None], self.edges
        for block in self.blocks:
            signal, edges = block(signal, edges)
        logits: Tensor = self.head(signal.mean(dim=(1, 2)))
        return logits[:, 1] - logits[:, 0]


def fit_todynet(
    windows: Tensor, crashed: Tensor, options: TrainingOptions, progress: Callable[[float], None]
) -> TodyNet:
    """Trains TodyNet to tell the windows of crashes from those of passes."""
    epochs, batch_size, step_size = options.epochs, options.batch_size, options.learning_rate
    assert epochs and batch_size and step_size
    network = TodyNet(windows.shape[2])
    optimiser = torch.optim.Adam(network.parameters(), step_size, weight_decay=_TODYNET_DECAY)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, "max", 0.5, _PLATEAU_PATIENCE)
    for epoch in range(epochs):
        batches, correct = torch.randperm(len(windows)).split(batch_size), 0
        for number, batch in enumerate(batches):
            progress((epoch + number / len(batches)) / epochs)
            logits = network(windows[batch])
            optimiser.zero_grad()
            functional.binary_cross_entropy_with_logits(logits, crashed[batch].float()).backward()
            optimiser.step()
            correct += int(((logits > 0) == crashed[batch]).sum())
        plateau.step(correct)
    return network


class _Block(nn.Module):
    """One layer of TodyNet: a convolution over time, one over the graph, and pooling of nodes."""

    def __init__(self, kernel: int, channels: tuple[int, int], nodes: tuple[int, int]) -> None:
        """Builds the layers. `channels` and `nodes` each give the size before and after."""
        super().__init__()
        width = channels[1]
        self.over_time = nn.Conv2d(*channels, (1, kernel), padding=(0, kernel // 2))
        self.epsilon = nn.Parameter(torch.zeros(()))
        self.per_slice = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(_SLICES))
        self.pool = nn.Conv2d(*nodes, (kernel, 1), padding=(kernel // 2, 0))
        self.tap_weights = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(kernel, 1)))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, signal: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the signal and the adjacency matrices of the pooled graph."""
        signal = _channels_last(self.over_time(_channels_first(signal)))
        signal = self.pool(self._graph_convolution(signal, edges))
        signal = functional.relu(_channels_last(self.norm(_channels_first(signal))))
        assignment = (self.pool.weight[..., 0] @ self.tap_weights)[..., 0]
        signal = functional.dropout(signal, _DROPOUT, self.training)
        return signal, assignment @ edges @ assignment.T

    def _graph_convolution(self, signal: Tensor, edges: Tensor) -> Tensor:
        """Mixes each node with its neighbours, and with itself in the previous slice of time."""
        scale = edges.sum(dim=2).clamp(min=1).rsqrt()
        self_loops = (1 + self.epsilon) * torch.eye(edges.shape[1])
        mixing = self_loops + scale[:, :, None] * edges * scale[:, None, :]
        slices, mapped = signal.chunk(_SLICES, dim=2), []
        for index, linear in enumerate(self.per_slice):
            mixed = (mixing[index] @ slices[index].flatten(2)).view_as(slices[index])
            mapped.append(linear(mixed + slices[index - 1] if index else mixed))
        return torch.cat(mapped, dim=2)


def _episode_loss(logits: Tensor, sign: int) -> Tensor:
    """Returns the cross-entropy of each episode's peak logit, plus half that of all its steps.

    `sign` is -1 for crashes and 1 for passes.
    """
    of_peaks = functional.softplus(sign * logits.amax(1)).mean()
    return of_peaks + _ALL_STEPS_LOSS_WEIGHT * functional.softplus(sign * logits).mean()


def _strongest_edges(weights: Tensor) -> Tensor:
    """Returns each slice's adjacency matrix of its heaviest edges: one per node, and no loops."""
    nodes = weights.shape[1]
    flat = weights.masked_fill(torch.eye(nodes, dtype=torch.bool), -torch.inf).flatten(1)
    return torch.zeros_like(flat).scatter(1, flat.topk(nodes).indices, 1.0).view_as(weights)


def _channels_first(signal: Tensor) -> Tensor:
    """Returns [batch, nodes, time, channels] as [batch, channels, nodes, time]."""
    return signal.permute(0, 3, 1, 2)


def _channels_last(signal: Tensor) -> Tensor:
    """Returns [batch, channels, nodes, time] as [batch, nodes, time, channels]."""
    return signal.permute(0, 2, 3, 1)
