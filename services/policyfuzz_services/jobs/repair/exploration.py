"""Any policy as a distribution over actions: its own choice, plus noise of a size that we set.

Policies of all algorithms then learn by one rule, deterministic ones and Q-functions included.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy.optimize import brentq

from policyfuzz_services.agent.bundle import NOISE_INPUT, Bundle
from policyfuzz_services.agent.conversion.sb3_export import Actor, trace_actor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy

Inputs = dict[str, torch.Tensor]

# Its share of half an action's range, or of the choices made.
_NOISE = 0.25
_LOG_TEMPERATURES = (-20.0, 20.0)


def tensors(inputs: Arrays, rows: Array | slice) -> Inputs:
    return {name: torch.from_numpy(each[rows]) for name, each in inputs.items()}


class Explorer(torch.nn.Module, ABC):
    """`centres` are mean actions in units of the noise, or else log-probabilities of choices."""

    def __init__(self, trainable: TrainablePolicy) -> None:
        super().__init__()
        self._trainable = trainable
        self._actor = Actor(trainable.policy, trainable.spaces)
        self.policy = trainable.policy
        self.extra_inputs: dict[str, tuple[int, ...]] = {}

    @staticmethod
    def of(trainable: TrainablePolicy, usual: Arrays) -> "Explorer":
        """`usual` are the network's inputs in some of the agent's episodes."""
        if trainable.spaces.action.kind == "box":
            return _Gaussian(trainable, _NOISE)
        return _Boltzmann(trainable, _NOISE, tensors(usual, slice(None)))

    def bundle(self) -> Bundle:
        """The explorer as workers can run it."""
        return self._trainable.with_graph(trace_actor(self, self._trainable.spaces))

    @abstractmethod
    def centres(self, inputs: Inputs) -> torch.Tensor: ...

    @abstractmethod
    def log_chance(self, centres: torch.Tensor, actions: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """The Kullback-Leibler divergence between two sets of centres, row by row."""

    def _outputs(self, inputs: Inputs) -> torch.Tensor:
        seen = [inputs[spec.name] for spec in self._trainable.spaces.observations]
        no_noise = [torch.zeros(()) for _ in self._actor.extra_inputs]
        outputs: torch.Tensor = self._actor(*seen, *no_noise)[0]
        return outputs

    def _named(self, given: tuple[torch.Tensor, ...]) -> Inputs:
        names = [spec.name for spec in self._trainable.spaces.observations]
        return dict(zip([*names, *self.extra_inputs], given, strict=True))


class _Gaussian(Explorer):
    def __init__(self, trainable: TrainablePolicy, exploration: float) -> None:
        super().__init__(trainable)
        action = trainable.spaces.action
        self.extra_inputs = {NOISE_INPUT: (action.size,)}
        self._low, self._high = (
            torch.tensor(bound.ravel(), dtype=torch.float32) for bound in action.bounds()
        )
        self._deviation = torch.tensor(exploration * half_range(action), dtype=torch.float32)

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        inputs = self._named(given)
        return self._outputs(inputs) + self._deviation * inputs[NOISE_INPUT]

    def centres(self, inputs: Inputs) -> torch.Tensor:
        return self._outputs(inputs) / self._deviation

    def log_chance(self, centres: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        actions = actions.flatten(1)
        offsets = actions / self._deviation - centres
        # An action at a bound stands for all the draws that were clipped to it.
        side = (actions >= self._high).float() - (actions <= self._low).float()
        tails = torch.special.log_ndtr(-side * offsets)
        return torch.where(side != 0, tails, -0.5 * offsets**2).sum(1)

    def divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return 0.5 * (old - new).square().sum(1)


class _Boltzmann(Explorer):
    def __init__(self, trainable: TrainablePolicy, exploration: float, inputs: Inputs) -> None:
        super().__init__(trainable)
        self._choices = trainable.spaces.action.choices
        with torch.no_grad():
            groups = self._outputs(inputs).double().split(self._choices, dim=1)

        def excess(log_temperature: float) -> float:
            best = [(group / np.exp(log_temperature)).softmax(1).amax(1) for group in groups]
            return 1 - float(torch.stack(best).mean()) - exploration

        coldest, hottest = _LOG_TEMPERATURES
        reachable = excess(coldest) < 0 < excess(hottest)
        self._temperature = float(np.exp(brentq(excess, coldest, hottest))) if reachable else 1.0

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        return self._outputs(self._named(given)) / self._temperature

    def centres(self, inputs: Inputs) -> torch.Tensor:
        groups = (self._outputs(inputs) / self._temperature).split(self._choices, dim=1)
        return torch.cat([group.log_softmax(1) for group in groups], dim=1)

    def log_chance(self, centres: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        first = torch.tensor(np.cumsum([0, *self._choices[:-1]]))
        lowest = torch.tensor(self._trainable.spaces.action.bounds()[0].ravel()).long()
        return centres.gather(1, actions.reshape(len(actions), -1).long() - lowest + first).sum(1)

    def divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return (old.exp() * (old - new)).sum(1)


def half_range(action: TensorSpec) -> np.ndarray:
    """The unit in which continuous actions are compared; 1 where there are no two bounds."""
    low, high = action.bounds()
    half = (high - low).ravel() / 2
    return np.where(np.isfinite(half) & (half > 0), half, 1.0)
