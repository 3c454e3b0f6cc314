"""Adam in coordinates in which the inputs of every linear layer are uncorrelated.

A trained network's activations lie close to a few directions, and plain Adam mostly moves along
those, which changes the actions everywhere at once. Here a step can also single out the rare
states in which the agent goes wrong.
"""

from collections.abc import Callable

import torch

# As a share of the mean eigenvalue. It bounds the step in directions that no state has shown.
_DAMPING = 1e-3
_NEW_SHARE = 0.1
# A policy that is sure of its choices hardly changes, and would ask for ever larger steps.
_MOST_LEARNING_RATE = 1e-3


class WhitenedAdam:
    def __init__(self, network: torch.nn.Module, learning_rate: float) -> None:
        linear = (each for each in network.modules() if isinstance(each, torch.nn.Linear))
        self._network = network
        self._moves = {layer: _zeros_like(layer) for layer in linear}
        self._moments: dict[torch.nn.Module, torch.Tensor] = {}
        self._whiteners: dict[torch.nn.Linear, torch.Tensor] = {}
        self._adam = torch.optim.Adam(self._moves.values(), learning_rate, fused=True)

    def watch(self, forward: Callable[[], object]) -> None:
        """Updates the coordinates from the layers' inputs in one pass. Idle layers do not learn."""
        hooks = [layer.register_forward_pre_hook(self._record) for layer in self._moves]
        with torch.no_grad():
            forward()
        for hook in hooks:
            hook.remove()
        for layer in filter(self._moments.__contains__, self._moves):
            moment = self._moments[layer]
            # Damped first, since the many zero rows of dead units can keep eigh from converging.
            floor = _DAMPING * moment.diagonal().mean()
            values, vectors = torch.linalg.eigh(moment + floor * torch.eye(len(moment)))
            scales = values.rsqrt()
            # Symmetric, so that it changes little between calls and Adam's averages stay valid.
            self._whiteners[layer] = ((vectors * scales) @ vectors.T).float()

    def minimise(self, loss: torch.Tensor) -> None:
        self._network.zero_grad()
        loss.backward()
        learning = {k: v for k, v in self._whiteners.items() if k.weight.grad is not None}
        with torch.no_grad():
            for layer, whitener in learning.items():
                gradients = [each.grad for each in layer.parameters() if each.grad is not None]
                self._moves[layer].zero_().grad = torch.column_stack(gradients) @ whitener
            torch.nn.utils.clip_grad_norm_(self._moves.values(), 1.0)
            self._adam.step()
            for layer, whitener in learning.items():
                move = self._moves[layer] @ whitener
                layer.weight.add_(move[:, : layer.in_features])
                if layer.bias is not None:
                    layer.bias.add_(move[:, -1])

    def scale_steps(self, factor: float) -> None:
        group = self._adam.param_groups[0]
        group["lr"] = min(group["lr"] * factor, _MOST_LEARNING_RATE)

    def _record(self, layer: torch.nn.Module, given: tuple[torch.Tensor, ...]) -> None:
        rows = given[0].flatten(0, -2).double()
        if layer.bias is not None:
            rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
        moment = rows.T @ rows / len(rows)
        self._moments[layer] = self._moments.get(layer, moment).lerp(moment, _NEW_SHARE)


def _zeros_like(layer: torch.nn.Linear) -> torch.Tensor:
    """A weight matrix with the bias as one more column."""
    return torch.zeros(layer.out_features, layer.in_features + (layer.bias is not None))
