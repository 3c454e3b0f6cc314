"""Random network distillation: a state is novel where a predictor fails to imitate a target."""

import numpy as np
import torch
from torch import nn

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.fuzzer.models import networks

_HIDDEN, _OUTPUTS = 64, 16
_PENALTY = 1e-4
_STATES_PER_PASS = 4_096


class Curiosity:
    # The target never changes, and the same generator draws it again.
    saved = ("_predictor",)

    def __init__(self, state_size: int, learning_rate: float, rng: np.random.Generator) -> None:
        def build() -> nn.Module:
            return networks.perceptron(state_size, _HIDDEN, _OUTPUTS)

        self._learning_rate = learning_rate
        self._rng = rng
        self._target = networks.blank(build).requires_grad_(False)
        for name, values in self._target.named_parameters():
            normal = networks.tensor(rng.standard_normal(values.shape))
            values.copy_(normal) if name.endswith("weight") else values.zero_()
        predictor = networks.initialised(build, rng)
        optimiser = torch.optim.Adam(predictor.parameters(), fused=True)
        self._predictor = networks.Learner(predictor, optimiser)

    def observe(self, states: Array, lengths: Array) -> Array:
        """Returns each episode's mean error, and then takes one optimiser step on them all."""
        networks.use_one_thread()
        inputs = networks.tensor(states)
        if len(inputs) <= _STATES_PER_PASS:
            errors = learned = self._errors(inputs)
        else:
            with torch.no_grad():
                errors = torch.cat([self._errors(part) for part in inputs.split(_STATES_PER_PASS)])
            rows = self._rng.choice(len(inputs), _STATES_PER_PASS, replace=False)
            learned = self._errors(inputs[torch.from_numpy(rows)])
        norms = sum(weights.norm() for weights in self._predictor.network.parameters())
        # One step stands for as many as there are episodes.
        self._predictor.optimiser.param_groups[0]["lr"] = len(lengths) * self._learning_rate
        self._predictor.step(learned.mean() / _OUTPUTS + _PENALTY * norms)
        sums = np.add.reduceat(errors.detach().numpy(), np.cumsum(lengths) - lengths, dtype=float)
        return np.asarray(sums / lengths)

    def _errors(self, states: torch.Tensor) -> torch.Tensor:
        return torch.square(self._predictor.network(states) - self._target(states)).sum(dim=1)
