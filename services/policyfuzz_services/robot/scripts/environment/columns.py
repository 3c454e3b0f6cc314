"""Finds which inputs of a script's networks repeat earlier ones, and what the others measure.

A disturbed value must stay the same as it moves through a history, or when a second network is
given it. A network's own state must not be disturbed at all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.sensors import IMU_AXES
from policyfuzz_services.physics import mujoco_model
from policyfuzz_services.robot.rotations import euler_angles, in_frame
from policyfuzz_services.robot.scripts.harness.pilot import LastActionColumns, LastActionValues
from policyfuzz_services.robot.scripts.trace import Excitation, Trace
from policyfuzz_services.robot.spec import SPEED_COMMANDS

_CALLS, _LONGEST_GAP, _FORCED_CALLS = 60, 8, 3
LAST_ACTION = "last_action"
ELEMENTS: dict[str, Sequence[str]] = {
    "command": SPEED_COMMANDS,
    "quaternion": "wxyz",
    "euler_angles": IMU_AXES,
}
"""The names of the values of those recognised terms that have others than x, y and z."""
_DOWN = np.array([0.0, 0.0, -1.0])
_TOLERANCE, _MATCHING_SHARE = 1e-4, 0.5
_ONE_AXIS = (mujoco.mjtJoint.mjJNT_SLIDE.value, mujoco.mjtJoint.mjJNT_HINGE.value)


def column_probe(has_command: bool) -> Excitation:
    """Returns a run in which every input varies. Its last actions are large, to show any clip."""
    speeds = np.random.default_rng(0).uniform(0.15, 0.45, (_CALLS, 3)).tolist()
    commands = {call: (x, y, turn) for call, (x, y, turn) in list(enumerate(speeds))[::3]}
    return Excitation(
        calls=_CALLS,
        commands=commands if has_command else {},
        action_noise=0.03,
        forced_actions=dict.fromkeys(range(_CALLS - _FORCED_CALLS, _CALLS), 8.0),
    )


@dataclass(frozen=True)
class Quantity:
    """One number that a script may observe, with its value at each step of a trace."""

    term: str
    element: str
    values: Array
    joint: str = ""


@dataclass(frozen=True)
class Shown:
    """A quantity as an input shows it: times `scale`, plus `offset`."""

    quantity: Quantity
    scale: float
    offset: float


class InputColumns:
    """The values of all inputs of all networks, end to end, as the columns of one table.

    Each column shows a source, as that was some steps ago. Source 0 is never disturbed.
    """

    def __init__(self, trace: Trace) -> None:
        """Compares the columns of a trace with each other, with the outputs and with the state."""
        self.spans: list[dict[str, slice]] = []
        """The columns of each network's inputs, other than its recurrent state."""
        parts: list[Array] = []
        for network in trace.networks:
            spans = {}
            for name, values in network.inputs.items():
                outputs = (
                    o for o in network.outputs.values() if o[0].size != trace.actions[0].size
                )
                if not any(_follows(values, output) for output in outputs):
                    first = sum(part.shape[1] for part in parts)
                    parts.append(_flat(values))
                    spans[name] = slice(first, first + values[0].size)
            self.spans.append(spans)
        table = np.hstack(parts)
        networks = np.concatenate(
            [np.full(s.stop - s.start, n) for n, of in enumerate(self.spans) for s in of.values()]
        )
        is_internal = _internal_columns(trace, table, networks)
        originals, self.ages = _trace_copies(table)
        self.sources = np.where(is_internal, 0, originals + 1)
        is_fresh = (self.ages == 0) & ~is_internal
        # Commands and constants are no readings.
        is_reading = is_fresh & ((np.diff(table, axis=0) != 0).mean(axis=0) > _MATCHING_SHARE)
        counts = [len(set(originals[is_reading & (networks == n)])) for n in range(len(self.spans))]
        self.observed_network = int(np.argmax(counts))
        """The network whose inputs are the observation: the first that has the most readings."""
        self.observed = np.flatnonzero(networks == self.observed_network)
        fresh = self.observed[is_fresh[self.observed]]
        self.disturbed = fresh[np.unique(self.sources[fresh], return_index=True)[1]]
        """The observed columns whose disturbances count, one for each source."""
        is_reached = np.isin(self.sources, self.sources[self.disturbed])
        is_reached &= networks >= self.observed_network
        self._table = table
        self._name_sources(trace, table, np.flatnonzero(originals == np.arange(len(originals))))
        is_reached |= np.isin(self.sources, self.last_action_sources)
        self.unreached = int((is_reading & ~is_reached).sum())
        """The number of readings that other networks get, and that no disturbance can change."""

    @cached_property
    def last_action_columns(self) -> list[dict[str, LastActionColumns]]:
        """For each network, the columns that show a last action in each input that has any."""
        found: list[dict[str, LastActionColumns]] = [{} for _ in self.spans]
        for inputs, spans in zip(found, self.spans, strict=True):
            for name, span in spans.items():
                places, values = np.nonzero(self.sources[span, None] == self.last_action_sources)
                if len(places):
                    inputs[name] = LastActionColumns(places, self.ages[span][places], values)
        return found

    def observation_names(self) -> tuple[list[str], dict[str, list[int]]]:
        """Returns a name for each observed value, if it has one, and the values of each term."""
        names, groups = [], defaultdict(list)
        for place, column in enumerate(self.observed.tolist()):
            if not (shown := self._shown.get(self.sources[column])):
                names.append("")
                continue
            quantity = shown.quantity
            name = f"{quantity.joint or quantity.term.replace('_', ' ')} {quantity.element}"
            age = self.ages[column]
            names.append(f"{name}, {age} back" if age else name)
            for group in filter(None, (quantity.term, quantity.joint)):
                groups[group].append(place)
        return names, dict(groups)

    def recognised(self) -> dict[int, Shown]:
        """Returns what each place in the observation shows, if its newest value is known."""
        return {
            column - self.observed[0]: self._shown[self.sources[column]]
            for column in self.disturbed.tolist()
            if self.sources[column] in self._shown
        }

    def responding(self, other: Trace) -> Array:
        """Returns the places of the newest values that differ in a run with other actions."""
        inputs = other.networks[self.observed_network].inputs
        table = np.hstack([_flat(inputs[name]) for name in self.spans[self.observed_network]])
        steps, places = min(len(table), len(self._table)), self.disturbed - self.observed[0]
        differs = table[:steps, places] != self._table[:steps, self.disturbed]
        return np.asarray(places[differs.any(axis=0)])

    def _name_sources(self, trace: Trace, table: Array, originals: Array) -> None:
        """Finds the sources that are a known quantity times a scale, plus an offset."""
        usual = slice(1, max(len(table) - _FORCED_CALLS, 2))
        quantities = [q for q in _quantities(trace) if np.ptp(q.values[usual])]
        self._shown: dict[int, Shown] = {}
        bound, last_actions = np.inf, []
        known = _normalised(np.column_stack([q.values[usual] for q in quantities]))
        for column in originals[np.ptp(table[usual][:, originals], axis=0) > 0].tolist():
            shown = table[:, column]
            likeness = np.abs(_normalised(shown[usual]) @ known)
            # The first of equals, since a sensor may repeat a quantity that has a better name.
            quantity = quantities[int(np.argmax(likeness > likeness.max() - 1e-13))]
            if not (line := _fit_line(quantity.values[usual], shown[usual])):
                continue
            self._shown[column + 1] = Shown(quantity, *line)
            if quantity.term == LAST_ACTION:
                last_actions.append((column + 1, int(quantity.element), *line))
                sizes = np.abs((shown - line[1]) / line[0])[1:]
                if (sizes < np.abs(quantity.values[1:]) * (1 - _TOLERANCE) - _TOLERANCE).any():
                    bound = min(bound, float(sizes.max()))
        sources, elements, scales, offsets = np.reshape(last_actions, (-1, 4)).T
        self.last_action_sources = sources.astype(int)
        self.last_action = LastActionValues(
            elements=elements.astype(int), scales=scales, offsets=offsets, bound=bound
        )


def _flat(values: Array) -> Array:
    """Returns a traced tensor with one row for each step."""
    return values.reshape(len(values), -1).astype(np.float64)


def _follows(values: Array, output: Array) -> bool:
    """Whether an input is what an output was in the step before."""
    return np.array_equal(_flat(values)[1:], _flat(output)[:-1])


def _internal_columns(trace: Trace, table: Array, networks: Array) -> Array:
    """Marks the columns that count steps, or that an earlier network has just computed."""
    is_internal = (np.diff(table, axis=0) == 1).all(axis=0)
    for place, network in enumerate(trace.networks[:-1]):
        outputs = np.hstack(list(map(_flat, network.outputs.values())))
        computed = {column.tobytes() for column in outputs.T if np.ptp(column)}
        is_internal |= (networks > place) & [column.tobytes() in computed for column in table.T]
    return np.asarray(is_internal)


def _trace_copies(table: Array) -> tuple[Array, Array]:
    """Returns the column that each column copies, or else itself, and from how many steps ago."""
    steps, width = table.shape
    originals, ages = np.arange(width), np.zeros(width, int)
    varying = np.flatnonzero(np.ptp(table[_LONGEST_GAP:], axis=0)).tolist()
    earlier: dict[bytes, tuple[int, int]] = {}
    for gap in range(1, _LONGEST_GAP + 1):
        for column in varying:
            earlier.setdefault(
                table[_LONGEST_GAP - gap : steps - gap, column].tobytes(), (column, gap)
            )
    first_alike: dict[bytes, int] = {}
    parents = {}
    for column in varying:
        values = table[_LONGEST_GAP:, column].tobytes()
        if (twin := first_alike.setdefault(values, column)) != column:
            parents[column] = twin, 0
        elif values in earlier:
            parents[column] = earlier[values]
    for column in parents:
        original, age, seen = column, 0, set()
        while original in parents and original not in seen:
            seen.add(original)
            original, gap = parents[original]
            age += gap
        # The values of a gait's clock may follow each other in a circle.
        if original not in seen:
            originals[column], ages[column] = original, age
    return originals, ages


def _quantities(trace: Trace) -> Iterator[Quantity]:
    """Yields the quantities that scripts usually observe, under the names of the robot's terms."""
    model, state = trace.model, trace.at_calls
    for element, values in enumerate(np.roll(trace.actions.astype(np.float64), 1, axis=0).T):
        yield Quantity(LAST_ACTION, str(element), values)
    vectors = {} if trace.commands is None else {"command": np.nan_to_num(trace.commands)}
    attitudes: list[tuple[str, Array]] = []
    for joint in range(model.njnt):
        name, kind = model.joint(joint).name or f"joint {joint}", model.jnt_type[joint]
        qpos, qvel = (
            state["qpos"][:, model.jnt_qposadr[joint] :],
            state["qvel"][:, model.jnt_dofadr[joint] :],
        )
        if kind in _ONE_AXIS:
            yield Quantity("joint_positions", "position", qpos[:, 0], name)
            yield Quantity("joint_velocities", "velocity", qvel[:, 0], name)
        elif kind == mujoco.mjtJoint.mjJNT_FREE.value and "gravity" not in vectors:
            vectors["gravity"] = in_frame(qpos[:, 3:7], _DOWN)
            vectors["linear_velocity"] = in_frame(qpos[:, 3:7], qvel[:, :3])
            vectors["angular_velocity"] = qvel[:, 3:6]
            # A body's pose is one physics step older than `qpos`.
            earlier = state["xquat"][:, model.jnt_bodyid[joint]]
            attitudes.append(("gravity", in_frame(earlier, _DOWN)))
            for attitude in (qpos[:, 3:7], earlier):
                attitudes += [("quaternion", attitude), ("euler_angles", euler_angles(attitude))]
    for term, vector in [*vectors.items(), *attitudes]:
        for element_name, values in zip(ELEMENTS.get(term, "xyz"), vector.T, strict=True):
            yield Quantity(term, element_name, values)
    for sensor, places in mujoco_model.sensor_indices_by_name(model).items():
        for element, place in enumerate(places):
            yield Quantity(sensor, str(element), state["sensordata"][:, place])


def _normalised(values: Array) -> Array:
    """Returns columns with a mean of 0 and a length of 1, whose products are correlations."""
    centred = values - values.mean(axis=0)
    return np.asarray(centred / np.linalg.norm(centred, axis=0))


def _fit_line(x: Array, y: Array) -> tuple[float, float] | None:
    """Returns the scale and the offset that turn most of `x` into `y`, if there are any.

    Only most, since a script may clip its values.
    """
    moves = (np.diff(x) != 0) & (np.diff(y) != 0)
    if not moves.any():
        return None
    scale = float(f"{np.median(np.diff(y)[moves] / np.diff(x)[moves]):.6g}")
    offset = round(float(np.median(y - scale * x)), 6)
    fits = np.abs(scale * x + offset - y) < _TOLERANCE * np.std(y) + 1e-6
    return (scale, offset) if scale and fits.mean() > _MATCHING_SHARE else None
