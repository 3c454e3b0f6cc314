"""Feeds a graph's two inputs, the newest observation and its history, from one stacked one."""

import math
import re
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.conversion.input_layouts import element_ages, history_steps
from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure, Shape
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.agent.notices import HISTORY_INPUT_GUESSED
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice

_STACKED_INPUT = "stacked_observations"
_HISTORY_NAME = re.compile(r"hist|prev|past", re.IGNORECASE)


@dataclass(frozen=True)
class HistoryInputs:
    """A graph's two inputs for the newest observation and its history.

    `positions` holds, for each input, the indices into the stacked observation that fill it.
    """

    positions: dict[str, Array]
    size: int
    notices: list[Notice]

    def merge_inputs(self, graph: onnx.GraphProto) -> None:
        """Rewrites `graph` in place, so that one input for the stacked observation feeds both."""
        replaced = [value for value in graph.input if value.name in self.positions]
        others = [value for value in graph.input if value.name not in self.positions]
        first = replaced[0].type.tensor_type
        rows = [first.shape.dim[0].dim_value or "batch"]
        has_rows = len(first.shape.dim) > self.positions[replaced[0].name].ndim
        shape = [*rows, self.size] if has_rows else [self.size]
        stacked = helper.make_tensor_value_info(_STACKED_INPUT, first.elem_type, shape)
        nodes, indices = [], []
        for name, positions in self.positions.items():
            indices.append(numpy_helper.from_array(positions, f"{name}/places"))
            operands = [_STACKED_INPUT, indices[-1].name]
            nodes.append(helper.make_node("Gather", operands, [name], axis=len(shape) - 1))
        nodes, inputs = [*nodes, *graph.node], [stacked, *others]
        weights = [*graph.initializer, *indices]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, graph.output, weights))


def find_history_inputs(
    graph: GraphStructure, ports: Ports, target: TargetEnvironment, frame_stack: int, policy: str
) -> HistoryInputs | None:
    """Recognises a graph whose two inputs take the newest observation and a history of several.

    The result is None for any other graph. `policy` names the file in messages.
    """
    names = ports.observation_inputs(graph.inputs)
    if len(names) != 2 or not target.spaces or target.spaces.is_dict:
        return None
    (observation,) = target.spaces.observations
    has_rows = all(len(graph.inputs[name]) > 1 for name in names)
    shapes = {name: graph.inputs[name][int(has_rows) :] for name in names}
    if len(observation.shape) != 1 or not all(shape and all(shape) for shape in shapes.values()):
        return None
    sizes = {name: math.prod(filter(None, shape)) for name, shape in shapes.items()}
    ranks = {name: (sizes[name], bool(_HISTORY_NAME.search(name))) for name in names}
    newest, history = sorted(names, key=ranks.__getitem__)
    count, remainder = divmod(sizes[history], sizes[newest])
    if remainder or ranks[newest] == ranks[history]:
        return None

    all_positions = np.arange(observation.size * frame_stack, dtype=np.int64)
    ages = element_ages(target, observation, frame_stack)
    if (ages == 0).sum() != sizes[newest]:
        return None
    if sizes[history] not in (len(all_positions), len(all_positions) - sizes[newest]):
        key = "robot.history" if target.env.is_robot else "the policy's `frame_stack`"
        raise SetupError(
            f"{policy} takes one observation as {newest} and {count} as {history}, but the set-up "
            f"has {ages.max() + 1}; set {key} to {count} if that history includes the newest "
            f"observation, or to {count + 1} if it does not."
        )
    if sizes[history] == len(all_positions):
        past, frames = all_positions, f"the last {ages.max() + 1} observations, with the newest,"
    else:
        past, frames = all_positions[ages > 0], f"the {ages.max()} before it"
    positions = {
        newest: all_positions[ages == 0].reshape(shapes[newest]),
        history: _arrange_history(past, ages, shapes[history], sizes[newest], policy),
    }
    guess = HISTORY_INPUT_GUESSED(policy=policy, newest=newest, history=history, frames=frames)
    return HistoryInputs(positions, len(all_positions), [] if history in ports.inputs else [guess])


def _arrange_history(positions: Array, ages: Array, shape: Shape, frame: int, policy: str) -> Array:
    """Arranges the positions of a history in the shape of the graph's input.

    An input with an axis for time takes one whole observation at each step of that axis.
    """
    axes = [size for size in shape if size != 1]
    if len(axes) > 1:
        steps = history_steps(positions, ages)
        if len(axes) > 2 or frame not in axes or steps is None or steps.shape[1] != frame:
            raise SetupError(
                f"{policy} takes a history of the shape {shape}, which has no axis for one "
                f"observation of {frame} numbers; give each input its terms under "
                "robot.observation_groups."
            )
        positions = steps if axes[1] == frame else steps.T
    return positions.reshape(shape)
