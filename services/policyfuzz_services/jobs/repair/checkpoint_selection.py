"""Chooses among the checkpoints of a repair, on cases apart from the held-out ones."""

from collections.abc import Iterator

import torch

from policyfuzz_services.jobs.repair.cases import CaseSplits
from policyfuzz_services.jobs.repair.models import keeps_return
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy

CHECKPOINTS = 5


def keeping_the_best(
    training: Iterator[float], trainable: TrainablePolicy, splits: CaseSplits
) -> Iterator[float]:
    """Passes on the progress of `training`, and leaves the policy with its best checkpoint.

    A checkpoint is the mean of the weights since the one before, which cancels much of the noise
    of single updates. Among those that keep the return, the best is the last whose count of
    failures is within a standard deviation of the least, since so few failures are mostly luck.
    """
    usual = splits.run(splits.spec.agent, splits.selection)
    usual_return = float(usual.returns[usual.complete].mean())
    total, count, taken = trainable.weights(), 0, 0
    best, least = total, (True, float("inf"))
    for done in training:
        latest, count = trainable.weights(), count + 1
        total = {name: _mean(total[name], each, count) for name, each in latest.items()}
        if int(done * CHECKPOINTS) > taken:
            trainable.policy.load_state_dict(total)
            results = splits.run(splits.policy_of(trainable.bundle()), splits.selection)
            kept = keeps_return(usual_return, float(results.returns[results.complete].mean()))
            crashes = float(results.crashed.sum())
            if (not kept, crashes) <= (least[0], least[1] + least[1] ** 0.5):
                best, least = total, min(least, (not kept, crashes))
            trainable.policy.load_state_dict(latest)
            count, taken = 0, int(done * CHECKPOINTS)
        yield done
    trainable.policy.load_state_dict(best)
    trainable.update_targets()


def _mean(so_far: torch.Tensor, latest: torch.Tensor, count: int) -> torch.Tensor:
    return so_far.lerp(latest, 1 / count) if latest.is_floating_point() else latest
