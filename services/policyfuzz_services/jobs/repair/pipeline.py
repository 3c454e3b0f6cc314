"""One repair from start to end: train, write the checkpoint, and measure it."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from policyfuzz_services.domain.notices.notice import Notice
from policyfuzz_services.domain.spec import ResolvedSpec
from policyfuzz_services.jobs.repair import trainable_policy
from policyfuzz_services.jobs.repair.cases import CaseSplits, Dataset
from policyfuzz_services.jobs.repair.checkpoint_selection import keeping_the_best
from policyfuzz_services.jobs.repair.evaluation import Evaluator
from policyfuzz_services.jobs.repair.experience_replay import replay
from policyfuzz_services.jobs.repair.imitation import imitate
from policyfuzz_services.jobs.repair.models import RepairedAgent, RepairOptions
from policyfuzz_services.jobs.repair.practice import train_by_practice
from policyfuzz_services.jobs.repair.trainable_policy import TrainablePolicy
from policyfuzz_services.runtime.torch_seeding import seeded_torch


@dataclass(frozen=True, kw_only=True)
class RepairPipeline:
    trainable: TrainablePolicy
    splits: CaseSplits
    evaluator: Evaluator
    settings: RepairOptions
    """With its budget filled in."""
    fuzzers: Mapping[str, ResolvedSpec]
    progress: Callable[[str, float], None]

    def repair(
        self, source: str, dataset: Dataset, file: Path
    ) -> tuple[RepairedAgent, list[Notice]]:
        trainable, began = self.trainable, time.monotonic()
        trainable.forget()
        with seeded_torch(self.settings.seed):
            for done in self._training(dataset):
                self.progress(f"{source}: training", done)
            # Before it is measured, so that a failure there does not lose the training.
            statistics = trainable_policy.save_checkpoint(trainable, self.splits.info.spaces, file)
        seconds = time.monotonic() - began
        self.progress(f"{source}: held-out cases", 0)
        policy = self.splits.policy_of(trainable.bundle())
        held_out = self.evaluator.held_out(policy)
        agent = RepairedAgent(
            source=source,
            file=str(file),
            statistics=str(statistics) if statistics else None,
            crash_cases=len(dataset.crashes),
            seconds=seconds,
            failures=held_out.failures,
            mean_return=held_out.returns,
            action_shift=self.evaluator.action_shift(policy),
            fuzzed={
                name: self.evaluator.fuzz(
                    spec, policy, functools.partial(self.progress, f"{source}: fuzzing by {name}")
                )
                for name, spec in self.fuzzers.items()
            },
            better=held_out.better,
            worse_on=held_out.worse_on,
        )
        return agent, held_out.notices

    def _training(self, dataset: Dataset) -> Iterator[float]:
        trainable, splits, settings = self.trainable, self.splits, self.settings
        if settings.updates:
            return replay(trainable, splits, dataset, settings.updates)
        assert settings.episodes
        method = imitate if settings.method == "imitate" else train_by_practice
        training = method(trainable, splits, dataset, settings.episodes)
        return keeping_the_best(training, trainable, splits)
