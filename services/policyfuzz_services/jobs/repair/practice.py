"""The default repair: the agent practises on its crashes and on fresh cases, by policy gradient.

The objective is PPO's clipped one, with a penalty on crashes, and penalties on the Kullback-Leibler
divergences from the previous and from the original policy.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from stable_baselines3.common.torch_layers import create_mlp

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Results, Trajectories
from policyfuzz_services.domain.state import restore, save
from policyfuzz_services.jobs.repair import exploration
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, TrainingRounds
from policyfuzz_services.jobs.repair.exploration import Inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy

_GAMMA, _GAE_LAMBDA = 0.985, 0.88
_CLIP_RANGE, _BATCH_SIZE, _EPOCHS = 0.2, 1_024, 2
_FIRST_LEARNING_RATE = 3e-5
# A policy that is sure of its choices hardly changes, and would ask for ever larger steps.
_MOST_LEARNING_RATE = 1e-3
_WHITENING_ROWS = 4_096
# As a share of the mean eigenvalue. It bounds the step in directions that no state has shown.
_WHITENING_DAMPING = 1e-3
_MOMENT_UPDATE_RATE = 0.1
_CRITIC_LAYERS = [128, 128]
_CRITIC_STEP_SIZE, _CRITIC_BATCH_SIZE, _CRITIC_WARM_UP_EPOCHS = 1e-3, 256, 6
_SAMPLED_SHARE, _LEAST_PRIORITY = 0.25, 0.2


@dataclass(frozen=True, kw_only=True)
class PracticeSettings:
    """The rewards and the step sizes of practice."""

    rewards: Callable[[Trajectories], Array] = attrgetter("rewards")
    """Returns the reward of each row of the trajectories."""
    crash_penalty: float = 8.0
    """What a crash costs, in the total rewards of an ordinary episode."""
    target_kl: float = 0.02
    """The divergence between one round's policy and the next that the learning rate aims at."""
    final_kl_share: float = 0.1
    """The share of `target_kl` that is aimed at in the last round."""
    kl_to_previous: float = 0.2
    """The weight in the loss of the divergence from the previous round's policy."""
    kl_to_original: float = 0.002
    """The weight in the loss of the divergence from the original policy."""


class PracticeTraining:
    """Trains a policy in place by PPO. Its state can be saved after any round."""

    def __init__(
        self,
        trainable: TrainablePolicy,
        splits: CaseSplits,
        dataset: Dataset,
        episodes: int,
        settings: PracticeSettings | None = None,
    ) -> None:
        """Builds the exploring policy, the critic and the optimiser, and scales the rewards."""
        self._trainable, self._spaces = trainable, splits.info.spaces
        self._settings = settings or PracticeSettings()
        typical = splits.typical_episodes
        inputs = exploration.network_inputs(typical, self._spaces, trainable.original)
        self._policy = exploration.build_exploration_policy(trainable, inputs)
        self._original_policy = copy.deepcopy(self._policy)
        self._critic = _Critic(_critic_features(typical, inputs))
        self._is_critic_warm = False
        # In these units an ordinary episode's rewards add up to about 1, whatever the environment.
        totals = np.add.reduceat(np.abs(self._settings.rewards(typical)), typical.starts)
        self._reward_scale = float(np.median(totals)) or 1.0
        self._optimiser = WhitenedAdam(trainable.policy, _FIRST_LEARNING_RATE)
        self._rounds = TrainingRounds(splits, dataset.crashes, episodes)

    def run(self) -> Iterator[float]:
        """Trains for the remaining rounds, and yields the share that is done after each."""
        # The trajectories of all rounds would take gigabytes, so the state is saved in their place.
        for results, share in self._rounds.run(self._policy, cached=False):
            self._learn_from_round(results, share)
            yield share

    def get_state(self) -> dict[str, Any]:
        """Returns all that the remaining rounds depend on, but for the policy's weights."""
        return {
            "rounds": save(self._rounds),
            "critic": self._critic.network.state_dict(),
            "critic_optimiser": self._critic.optimiser.state_dict(),
            "optimiser": self._optimiser.get_state(),
            "torch_rng": torch.get_rng_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Continues from where `get_state` was called."""
        restore(self._rounds, state["rounds"])
        self._critic.network.load_state_dict(state["critic"])
        self._critic.optimiser.load_state_dict(state["critic_optimiser"])
        self._is_critic_warm = True
        self._optimiser.set_state(state["optimiser"])
        torch.set_rng_state(state["torch_rng"])

    def _learn_from_round(self, results: Results, share_done: float) -> None:
        """Updates the critic and the policy from a round's episodes, and adapts the step size."""
        trajectories, settings = results.trajectories, self._settings
        assert trajectories is not None
        inputs = exploration.network_inputs(trajectories, self._spaces, self._trainable.original)
        features = _critic_features(trajectories, inputs)
        rewards = settings.rewards(trajectories) / self._reward_scale
        last_rows = trajectories.starts + trajectories.lengths - 1
        rewards[last_rows[results.crashed]] -= settings.crash_penalty
        for _ in range(1 if self._is_critic_warm else _CRITIC_WARM_UP_EPOCHS):
            rows, weights, advantages = self._critic.fit_epoch(trajectories, features, rewards)
        self._is_critic_warm = True
        if len(rows):
            actions = torch.from_numpy(trajectories.actions[rows + 1])
            sampled = exploration.to_tensors(inputs, rows)
            kl = self._update_policy(sampled, actions, advantages, weights)
            # Smaller steps toward the end leave less noise in the weights.
            target = settings.target_kl * min(1.0, settings.final_kl_share + 2 * (1 - share_done))
            factor = float(np.clip((target / (kl + 1e-12)) ** 0.25, 0.5, 1.5))
            self._optimiser.scale_learning_rate(factor)

    def _update_policy(
        self, inputs: Inputs, actions: torch.Tensor, advantages: torch.Tensor, weights: torch.Tensor
    ) -> float:
        """Takes PPO's gradient steps, and returns the divergence by which the policy has moved."""
        policy, settings = self._policy, self._settings

        def distribution_at(rows: torch.Tensor) -> torch.Tensor:
            """Returns the current policy's action distribution for these rows of the inputs."""
            return policy.distribution({name: tensor[rows] for name, tensor in inputs.items()})

        with torch.no_grad():
            original, old = self._original_policy.distribution(inputs), policy.distribution(inputs)
            old_log_prob = policy.log_prob(old, actions)
        sample = torch.randperm(len(actions))[:_WHITENING_ROWS]
        self._optimiser.update_whitening(lambda: distribution_at(sample))
        batches = math.ceil(len(actions) / _BATCH_SIZE)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(actions)).tensor_split(batches):
                current = distribution_at(rows)
                log_ratio = policy.log_prob(current, actions[rows]) - old_log_prob[rows]
                ratio = log_ratio.clamp(max=2).exp()
                clipped = ratio.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE)
                surrogate = torch.minimum(ratio * advantages[rows], clipped * advantages[rows])
                penalty = settings.kl_to_previous * policy.kl_divergence(old[rows], current)
                penalty += settings.kl_to_original * policy.kl_divergence(original[rows], current)
                self._optimiser.minimise((weights[rows] * (penalty - surrogate)).mean())
        with torch.no_grad():
            return policy.kl_divergence(old[sample], distribution_at(sample)).mean().item()


class WhitenedAdam:
    """Adam in coordinates in which the inputs of every linear layer are uncorrelated.

    A trained network's activations lie close to a few directions, and plain Adam mostly moves along
    those, which changes the actions everywhere at once. Here a step can also single out the rare
    states in which the agent goes wrong.
    """

    def __init__(self, network: torch.nn.Module, learning_rate: float) -> None:
        self._network = network
        # Each layer's step in whitened coordinates, with the bias as one more column.
        self._steps = {
            layer: torch.zeros(layer.out_features, layer.in_features + (layer.bias is not None))
            for layer in network.modules()
            if isinstance(layer, torch.nn.Linear)
        }
        self._second_moments: dict[torch.nn.Module, torch.Tensor] = {}
        self._whiteners: dict[torch.nn.Linear, torch.Tensor] = {}
        self._adam = torch.optim.Adam(self._steps.values(), learning_rate, fused=True)

    def update_whitening(self, forward: Callable[[], object]) -> None:
        """Updates the coordinates from the layers' inputs in one forward pass.

        Layers that no such pass reaches do not learn.
        """
        hooks = [layer.register_forward_pre_hook(self._record_inputs) for layer in self._steps]
        with torch.no_grad():
            forward()
        for hook in hooks:
            hook.remove()
        for layer in self._steps:
            if (moment := self._second_moments.get(layer)) is None:
                continue
            # Damped first, since the many zero rows of dead units can keep eigh from converging.
            floor = _WHITENING_DAMPING * moment.diagonal().mean()
            values, vectors = torch.linalg.eigh(moment + floor * torch.eye(len(moment)))
            # Symmetric, so that it changes little between calls and Adam's averages stay valid.
            self._whiteners[layer] = ((vectors * values.rsqrt()) @ vectors.T).float()

    def minimise(self, loss: torch.Tensor) -> None:
        """Takes one gradient step on the loss."""
        self._network.zero_grad()
        loss.backward()
        learning = {k: v for k, v in self._whiteners.items() if k.weight.grad is not None}
        with torch.no_grad():
            for layer, whitener in learning.items():
                gradients = [p.grad for p in layer.parameters() if p.grad is not None]
                self._steps[layer].zero_().grad = torch.column_stack(gradients) @ whitener
            torch.nn.utils.clip_grad_norm_(self._steps.values(), 1.0)
            self._adam.step()
            for layer, whitener in learning.items():
                step = self._steps[layer] @ whitener
                layer.weight.add_(step[:, : layer.in_features])
                if layer.bias is not None:
                    layer.bias.add_(step[:, -1])

    def scale_learning_rate(self, factor: float) -> None:
        """Multiplies the learning rate by `factor`, up to a limit."""
        group = self._adam.param_groups[0]
        group["lr"] = min(group["lr"] * factor, _MOST_LEARNING_RATE)

    def get_state(self) -> dict[str, Any]:
        """Returns Adam's state, and the second moments of each layer's inputs."""
        moments = [self._second_moments.get(layer) for layer in self._steps]
        return {"adam": self._adam.state_dict(), "second_moments": moments}

    def set_state(self, state: dict[str, Any]) -> None:
        """Continues from `get_state`. `update_whitening` must come before the next step."""
        self._adam.load_state_dict(state["adam"])
        moments = zip(self._steps, state["second_moments"], strict=True)
        self._second_moments = {layer: moment for layer, moment in moments if moment is not None}

    def _record_inputs(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        """Updates the running second moment of a layer's inputs; a forward hook."""
        rows = inputs[0].flatten(0, -2).double()
        if layer.bias is not None:
            rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
        moment = rows.T @ rows / len(rows)
        running = self._second_moments.get(layer, moment)
        self._second_moments[layer] = running.lerp(moment, _MOMENT_UPDATE_RATE)


def sample_by_advantage(
    advantages: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Draws steps by the size of their advantage, since most steps have almost no gradient.

    Returns:
        The steps, their importance weights, and their standardised advantages.
    """
    standardised = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    priorities = standardised.abs() / (standardised.abs().mean() + 1e-8)
    probabilities = (_SAMPLED_SHARE * (priorities + _LEAST_PRIORITY)).clamp(max=1)
    kept = torch.bernoulli(probabilities).nonzero()[:, 0]
    return kept, probabilities.mean() / probabilities[kept], standardised[kept]


class _Critic:
    """A value network, trained from scratch.

    The agent's own may be missing, and knows neither the crash penalty nor the horizon.
    """

    def __init__(self, features: Array) -> None:
        self._mean, self._deviation = features.mean(axis=0), features.std(axis=0) + 1e-6
        self.network = torch.nn.Sequential(*create_mlp(features.shape[1], 1, _CRITIC_LAYERS))
        self.optimiser = torch.optim.Adam(self.network.parameters(), _CRITIC_STEP_SIZE, fused=True)

    def fit_epoch(
        self, trajectories: Trajectories, features: Array, rewards: Array
    ) -> tuple[Array, torch.Tensor, torch.Tensor]:
        """Estimates advantages by GAE, and fits the values once on a sample of the steps.

        Returns:
            The sample's rows, importance weights, and advantages from before this fit.
        """
        inputs = torch.from_numpy(np.clip((features - self._mean) / self._deviation, -10, 10))
        rows = exploration.decision_rows(trajectories)
        values, advantages = np.zeros(len(features)), np.zeros(len(features))
        with torch.no_grad():
            values[rows] = self.network(inputs[rows])[:, 0].numpy()
        for span in trajectories.spans():
            td_errors = rewards[span][1:] + _GAMMA * values[span][1:] - values[span][:-1]
            advantages[span][:-1] = lfilter([1], [1, -_GAMMA * _GAE_LAMBDA], td_errors[::-1])[::-1]
        targets = torch.from_numpy(values + advantages).float()
        kept, weights, standardised = sample_by_advantage(torch.tensor(advantages[rows]).float())
        chosen = torch.from_numpy(rows)[kept]
        for batch in torch.randperm(len(kept)).split(_CRITIC_BATCH_SIZE):
            self.optimiser.zero_grad()
            errors = self.network(inputs[chosen[batch]])[:, 0] - targets[chosen[batch]]
            (weights[batch] * errors.square()).mean().backward()
            self.optimiser.step()
        return chosen.numpy(), weights, standardised


def _critic_features(trajectories: Trajectories, inputs: Arrays) -> Array:
    """Returns, for each state, the policy's flattened inputs followed by the step's number."""
    starts = np.repeat(trajectories.starts, trajectories.lengths)
    steps = np.arange(len(starts)) - starts
    flat = [array.reshape(len(steps), -1) for array in inputs.values()]
    return np.column_stack([*flat, steps]).astype(np.float32)
