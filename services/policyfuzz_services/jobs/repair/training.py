"""Trains one agent by any method, keeps its best weights, and resumes from a saved state."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Results
from policyfuzz_services.domain.state import dumps, loads
from policyfuzz_services.jobs.repair.baselines import train_by_imitation, train_by_replay
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset, State
from policyfuzz_services.jobs.repair.models import RepairOptions, keeps_return
from policyfuzz_services.jobs.repair.practice import PracticeTraining
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy, Weights
from policyfuzz_services.runtime.files import write_atomically

_SNAPSHOTS = 5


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
        for share in train_by_replay(trainable, splits, dataset, options.updates):
            progress(share)
        return save(settings=trainable.settings)
    assert options.episodes
    selector = _WeightSelector(trainable, splits)
    if options.method == "imitate":
        for share in train_by_imitation(trainable, splits, dataset, options.episodes):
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


def _mean_return(results: Results) -> float:
    """Returns the mean return of the complete episodes."""
    return float(results.returns[results.complete].mean())


def _update_mean(mean: torch.Tensor, latest: torch.Tensor, count: int) -> torch.Tensor:
    """Returns a running mean with its `count`th value added; for integers, the latest value."""
    return mean.lerp(latest, 1 / count) if latest.is_floating_point() else latest


def _load_state(file: Path) -> State:
    """Returns the state that an interrupted repair has saved; empty if none is usable."""
    try:
        state: State = _decode_tensors(loads(file.read_bytes()))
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
