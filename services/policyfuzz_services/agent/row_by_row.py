"""Runs a user's ONNX graph for one episode at a time, wherever its batch axis is, if it has one."""

import math

import numpy as np

from policyfuzz_services.agent.bundle import Ports
from policyfuzz_services.agent.graph import Graph
from policyfuzz_services.domain.batches import Array, Arrays


class RowByRow:
    def __init__(
        self,
        graph: Graph,
        ports: Ports,
        output: str,
        shapes: dict[str, tuple[int, ...]],
        episodes: int,
    ) -> None:
        """`shapes` are those of one observation; an input's axes in front of them repeat it."""
        self._graph, self._output, self._next = graph, output, ports.state
        whole = {
            name: tuple(size if isinstance(size, int) else 1 for size in shape)
            for name, shape in graph.whole_shapes.items()
        }
        leading = {name: whole[name][: len(whole[name]) - len(s)] for name, s in shapes.items()}
        self._shapes = {name: leading[name] + shape for name, shape in shapes.items()}
        self._copies = max(map(math.prod, leading.values()))
        first = {
            name: np.full(whole[name], value, graph.dtypes[name])
            for name, value in (dict.fromkeys(ports.state, 0.0) | ports.constants).items()
        }
        self._feeds = [dict(first) for _ in range(episodes)]
        # Once now, so that a graph that cannot run is a fault of the set-up and not of an episode.
        self(np.array([0]), {name: np.zeros((1, *shape)) for name, shape in shapes.items()})
        self._feeds[0] = first

    def __call__(self, rows: Array, observations: Arrays) -> Array:
        batches = {}
        for name, batch in observations.items():
            repeated = batch.astype(self._graph.dtypes[name])[:, None].repeat(self._copies, axis=1)
            batches[name] = repeated.reshape(len(rows), *self._shapes[name])
        actions = []
        for index, row in enumerate(rows.tolist()):
            feeds = self._feeds[row]
            for name, batch in batches.items():
                feeds[name] = batch[index, ...]
            outputs = self._graph.run_once(feeds)
            for name, following in self._next.items():
                feeds[name] = outputs[following].reshape(feeds[name].shape)
            actions.append(outputs[self._output])
        return np.array(actions).reshape(len(rows), self._copies, -1)[:, 0]
