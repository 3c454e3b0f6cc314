"""Finds the inputs on which an ONNX graph's outputs depend, and removes the rest of the graph."""

from collections.abc import Collection, Iterable, Iterator

import onnx
from onnx import helper


def needed_values(graph: onnx.GraphProto, outputs: Iterable[str]) -> set[str]:
    """Returns the names of all inputs, weights and results from which `outputs` are computed."""
    needed = set(outputs)
    # The nodes of a valid graph are in topological order.
    for node in reversed(graph.node):
        if needed.intersection(filter(None, node.output)):
            needed.update(_values_read(node))
    return needed


def prune(graph: onnx.GraphProto, outputs: Collection[str]) -> None:
    """Removes from `graph`, in place, all other outputs and whatever only they need."""
    needed = needed_values(graph, outputs)
    pruned = helper.make_graph(
        [node for node in graph.node if needed.intersection(filter(None, node.output))],
        graph.name,
        [value for value in graph.input if value.name in needed],
        [value for value in graph.output if value.name in outputs],
        [tensor for tensor in graph.initializer if tensor.name in needed],
        sparse_initializer=graph.sparse_initializer,
    )
    graph.CopyFrom(pruned)


def _values_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the names that a node reads, also within the branches of an If or a Loop's body."""
    yield from node.input
    for attribute in node.attribute:
        for subgraph in (attribute.g, *attribute.graphs):
            yield from (value.name for value in subgraph.output)
            for inner in subgraph.node:
                yield from _values_read(inner)
