"""Records signals after each step, and judges the requirements when an episode ends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import Step
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.formulas.coverage import CoverageAnalysis
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import Evaluation
from policyfuzz_services.domain.formulas.syntax import SignalPath
from policyfuzz_services.domain.margins import (
    BROKEN_AT,
    MET_CRASH_RULE,
    UNBOUNDED,
    coverage_names,
    margin_name,
    requirement_extras,
)
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.rollout.disturbances.base import Context, Disturbance
from policyfuzz_services.rollout.signals import Reader, find_reader
from policyfuzz_services.rollout.stages.stage import Stage


def recorded_paths(requirements: Requirements, disturbances: Sequence[str]) -> list[SignalPath]:
    return list(dict.fromkeys([*requirements.paths, *((d, "active") for d in disturbances)]))


class SignalRecorder(Stage):
    """It comes before the disturbances, so that `action` is the policy's own."""

    def __init__(
        self, requirements: Requirements, context: Context, disturbances: Mapping[str, Disturbance]
    ) -> None:
        self._requirements, self._context, self._disturbances = requirements, context, disturbances
        self._paths = recorded_paths(requirements, list(disturbances))
        self._read = [path for path in self._paths if not self._is_worked_out(path)]
        # By step first, since the system then provides memory only as far as the episodes go.
        self._values = np.empty((context.horizon, len(self._read), len(context.steps)))

    def act(self, rows: Array, actions: Array) -> Array:
        self._actions = actions
        return actions

    def judge(self, rows: Array, step: Step) -> Step:
        if self._read:
            values = np.array([read(rows, step, self._actions) for read in self._readers])
            self._values[self._context.steps[rows] - 1, :, rows] = values.T
        return step

    def signals(self, row: int) -> Array:
        traces = self.traces(np.array([row]), int(self._context.steps[row]))
        return np.vstack([np.zeros((0, self._context.steps[row])), *traces.values()]).T

    def traces(self, rows: Array, steps: int) -> dict[SignalPath, Array]:
        """Returns each signal as (rows, steps)."""
        read = dict(zip(self._read, self._values[:steps, :, rows].transpose(1, 2, 0), strict=True))
        return {
            path: np.ascontiguousarray(
                read[path] if path in read else self._worked_out(path, rows, steps)
            )
            for path in self._paths
        }

    def check(self, step: Step, actions: Array) -> None:
        """Reads all that the formulas name from one episode's step, and says where that fails."""
        formulas = self._requirements.formulas, self._requirements.signals
        for formula, node in self._requirements.readings(f for d in formulas for f in d.values()):
            try:
                if self._is_worked_out(node.path):
                    self._worked_out(node.path, np.arange(1), 1)
                else:
                    self._reader(node.path)(np.arange(1), step, actions)
            except SetupError as error:
                raise formula.error(node.position, str(error)) from None

    @cached_property
    def _readers(self) -> list[Reader]:
        return list(map(self._reader, self._read))

    def _reader(self, path: SignalPath) -> Reader:
        if path[0] in self._disturbances:
            raise SetupError(f"A disturbance has one signal, {path[0]}.active.")
        names = [*self._requirements.signals, *self._disturbances]
        return find_reader(path, self._context, names)

    def _is_worked_out(self, path: SignalPath) -> bool:
        is_active = path[0] in self._disturbances and path[1:] == ("active",)
        return is_active or path in (("time",), ("step",))

    def _worked_out(self, path: SignalPath, rows: Array, count: int) -> Array:
        steps = np.broadcast_to(np.arange(count, dtype=np.float64), (len(rows), count))
        if path == ("time",):
            return (steps + 1) * self._requirements.clock.step_seconds
        if path == ("step",):
            return steps
        own = self._disturbances[str(path[0])]
        is_active = (own.starts[rows, None] <= steps) & (steps < own.ends[rows, None])
        return np.asarray(is_active, dtype=np.float64)


class RequirementsStage(Stage):
    """It comes after the crash rule. An episode runs to its end, so that each margin is whole."""

    def __init__(
        self,
        requirements: Requirements,
        context: Context,
        recorder: SignalRecorder,
        interrupted: Array,
    ) -> None:
        """`interrupted` comes to mark the episodes that end early, but not for good."""
        self._horizon, self._interrupted = context.horizon, interrupted
        self._requirements, self._steps, self._recorder = requirements, context.steps, recorder
        names = requirement_extras(requirements.conjuncts)
        self.extras: Arrays = {name: np.full(len(self._steps), np.nan) for name in names}

    def judge(self, rows: Array, step: Step) -> Step:
        if not step.outcomes.any():
            return step
        outcomes = step.outcomes.copy()
        has_ended = (outcomes == Outcome.PASS) | (outcomes == Outcome.CRASH)
        self.extras[MET_CRASH_RULE][rows[has_ended]] = outcomes[has_ended] == Outcome.CRASH
        lengths = self._steps[rows]
        # A crash is not final, so that it does not also break each deadline that it cuts off.
        finals = (outcomes == Outcome.PASS) & (lengths < self._horizon) & ~self._interrupted[rows]
        groups = zip(lengths[has_ended].tolist(), finals[has_ended].tolist(), strict=True)
        for length, is_final in set(groups):
            places = np.flatnonzero(has_ended & (lengths == length) & (finals == is_final))
            outcomes[places[self._evaluate(rows[places], length, is_final)]] = Outcome.CRASH
        return replace(step, outcomes=outcomes)

    def _evaluate(self, rows: Array, length: int, is_final: bool) -> Array:
        """Stores the margins and the coverage, and marks the episodes that broke a requirement."""
        evaluation = Evaluation(self._requirements, self._recorder.traces(rows, length), is_final)
        coverage = CoverageAnalysis(self._requirements, evaluation)
        broken_at = np.full(len(rows), np.nan)
        for name, formula in self._requirements.formulas.items():
            margins = evaluation.verdict(formula.root)
            self.extras[margin_name(name)][rows] = np.clip(margins, -UNBOUNDED, UNBOUNDED) + 0.0
            if (is_broken := margins < 0).any():
                steps = evaluation.steps_until_broken(formula.root)
                broken_at = np.fmin(broken_at, np.where(is_broken, steps, np.nan))
            conjuncts = self._requirements.conjuncts[name]
            for extra, conjunct in zip(
                coverage_names(name, len(conjuncts)), conjuncts, strict=True
            ):
                self.extras[extra][rows] = coverage.of(conjunct)
        self.extras[BROKEN_AT][rows] = broken_at
        return np.asarray(~np.isnan(broken_at))
