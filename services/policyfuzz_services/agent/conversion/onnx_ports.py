"""Infers which inputs and outputs of a user's ONNX graph are the action and the state.

What is not certain is refused, until the user states it.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.agent.ports import STATE_PREFIX, Ports
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.spaces import Spaces, TensorSpec

# None stands for a size that is free.
Shape: TypeAlias = tuple[int | None, ...]

# These move or select values, and compute none.
_LAYOUT_OPERATORS = {
    *("Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
_RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")
# Outputs 1 and 2 of a recurrent node continue its inputs 5 and 6.
_STATE_INPUT_OFFSET = 4


# Words by which the names of a state and of its next value differ.
_DIRECTION_WORD = re.compile(r"(in|out)(s|put)?|next|new|prev|init(ial)?")
_ACTION_NAMES = ("action", "actions")
_NOT_AN_ACTION = re.compile(
    r"(?<![a-z])((?<!q_)(?<!action_)values?|val|v|vf|critic|(neg_?)?log_?(p|prob|std|var)s?|stds?"
    r"|sigmas?|entropy|shape|version|memory)(?![a-z])"
)


class GraphStructure:
    """The inputs, outputs and weights of an ONNX graph, and what its nodes show about them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        """Indexes the graph's weights, inputs and outputs, and the node behind each value."""
        self._graph = graph
        self._producers = {name: node for node in graph.node for name in node.output}
        self.weights = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in self.weights]
        self.inputs = {value.name: _declared_shape(value) for value in inputs}
        self.outputs = {output.name: _declared_shape(output) for output in graph.output}
        integers = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        self.integer_outputs = {
            value.name for value in graph.output if value.type.tensor_type.elem_type in integers
        }

    def ends_in_tanh(self, output: str) -> bool:
        """Whether the last operator before `output` is a tanh, clipping and reshaping aside."""
        producers = map(self._producers.get, self._trace_back(output, {*_LAYOUT_OPERATORS, "Clip"}))
        return all(node is not None and node.op_type == "Tanh" for node in producers)

    def are_same_scores(self, outputs: list[str]) -> bool:
        """Whether the outputs are all the same scores, as logits or as probabilities."""
        through = {"Identity", "Softmax", "LogSoftmax"}
        return len({frozenset(self._trace_back(name, through)) for name in outputs}) == 1

    def nearest_weights(self, output: str) -> list[str]:
        """Returns the names of the weights nearest to an output, which tell its layer's name."""
        level, visited = {output}, set()
        while level and not level & self.weights:
            visited |= level
            nodes = [self._producers[name] for name in level if name in self._producers]
            level = {name for node in nodes for name in self._data_inputs(node)} - visited
        return sorted(level & self.weights)

    def state_input_for(self, output: str) -> str | None:
        """Returns the state input of the recurrent layer whose final state is `output`, if any."""
        state_inputs: set[str] = set()
        for name in self._trace_back(output, _LAYOUT_OPERATORS):
            node = self._producers.get(name)
            if node is None or node.op_type not in _RECURRENT_OPERATORS:
                return None
            slot = list(node.output).index(name)
            index = slot + _STATE_INPUT_OFFSET
            if not slot or index >= len(node.input):
                return None
            state_inputs |= self._trace_back(node.input[index], _LAYOUT_OPERATORS)
        if len(state_inputs) == 1 and state_inputs <= self.inputs.keys():
            return state_inputs.pop()
        return None

    def has_constant(self, values: Array) -> bool:
        """Whether these numbers, or their negatives, are a constant of the graph."""
        attributes = [attribute for node in self._graph.node for attribute in node.attribute]
        constants = [attribute.t for attribute in attributes if attribute.HasField("t")]
        return any(
            np.allclose(np.abs(numpy_helper.to_array(tensor).ravel()), np.abs(values.ravel()), 1e-3)
            for tensor in [*self._graph.initializer, *constants]
            if math.prod(tensor.dims) == values.size
        )

    def _trace_back(self, name: str, through: Container[str]) -> set[str]:
        """Returns the tensors that `name` is made of by the operator types in `through` alone."""
        waiting, visited, origins = [name], {name}, set()
        while waiting:
            node = self._producers.get(current := waiting.pop())
            if node is None or node.op_type not in through:
                origins.add(current)
            else:
                waiting += set(self._data_inputs(node)) - visited
                visited.update(waiting)
        return origins

    @staticmethod
    def _data_inputs(node: onnx.NodeProto) -> list[str]:
        """Returns a node's inputs without those that are only shapes, indices or bounds."""
        has_one_data_input = node.op_type in {*_LAYOUT_OPERATORS, "Clip", "Expand"} - {"Concat"}
        return list(node.input[:1] if has_one_data_input else node.input)


def find_ports(
    graph: GraphStructure, stated: Ports, spaces: Callable[[], Spaces | None], path: Path
) -> Ports:
    """Completes the stated ports with the graph's action output and its recurrent state.

    `spaces` is called only if the graph alone leaves something open.
    """
    ports = find_state(graph, stated, spaces, path)
    taken = [
        *(name for name in ports.state.values() if name.lower() not in _ACTION_NAMES),
        *(f"next_{name}" for name in graph.inputs if name.startswith(STATE_PREFIX)),
    ]
    outputs = [name for name in graph.outputs if name not in taken] or taken
    action = stated.action or _choose_action_output(graph, outputs, spaces, path)
    return ports.replace(action=action)


def find_state(
    graph: GraphStructure, stated: Ports, spaces: Callable[[], Spaces | None], path: Path
) -> Ports:
    """Checks the names in the stated ports, and completes them with the recurrent state."""
    _refuse_unknown([*stated.inputs, *stated.state, *stated.constants], graph.inputs, "input", path)
    named = [*stated.state.values(), *filter(None, [stated.action])]
    _refuse_unknown(named, graph.outputs, "output", path)
    if len(Ports().observation_inputs(graph.inputs)) > 1:
        return _infer_state_ports(graph, stated, spaces())
    return stated


def are_default_ports(ports: Ports, graph: GraphStructure) -> bool:
    """Whether the graph runs the same without `ports`, so that its bundle need not hold them."""
    rows = {None, *(shape[0] for shape in graph.inputs.values() if shape)}
    shapes = graph.outputs.values()
    batched = len(shapes) == 1 or all(shape and shape[0] in rows for shape in shapes)
    return batched and ports == Ports(action=default_output(list(graph.outputs)))


def _declared_shape(value: onnx.ValueInfoProto) -> Shape:
    """Returns the shape of a graph input or output, with None for an axis of free size."""
    return tuple(axis.dim_value or None for axis in value.type.tensor_type.shape.dim)


def _refuse_unknown(names: Iterable[str], known: Iterable[str], kind: str, path: Path) -> None:
    """Raises SetupError if the user has named an input or output that the graph lacks."""
    if unknown := set(names) - set(known):
        name = min(unknown)
        raise SetupError(f"{path} has no {kind} {name!r}; {suggest(name, known)}")


def _infer_state_ports(graph: GraphStructure, stated: Ports, spaces: Spaces | None) -> Ports:
    """Returns the stated ports with every unambiguous pair of a state input and its output added.

    Pairs are found by the graph's recurrent layers, then by name, and then by shape.
    """
    keys = [spec.name for spec in spaces.observations] if spaces else []
    settled = {*stated.inputs, *stated.state, *stated.constants, *keys}
    inputs = [name for name in graph.inputs if name not in settled]
    # The flag only clears the state, which is zero at the start anyway.
    flags = {name: 0.0 for name in inputs if re.fullmatch(r"episode_starts?", name)}
    inputs = [name for name in inputs if name not in flags]
    state = dict(stated.state)
    # One input must remain for the observation, unless its inputs are known by name.
    spare = 0 if stated.inputs or graph.inputs.keys() & keys else 1

    def has_same_name(name: str, output: str) -> bool:
        """Whether an input and an output are named like a state and its next value."""
        before, after = graph.inputs[name], graph.outputs[output]
        may_fit = None in after or _element_count(before) == _element_count(after)
        return may_fit and _state_name_stem(name) == _state_name_stem(output) != []

    def has_same_shape(name: str, output: str) -> bool:
        """Whether an input and an output share a shape that no value, action or observation has."""
        before, after = graph.inputs[name], graph.outputs[output]
        if not spaces or len(before) != len(after) or before[-1:] != after[-1:]:
            return False
        # A value, the action or an observation may have that shape by chance.
        taken = {1, spaces.action.size, *(spec.size for spec in spaces.observations)}
        is_action = _could_be_action(graph, output, spaces.action)
        return _element_count(before) not in taken and not is_action

    def continues_layer(name: str, output: str) -> bool:
        """Whether an input and an output are the first and last state of one recurrent layer."""
        return graph.state_input_for(output) == name

    for test in (continues_layer, has_same_name, has_same_shape):
        free = [name for name in graph.outputs if name not in (stated.action, *state.values())]
        pairs = [
            (name, output)
            for name, output in itertools.product(inputs, free)
            if name not in state and output.lower() not in _ACTION_NAMES and test(name, output)
        ]
        names, outputs = Counter(pair[0] for pair in pairs), Counter(pair[1] for pair in pairs)
        certain = {name: output for name, output in pairs if names[name] == outputs[output] == 1}
        leaves_action = stated.action or len(certain) < len(free)
        if leaves_action and len(set(inputs) - state.keys() - certain.keys()) >= spare:
            state |= certain
    return stated.replace(state=state, constants=flags | stated.constants)


def _state_name_stem(name: str) -> list[str]:
    """Returns the words of a name that a state shares with its next value, as h_in with h_out."""
    name = re.sub(r"^([hc])_?[0n]$", r"\1", re.sub(r"\.\d+$", "", name).lower())
    return [word for word in re.findall(r"[a-z]+|\d+", name) if not _DIRECTION_WORD.fullmatch(word)]


def _choose_action_output(
    graph: GraphStructure, outputs: list[str], spaces: Callable[[], Spaces | None], path: Path
) -> str:
    """Returns the one of `outputs` that is the action, judged by names, shapes and the last layers.

    Raises SetupError if several remain that could be.
    """
    if len(outputs) == 1:
        return outputs[0]
    if len(plain := [name for name in outputs if name.lower() in _ACTION_NAMES]) == 1:
        return plain[0]
    action = described.action if (described := spaces()) else None
    candidates = [name for name in outputs if not _NOT_AN_ACTION.search(name.lower())]
    if action:
        candidates = [name for name in candidates if _could_be_action(graph, name, action)]
    is_box = bool(action and action.kind == "box")
    preferences: list[Callable[[str], bool]] = [
        lambda name: "deterministic" in name.lower(),
        lambda name: "action" in name.lower(),
        lambda name: not is_box and name in graph.integer_outputs,
        lambda name: not _NOT_AN_ACTION.search(" ".join(graph.nearest_weights(name)).lower()),
        # A log-probability has one number for each row, and no axis for the action.
        lambda name: is_box and len(graph.outputs[name]) > 1,
        lambda name: is_box and graph.ends_in_tanh(name),
    ]
    for prefers in preferences:
        candidates = [name for name in candidates if prefers(name)] or candidates
    if len(candidates) != 1 and (is_box or not graph.are_same_scores(candidates)):
        listing = ", ".join(f"{name} {graph.outputs[name]}" for name in outputs[:20])
        raise SetupError(
            f"{path} has several outputs ({listing}), and nothing shows which is the action; name "
            "it as the policy's `onnx: {action: NAME}` in a campaign file, and pair any inputs of "
            "recurrent state with their outputs under `onnx.state`."
        )
    return candidates[0]


def _could_be_action(graph: GraphStructure, output: str, action: TensorSpec) -> bool:
    """Whether an output has the size and type of the action, or of scores for its choices."""
    shape = graph.outputs[output]
    # A first axis is the batch's only if it has an input's size.
    rows = {input_shape[0] for input_shape in graph.inputs.values() if len(input_shape) > 1}
    size = _element_count(shape[1:] if shape and shape[0] in rows else shape)
    if len(shape) > 1 and shape[-1] is None:
        return True
    if action.kind == "box":
        return size == action.size and output not in graph.integer_outputs
    if output in graph.integer_outputs or action.kind == "multi_binary":
        return size == action.size
    # One real number beside scores is a value, not a choice.
    return size == sum(action.choices) or (size == action.size and "action" in output.lower())


def _element_count(shape: Shape) -> int:
    """Returns the number of elements in a shape, with each free axis counted as 1."""
    return math.prod(size or 1 for size in shape)
