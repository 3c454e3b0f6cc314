"""Gives a batch axis to an ONNX graph that was exported for one robot.

Compares a converted graph, run as a batch, with its source run one episode at a time.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from policyfuzz_services.agent.bundle import STATE_PREFIX, Ports
from policyfuzz_services.agent.graph import Graph, RowByRow
from policyfuzz_services.agent.graph_policy import BatchedNetwork
from policyfuzz_services.domain.batches import Array

NewEpisode = Callable[[], Callable[[Array], Any]]
"""Returns the source as it is at the start: a function from one observation to its action."""

_LENGTHS = (300, 40, 300)
_TOLERANCE = 1e-3


def first_difference(model: bytes, output: str, new_episode: NewEpisode) -> int | None:
    """Returns the first step at which they act differently, if they do."""
    graph = Graph(model)
    (name,) = (name for name in graph.shapes if not name.startswith(STATE_PREFIX))
    tiling = graph.choose_tiling(graph.shapes, len(_LENGTHS))
    network = BatchedNetwork(graph, tiling, output, len(_LENGTHS))
    sources, rng = [new_episode() for _ in _LENGTHS], np.random.default_rng(0)
    seen = np.zeros((len(_LENGTHS), *graph.shapes[name]), graph.dtypes[name])
    for step in range(max(_LENGTHS)):
        # Smooth, as a real episode is, so that a memory has something to hold.
        seen = (0.8 * seen + 0.25 * rng.standard_normal(seen.shape)).astype(seen.dtype)
        rows = np.flatnonzero(np.array(_LENGTHS) > step)
        actions = network(rows, {name: seen[rows]}).reshape(len(rows), -1)
        due = np.array([np.ravel(sources[row](seen[row].copy())) for row in rows])
        allowed = _TOLERANCE * max(1.0, np.abs(due).max())
        if actions.shape != due.shape or not (np.abs(actions - due) <= allowed).all():
            return step
    return None


_BATCH = "batch"


def batched(model: onnx.ModelProto, ports: Ports) -> bytes | None:
    """Returns None if it needs none, or if with one it would act differently."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {each.name: _shape(each) for each in model.graph.input if each.name not in weights}
    observed = [name for name in inputs if name not in ports.state]
    if len(observed) != 1 or ports.constants or not ports.action:
        return None
    name, action = observed[0], ports.action
    first, *shape = inputs[name] or [0]
    if not (shape and all(shape)) or first > 1 or not (first == 1 or ports.state):
        return None
    original = Graph(
        model.SerializeToString(), list(dict.fromkeys([action, *ports.state.values()]))
    )

    def new_episode() -> Callable[[Array], Array]:
        network = RowByRow(original, ports, action, {name: tuple(shape)}, 1)
        return lambda observation: network(np.arange(1), {name: observation[None]})

    for free_reshapes in (False, True):
        # ONNX Runtime has no base class for its errors, and any means that this form is wrong.
        with suppress(Exception):
            graph = _with_batch_axis(model, name, ports, free_reshapes)
            if first_difference(graph, action, new_episode) is None:
                return graph
    return None


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    """An axis of no fixed size is 0."""
    return [axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _with_batch_axis(model: onnx.ModelProto, name: str, ports: Ports, free_reshapes: bool) -> bytes:
    model = copy.deepcopy(model)
    graph = model.graph
    given = {each.name: each for each in graph.input}
    inputs, before, after = [_declared(name, given[name], _shape(given[name])[1:])], [], []
    outputs = [helper.make_empty_tensor_value_info(str(ports.action))]
    for index, (state, following) in enumerate(ports.state.items()):
        # A recurrent layer takes its state as (layers, batch, size).
        shape, own = _shape(given[state]), f"{STATE_PREFIX}{index}"
        order = [1, 0, 2] if len(shape) == 3 else list(range(len(shape)))
        inputs.append(_declared(own, given[state], [shape[axis] for axis in order[1:]]))
        before.append(helper.make_node("Transpose", [own], [state], perm=order))
        after.append(helper.make_node("Transpose", [following], [f"next_{own}"], perm=order))
        outputs.append(helper.make_empty_tensor_value_info(f"next_{own}"))
    if free_reshapes:
        before += _free_reshapes(graph)
    nodes = [*before, *graph.node, *after]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, outputs, graph.initializer))
    return bytes(model.SerializeToString())


def _declared(name: str, like: onnx.ValueInfoProto, shape: list[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, like.type.tensor_type.elem_type, [_BATCH, *shape])


def _free_reshapes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Lets each reshape to a leading 1 keep the batch. Returns the constants that it then needs."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    added = []
    for node in (n for n in graph.node if n.op_type == "Reshape" and n.input[1] in constants):
        shape = numpy_helper.to_array(constants[node.input[1]]).copy()
        if len(shape) and shape[0] == 1:
            shape[0] = 0 if -1 in shape else -1
            node.input[1] = f"{node.output[0]}/batched shape"
            del node.attribute[:]
            value = numpy_helper.from_array(shape)
            added.append(helper.make_node("Constant", [], [node.input[1]], value=value))
    return added
