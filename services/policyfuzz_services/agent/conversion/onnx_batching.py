"""Adds a batch axis to an ONNX graph that was exported for one robot, and checks the result."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.graph import Graph, RowByRowNetwork, Shapes
from policyfuzz_services.agent.graph_policy import BatchedNetwork
from policyfuzz_services.agent.ports import STATE_PREFIX, Ports
from policyfuzz_services.domain.batches import Array

NewEpisode = Callable[[], Callable[..., Any]]
"""A function that starts an episode of the source policy, and returns its `act` function.

That takes one array for each observation input of the graph, in their order.
"""

_EPISODE_LENGTHS = (300, 40, 300)
_TOLERANCE = 1e-3
# A time index is tried with whole numbers below this, which any table of frames has.
_TRIED_INDICES = 8


def first_differing_step(model: bytes, output: str, new_episode: NewEpisode) -> int | None:
    """Returns the first step at which a batched graph acts differently from its source, or None.

    The graph runs a few episodes of random observations as a batch, and the source runs each alone.
    """
    graph = Graph(model)
    names = [name for name in graph.shapes if not name.startswith(STATE_PREFIX)]
    tiling = graph.choose_tiling(graph.shapes, len(_EPISODE_LENGTHS))
    network = BatchedNetwork(graph, tiling, output, len(_EPISODE_LENGTHS))
    sources, rng = [new_episode() for _ in _EPISODE_LENGTHS], np.random.default_rng(0)
    feeds = {
        name: np.zeros((len(sources), *graph.shapes[name]), graph.dtypes[name]) for name in names
    }
    for step in range(max(_EPISODE_LENGTHS)):
        for batch in feeds.values():
            if len(names) > 1 and (batch.dtype.kind == "i" or batch[0].size == 1):
                batch[...] = rng.integers(_TRIED_INDICES, size=batch.shape)
            else:
                # Observations change smoothly, as in an episode, so a memory has something to hold.
                batch[...] = 0.8 * batch + 0.25 * rng.standard_normal(batch.shape)
        rows = np.flatnonzero(np.array(_EPISODE_LENGTHS) > step)
        actions = network(rows, {name: feeds[name][rows] for name in names}).reshape(len(rows), -1)
        seen = {row: [feeds[name][row].copy() for name in names] for row in rows}
        expected = np.array([np.ravel(sources[row](*seen[row])) for row in rows])
        allowed = _TOLERANCE * max(1.0, np.abs(expected).max())
        if actions.shape != expected.shape or not (np.abs(actions - expected) <= allowed).all():
            return step
    return None


def add_batch_axis(model: onnx.ModelProto, ports: Ports) -> bytes | None:
    """Returns the serialised graph with a free batch axis.

    The result is None if the graph needs none, or would act differently with one.
    """
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: _axis_sizes(value) for value in model.graph.input}
    observed = [name for name in inputs if name not in weights and name not in ports.state]
    if len(observed) != 1 or ports.constants or not ports.action:
        return None
    first, *shape = inputs[observed[0]] or [0]
    if not (shape and all(shape)) or first > 1 or not (first == 1 or ports.state):
        return None
    return batch_inputs(model, ports, {observed[0]: tuple(shape)})


def batch_inputs(model: onnx.ModelProto, ports: Ports, shapes: Shapes) -> bytes | None:
    """Returns the serialised graph with a free batch axis before each of the inputs' `shapes`.

    The result is None if the graph has constants, or would act differently with that axis.
    """
    if ports.constants:
        return None
    action = str(ports.action)
    original = Graph(model.SerializeToString(), [action, *ports.state.values()])

    def new_episode() -> Callable[..., Array]:
        """Starts an episode of the original graph, and returns its `act` function."""
        network = RowByRowNetwork(original, ports, action, shapes, 1)
        return lambda *seen: network(
            np.arange(1), {name: each[None] for name, each in zip(shapes, seen, strict=True)}
        )

    for free_reshapes in (False, True):
        # ONNX Runtime has no base class for its errors, and any means that this form is wrong.
        with suppress(Exception):
            graph = _rewrite_with_batch_axis(model, shapes, ports, free_reshapes)
            if first_differing_step(graph, action, new_episode) is None:
                return graph
    return None


def _axis_sizes(value: onnx.ValueInfoProto) -> list[int]:
    """Returns the shape of a graph input, with 0 for an axis of free size."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _rewrite_with_batch_axis(
    model: onnx.ModelProto, shapes: Shapes, ports: Ports, free_reshapes: bool
) -> bytes:
    """Returns a serialised copy of the model with a batch axis on the inputs and the states."""
    model = copy.deepcopy(model)
    graph = model.graph
    declared = {value.name: value for value in graph.input}
    inputs = [_batched_input(name, declared[name], list(shape)) for name, shape in shapes.items()]
    before, after = [], []
    outputs = [helper.make_empty_tensor_value_info(str(ports.action))]
    for index, (state, output) in enumerate(ports.state.items()):
        # A recurrent layer takes its state as (layers, batch, size).
        shape, batched = _axis_sizes(declared[state]), f"{STATE_PREFIX}{index}"
        order = [1, 0, 2] if len(shape) == 3 else list(range(len(shape)))
        inputs.append(_batched_input(batched, declared[state], [shape[axis] for axis in order[1:]]))
        before.append(helper.make_node("Transpose", [batched], [state], perm=order))
        after.append(helper.make_node("Transpose", [output], [f"next_{batched}"], perm=order))
        outputs.append(helper.make_empty_tensor_value_info(f"next_{batched}"))
    if free_reshapes:
        before += _make_reshapes_keep_batch(graph)
    nodes = [*before, *graph.node, *after]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, outputs, graph.initializer))
    return bytes(model.SerializeToString())


def _batched_input(name: str, like: onnx.ValueInfoProto, shape: list[int]) -> onnx.ValueInfoProto:
    """Declares an input of the element type of `like`, with a batch axis before `shape`."""
    return helper.make_tensor_value_info(name, like.type.tensor_type.elem_type, ["batch", *shape])


def _make_reshapes_keep_batch(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Makes each Reshape to a leading 1 keep the batch axis, and returns the constants needed."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
    added = []
    for node in graph.node:
        is_fixed = node.op_type == "Reshape" and node.input[1] in constants
        shape = numpy_helper.to_array(constants[node.input[1]]).copy() if is_fixed else np.empty(0)
        if len(shape) and shape[0] == 1:
            shape[0] = 0 if -1 in shape else -1
            node.input[1] = f"{node.output[0]}/batched shape"
            del node.attribute[:]
            value = numpy_helper.from_array(shape)
            added.append(helper.make_node("Constant", [], [node.input[1]], value=value))
    return added
