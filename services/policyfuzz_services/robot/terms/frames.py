"""Joins a robot's observation terms into a frame, and stacks frames into the policy's inputs.

A frame holds each term once, for one moment. Disturbances act on it, so that a history shows the
same noise as the policy saw before.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, LimitError, SetupError
from policyfuzz_services.domain.spaces import OBSERVATION
from policyfuzz_services.robot.sensors.quantities import is_measured
from policyfuzz_services.robot.spec import RobotSpec
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import OBSERVATIONS, TermFunction
from policyfuzz_services.robot.terms.spec import ObservationGroup, Term


@dataclass(frozen=True)
class _FramePart:
    """One term of a frame, with its bound function and its columns."""

    term: Term
    read: TermFunction
    columns: range

    def values(self, state: RobotState) -> Array:
        """Returns the term's clipped values, before its scale."""
        values, size = self.read(state.stale if self.term.stale else state), len(self.columns)
        if values.shape != (len(state.rows), size):
            raise EpisodeError(f"The term {self.term.label} should always give {size} numbers.")
        return _clip(values, self.term.clip)


class ObservationFrame:
    """The terms of a robot's observation, and where each value goes in the policy's inputs."""

    def __init__(self, spec: RobotSpec, example: RobotState) -> None:
        """Binds each term's function, and learns its size from the state `example`."""
        if not spec.groups:
            raise SetupError("List the terms of the policy's observation under robot.observation.")
        self._clip, self._parts = spec.clip, list[_FramePart]()
        self.names: list[str] = []
        """A name for each value of a frame."""
        self.groups: dict[str, list[int]] = defaultdict(list)
        """The columns that the name of a term or of a joint stands for."""
        self.term_sizes: list[int] = []
        self.layouts: dict[str, HistoryLayout] = {}
        """The layout of each of the policy's inputs, by its name."""
        for name, group in spec.groups.items():
            earlier = list(self._parts)
            spans = [self._columns_of(term, earlier, example) for term in group.terms]
            self.term_sizes += map(len, spans)
            self.layouts[name or OBSERVATION] = HistoryLayout(group, spans, has_axis=bool(name))
        self.groups = dict(self.groups)
        scales = [np.resize(part.term.scale, len(part.columns)) for part in self._parts]
        self.scales = np.concatenate(scales)
        """The factor on each value of a frame."""
        measured = (p.columns for p in self._parts if is_measured(p.term, spec.quantities))
        self.measured = np.array([column for columns in measured for column in columns], int)
        """The columns of the terms that need a sensor."""
        self._parts_with: dict[bytes, list[_FramePart]] = {}

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the policy's inputs for one episode, by its name."""
        return {name: layout.shape for name, layout in self.layouts.items()}

    @property
    def term_columns(self) -> list[tuple[Term, range]]:
        """Each term of a frame, with its columns."""
        return [(part.term, part.columns) for part in self._parts]

    def read(self, state: RobotState) -> Array:
        """Returns one frame for each episode: the terms' values, clipped, scaled and joined."""
        frame = np.empty((len(state.rows), len(self.names)))
        for part in self._parts:
            frame[:, part.columns.start : part.columns.stop] = part.values(state)
        frame *= self.scales
        return _clip(frame, self._clip).astype(np.float32)

    def reread(self, state: RobotState, frames: Array, columns: Array) -> Array:
        """Returns a copy of frames whose terms with any of `columns` are read from `state`."""
        if (key := columns.tobytes()) not in self._parts_with:
            parts = [part for part in self._parts if np.isin(part.columns, columns).any()]
            self._parts_with[key] = parts
        frames = frames.copy()
        for part in self._parts_with[key]:
            span = slice(part.columns.start, part.columns.stop)
            frames[:, span] = _clip(part.values(state) * self.scales[span], self._clip)
        return frames

    def _columns_of(self, term: Term, earlier: list[_FramePart], example: RobotState) -> range:
        """Returns a term's columns: new ones, or those of its twin in another input or age."""
        for part in self._parts:
            is_twin = _without_history(part.term) == _without_history(term)
            if is_twin and (part in earlier or term.age or part.term.age):
                return part.columns
        registered = OBSERVATIONS.find(term.term)
        read = registered.bind(term.parameters, f"The term {term.label}")
        values = read(example.stale if term.stale else example)
        if np.ndim(values) != 2 or len(values) != 1:
            raise SetupError(f"The term {term.label} should return a row for each episode.")
        size, first = values.shape[1], len(self.names)
        if not size:
            raise SetupError(f"The term {term.label} has no values; check its keys or its slices.")
        if len(term.scale) not in (1, size):
            raise SetupError(
                f"The term {term.label} has {size} values, but its scale has {len(term.scale)}."
            )
        if first + size > limits.ROBOT_OBSERVATION:
            raise _too_large_error(first + size)
        columns, robot = range(first, first + size), example.robot
        self.groups[term.label] += columns
        ids = robot.joints_named(term.parameters.get("joints", ())) if registered.per_joint else ()
        if registered.per_joint and len(ids) == size:
            for column, joint in zip(columns, ids, strict=True):
                self.groups[robot.joint_names[joint]].append(column)
                self.names.append(f"{robot.joint_names[joint]} {registered.per_joint}")
        else:
            elements = term.parameters.get("names") or registered.elements
            elements = elements if len(elements) == size else range(size)
            self.names += [f"{term.label.replace('_', ' ')} {element}" for element in elements]
        self._parts.append(_FramePart(term, read, columns))
        return columns


class HistoryLayout:
    """The column in a frame and the age in steps of each element of one input of the policy."""

    def __init__(self, group: ObservationGroup, spans: Sequence[range], has_axis: bool) -> None:
        """Lays out a group whose terms have the columns `spans`, with any axis for time first."""
        terms = list(zip(group.terms, spans, strict=True))
        width = sum(term.history * len(span) for term, span in terms)
        if group.history * width > limits.ROBOT_OBSERVATION:
            raise _too_large_error(group.history * width)
        order = -1 if group.history_order == "oldest_first" else 1
        elements = [
            (group.age + whole + term.age + age, column)
            for whole in range(group.history)[::order]
            for term, span in terms
            for age in range(term.history)[::order]
            for column in span
        ]
        self.ages, self.columns = np.array(elements).T
        self.repeats = group.history_start == "repeat"
        self.shape = (group.history, width) if has_axis and group.history > 1 else (len(elements),)


class ObservationHistory:
    """The recent frames of each episode of a batch, in a ring buffer."""

    def __init__(self, layout: HistoryLayout, count: int, frame_size: int) -> None:
        self._layout, self._length = layout, int(layout.ages.max()) + 1
        self._is_frame = self._length == 1 and np.array_equal(layout.columns, range(frame_size))
        self._frames = np.zeros((count, self._length, frame_size), np.float32)
        self._steps = np.zeros(count, np.int64)

    def add(self, rows: Array, frames: Array) -> Array:
        """Stores the newest frames of these episodes, and returns their stacked input."""
        if self._is_frame:
            return frames
        layout, steps = self._layout, self._steps[rows]
        if layout.repeats and not steps.all():
            self._frames[rows[steps == 0]] = frames[steps == 0, None]
        self._frames[rows, steps % self._length] = frames
        self._steps[rows] += 1
        places = (steps[:, None] - layout.ages) % self._length
        stacked = self._frames[rows[:, None], places, layout.columns]
        return np.asarray(stacked.reshape(len(rows), *layout.shape))


def _clip(values: Array, bounds: list[float]) -> Array:
    """Returns the values clipped to [low, high], or unchanged if `bounds` is empty."""
    return values.clip(bounds[0], bounds[1]) if bounds else values


def _without_history(term: Term) -> dict[str, object]:
    """Returns the keys that decide a term's values at one moment."""
    return term.model_dump(exclude={"history", "age"})


def _too_large_error(size: int) -> LimitError:
    """Returns the error for an observation that is past the limit."""
    limit = limits.ROBOT_OBSERVATION
    return LimitError(f"The observation has {size:,} values; the limit is {limit:,}.")
