"""Works out what the inputs and outputs of a user's ONNX graph are, wherever that is certain.

Questions about an ONNX graph that its nodes answer.
"""

import math
import re
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from policyfuzz_services.agent.bundle import NOISE_INPUT, STATE_PREFIX, Ports
from policyfuzz_services.agent.graph_policy import default_output
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError, suggest
from policyfuzz_services.domain.spaces import Spaces, TensorSpec

# None stands for a size that is free.
Shape: TypeAlias = tuple[int | None, ...]

# They move or select values, and compute none.
_LAYOUT = {
    *("Cast", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
_RECURRENT = ("LSTM", "GRU", "RNN")
# Outputs 1 and 2 of a recurrent node continue its inputs 5 and 6.
_STATE_INPUT_OFFSET = 4


class Structure:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._makers = {name: node for node in graph.node for name in node.output}
        self.weights = {tensor.name for tensor in graph.initializer}
        self.inputs = {i.name: _shape(i) for i in graph.input if i.name not in self.weights}
        self.outputs = {output.name: _shape(output) for output in graph.output}
        integers = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
        self.integers = {o.name for o in graph.output if o.type.tensor_type.elem_type in integers}

    def ends_in_tanh(self, output: str) -> bool:
        makers = [self._makers.get(name) for name in self._origins(output, {*_LAYOUT, "Clip"})]
        return all(node is not None and node.op_type == "Tanh" for node in makers)

    def rank_alike(self, outputs: list[str]) -> bool:
        """Whether they are the same scores, as logits or as probabilities."""
        through = {"Identity", "Softmax", "LogSoftmax"}
        return len({frozenset(self._origins(name, through)) for name in outputs}) == 1

    def last_weights(self, output: str) -> list[str]:
        """The names of the weights nearest to an output, which exporters take from the layers."""
        level, seen = {output}, set()
        while level and not level & self.weights:
            seen |= level
            nodes = [self._makers[name] for name in level if name in self._makers]
            level = {name for node in nodes for name in self._operands(node)} - seen
        return sorted(level & self.weights)

    def state_continued_by(self, output: str) -> str | None:
        """The input that is the first state of the recurrent layer whose last one is `output`."""
        found: set[str] = set()
        for name in self._origins(output, _LAYOUT):
            node = self._makers.get(name)
            if node is None or node.op_type not in _RECURRENT:
                return None
            slot = list(node.output).index(name)
            if not slot or slot + _STATE_INPUT_OFFSET >= len(node.input):
                return None
            found |= self._origins(node.input[slot + _STATE_INPUT_OFFSET], _LAYOUT)
        return found.pop() if len(found) == 1 and found <= self.inputs.keys() else None

    def holds(self, values: Array) -> bool:
        """Whether these numbers, or their negatives, are a constant of the graph."""
        constants = [a.t for node in self._graph.node for a in node.attribute if a.HasField("t")]
        return any(
            np.allclose(np.abs(numpy_helper.to_array(tensor).ravel()), np.abs(values.ravel()), 1e-3)
            for tensor in [*self._graph.initializer, *constants]
            if math.prod(tensor.dims) == values.size
        )

    def _origins(self, name: str, through: Container[str]) -> set[str]:
        """The tensors that `name` is made of by operators of the kinds in `through` alone."""
        waiting, seen, origins = [name], {name}, set()
        while waiting:
            node = self._makers.get(current := waiting.pop())
            if node is None or node.op_type not in through:
                origins.add(current)
            else:
                waiting += set(self._operands(node)) - seen
                seen.update(waiting)
        return origins

    @staticmethod
    def _operands(node: onnx.NodeProto) -> list[str]:
        """A node's inputs without those that are only shapes, indices or bounds."""
        has_one = node.op_type in {*_LAYOUT, "Clip", "Expand"} - {"Concat"}
        return list(node.input[:1] if has_one else node.input)


def _shape(value: onnx.ValueInfoProto) -> Shape:
    return tuple(axis.dim_value or None for axis in value.type.tensor_type.shape.dim)


# Words by which the names of a state and of its next value differ.
_DIRECTIONS = {
    "in",
    "ins",
    "input",
    "out",
    "outs",
    "output",
    "next",
    "new",
    "prev",
    "init",
    "initial",
}
_ACTION = ("action", "actions")
_NO_ACTION = re.compile(
    r"(?<![a-z])((?<!q_)(?<!action_)values?|val|v|vf|critic|(neg_?)?log_?(p|prob|std|var)s?|stds?"
    r"|sigmas?|entropy|shape|version|memory)(?![a-z])"
)


def find_ports(
    graph: Structure, stated: Ports, spaces: Callable[[], Spaces | None], path: Path
) -> Ports:
    _refuse_unknown([*stated.inputs, *stated.state, *stated.constants], graph.inputs, "input", path)
    named = [*stated.state.values(), *filter(None, [stated.action])]
    _refuse_unknown(named, graph.outputs, "output", path)
    ports = stated
    if len([name for name in graph.inputs if not name.startswith((NOISE_INPUT, STATE_PREFIX))]) > 1:
        ports = _with_state(graph, stated, spaces())
    taken = [
        *(name for name in ports.state.values() if name.lower() not in _ACTION),
        *(f"next_{n}" for n in graph.inputs if n.startswith(STATE_PREFIX)),
    ]
    outputs = [name for name in graph.outputs if name not in taken] or taken
    return ports.replace(action=stated.action or _action(graph, outputs, spaces, path))


def is_default(ports: Ports, graph: Structure) -> bool:
    """Whether the graph runs the same without `ports`, so that its bundle need not hold them."""
    rows = {None, *(shape[0] for shape in graph.inputs.values() if shape)}
    batched = len(graph.outputs) == 1 or all(s and s[0] in rows for s in graph.outputs.values())
    return batched and ports == Ports(action=default_output(list(graph.outputs)))


def _refuse_unknown(names: Iterable[str], known: Iterable[str], kind: str, path: Path) -> None:
    for name in sorted(set(names) - set(known)):
        raise SetupError(f"{path} has no {kind} {name!r}; {suggest(name, known)}")


def _with_state(graph: Structure, stated: Ports, spaces: Spaces | None) -> Ports:
    keys = [spec.name for spec in spaces.observations] if spaces else []
    settled = {*stated.inputs, *stated.state, *stated.constants, *keys}
    inputs = [name for name in graph.inputs if name not in settled]
    # The flag only clears the state, which is zero at the start anyway.
    flags = {name: 0.0 for name in inputs if re.fullmatch(r"episode_starts?", name)}
    inputs = [name for name in inputs if name not in flags]
    state = dict(stated.state)
    # Unless the observation's inputs are known by name, one of the rest is for it.
    spare = 0 if stated.inputs or graph.inputs.keys() & keys else 1

    def has_same_name(name: str, output: str) -> bool:
        own, other = graph.inputs[name], graph.outputs[output]
        may_fit = None in other or _size(own) == _size(other)
        return may_fit and _stem(name) == _stem(output) != []

    def has_same_shape(name: str, output: str) -> bool:
        own, other = graph.inputs[name], graph.outputs[output]
        if not spaces or len(own) != len(other) or own[-1:] != other[-1:]:
            return False
        # A value, the action or an observation may have that shape by chance.
        taken = {1, spaces.action.size, *(spec.size for spec in spaces.observations)}
        return _size(own) not in taken and not _fits(graph, output, spaces.action)

    tests: list[Callable[[str, str], bool]] = [
        lambda name, output: graph.state_continued_by(output) == name,
        has_same_name,
        has_same_shape,
    ]
    for test in tests:
        free = [name for name in graph.outputs if name not in (stated.action, *state.values())]
        pairs = [(i, o) for i in inputs if i not in state for o in free if test(i, o)]
        pairs = [(i, o) for i, o in pairs if o.lower() not in _ACTION]
        certain = {i: o for i, o in pairs if sum(i == a or o == b for a, b in pairs) == 1}
        leaves_action = stated.action or len(certain) < len(free)
        if leaves_action and len(set(inputs) - state.keys() - certain.keys()) >= spare:
            state |= certain
    return stated.replace(state=state, constants=flags | stated.constants)


def _stem(name: str) -> list[str]:
    """The same for h_in and h_out, h0 and hn, or state.1 and state."""
    name = re.sub(r"^([hc])_?[0n]$", r"\1", re.sub(r"\.\d+$", "", name).lower())
    return [word for word in re.findall(r"[a-z]+|\d+", name) if word not in _DIRECTIONS]


def _action(
    graph: Structure, outputs: list[str], spaces: Callable[[], Spaces | None], path: Path
) -> str:
    if len(outputs) == 1:
        return outputs[0]
    if len(plain := [name for name in outputs if name.lower() in _ACTION]) == 1:
        return plain[0]
    action = described.action if (described := spaces()) else None
    left = [
        name
        for name in outputs
        if not _NO_ACTION.search(name.lower()) and (not action or _fits(graph, name, action))
    ]
    is_box = bool(action and action.kind == "box")
    preferences: list[Callable[[str], bool]] = [
        lambda name: "deterministic" in name.lower(),
        lambda name: "action" in name.lower(),
        lambda name: not is_box and name in graph.integers,
        lambda name: not any(_NO_ACTION.search(w.lower()) for w in graph.last_weights(name)),
        # A log-probability has one number for each row, and no axis for the action.
        lambda name: is_box and len(graph.outputs[name]) > 1,
        lambda name: is_box and graph.ends_in_tanh(name),
    ]
    for prefers in preferences:
        left = [name for name in left if prefers(name)] or left
    if len(left) != 1 and (is_box or not graph.rank_alike(left)):
        shown = ", ".join(f"{name} {graph.outputs[name]}" for name in outputs[:20])
        raise SetupError(
            f"{path} has several outputs ({shown}), and nothing shows which is the action; name "
            "it as the policy's `onnx: {action: NAME}` in a campaign file, and pair any inputs of "
            "recurrent state with their outputs under `onnx.state`."
        )
    return left[0]


def _fits(graph: Structure, output: str, action: TensorSpec) -> bool:
    shape = graph.outputs[output]
    # A first axis is the batch's only if it has an input's size.
    rows = {own[0] for own in graph.inputs.values() if len(own) > 1}
    size = _size(shape[1:] if shape and shape[0] in rows else shape)
    if len(shape) > 1 and shape[-1] is None:
        return True
    if action.kind == "box":
        return size == action.size and output not in graph.integers
    if output in graph.integers or action.kind == "multi_binary":
        return size == action.size
    # One real number beside scores is a value, not a choice.
    return size == sum(action.choices) or (size == action.size and "action" in output.lower())


def _size(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape)
