"""Any policy as a distribution over actions, and recorded episodes as a policy's inputs.

The distribution is the policy's own choice plus noise of a fixed size. Policies of all algorithms
then learn by one rule, deterministic ones and Q-functions included.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from typing import TypeAlias

import numpy as np
import torch
from scipy.optimize import brentq

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.sb3_export import Actor, trace_actor
from policyfuzz_services.agent.ports import NOISE_INPUT
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Trajectories
from policyfuzz_services.domain.services import Agent, PolicyStart
from policyfuzz_services.domain.spaces import Spaces, TensorSpec
from policyfuzz_services.domain.spec import PolicySpec
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy

Inputs: TypeAlias = dict[str, torch.Tensor]
"""A batch of the policy network's inputs, by the name of the observation."""

# As a share of half an action's range, or of the choices made.
_NOISE_SHARE = 0.25
_LOG_TEMPERATURES = (-20.0, 20.0)


class ExplorationPolicy(torch.nn.Module, ABC):
    """The agent's policy with exploration noise, which shares its weights.

    A distribution's "parameters" are its mean actions in units of the noise, or for discrete
    actions the log probabilities of the choices.
    """

    def __init__(self, trainable: TrainablePolicy) -> None:
        super().__init__()
        self._trainable = trainable
        self._actor = Actor(trainable.policy, trainable.spaces)
        self.policy = trainable.policy
        self.extra_inputs: dict[str, tuple[int, ...]] = {}

    def to_bundle(self) -> Bundle:
        """Returns the policy, with its noise, in the form that workers run."""
        return self._trainable.bundle_for_graph(trace_actor(self, self._trainable.spaces))

    @abstractmethod
    def distribution(self, inputs: Inputs) -> torch.Tensor:
        """Returns the parameters of the action distribution for each row of inputs."""

    @abstractmethod
    def log_prob(self, distribution: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Returns each action's log probability under its row's distribution, up to a constant."""

    @abstractmethod
    def kl_divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Returns the Kullback-Leibler divergence between two distributions, row by row."""

    def _actor_outputs(self, inputs: Inputs) -> torch.Tensor:
        """Returns the agent's noiseless actions, or its scores for discrete choices."""
        observations = [inputs[spec.name] for spec in self._trainable.spaces.observations]
        no_noise = [torch.zeros(()) for _ in self._actor.extra_inputs]
        outputs: torch.Tensor = self._actor(*observations, *no_noise)[0]
        return outputs

    def _name_inputs(self, positional: tuple[torch.Tensor, ...]) -> Inputs:
        """Returns the arguments of `forward` by name: the observations, and then any noise."""
        names = [spec.name for spec in self._trainable.spaces.observations]
        return dict(zip([*names, *self.extra_inputs], positional, strict=True))


def build_exploration_policy(trainable: TrainablePolicy, typical: Arrays) -> ExplorationPolicy:
    """Returns the policy with Gaussian noise, or a Boltzmann policy for discrete actions.

    `typical` are the network's inputs in some of the agent's episodes, which set the temperature.
    """
    if trainable.spaces.action.kind == "box":
        return _GaussianPolicy(trainable)
    return _BoltzmannPolicy(trainable, to_tensors(typical, slice(None)))


def half_range(action: TensorSpec) -> Array:
    """Returns half the range of each continuous action; 1 where it lacks a bound."""
    low, high = action.bounds()
    half = (high - low).ravel() / 2
    return np.where(np.isfinite(half) & (half > 0), half, 1.0)


def to_tensors(inputs: Arrays, rows: Array | slice) -> Inputs:
    """Returns some rows of each array as a tensor."""
    return {name: torch.from_numpy(array[rows]) for name, array in inputs.items()}


def decision_rows(trajectories: Trajectories) -> Array:
    """Returns the rows of the states in which the policy acted, which are all but the last ones.

    The action and its reward are in the next row.
    """
    last_rows = trajectories.starts + trajectories.lengths - 1
    return np.delete(np.arange(len(trajectories.states)), last_rows)


def network_inputs(trajectories: Trajectories, spaces: Spaces, bundle: Bundle) -> Arrays:
    """Returns each state's observation after the bundle's normalisation and frame stack."""
    assert bundle.description.spaces
    shapes = {spec.name: spec.shape for spec in bundle.description.spaces.observations}
    preprocessors = [
        Preprocessor(spec, bundle, shapes[spec.name])
        for spec in spaces.observations
        if spec.name in shapes
    ]
    count = len(trajectories.states)
    inputs = {p.name: np.zeros((count, *p.shape), dtype=np.float32) for p in preprocessors}
    for episodes, rows, observations in _observations_by_step(trajectories, spaces):
        for preprocess in preprocessors:
            name = preprocess.name
            inputs[name][rows] = preprocess(episodes, observations[name], len(trajectories))
    return inputs


def actions_along(
    trajectories: Trajectories, spaces: Spaces, agent: Agent, policy: PolicySpec
) -> Array:
    """Returns the action that `policy` prefers in each recorded state, given those before it."""
    seeds = np.zeros(len(trajectories), dtype=np.uint64)
    start = PolicyStart(policy=policy.replace(stochastic=False), spaces=spaces, seeds=seeds)
    actions = np.zeros_like(trajectories.actions)
    with closing(agent.open(start)) as session:
        for episodes, rows, observations in _observations_by_step(trajectories, spaces):
            actions[rows] = session.act(episodes, observations)
    return actions


class _GaussianPolicy(ExplorationPolicy):
    """The agent's continuous action plus Gaussian noise."""

    def __init__(self, trainable: TrainablePolicy) -> None:
        super().__init__(trainable)
        action = trainable.spaces.action
        self.extra_inputs = {NOISE_INPUT: (action.size,)}
        self._low, self._high = (torch.tensor(bound.ravel()).float() for bound in action.bounds())
        self._deviation = torch.tensor(_NOISE_SHARE * half_range(action), dtype=torch.float32)

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        """Returns the noisy actions for observations and standard normal noise."""
        inputs = self._name_inputs(given)
        return self._actor_outputs(inputs) + self._deviation * inputs[NOISE_INPUT]

    def distribution(self, inputs: Inputs) -> torch.Tensor:
        """Returns the mean actions, in units of the noise's standard deviation."""
        return self._actor_outputs(inputs) / self._deviation

    def log_prob(self, distribution: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Returns Gaussian log densities; an action at a bound gets the whole tail's mass."""
        actions = actions.flatten(1)
        offsets = actions / self._deviation - distribution
        # An action at a bound stands for all the draws that were clipped to it.
        side = (actions >= self._high).float() - (actions <= self._low).float()
        tails = torch.special.log_ndtr(-side * offsets)
        return torch.where(side != 0, tails, -0.5 * offsets**2).sum(1)

    def kl_divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Returns each row's KL divergence between two Gaussians of unit variance."""
        return 0.5 * (old - new).square().sum(1)


class _BoltzmannPolicy(ExplorationPolicy):
    """A softmax over the agent's scores, tuned so that a quarter of its choices explore."""

    def __init__(self, trainable: TrainablePolicy, typical: Inputs) -> None:
        """Finds the temperature that gives the wanted exploration on the `typical` inputs."""
        super().__init__(trainable)
        self._choices = trainable.spaces.action.choices
        with torch.no_grad():
            groups = self._actor_outputs(typical).double().split(self._choices, dim=1)

        def excess_exploration(log_temperature: float) -> float:
            """Returns by how much the share of choices that are not the best exceeds its aim."""
            best = [(group / np.exp(log_temperature)).softmax(1).amax(1) for group in groups]
            return 1 - float(torch.stack(best).mean()) - _NOISE_SHARE

        coldest, hottest = _LOG_TEMPERATURES
        self._temperature = 1.0
        if excess_exploration(coldest) < 0 < excess_exploration(hottest):
            self._temperature = float(np.exp(brentq(excess_exploration, coldest, hottest)))

    def forward(self, *given: torch.Tensor) -> torch.Tensor:
        """Returns the logits of the choices for observations."""
        return self._actor_outputs(self._name_inputs(given)) / self._temperature

    def distribution(self, inputs: Inputs) -> torch.Tensor:
        """Returns the log probability of every choice, by a softmax at the temperature."""
        groups = (self._actor_outputs(inputs) / self._temperature).split(self._choices, dim=1)
        return torch.cat([group.log_softmax(1) for group in groups], dim=1)

    def log_prob(self, distribution: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Returns each action's log probability, summed over its discrete elements."""
        first = torch.tensor(np.cumsum([0, *self._choices[:-1]]))
        lowest = torch.tensor(self._trainable.spaces.action.bounds()[0].ravel()).long()
        columns = actions.reshape(len(actions), -1).long() - lowest + first
        return distribution.gather(1, columns).sum(1)

    def kl_divergence(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """Returns each row's KL divergence between two categorical distributions."""
        return (old.exp() * (old - new)).sum(1)


def _observations_by_step(
    trajectories: Trajectories, spaces: Spaces
) -> Iterator[tuple[Array, Array, Arrays]]:
    """Yields, step by step, the episodes still under way, their rows and their observations."""
    specs = spaces.observations
    edges = np.cumsum([spec.size for spec in specs])[:-1]
    for step in range(trajectories.lengths.max(initial=0)):
        episodes = np.flatnonzero(trajectories.lengths > step)
        rows = trajectories.starts[episodes] + step
        parts = zip(specs, np.split(trajectories.states[rows], edges, axis=1), strict=True)
        yield episodes, rows, {s.name: p.reshape(-1, *s.shape).astype(s.dtype) for s, p in parts}
