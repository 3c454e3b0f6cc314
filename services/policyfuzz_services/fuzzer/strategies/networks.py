"""Small torch networks that take all their randomness from a strategy's NumPy generator.

Campaigns share a process, so torch's global generator is never drawn from or seeded.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from policyfuzz_services.domain.batches import Array, Arrays

Network = TypeVar("Network", bound=nn.Module)


def use_one_thread() -> None:
    """Limits torch to one thread.

    The setting belongs to the calling thread, so call this before each piece of work.
    """
    torch.set_num_threads(1)


def tensor(values: Array) -> torch.Tensor:
    """Copies an array into a float32 tensor."""
    return torch.tensor(values, dtype=torch.float32)


def perceptron(*sizes: int) -> nn.Sequential:
    """Returns a multilayer perceptron with these layer sizes, and ReLUs between the layers."""
    layers = [(nn.Linear(*shape), nn.ReLU(inplace=True)) for shape in itertools.pairwise(sizes)]
    return nn.Sequential(*[layer for pair in layers for layer in pair][:-1])


def build_uninitialised(build: Callable[[], Network]) -> Network:
    """Builds a network whose weights have yet to be set."""
    with torch.device("meta"):
        network = build()
    return network.to_empty(device="cpu")


def build_initialised(build: Callable[[], Network], rng: np.random.Generator) -> Network:
    """Builds a network with torch's usual distribution of weights, drawn from `rng`."""
    network = build_uninitialised(build)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.reset_parameters()
        elif isinstance(layer, nn.Linear | nn.Conv1d | nn.LSTM):
            fan_in = layer.hidden_size if isinstance(layer, nn.LSTM) else layer.weight[0].numel()
            for weights in layer.parameters():
                weights.data = tensor(rng.uniform(-1, 1, weights.shape) / np.sqrt(fan_in))
    return network


def copy_weights(network: nn.Module) -> Arrays:
    """Returns a copy of a network's state dictionary as NumPy arrays."""
    return _to_arrays(network.state_dict())


def load_weights(network: Network, weights: Arrays) -> Network:
    """Sets a network's weights to those that `copy_weights` returned, and returns the network."""
    network.load_state_dict(_to_tensors(weights))
    return network


class Learner:
    """A network and its optimiser, saved together so that training goes on exactly."""

    def __init__(self, network: nn.Module, optimiser: torch.optim.Optimizer) -> None:
        self.network = network
        self.optimiser = optimiser

    def step(self, loss: torch.Tensor) -> None:
        """Takes one optimiser step on the gradient of `loss`."""
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()

    def get_state(self) -> dict[str, Any]:
        """Returns the network's weights and the optimiser's moments, for a checkpoint."""
        stored = self.optimiser.state_dict()["state"]
        moments = {index: _to_arrays(named) for index, named in stored.items()}
        return {"weights": copy_weights(self.network), "moments": moments}

    def set_state(self, state: dict[str, Any]) -> None:
        """Restores the weights and moments that `get_state` returned."""
        load_weights(self.network, state["weights"])
        moments = {index: _to_tensors(named) for index, named in state["moments"].items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})


def _to_arrays(named: dict[str, torch.Tensor]) -> Arrays:
    """Copies named tensors into NumPy arrays."""
    return {name: values.numpy().copy() for name, values in named.items()}


def _to_tensors(named: Arrays) -> dict[str, torch.Tensor]:
    """Copies named NumPy arrays into tensors."""
    return {name: torch.tensor(values) for name, values in named.items()}
