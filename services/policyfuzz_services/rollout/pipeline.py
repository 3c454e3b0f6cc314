"""Puts stages between a simulator and whatever steps it. One not declared costs nothing.

Each tick of a batch is: `observe`, the policy, `act`, the simulator, `judge`.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Environment, Episodes, Step
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.rollout.stages.action_noise import ActionNoise
from policyfuzz_services.rollout.stages.crash_rule import CrashRuleStage
from policyfuzz_services.rollout.stages.stage import Stage


def start_episodes(
    environment: Environment, cases: Cases, rerun: int = 0, action_noise: float = 0.0
) -> Episodes:
    stages: list[Stage] = []
    if action_noise:
        stages.append(ActionNoise(environment.info.spaces, cases.noise_seeds(rerun), action_noise))
    if environment.rules:
        stages.append(CrashRuleStage(environment.rules, len(cases)))
    simulator = environment.start(cases)
    return Pipeline(simulator, stages) if stages else simulator


class Pipeline(Episodes):
    def __init__(self, simulator: Episodes, stages: Sequence[Stage]) -> None:
        self.simulator = simulator
        self.worlds = simulator.worlds
        self._stages = stages

    @cached_property
    def first(self) -> Step:  # type: ignore[override]
        step = self.simulator.first
        return self._observed(np.arange(len(step)), step)

    def step(self, rows: Array, actions: Array) -> Step:
        self.simulator.note_actions(rows, actions)
        for stage in self._stages:
            actions = stage.act(rows, actions)
        step = self.simulator.step(rows, actions)
        for stage in self._stages:
            step = stage.judge(rows, step)
        return self._observed(rows, step)

    def extras(self) -> Arrays:
        own = (stage.extras for stage in self._stages if stage.extras)
        return reduce(operator.or_, own, self.simulator.extras())

    def signals(self, row: int) -> Array | None:
        each = (stage.signals(row) for stage in self._stages)
        own = next((signals for signals in each if signals is not None), None)
        return self.simulator.signals(row) if own is None else own

    def flags(self) -> Array | None:
        each = [self.simulator.flags(), *(stage.flags for stage in self._stages)]
        present = [flags for flags in each if flags is not None]
        return reduce(np.bitwise_or, present) if present else None

    def stop_watching(self) -> None:
        self.simulator.stop_watching()

    def close(self) -> None:
        self.simulator.close()

    def _observed(self, rows: Array, step: Step) -> Step:
        """Only the policy sees what the stages make of the observations; the states stay true."""
        seen = step.observations
        for stage in self._stages:
            seen = stage.observe(rows, seen)
        seen = self.simulator.present(rows, seen)
        return step if seen is step.observations else replace(step, observations=seen)
