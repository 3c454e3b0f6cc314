"""The default repair: the agent practises on its crashes and on fresh cases, by policy gradient.

It is PPO's clipped objective around `Explorer`, with a price on crashes and a pull toward what the
agent did before.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.records import Results, Trajectories
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, rounds
from policyfuzz_services.jobs.repair.critic import Critic
from policyfuzz_services.jobs.repair.exploration import Explorer, Inputs, tensors
from policyfuzz_services.jobs.repair.observations import network_inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.jobs.repair.whitening import WhitenedAdam

_DISCOUNT, _SMOOTHING = 0.985, 0.88
_CLIP, _BATCH, _EPOCHS = 0.2, 1_024, 2
_FIRST_LEARNING_RATE = 3e-5
_WARM_UP_PASSES = 6
_WATCHED_ROWS = 4_096


@dataclass(frozen=True, kw_only=True)
class PracticeSettings:
    rewards: Callable[[Trajectories], Array] = attrgetter("rewards")
    crash_penalty: float = 8.0
    """In ordinary episodes' rewards."""
    target_kl: float = 0.02
    """The divergence that a round aims at."""
    final_kl_share: float = 0.1
    kl_to_previous: float = 0.2
    kl_to_original: float = 0.002
    """With `kl_to_previous`, the prices of the divergences from the first policy and from the last."""


def train_by_practice(
    trainable: TrainablePolicy,
    splits: CaseSplits,
    dataset: Dataset,
    episodes: int,
    settings: PracticeSettings | None = None,
) -> Iterator[float]:
    """Trains the policy, and yields the share that is done after each round."""
    learner = _Learner(trainable, splits, settings or PracticeSettings())
    batches = rounds(learner.explorer, splits, dataset.crashes, episodes)
    for number, (results, done) in enumerate(batches):
        learner.learn(results, 1 if number else _WARM_UP_PASSES, done)
        yield done


class _Learner:
    def __init__(
        self, trainable: TrainablePolicy, splits: CaseSplits, settings: PracticeSettings
    ) -> None:
        self._trainable, self._spaces, self._settings = trainable, splits.info.spaces, settings
        usual = splits.usual
        inputs = network_inputs(usual, self._spaces, trainable.original)
        self.explorer = Explorer.of(trainable, inputs)
        self._original = copy.deepcopy(self.explorer)
        self._critic = Critic(_features(usual, inputs), _DISCOUNT, _SMOOTHING)
        # In these units an ordinary episode's rewards add up to about 1, whatever the environment.
        sizes = np.add.reduceat(np.abs(settings.rewards(usual)), usual.starts)
        self._unit = float(np.median(sizes)) or 1.0
        self._optimiser = WhitenedAdam(trainable.policy, _FIRST_LEARNING_RATE)

    def learn(self, results: Results, critic_passes: int, done: float) -> None:
        paths, settings = results.trajectories, self._settings
        assert paths is not None
        inputs = network_inputs(paths, self._spaces, self._trainable.original)
        features = _features(paths, inputs)
        rewards = settings.rewards(paths) / self._unit
        rewards[(paths.starts + paths.lengths - 1)[results.crashed]] -= settings.crash_penalty
        for _ in range(critic_passes):
            rows, weights, gains = self._critic.learn(paths, features, rewards)
        if len(rows):
            actions = torch.from_numpy(paths.actions[rows + 1])
            target_kl = self._improve(tensors(inputs, rows), actions, gains, weights)
            # Smaller steps toward the end leave less noise in the weights.
            aim = settings.target_kl * min(1.0, settings.final_kl_share + 2 * (1 - done))
            self._optimiser.scale_steps(
                float(np.clip((aim / (target_kl + 1e-12)) ** 0.25, 0.5, 1.5))
            )

    def _improve(
        self, inputs: Inputs, actions: torch.Tensor, gains: torch.Tensor, weights: torch.Tensor
    ) -> float:
        """Returns how far the policy has moved, as a divergence."""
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
                pull = self._settings.kl_to_previous * explorer.divergence(old[rows], centres)
                pull += self._settings.kl_to_original * explorer.divergence(original[rows], centres)
                self._optimiser.minimise((weights[rows] * (pull - gain)).mean())
        with torch.no_grad():
            return explorer.divergence(old[watched], centres_of(watched)).mean().item()


def _features(paths: Trajectories, inputs: Arrays) -> Array:
    ticks = np.arange(len(paths.states)) - np.repeat(paths.starts, paths.lengths)
    flat = [each.reshape(len(ticks), -1) for each in inputs.values()]
    return np.column_stack([*flat, ticks]).astype(np.float32)
