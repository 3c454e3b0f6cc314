"""Compares a converted graph, run as a batch, with its source run one episode at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from policyfuzz_services.agent.bundle import STATE
from policyfuzz_services.agent.graph import Graph
from policyfuzz_services.agent.graph_policy import BatchedNetwork
from policyfuzz_services.domain.batches import Array

NewEpisode = Callable[[], Callable[[Array], Any]]
"""Returns the source as it is at the start: a function from one observation to its action."""

_LENGTHS = (300, 40, 300)
_TOLERANCE = 1e-3


def first_difference(model: bytes, output: str, new_episode: NewEpisode) -> int | None:
    """Returns the first step at which they act differently, if they do."""
    graph = Graph(model)
    (name,) = (name for name in graph.shapes if not name.startswith(STATE))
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
