"""The default repair: the agent practises on its crashes and on fresh cases, by policy gradient.

It is PPO's clipped objective around `Explorer`, with a price on crashes and a pull toward what the
agent did before.
"""

import copy
from collections.abc import Iterator

import numpy as np
import torch

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Results, Trajectories
from policyfuzz_services.jobs.repair.case_splits import CaseSplits
from policyfuzz_services.jobs.repair.critic import Critic
from policyfuzz_services.jobs.repair.dataset import Dataset, rounds
from policyfuzz_services.jobs.repair.exploration import Explorer, Inputs, tensors
from policyfuzz_services.jobs.repair.observations import decisions, network_inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.jobs.repair.whitening import WhitenedAdam

_CRASH_PRICE = 2.0
_DISCOUNT, _SMOOTHING = 0.985, 0.88
_CLIP, _BATCH, _EPOCHS = 0.2, 1_024, 2
_FIRST_LEARNING_RATE = 3e-5
# Divergences: the one that a round aims at, and the price of that from the last and first policy.
_STRIDE, _BRAKE, _ANCHOR = 0.02, 0.2, 0.002
_KEPT_SHARE, _LEAST_WEIGHT = 0.25, 0.2
_WARM_UP_PASSES = 6
_WATCHED_ROWS = 4_096


def practise(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, episodes: int
) -> Iterator[float]:
    """Trains the policy, and yields the share that is done after each round."""
    learner = _Learner(trainable, splits)
    batches = rounds(learner.explorer, splits, dataset.crashes, episodes)
    for number, (results, done) in enumerate(batches):
        learner.learn(results, critic_passes=1 if number else _WARM_UP_PASSES)
        yield done


class _Learner:
    def __init__(self, trainable: TrainablePolicy, splits: CaseSplits) -> None:
        self._trainable, self._spaces = trainable, splits.info.spaces
        usual = splits.usual
        inputs = network_inputs(usual, self._spaces, trainable.original)
        self.explorer = Explorer.of(trainable, inputs)
        self._original = copy.deepcopy(self.explorer)
        self._critic = Critic(_features(usual, inputs), _DISCOUNT, _SMOOTHING)
        # In these units an ordinary episode's rewards add up to about 1, whatever the environment.
        self._unit = float(np.median(np.add.reduceat(np.abs(usual.rewards), usual.starts))) or 1.0
        self._optimiser = WhitenedAdam(trainable.policy, _FIRST_LEARNING_RATE)

    def learn(self, results: Results, critic_passes: int) -> None:
        paths = results.trajectories
        assert paths is not None
        inputs = network_inputs(paths, self._spaces, self._trainable.original)
        features = _features(paths, inputs)
        rewards = paths.rewards / self._unit
        rewards[(paths.starts + paths.lengths - 1)[results.crashed]] -= _CRASH_PRICE
        for _ in range(critic_passes):
            advantages = self._critic.learn(paths, features, rewards)
        kept, weights, gains = sample_steps(torch.from_numpy(advantages).float())
        if len(rows := decisions(paths)[kept.numpy()]):
            actions = torch.from_numpy(paths.actions[rows + 1])
            self._improve(tensors(inputs, rows), actions, gains, weights)

    def _improve(
        self, inputs: Inputs, actions: torch.Tensor, gains: torch.Tensor, weights: torch.Tensor
    ) -> None:
        explorer = self.explorer

        def centres_of(rows: torch.Tensor) -> torch.Tensor:
            return explorer.centres({name: each[rows] for name, each in inputs.items()})

        with torch.no_grad():
            original, old = self._original.centres(inputs), explorer.centres(inputs)
            old_chances = explorer.log_chance(old, actions)
        watched = torch.randperm(len(gains))[:_WATCHED_ROWS]
        self._optimiser.watch(lambda: centres_of(watched))
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(gains)).tensor_split(-(-len(gains) // _BATCH)):
                centres = centres_of(rows)
                change = explorer.log_chance(centres, actions[rows]) - old_chances[rows]
                ratios = change.clamp(max=2).exp()
                clipped = ratios.clamp(1 - _CLIP, 1 + _CLIP)
                gain = torch.minimum(ratios * gains[rows], clipped * gains[rows])
                pull = _BRAKE * explorer.divergence(old[rows], centres)
                pull += _ANCHOR * explorer.divergence(original[rows], centres)
                self._optimiser.minimise((weights[rows] * (pull - gain)).mean())
        with torch.no_grad():
            stride = explorer.divergence(old[watched], centres_of(watched)).mean().item()
        self._optimiser.scale_steps(float(np.clip((_STRIDE / (stride + 1e-12)) ** 0.25, 0.5, 1.5)))


def sample_steps(advantages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Draws steps by the size of their advantage, since most steps have almost no gradient.

    Returns:
        The steps, the weights that undo the bias of the draw, and their standardised advantages.
    """
    gains = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    sizes = gains.abs() / (gains.abs().mean() + 1e-8)
    chances = (_KEPT_SHARE * (sizes + _LEAST_WEIGHT)).clamp(max=1)
    kept = torch.bernoulli(chances).nonzero()[:, 0]
    return kept, chances.mean() / chances[kept], gains[kept]


def _features(paths: Trajectories, inputs: Arrays) -> Array:
    ticks = np.arange(len(paths.states)) - np.repeat(paths.starts, paths.lengths)
    flat = [each.reshape(len(ticks), -1) for each in inputs.values()]
    return np.column_stack([*flat, ticks]).astype(np.float32)
