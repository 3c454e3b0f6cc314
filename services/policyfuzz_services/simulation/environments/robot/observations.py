"""Builds a robot's observation from the declared terms, and stacks its history."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import EpisodeError, LimitError, SetupError, suggest
from policyfuzz_services.domain.robot import COMMANDS, JOINT_TERMS, RobotSpec, Term
from policyfuzz_services.runtime.user_code import CodeAccess, as_episode_error
from policyfuzz_services.simulation.environments.robot.model import RobotModel
from policyfuzz_services.simulation.environments.robot.state import RobotState
from policyfuzz_services.simulation.physics.mujoco_model import sensor_indices_by_name

TermReader = Callable[[RobotState], Array]
_ELEMENTS = {
    **dict.fromkeys(("angular_velocity", "linear_velocity", "gravity"), "xyz"),
    "euler_angles": ("roll", "pitch", "yaw"),
    "quaternion": "wxyz",
    "command": COMMANDS,
}
_JOINT_TERM_NOUNS = dict(
    zip((*JOINT_TERMS, "joint_angles"), ("position", "velocity", "action", "angle"), strict=True)
)
_FUNCTION_FIELDS = (
    *("time", "sensordata", "gravity", "linear_velocity"),
    *("angular_velocity", "quaternion", "command", *JOINT_TERMS),
)


class ObservationTerms:
    """The terms of a robot's observation. One frame holds each term once, with no history."""

    def __init__(self, spec: RobotSpec, code: CodeAccess, example: RobotState) -> None:
        """Builds a reader for each term, and learns its size from the state `example`."""
        if not spec.observation:
            raise SetupError("List the terms of the policy's observation under robot.observation.")
        self._clip, self._terms = spec.clip, spec.observation
        self.functions = {t.function: code.load(t.function) for t in self._terms if t.function}
        self._readers = [self._make_reader(term, example) for term in self._terms]
        self.sizes = [read(example).shape[1] for read in self._readers]
        self.names: list[str] = []
        groups = defaultdict[str, list[int]](list)
        for term, size in zip(self._terms, self.sizes, strict=True):
            if len(term.scale) not in (1, size):
                raise SetupError(
                    f"The term {term.label} has {size} values, but its scale has {len(term.scale)}."
                )
            groups[term.label] += range(len(self.names), len(self.names) + size)
            if term.term in _JOINT_TERM_NOUNS:
                for index, joint in enumerate(term.joints or example.robot.names, len(self.names)):
                    groups[joint].append(index)
            self.names += _element_names(term, size, term.joints or example.robot.names)
        self.groups, self.layout = dict(groups), HistoryLayout(spec, self.sizes)
        scales = [term.scale for term in self._terms]
        self._scale = np.concatenate(list(map(np.resize, scales, self.sizes)))

    def frame(self, state: RobotState) -> Array:
        """Returns one frame for each episode: the terms' values, clipped, scaled and joined."""
        values = [
            _clip(read(state), term.clip)
            for term, read in zip(self._terms, self._readers, strict=True)
        ]
        frame = np.concatenate(values, axis=1) * self._scale
        return _clip(frame, self._clip).astype(np.float32)

    def _make_reader(self, term: Term, example: RobotState) -> TermReader:
        """Returns the function that computes a term's unscaled values from the robots' state."""
        if term.function:
            return _function_reader(self.functions[term.function], term.label, example)
        if term.term == "phase":
            return lambda state: _phase_values(term, state)
        if term.term == "constant":
            return lambda state: np.tile(term.value, (len(state.time), 1))
        if term.term == "height":
            return lambda state: state.base_height[:, None]
        if term.joints:
            return _named_joints_reader(term, example.robot)
        if term.name is None:
            return operator.attrgetter(term.term)
        if term.name not in (sensors := sensor_indices_by_name(example.robot.model)):
            advice = suggest(term.name, sensors) if sensors else "it has none."
            raise SetupError(f"The scene has no sensor {term.name!r:.60}; {advice}")
        indices = sensors[term.name]
        return lambda state: state.sensordata[:, indices]


class HistoryLayout:
    """The column in a frame and the age in steps of each element of the stacked observation."""

    def __init__(self, spec: RobotSpec, sizes: Sequence[int]) -> None:
        """Works out the age and the source column of each element of the policy's input."""
        lengths = [term.history for term in spec.observation]
        if (size := spec.history * int(np.dot(lengths, sizes))) > limits.ROBOT_OBSERVATION:
            raise LimitError(
                f"The observation has {size:,} values; the limit is {limits.ROBOT_OBSERVATION:,}."
            )
        order = -1 if spec.history_order == "oldest_first" else 1
        edges = np.cumsum([0, *sizes])
        elements = [
            (whole + age, column)
            for whole in range(spec.history)[::order]
            for length, first, end in zip(lengths, edges, edges[1:], strict=False)
            for age in range(length)[::order]
            for column in range(first, end)
        ]
        self.ages, self.columns = np.array(elements).T
        self.frame_size, self.repeats = edges[-1], spec.history_start == "repeat"


class ObservationHistory:
    """The recent frames of each episode of a batch, in a ring buffer."""

    def __init__(self, layout: HistoryLayout, count: int) -> None:
        self._layout, self._length = layout, int(layout.ages.max()) + 1
        self._frames = np.zeros((count, self._length, layout.frame_size), np.float32)
        self._steps = np.zeros(count, np.int64)

    def add(self, rows: Array, frames: Array) -> Array:
        """Stores the newest frames of these episodes, and returns their stacked observations."""
        layout, steps = self._layout, self._steps[rows]
        if self._length == 1:
            return frames
        if layout.repeats and not steps.all():
            self._frames[rows[steps == 0]] = frames[steps == 0, None]
        self._frames[rows, steps % self._length] = frames
        self._steps[rows] += 1
        places = (steps[:, None] - layout.ages) % self._length
        return np.asarray(self._frames[rows[:, None], places, layout.columns])


def _clip(values: Array, bounds: list[float]) -> Array:
    """Returns the values clipped to [low, high], or unchanged if `bounds` is empty."""
    return values.clip(bounds[0], bounds[1]) if bounds else values


def _named_joints_reader(term: Term, robot: RobotModel) -> TermReader:
    """Returns the reader of a joint term that lists its own joints in place of the policy's."""
    joints = robot.joints_named(term.joints)
    if term.term == "joint_velocities":
        dofs = robot.model.jnt_dofadr[joints]
        return lambda state: state.qvel[:, dofs]
    places, zeros = robot.model.jnt_qposadr[joints], np.zeros(robot.model.nq)
    if term.term == "joint_positions":
        # The default pose of a joint that the policy does not drive is its angle at the start.
        zeros = robot.start_qpos.copy()
        zeros[robot.positions] = robot.default_pose
    return lambda state: np.asarray(state.qpos[:, places] - zeros[places])


def _phase_values(term: Term, state: RobotState) -> Array:
    """Returns the sines and cosines of the gait clock; 0 below the term's least command."""
    assert term.period
    angles = 2 * np.pi * ((state.time[:, None] / term.period + term.offsets) % 1)
    values = np.concatenate([getattr(np, name)(angles) for name in term.order], axis=1)
    if term.zero_below is not None:
        values *= np.linalg.norm(state.command, axis=1, keepdims=True) > term.zero_below
    return np.asarray(values)


def _function_reader(function: Callable[..., Any], name: str, example: RobotState) -> TermReader:
    """Returns the reader of a term that calls the user's function once for each episode."""

    def evaluate(state: RobotState) -> list[Array]:
        """Calls the user's function on each episode's state, and returns the flattened results."""
        columns = {key: np.array(getattr(state, key)) for key in _FUNCTION_FIELDS}
        columns["qpos"], columns["qvel"] = state.level_coordinates()
        columns["height"] = state.base_height.copy()
        rows = ({key: c[row] for key, c in columns.items()} for row in range(len(state.time)))
        with as_episode_error(f"The term {name}"):
            results = [function(SimpleNamespace(model=state.robot.model, **row)) for row in rows]
            return [np.ravel(np.asarray(values, dtype=np.float64)) for values in results]

    size = len(evaluate(example)[0])

    def read(state: RobotState) -> Array:
        """Returns the term's values for all episodes, and raises if their number has changed."""
        rows = evaluate(state)
        if any(len(values) != size for values in rows):
            raise EpisodeError(f"The term {name} should always give {size} numbers.")
        return np.array(rows)

    return read


def _element_names(term: Term, size: int, joints: list[str]) -> list[str]:
    """Returns a name for each value of a term, such as "gravity x"."""
    if term.term in _JOINT_TERM_NOUNS:
        return [f"{joint} {_JOINT_TERM_NOUNS[term.term]}" for joint in joints]
    elements = _ELEMENTS.get(term.term, range(size))
    return [f"{term.label.replace('_', ' ')} {element}" for element in elements]
