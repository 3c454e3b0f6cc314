"""The published repair: offline updates with the algorithm's own loss, on weighted transitions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from policyfuzz_services.agent.conversion.sb3_checkpoint import numeric_settings
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.records import Cases, Trajectories
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset
from policyfuzz_services.jobs.repair.observations import decisions, network_inputs
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy, algorithm_of, model_of

CRASH_TRANSITIONS, ALL_TRANSITIONS, CRASH_WEIGHT = 10_000, 100_000, 10
_LEARNING_RATE, _BATCH = 1e-7, 256
_UPDATES_AT_ONCE = 50
_EPISODES_AT_ONCE = 64


def refuse_on_policy(trainable: TrainablePolicy) -> None:
    if not issubclass(algorithm_of(trainable), OffPolicyAlgorithm):
        raise SetupError(
            f"The method replay needs an off-policy algorithm, which {trainable.algorithm} is not; "
            "use the default method."
        )


def replay(
    trainable: TrainablePolicy, splits: CaseSplits, dataset: Dataset, updates: int
) -> Iterator[float]:
    """Trains the policy, and yields the share that is done now and then."""
    crash_quota = CRASH_TRANSITIONS if dataset.crashes else 0
    model = model_of(
        trainable,
        learning_rate=_LEARNING_RATE,
        buffer_size=ALL_TRANSITIONS + (CRASH_WEIGHT - 1) * crash_quota,
        n_steps=1,
    )
    model.set_logger(Logger(None, []))
    for cases, quota, copies in (
        (dataset.crashes, crash_quota, CRASH_WEIGHT),
        (dataset.passes, ALL_TRANSITIONS - crash_quota, 1),
    ):
        for paths, rows in _transitions(splits, cases, quota):
            _store(model, trainable, splits, paths, np.repeat(rows, copies))
            yield 0.0
    if not model.replay_buffer.size():
        raise SetupError("The campaign has no passing episode for the control to learn from.")
    for done in range(0, updates, _UPDATES_AT_ONCE):
        steps = min(_UPDATES_AT_ONCE, updates - done)
        model.train(gradient_steps=steps, batch_size=_BATCH)
        # DQN and its kin update their target networks here, by the count of steps taken.
        for _ in range(steps):
            model._on_step()
        yield (done + steps) / updates
    trainable.policy.load_state_dict(model.policy.state_dict())
    trainable.settings |= {
        k: v for k, v in numeric_settings(vars(model)).items() if k == "ent_coef"
    }


def _transitions(
    splits: CaseSplits, cases: Cases, quota: int
) -> Iterator[tuple[Trajectories, Array]]:
    """Yields whole episodes in order, and their steps, until these fill the quota."""
    for start in range(0, len(cases), _EPISODES_AT_ONCE):
        if not quota:
            return
        paths = splits.paths(splits.spec.agent, cases[start : start + _EPISODES_AT_ONCE])
        rows = decisions(paths)[:quota]
        quota -= len(rows)
        yield paths, rows


def _store(
    model: Any, trainable: TrainablePolicy, splits: CaseSplits, paths: Trajectories, rows: Array
) -> None:
    inputs = network_inputs(paths, splits.info.spaces, trainable.original)
    actions = paths.actions
    if trainable.spaces.action.kind == "box":
        actions = model.policy.scale_action(actions)
    # An episode cut off by the horizon could have gone on, so its value does not end there.
    ended = np.zeros(len(actions), dtype=bool)
    ended[paths.starts + paths.lengths - 1] = paths.lengths <= splits.info.horizon

    def seen(row: int) -> Any:
        observation = {name: each[row : row + 1] for name, each in inputs.items()}
        return observation if trainable.spaces.is_dict else observation[OBSERVATION]

    for row in rows.tolist():
        after = slice(row + 1, row + 2)
        model.replay_buffer.add(
            seen(row), seen(row + 1), actions[after], paths.rewards[after], ended[after], [{}]
        )
