"""Reads the signals that formulas name after each step, and judges the requirements at the end."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from policyfuzz_services.domain import failures
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.environment import RawStep, Step
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.failures import BROKEN_AT, MET_CRASH_RULE, UNBOUNDED, margin_name
from policyfuzz_services.domain.formulas.coverage import CoverageAnalysis
from policyfuzz_services.domain.formulas.requirements import Requirements
from policyfuzz_services.domain.formulas.robustness import FormulaEvaluator
from policyfuzz_services.domain.formulas.syntax import SignalPath, format_signal_path
from policyfuzz_services.domain.physics import as_identifier, select_indices
from policyfuzz_services.domain.records import Outcome
from policyfuzz_services.domain.spaces import TensorSpec
from policyfuzz_services.rollout.disturbances.base import BatchContext, Disturbance
from policyfuzz_services.rollout.pipeline import Stage

Reader: TypeAlias = Callable[[Array, Step, Array], Any]
"""A function from the running rows, their step and their actions to one number for each."""

BUILT_IN_SIGNALS = ("observation", "action", "reward", "time", "step", "info")


def recorded_paths(requirements: Requirements, disturbances: Sequence[str]) -> list[SignalPath]:
    """Returns the signals to record: those that requirements read, and disturbances' activity."""
    return list(dict.fromkeys([*requirements.paths, *((d, "active") for d in disturbances)]))


class SignalRecorder(Stage):
    """Records the signals of a batch after each step.

    This stage comes before the disturbances, so that `action` is the policy's own.
    """

    def __init__(
        self,
        requirements: Requirements,
        context: BatchContext,
        events: Mapping[str, Disturbance],
    ) -> None:
        """Takes the events of the disturbances by their names, such as `shove.2`."""
        self.requirements, self.context = requirements, context
        self._disturbances = list(dict.fromkeys(name.partition(".")[0] for name in events))
        self._events: dict[SignalPath, list[Disturbance]] = {}
        """The events that each signal of activity stands for."""
        for name, event in events.items():
            owner, _, number = name.partition(".")
            self._events.setdefault((owner, "active"), []).append(event)
            if number:
                self._events[owner, int(number), "active"] = [event]
        self._paths = recorded_paths(requirements, self._disturbances)
        self._measured_paths = [path for path in self._paths if not self._is_derived(path)]
        # By step first, since the system then provides memory only as far as the episodes go.
        self._values = np.empty((context.horizon, len(self._measured_paths), len(context.steps)))

    def act(self, rows: Array, actions: Array) -> Array:
        """Keeps the policy's actions for the signal `action`, and passes them on."""
        self._actions = actions
        return actions

    def judge(self, rows: Array, step: Step) -> Step:
        """Reads and stores each measured signal after the step, and passes the step on."""
        if self._measured_paths:
            values = np.array([read(rows, step, self._actions) for read in self._readers])
            self._values[self.context.steps[rows] - 1, :, rows] = values.T
        return step

    def signals(self, row: int) -> Array:
        """Returns one episode's recorded signals, with a row per step and a column for each."""
        traces = self.traces(np.array([row]), int(self.context.steps[row]))
        return np.vstack([np.zeros((0, self.context.steps[row])), *traces.values()]).T

    def traces(self, rows: Array, steps: int) -> dict[SignalPath, Array]:
        """Returns each signal's first `steps` values in the episodes `rows`, as (rows, steps)."""
        measured = self._values[:steps, :, rows].transpose(1, 2, 0)
        traces = dict(zip(self._measured_paths, measured, strict=True))
        traces |= {
            path: self._derive(path, rows, steps) for path in self._paths if path not in traces
        }
        return {path: np.ascontiguousarray(traces[path]) for path in self._paths}

    def check(self, step: Step, actions: Array) -> None:
        """Reads each signal once; if one cannot be read, raises an error showing its formula."""
        formulas = [*self.requirements.formulas.values(), *self.requirements.signals.values()]
        for formula, node in self.requirements.readings(formulas):
            try:
                if self._is_derived(node.path):
                    self._derive(node.path, np.arange(1), 1)
                else:
                    self._find_reader(node.path)(np.arange(1), step, actions)
            except SetupError as error:
                raise formula.error(node.position, str(error)) from None

    @cached_property
    def _readers(self) -> list[Reader]:
        """The functions that read the measured signals."""
        return list(map(self._find_reader, self._measured_paths))

    def _find_reader(self, path: SignalPath) -> Reader:
        """Returns the function that reads a signal from a step, and refuses an unknown signal."""
        first, keys, context = str(path[0]), path[1:], self.context
        # A disturbance may be named `tilt`, which is also a signal of the default requirements.
        if first in self._disturbances and first not in context.physics.signal_names:
            if (count := len(self._events[first, "active"])) > 1:
                raise SetupError(
                    f"A sequence has the signals {first}.active, for any of its events, and "
                    f"{first}.1.active to {first}.{count}.active."
                )
            raise SetupError(f"A disturbance has one signal, {first}.active.")
        if first == "observation":
            return _observation_reader(keys, context)
        if first == "action":
            spec = context.spaces.action
            index = _flat_index(keys, spec, context.action_groups, "action element")
            return lambda rows, step, actions: actions.reshape(-1, spec.size)[:, index]
        if first == "info" and keys:
            return lambda rows, step, actions: _read_infos(path, step)
        if path == ("reward",):
            return lambda rows, step, actions: step.rewards
        if first in context.physics.signal_names:
            read = context.physics.signal(path)
            return lambda rows, step, actions: read(rows)
        elements = [
            as_identifier(n) for n, at in context.observation_groups.items() if len(at) == 1
        ]
        if first in elements and not keys:
            return _observation_reader(path, context)
        names = [*BUILT_IN_SIGNALS, *self.requirements.signals, *self._disturbances]
        if first in names:
            usage = "info.KEY" if first == "info" else first
            raise SetupError(f"There is no signal {format_signal_path(path)!r}; write {usage}.")
        known = [*names, *context.physics.signal_names, *elements]
        raise SetupError(f"There is no signal {first!r}; {suggest(first, known)}")

    def _is_derived(self, path: SignalPath) -> bool:
        """Returns whether a signal is the time, the step or a disturbance's activity."""
        return path in self._events or path in (("time",), ("step",))

    def _derive(self, path: SignalPath, rows: Array, count: int) -> Array:
        """Computes a derived signal for the first `count` steps of the episodes `rows`."""
        steps = np.broadcast_to(np.arange(count, dtype=np.float64), (len(rows), count))
        if path == ("time",):
            return (steps + 1) * self.requirements.clock.step_seconds
        if path == ("step",):
            return steps
        is_active = [
            (event.starts[rows, None] <= steps) & (steps < event.ends[rows, None])
            for event in self._events[path]
        ]
        return np.asarray(np.any(is_active, axis=0), dtype=np.float64)


class RequirementsStage(Stage):
    """Judges the requirements when an episode ends, and makes a crash of a broken one.

    This stage comes after the crash rule. An episode runs to its end, so that each margin covers
    all of it.
    """

    def __init__(self, recorder: SignalRecorder, interrupted: Array) -> None:
        """Takes `interrupted`, a live mask of the episodes that are cut off but could go on."""
        self._recorder, self._interrupted = recorder, interrupted
        self._requirements = recorder.requirements
        self._steps, self._horizon = recorder.context.steps, recorder.context.horizon
        names = failures.requirement_extras(self._requirements.conjuncts)
        self.extras: Arrays = {name: np.full(len(self._steps), np.nan) for name in names}

    def judge(self, rows: Array, step: Step) -> Step:
        """Returns the step with a crash for each ending episode that has broken a requirement."""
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
        """Stores ended episodes' margins and coverage, and returns a mask of those that failed."""
        traces = self._recorder.traces(rows, length)
        evaluation = FormulaEvaluator(self._requirements, traces, is_final)
        coverage = CoverageAnalysis(self._requirements, evaluation)
        broken_at = np.full(len(rows), np.nan)
        for name, formula in self._requirements.formulas.items():
            margins = evaluation.verdict(formula.root)
            self.extras[margin_name(name)][rows] = np.clip(margins, -UNBOUNDED, UNBOUNDED) + 0.0
            if (is_broken := margins < 0).any():
                steps = evaluation.steps_until_broken(formula.root)
                steps = np.where(is_broken, steps, np.nan)
                broken_at = np.fmin(broken_at, steps)
                if extra := failures.OWN_BROKEN_AT.get(name):
                    self.extras[extra][rows] = steps
            conjuncts = self._requirements.conjuncts[name]
            extras = failures.coverage_names(name, len(conjuncts))
            for extra, conjunct in zip(extras, conjuncts, strict=True):
                self.extras[extra][rows] = coverage.classify(conjunct)
        self.extras[BROKEN_AT][rows] = broken_at
        return np.asarray(~np.isnan(broken_at))


def _observation_reader(keys: SignalPath, context: BatchContext) -> Reader:
    """Returns the function that reads the observation element which the keys select."""
    specs = context.spaces.observations
    spec = next((spec for spec in specs if keys[:1] == (spec.name,)), None)
    if spec or (len(specs) == 1 and not (keys and isinstance(keys[0], str))):
        spec, keys = (spec, keys[1:]) if spec else (specs[0], keys)
        index = _flat_index(keys, spec, {}, "observation element")
    else:
        sizes = [tensor.size for tensor in specs]
        whole = specs[0].replace(shape=(sum(sizes),))
        index = _flat_index(keys, whole, context.observation_groups, "observation element")
        place = int(np.searchsorted(np.cumsum(sizes), index, "right"))
        spec, index = specs[place], index - sum(sizes[:place])
    name, size = spec.name, spec.size
    return lambda rows, step, actions: step.observations[name].reshape(-1, size)[:, index]


def _flat_index(
    keys: SignalPath, spec: TensorSpec, groups: Mapping[str, Sequence[int]], noun: str
) -> int:
    """Returns the index into a flattened tensor that the keys select.

    The keys are a name, one index for each axis, or one flat index.
    """
    indices: Sequence[int] = range(spec.size)
    if keys and isinstance(keys[0], str):
        indices, keys = select_indices(keys[:1], spec.size, groups, noun), keys[1:]
    elif len(keys) == len(spec.shape) > 1:
        axes = zip(keys, spec.shape, strict=True)
        places = [select_indices([key], size, {}, noun)[0] for key, size in axes]
        return int(np.ravel_multi_index(places, spec.shape))
    if len(keys) > 1 or not (keys or len(indices) == 1):
        raise SetupError(f"A signal is one number; give one index, from 0 to {len(indices) - 1}.")
    return indices[select_indices(keys, len(indices), {}, noun)[0]]


def _read_infos(path: SignalPath, step: Step) -> list[float]:
    """Returns the number at `path` in each episode's info."""
    if not isinstance(step, RawStep):
        raise SetupError("This environment has no info; read the observation instead.")
    return [_read_info(path, returned[4]) for returned in step.returned]


def _read_info(path: SignalPath, value: Any) -> float:
    """Returns the number at `path` in one step's info, and refuses anything else."""
    for key in path[1:]:
        try:
            value = value[key]
        except (LookupError, TypeError):
            has_keys = isinstance(value, Mapping) and value
            advice = suggest(str(key), map(str, value)) if has_keys else "it has no such part."
            raise SetupError(
                f"A requirement reads {format_signal_path(path)} after each step, but a "
                f"step's info has no {key!r}; {advice}"
            ) from None
    if isinstance(value, float):
        return value
    number = np.asarray(value)
    if number.dtype.kind not in "biuf" or math.prod(number.shape) != 1:
        advice = "add an index" if number.ndim else "a signal is a number or a truth value"
        raise SetupError(f"{format_signal_path(path)} is {value!r:.60}; {advice}.")
    return float(number.item())
