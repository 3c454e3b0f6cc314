"""The two simpler repairs: the published experience replay, and imitation of the validator."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from policyfuzz_services.agent.conversion.sb3_checkpoint import numeric_settings
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, TrainingRounds
from policyfuzz_services.jobs.repair.exploration import (
    Inputs,
    actions_along,
    build_exploration_policy,
    decision_rows,
    network_inputs,
    to_tensors,
)
from policyfuzz_services.jobs.repair.trainable_policy import (
    TrainablePolicy,
    algorithm_class,
    build_model,
)

_CRASH_TRANSITIONS, _ALL_TRANSITIONS, _CRASH_WEIGHT = 10_000, 100_000, 10
_REPLAY_LEARNING_RATE, _REPLAY_BATCH_SIZE = 1e-7, 256
_UPDATES_AT_ONCE, _EPISODES_AT_ONCE = 50, 64
_IMITATION_LEARNING_RATE, _IMITATION_BATCH_SIZE = 5e-4, 512
_REMEMBERED_ROUNDS, _UPDATES_PER_ROUND = 10, 400


def refuse_unsuited_method(method: str, trainable: TrainablePolicy, spec: ResolvedSpec) -> None:
    """Raises `SetupError` for replay of an on-policy agent, or imitation without a validator."""
    if method == "replay" and not issubclass(algorithm_class(trainable), OffPolicyAlgorithm):
        raise SetupError(
            f"The method replay needs an off-policy algorithm, which {trainable.algorithm} is not; "
            "use the default method."
        )
    if method == "imitate" and (
        not spec.validator or spec.validator.wrappers != spec.agent.wrappers
    ):
        raise SetupError(
            "The method imitate needs a campaign whose validator has the agent's wrappers; "
            "use the default method, which needs no validator."
        )


def train_by_replay(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, updates: int
) -> Iterator[float]:
    """Trains offline by the algorithm's own loss, on stored tests with the crashes weighted up.

    Yields:
        The share of the updates that is done.
    """
    crash_quota = _CRASH_TRANSITIONS if dataset.crashes else 0
    model = build_model(
        trainable,
        learning_rate=_REPLAY_LEARNING_RATE,
        buffer_size=_ALL_TRANSITIONS + (_CRASH_WEIGHT - 1) * crash_quota,
        n_steps=1,
    )
    model.set_logger(Logger(None, []))
    for cases, quota, copies in (
        (dataset.crashes, crash_quota, _CRASH_WEIGHT),
        (dataset.passes, _ALL_TRANSITIONS - crash_quota, 1),
    ):
        for trajectories, rows in _record_transitions(splits, cases, quota):
            _add_to_replay_buffer(model, trainable, splits, trajectories, np.repeat(rows, copies))
            yield 0.0
    if not model.replay_buffer.size():
        raise SetupError("The campaign has no passing episode for the control to learn from.")
    for start in range(0, updates, _UPDATES_AT_ONCE):
        steps = min(_UPDATES_AT_ONCE, updates - start)
        model.train(gradient_steps=steps, batch_size=_REPLAY_BATCH_SIZE)
        # DQN and its kin update their target networks here, by the count of steps taken.
        for _ in range(steps):
            model._on_step()
        yield (start + steps) / updates
    trainable.policy.load_state_dict(model.policy.state_dict())
    trainable.settings |= {
        k: v for k, v in numeric_settings(vars(model)).items() if k == "ent_coef"
    }


def train_by_imitation(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, episodes: int
) -> Iterator[float]:
    """Trains on the validator's actions in the states that the agent reaches (DAgger).

    Yields:
        The share of the episodes that has been spent, after each round.
    """
    teacher, spaces, original = splits.spec.validator, splits.info.spaces, trainable.original
    assert teacher
    typical = network_inputs(splits.typical_episodes, spaces, original)
    policy = build_exploration_policy(trainable, typical)
    optimiser = torch.optim.Adam(policy.parameters(), _IMITATION_LEARNING_RATE)
    recent_rounds: deque[tuple[Inputs, torch.Tensor]] = deque(maxlen=_REMEMBERED_ROUNDS)
    for results, share in TrainingRounds(splits, dataset.crashes, episodes).run(
        policy, cached=True
    ):
        trajectories = results.trajectories
        assert trajectories is not None
        rows = decision_rows(trajectories)
        labels = torch.from_numpy(actions_along(trajectories, spaces, splits.agent, teacher)[rows])
        inputs = to_tensors(network_inputs(trajectories, spaces, original), rows)
        recent_rounds.append((inputs, labels))
        for index in torch.randint(len(recent_rounds), (_UPDATES_PER_ROUND,)).tolist():
            inputs, labels = recent_rounds[index]
            batch = torch.randint(len(labels), (_IMITATION_BATCH_SIZE,))
            distribution = policy.distribution({name: t[batch] for name, t in inputs.items()})
            optimiser.zero_grad()
            policy.log_prob(distribution, labels[batch]).mean().neg().backward()
            optimiser.step()
        yield share


def _record_transitions(
    splits: CaseSplits, cases: Cases, quota: int
) -> Iterator[tuple[Trajectories, Array]]:
    """Runs the agent on cases in order; yields episodes and their steps' rows, `quota` in all."""
    for start in range(0, len(cases), _EPISODES_AT_ONCE):
        if not quota:
            return
        trajectories = splits.record(splits.spec.agent, cases[start : start + _EPISODES_AT_ONCE])
        rows = decision_rows(trajectories)[:quota]
        quota -= len(rows)
        yield trajectories, rows


def _add_to_replay_buffer(
    model: Any,
    trainable: TrainablePolicy,
    splits: CaseSplits,
    trajectories: Trajectories,
    rows: Array,
) -> None:
    """Adds the transition from each of `rows` to the next row to the model's replay buffer."""
    inputs = network_inputs(trajectories, splits.info.spaces, trainable.original)
    actions, rewards, lengths = trajectories.actions, trajectories.rewards, trajectories.lengths
    if trainable.spaces.action.kind == "box":
        actions = model.policy.scale_action(actions)
    # An episode cut off by the horizon could have gone on, so its value does not end there.
    terminated = np.zeros(len(actions), dtype=bool)
    terminated[trajectories.starts + lengths - 1] = lengths <= splits.info.horizon

    def observation_at(row: int) -> Any:
        observation = {name: array[row : row + 1] for name, array in inputs.items()}
        return observation if trainable.spaces.is_dict else observation[OBSERVATION]

    for row in rows.tolist():
        after = slice(row + 1, row + 2)
        model.replay_buffer.add(
            observation_at(row),
            observation_at(row + 1),
            actions[after],
            rewards[after],
            terminated[after],
            [{}],
        )
