"""A policy whose network is an ONNX graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from policyfuzz_services.agent.bundle import NOISE, STATE, Bundle, Ports
from policyfuzz_services.agent.graph import Graph, Tiling
from policyfuzz_services.agent.graph_inputs import connect
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.agent.row_by_row import RowByRow
from policyfuzz_services.domain.actions import Actions, Rescaling, refuse_nan
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError, describe
from policyfuzz_services.domain.policy_noise import Noise
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import ACTION_MASK

# From the rows of episodes and their inputs to their actions or scores.
_Network: TypeAlias = Callable[[Array, Arrays], Array]


class GraphPolicy:
    """Threads may share it; what belongs to episodes lives in its sessions."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._ports = ports = bundle.description.ports or Ports()
        needed = dict.fromkeys([ports.action, *ports.state.values()]) if ports.action else {}
        self.graph = Graph(bundle.graph, list(needed))
        self._output = ports.action or default_output(self.graph.outputs)
        self._tiling: Tiling | None = None
        self._takes_batches = self.graph.fixed_rows != 1 and not (ports.state or ports.constants)

    def open(self, start: PolicyStart) -> "NetworkSession":
        preprocessors = connect(self.graph, self.bundle, start.spaces)
        if self.bundle.description.masked and not start.spaces.action_mask:
            raise SetupError(
                "The policy was trained with action masks, but the environment has no method "
                "action_masks(); add one, or declare the wrapper that did in training."
            )
        shapes = {name: preprocessor.shape for name, preprocessor in preprocessors.items()}
        try:
            network = self._network(shapes, len(start.seeds))
        except Exception as error:
            raise SetupError(f"The policy's graph does not run: {describe(error)}.") from error
        (noise_size,) = self.graph.shapes.get(NOISE, (0,))
        return NetworkSession(self.bundle, preprocessors, start, network, noise_size)

    def _network(self, shapes: dict[str, tuple[int, ...]], episodes: int) -> _Network:
        graph, ports = self.graph, self._ports
        if self.bundle.description.spaces or any(
            n.startswith((NOISE, STATE)) for n in graph.shapes
        ):
            return self._batched(shapes, episodes)
        has_batch_axis = all(len(graph.whole_shapes[n]) == len(s) + 1 for n, s in shapes.items())
        if has_batch_axis and self._takes_batches:
            # A graph that was traced on one row may declare a batch axis and yet fail on more.
            with suppress(Exception):
                return self._batched(shapes, episodes)
            self._takes_batches = False
        return RowByRow(graph, ports, self._output, shapes, episodes)

    def _batched(self, shapes: dict[str, tuple[int, ...]], episodes: int) -> _Network:
        if self._tiling is None:
            tile = self.bundle.description.tile
            self._tiling = self.graph.choose_tiling(self.graph.shapes | shapes, tile)
        return BatchedNetwork(self.graph, self._tiling, self._output, episodes)


def default_output(outputs: list[str]) -> str:
    """The action of a bundle whose description names none."""
    return next((name for name in outputs if name.startswith("action")), outputs[0])


class BatchedNetwork:
    """Runs a graph whose inputs and outputs all have a batch axis in front."""

    def __init__(self, graph: Graph, tiling: Tiling, output: str, episodes: int) -> None:
        self._graph, self._tiling, self._output = graph, tiling, output
        self._states = {
            name: np.zeros((episodes, *shape), dtype=graph.dtypes[name])
            for name, shape in graph.shapes.items()
            if name.startswith(STATE)
        }

    def __call__(self, rows: Array, feeds: Arrays) -> Array:
        for name, state in self._states.items():
            feeds[name] = state[rows]
        outputs = self._graph.run(feeds, self._tiling)
        for name, state in self._states.items():
            state[rows] = outputs[f"next_{name}"]
        return outputs[self._output]


class NetworkSession:
    """Prepares the observations of some episodes for a network, and its outputs as actions."""

    def __init__(
        self,
        bundle: Bundle,
        preprocessors: dict[str, Preprocessor],
        start: PolicyStart,
        network: _Network,
        noise_size: int = 0,
    ) -> None:
        description, action = bundle.description, start.spaces.action
        self._noise_size, self._clip = noise_size, description.action_clip
        self._preprocessors = preprocessors
        self._network = network
        self._episodes = len(start.seeds)
        self._masked = description.masked
        self._actions = Actions(action)
        self._noise = Noise(start.seeds) if start.policy.stochastic else None
        own = description.spaces.action if description.spaces else None
        self._rescale = Rescaling(own, action) if description.rescale_actions else None

    def act(self, rows: Array, observations: Arrays) -> Array:
        feeds = {
            name: preprocess(rows, observations[preprocess.name], self._episodes)
            for name, preprocess in self._preprocessors.items()
        }
        if size := self._noise_size:
            noise = self._noise
            feeds[NOISE] = noise.normal(rows, size) if noise else np.zeros((len(rows), size))
        try:
            output = self._network(rows, feeds)
        except Exception as error:
            raise EpisodeError(f"The policy's graph failed: {describe(error)}.") from error
        refuse_nan(output, observations)
        if not self._actions.are_scores(output):
            if self._clip is not None and not self._actions.is_choice:
                output = output.clip(-self._clip, self._clip)
            return self._actions.from_values(self._rescale(output) if self._rescale else output)
        if self._noise:
            output = output + self._noise.gumbel(rows, output.shape[1])
        return self._actions.from_scores(
            output, observations[ACTION_MASK] if self._masked else None
        )

    def close(self) -> None:
        pass
