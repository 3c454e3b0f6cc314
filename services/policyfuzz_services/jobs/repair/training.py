"""Trains one agent by any method, keeps its best weights, and resumes from a saved state.

The default method is in `practice`. The simpler ones, experience replay and imitation, are here.
"""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from policyfuzz_services.agent.conversion.sb3_checkpoint import numeric_settings
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Results, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.domain.state import dumps, loads
from policyfuzz_services.jobs.repair import exploration, trainable_policy
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, TrainingRounds
from policyfuzz_services.jobs.repair.exploration import Inputs
from policyfuzz_services.jobs.repair.models import RepairOptions, keeps_return
from policyfuzz_services.jobs.repair.practice import PracticeTraining
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy, Weights
from policyfuzz_services.runtime.files import write_atomically

_SNAPSHOTS = 5
_CRASH_TRANSITIONS, _ALL_TRANSITIONS, _CRASH_WEIGHT = 10_000, 100_000, 10
_REPLAY_LEARNING_RATE, _REPLAY_BATCH_SIZE = 1e-7, 256
_UPDATES_AT_ONCE, _EPISODES_AT_ONCE = 50, 64
_IMITATION_LEARNING_RATE, _IMITATION_BATCH_SIZE = 5e-4, 512
_REMEMBERED_ROUNDS, _UPDATES_PER_ROUND = 10, 400


def train_policy(
    trainable: TrainablePolicy,
    splits: CaseSplits,
    dataset: Dataset,
    options: RepairOptions,
    state_file: Path,
    progress: Callable[[float], None],
) -> float:
    """Trains the policy from its original weights, and returns the seconds that this took.

    The state goes to `state_file` at the end, and with the method `practice` after every round.
    A later call continues from it.
    """
    trainable.restore_original()
    saved = _load_state(state_file)
    began = time.monotonic() - float(saved.get("seconds", 0))

    def save(**state: Any) -> float:
        """Writes the weights and this further state, and returns the seconds so far."""
        seconds = time.monotonic() - began
        state |= {"weights": trainable.copy_weights(), "seconds": seconds}
        write_atomically(state_file, dumps(_encode_tensors(state)))
        return seconds

    if "settings" in saved:
        trainable.policy.load_state_dict(saved["weights"])
        trainable.settings = saved["settings"]
        return float(saved["seconds"])
    if options.updates:
        for share in _train_by_replay(trainable, splits, dataset, options.updates):
            progress(share)
        return save(settings=trainable.settings)
    assert options.episodes
    selector = _WeightSelector(trainable, splits)
    if options.method == "imitate":
        for share in _train_by_imitation(trainable, splits, dataset, options.episodes):
            selector.add_round(share)
            progress(share)
    else:
        practice = PracticeTraining(trainable, splits, dataset, options.episodes)
        if saved:
            trainable.policy.load_state_dict(saved["weights"])
            practice.set_state(saved["practice"])
            selector.state = _SelectorState(**saved["selector"])
        for share in practice.run():
            selector.add_round(share)
            save(practice=practice.get_state(), selector=vars(selector.state))
            progress(share)
    trainable.policy.load_state_dict(selector.state.best_weights)
    trainable.sync_target_networks()
    return save(settings=trainable.settings)


def refuse_unsuited_method(method: str, trainable: TrainablePolicy, spec: ResolvedSpec) -> None:
    """Raises `SetupError` for replay of an on-policy agent, or imitation without a validator."""
    if method == "replay" and not issubclass(
        trainable_policy.algorithm_class(trainable), OffPolicyAlgorithm
    ):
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


def _train_by_replay(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, updates: int
) -> Iterator[float]:
    """Trains offline by the algorithm's own loss, on stored tests with the crashes weighted up.

    Yields:
        The share of the updates that is done.
    """
    crash_quota = _CRASH_TRANSITIONS if dataset.crashes else 0
    model = trainable_policy.build_model(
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
    if "ent_coef" in (settings := numeric_settings(vars(model))):
        trainable.settings["ent_coef"] = settings["ent_coef"]


def _train_by_imitation(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, episodes: int
) -> Iterator[float]:
    """Trains on the validator's actions in the states that the agent reaches (DAgger).

    Yields:
        The share of the episodes that has been spent, after each round.
    """
    teacher, spaces, original = splits.spec.validator, splits.info.spaces, trainable.original
    assert teacher
    typical = exploration.network_inputs(splits.typical_episodes, spaces, original)
    policy = exploration.build_exploration_policy(trainable, typical)
    optimiser = torch.optim.Adam(policy.parameters(), _IMITATION_LEARNING_RATE)
    recent_rounds: deque[tuple[Inputs, torch.Tensor]] = deque(maxlen=_REMEMBERED_ROUNDS)
    for results, share in TrainingRounds(splits, dataset.crashes, episodes).run(
        policy, cached=True
    ):
        trajectories = results.trajectories
        assert trajectories is not None
        rows = exploration.decision_rows(trajectories)
        advice = exploration.actions_along(trajectories, spaces, splits.agent, teacher)
        labels = torch.from_numpy(advice[rows])
        observed = exploration.network_inputs(trajectories, spaces, original)
        inputs = exploration.to_tensors(observed, rows)
        recent_rounds.append((inputs, labels))
        for index in torch.randint(len(recent_rounds), (_UPDATES_PER_ROUND,)).tolist():
            inputs, labels = recent_rounds[index]
            batch = torch.randint(len(labels), (_IMITATION_BATCH_SIZE,))
            distribution = policy.distribution({name: t[batch] for name, t in inputs.items()})
            optimiser.zero_grad()
            policy.log_prob(distribution, labels[batch]).mean().neg().backward()
            optimiser.step()
        yield share


@dataclass(kw_only=True)
class _SelectorState:
    """What a `_WeightSelector` has seen so far."""

    mean_weights: Weights
    """The mean of the weights after each round since the last snapshot."""
    rounds_in_mean: int = 0
    snapshots: int = 0
    best_weights: Weights
    lowest_score: tuple[bool, float] = (True, sys.float_info.max)
    """Whether the snapshot that scored best lost return, and its number of crashes."""


class _WeightSelector:
    """Chooses the best of five snapshots of the weights, on cases that are not held out.

    A snapshot is the mean of the weights since the one before, which cancels much of the noise of
    single updates. Among those that keep the return, the best is the last whose count of failures
    is within a standard deviation of the least, since so few failures are mostly luck.
    """

    def __init__(self, trainable: TrainablePolicy, splits: CaseSplits) -> None:
        """Runs the original agent on the selection cases, to learn its mean return."""
        self._trainable, self._splits = trainable, splits
        self._original_return = _mean_return(splits.run(splits.spec.agent, splits.selection))
        weights = trainable.copy_weights()
        self.state = _SelectorState(mean_weights=weights, best_weights=weights)

    def add_round(self, share_done: float) -> None:
        """Adds the policy's current weights to the mean, and scores that if a snapshot is due."""
        state, latest = self.state, self._trainable.copy_weights()
        state.rounds_in_mean += 1
        state.mean_weights = {
            name: _update_mean(state.mean_weights[name], tensor, state.rounds_in_mean)
            for name, tensor in latest.items()
        }
        if (due := int(share_done * _SNAPSHOTS)) > state.snapshots:
            self._trainable.policy.load_state_dict(state.mean_weights)
            score, (lost_return, crashes) = self._score_policy(), state.lowest_score
            if score <= (lost_return, crashes + crashes**0.5):
                state.best_weights = state.mean_weights
                state.lowest_score = min(state.lowest_score, score)
            self._trainable.policy.load_state_dict(latest)
            state.rounds_in_mean, state.snapshots = 0, due

    def _score_policy(self) -> tuple[bool, float]:
        """Returns whether the policy loses return on the selection cases, and how many crash."""
        splits = self._splits
        results = splits.run(splits.upload_policy(self._trainable.to_bundle()), splits.selection)
        kept = keeps_return(self._original_return, _mean_return(results))
        return not kept, float(results.crashed.sum())


def _record_transitions(
    splits: CaseSplits, cases: Cases, quota: int
) -> Iterator[tuple[Trajectories, Array]]:
    """Runs the agent on cases in order; yields episodes and their steps' rows, `quota` in all."""
    for start in range(0, len(cases), _EPISODES_AT_ONCE):
        if not quota:
            return
        trajectories = splits.record(splits.spec.agent, cases[start : start + _EPISODES_AT_ONCE])
        rows = exploration.decision_rows(trajectories)[:quota]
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
    inputs = exploration.network_inputs(trajectories, splits.info.spaces, trainable.original)
    actions, rewards, lengths = trajectories.actions, trajectories.rewards, trajectories.lengths
    if trainable.spaces.action.kind == "box":
        actions = model.policy.scale_action(actions)
    # An episode cut off by the horizon could have gone on, so its value does not end there.
    terminal = np.zeros(len(actions), dtype=bool)
    terminal[trajectories.starts + lengths - 1] = lengths <= splits.info.horizon

    def observation_at(row: int) -> Any:
        """Returns one row of the inputs as a batch of one observation."""
        observation = {name: array[row : row + 1] for name, array in inputs.items()}
        return observation if trainable.spaces.is_dict else observation[OBSERVATION]

    for row in rows.tolist():
        after = slice(row + 1, row + 2)
        observations = observation_at(row), observation_at(row + 1)
        model.replay_buffer.add(
            *observations, actions[after], rewards[after], terminal[after], [{}]
        )


def _mean_return(results: Results) -> float:
    """Returns the mean return of the complete episodes."""
    return float(results.returns[results.complete].mean())


def _update_mean(mean: torch.Tensor, latest: torch.Tensor, count: int) -> torch.Tensor:
    """Returns a running mean with its `count`th value added; for integers, the latest value."""
    return mean.lerp(latest, 1 / count) if latest.is_floating_point() else latest


def _load_state(file: Path) -> dict[str, Any]:
    """Returns the state that an interrupted repair has saved; empty if none is usable."""
    try:
        state: dict[str, Any] = _decode_tensors(loads(file.read_bytes()))
    except (OSError, SetupError):
        return {}
    return state


def _encode_tensors(value: Any) -> Any:
    """Returns nested containers with each tensor replaced by {"tensor": its array}."""
    if isinstance(value, torch.Tensor):
        return {"tensor": value.detach().numpy()}
    if isinstance(value, dict):
        return {key: _encode_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encode_tensors, value))
    return value


def _decode_tensors(value: Any) -> Any:
    """Returns nested containers with the tensors that `_encode_tensors` has replaced."""
    if isinstance(value, dict) and value.keys() == {"tensor"}:
        return torch.tensor(value["tensor"])
    if isinstance(value, dict):
        return {key: _decode_tensors(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_decode_tensors, value))
    return value
