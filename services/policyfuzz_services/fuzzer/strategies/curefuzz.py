"""CureFuzz, and its curiosity model."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import nn

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.model import Count, Positive, Real
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.state import stored_keys
from policyfuzz_services.domain.statistics import RunningMoments
from policyfuzz_services.fuzzer.entries import SlotEntries
from policyfuzz_services.fuzzer.strategies import networks, slot_search
from policyfuzz_services.fuzzer.strategy import Context, Share

_HIDDEN, _OUTPUTS = 64, 16
_PENALTY = 1e-4
_STATES_PER_PASS = 4_096


class CureFuzzSettings(slot_search.SlotSettings):
    """The settings of `curefuzz`."""

    standardise: bool = True
    """Scales states and returns by the first initial phase's statistics."""
    return_weight: Annotated[Real, Field(ge=0)] = 1.0
    """A parent weighs exp(-return_weight * return) plus its divergence."""
    novel_above: Positive | None = None
    """The curiosity that admits a child. None uses `outlier_share`."""
    far_above: Positive | None = None
    """Likewise for the divergence, the distance from its parent's final state."""
    outlier_share: Share = 0.1
    """A value is high if it is in this top share of the last 1,000."""
    learning_rate: Annotated[Positive, Field(le=1)] = 1e-4
    """For one episode; a group's step is as many times larger."""
    group_size: Count = 32
    """Episodes scored before each optimiser step."""


class CureFuzz(slot_search.SlotSearch[CureFuzzSettings]):
    """Mutates inputs of low, unstable return first, and keeps novel or divergent children."""

    settings_type = CureFuzzSettings
    saved = stored_keys(
        curiosity="_curiosity", states="_states", returns="_returns", novel="_novel", far="_far"
    )
    only_passes_start = False

    def __init__(self, context: Context, settings: CureFuzzSettings) -> None:
        """Builds the curiosity networks, and the detectors of novel and divergent episodes."""
        super().__init__(context, settings)
        state_size = context.environment.state_size
        self._curiosity = Curiosity(state_size, settings.learning_rate, self.rng)
        self._states, self._returns = RunningMoments(), RunningMoments()
        self._novel = slot_search.OutlierDetector(settings.novel_above, settings.outlier_share)
        self._far = slot_search.OutlierDetector(settings.far_above, settings.outlier_share)

    def learn_corpus(self, entries: SlotEntries, paths: Trajectories, first: bool) -> None:
        """Trains curiosity on initial episodes; the first also set the standardisation."""
        if first and self.settings.standardise:
            self._states.add(paths.states)
            self._returns.add(entries.returns)
        self._mark_novel(paths)

    def weigh_probed(self, entries: SlotEntries, probes: SlotEntries) -> Array:
        """Returns each input's log energy, using how far its probe mutant diverged from it."""
        divergences = self._divergence(entries, probes)
        self._far.observe(divergences)
        return self._log_energy(entries, divergences)

    def assess(
        self, parents: SlotEntries, children: SlotEntries, paths: Trajectories
    ) -> tuple[Array, Array]:
        """Marks the children that are novel or far from their parents, and gives log energies."""
        divergences = self._divergence(parents, children)
        unusual = self._mark_novel(paths) | self._far.observe(divergences)
        return unusual, self._log_energy(children, divergences)

    def _mark_novel(self, paths: Trajectories) -> Array:
        """Marks the novel trajectories, and trains on them all."""
        novel = []
        for group in slot_search.split_trajectories(paths, self.settings.group_size):
            states = self._states.standardise(group.states)
            novel.append(self._novel.observe(self._curiosity.observe(states, group.lengths)))
        return np.concatenate(novel)

    def _divergence(self, first: SlotEntries, second: SlotEntries) -> Array:
        """Returns the distance between the standardised final states of each pair of entries."""
        ends = [self._states.standardise(entries.final_states) for entries in (first, second)]
        return np.asarray(np.linalg.norm(ends[0] - ends[1], axis=1))

    def _log_energy(self, entries: SlotEntries, divergences: Array) -> Array:
        """Returns each entry's log selection weight, from its return and its divergence."""
        exponents = -self.settings.return_weight * self._returns.standardise(entries.returns)
        return np.asarray(np.logaddexp(exponents, slot_search.log_weights_of(divergences)))


class Curiosity:
    """Random network distillation: a state is novel where a predictor fails to imitate a target."""

    # The target never changes, and the same generator draws it again.
    saved = stored_keys(predictor="_predictor")

    def __init__(self, state_size: int, learning_rate: float, rng: np.random.Generator) -> None:
        """Builds a fixed random target network, and a predictor that learns to imitate it."""

        def build() -> nn.Module:
            """Builds a network of the shape that the target and the predictor share."""
            return networks.perceptron(state_size, _HIDDEN, _OUTPUTS)

        self._learning_rate = learning_rate
        self._rng = rng
        self._target = networks.build_uninitialised(build).requires_grad_(False)
        for name, values in self._target.named_parameters():
            normal = networks.tensor(rng.standard_normal(values.shape))
            if name.endswith("weight"):
                values.copy_(normal)
            else:
                values.zero_()
        predictor = networks.build_initialised(build, rng)
        optimiser = torch.optim.Adam(predictor.parameters(), fused=True)
        self._predictor = networks.Learner(predictor, optimiser)

    def observe(self, states: Array, lengths: Array) -> Array:
        """Returns each episode's mean prediction error, and then takes one optimiser step."""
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
        """Returns the squared error of the predictor against the target network for each state."""
        return torch.square(self._predictor.network(states) - self._target(states)).sum(dim=1)
