"""Adds a batch axis to an ONNX graph that was exported for one robot, and checks the result."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.bundle import STATE_PREFIX, Ports
from policyfuzz_services.agent.graph import Graph, RowByRowNetwork
from policyfuzz_services.agent.graph_policy import BatchedNetwork
from policyfuzz_services.domain.batches import Array

NewEpisode = Callable[[], Callable[[Array], Any]]
"""A function that starts an episode of the source policy, and returns its `act` function."""

_EPISODE_LENGTHS = (300, 40, 300)
_TOLERANCE = 1e-3


def first_differing_step(model: bytes, output: str, new_episode: NewEpisode) -> int | None:
    """Returns the first step at which a batched graph acts differently from its source, or None.

    The graph runs a few episodes of random observations as a batch, and the source runs each alone.
    """
    graph = Graph(model)
    (name,) = (name for name in graph.shapes if not name.startswith(STATE_PREFIX))
    tiling = graph.choose_tiling(graph.shapes, len(_EPISODE_LENGTHS))
    network = BatchedNetwork(graph, tiling, output, len(_EPISODE_LENGTHS))
    sources, rng = [new_episode() for _ in _EPISODE_LENGTHS], np.random.default_rng(0)
    observations = np.zeros((len(_EPISODE_LENGTHS), *graph.shapes[name]), graph.dtypes[name])
    for step in range(max(_EPISODE_LENGTHS)):
        # Observations change smoothly, as in a real episode, so a memory has something to hold.
        noise = rng.standard_normal(observations.shape)
        observations = (0.8 * observations + 0.25 * noise).astype(observations.dtype)
        rows = np.flatnonzero(np.array(_EPISODE_LENGTHS) > step)
        actions = network(rows, {name: observations[rows]}).reshape(len(rows), -1)
        expected = np.array([np.ravel(sources[row](observations[row].copy())) for row in rows])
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
    name, action = observed[0], ports.action
    first, *shape = inputs[name] or [0]
    if not (shape and all(shape)) or first > 1 or not (first == 1 or ports.state):
        return None
    original = Graph(model.SerializeToString(), [action, *ports.state.values()])

    def new_episode() -> Callable[[Array], Array]:
        """Starts an episode of the original graph, and returns its `act` function."""
        network = RowByRowNetwork(original, ports, action, {name: tuple(shape)}, 1)
        return lambda observation: network(np.arange(1), {name: observation[None]})

    for free_reshapes in (False, True):
        # ONNX Runtime has no base class for its errors, and any means that this form is wrong.
        with suppress(Exception):
            graph = _rewrite_with_batch_axis(model, name, ports, free_reshapes)
            if first_differing_step(graph, action, new_episode) is None:
                return graph
    return None


def _axis_sizes(value: onnx.ValueInfoProto) -> list[int]:
    """Returns the shape of a graph input, with 0 for an axis of free size."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _rewrite_with_batch_axis(
    model: onnx.ModelProto, name: str, ports: Ports, free_reshapes: bool
) -> bytes:
    """Returns a serialised copy of the model with a batch axis on the input `name` and states."""
    model = copy.deepcopy(model)
    graph = model.graph
    declared = {value.name: value for value in graph.input}
    inputs = [_batched_input(name, declared[name], _axis_sizes(declared[name])[1:])]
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
