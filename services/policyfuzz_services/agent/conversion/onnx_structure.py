"""Questions about an ONNX graph that its nodes answer."""

import math
from collections.abc import Container
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from policyfuzz_services.domain.batches import Array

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
