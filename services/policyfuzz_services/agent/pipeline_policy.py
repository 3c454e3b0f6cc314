"""Runs a policy that is a pipeline of networks, each fed by observations and earlier outputs."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.graph import Graph, RowByRowNetwork
from policyfuzz_services.agent.graph_policy import BatchedNetwork, Network, NetworkSession
from policyfuzz_services.agent.pipeline import InputPart, Signature, Stage, network_key, order_key
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.services import PolicyStart

ModuleNetwork: TypeAlias = Callable[[bytes, Signature, Array], Network]
"""A function from a TorchScript file, its signature and the episodes' seeds to its runner."""

# As in torch.nn.functional.normalize.
_LEAST_LENGTH = 1e-12


class PipelinePolicy:
    """A policy that runs a bundle's encoders and then its actor. Threads may share it."""

    def __init__(self, bundle: Bundle, module_network: ModuleNetwork | None = None) -> None:
        """Loads the networks. Only a trusted caller has `module_network`, to run TorchScript."""
        assert bundle.description.pipeline
        self._bundle, self._pipeline = bundle, bundle.description.pipeline
        self._starters: list[Callable[[Array], Network]] = []
        for index, stage in enumerate(self._pipeline.stages):
            data = bundle.arrays[network_key(index)].tobytes()
            if stage.signature is None:
                self._starters.append(_GraphStage(data, stage, bundle.description.tile).start)
            elif module_network:
                self._starters.append(partial(module_network, data, stage.signature))
            else:
                raise SetupError(
                    "The policy is damaged: it holds TorchScript, but does not say so."
                )

    def open(self, start: PolicyStart) -> NetworkSession:
        """Checks the environment's observation, and starts a session for a batch of episodes."""
        observed = self._pipeline.observed
        preprocessors = {
            spec.name: Preprocessor(spec, self._bundle, observed[spec.name])
            for spec in start.spaces.observations
            if spec.name in observed
        }
        fits = all(each.fits and each.statistics_fit for each in preprocessors.values())
        if not fits or len(preprocessors) < len(observed):
            raise SetupError(
                f"The policy was converted for the observations {observed}, but the environment "
                f"has {start.spaces}; check the environment, and the policy's `statistics`."
            )
        networks = [start_network(start.seeds) for start_network in self._starters]
        return NetworkSession(self._bundle, preprocessors, start, partial(self._run, networks))

    def _run(self, networks: list[Network], rows: Array, observations: Arrays) -> Array:
        """Runs each stage's network on the episodes in `rows`, and returns the actor's output."""
        values = {name: batch.reshape(len(rows), -1) for name, batch in observations.items()}
        values |= {name: np.rint(values[name]) for name in self._pipeline.indices}
        for index, (stage, network) in enumerate(zip(self._pipeline.stages, networks, strict=True)):
            feeds = {}
            for name, feed in stage.feeds.items():
                joined = np.hstack([_take(part, values[part.name]) for part in feed.parts])
                if (order := self._bundle.arrays.get(order_key(index, name))) is not None:
                    joined = joined[:, order]
                feeds[name] = joined.reshape(len(rows), *feed.shape)
            values[stage.name] = output = network(rows, feeds).reshape(len(rows), -1)
        return output


class _GraphStage:
    """The ONNX graph of one stage, which starts a runner for each batch of episodes."""

    def __init__(self, model: bytes, stage: Stage, tile: int) -> None:
        self._ports, self._output = stage.ports, str(stage.ports.action)
        self._graph = graph = Graph(model, [self._output, *stage.ports.state.values()])
        self._shapes = {name: feed.shape for name, feed in stage.feeds.items()}
        try:
            self._tiling = graph.choose_tiling(graph.shapes, tile) if stage.is_batched else None
        except Exception as error:
            raise SetupError(f"The policy's graph does not run: {describe(error)}.") from error

    def start(self, seeds: Array) -> Network:
        """Returns a runner with a new recurrent state for each of the episodes of `seeds`."""
        graph, episodes = self._graph, len(seeds)
        network: Network
        if self._tiling:
            network = BatchedNetwork(graph, self._tiling, self._output, episodes)
        else:
            network = RowByRowNetwork(graph, self._ports, self._output, self._shapes, episodes)
        integers = [name for name in self._shapes if graph.dtypes[name].kind == "i"]
        # A cast alone would turn an index of 6.999 into 6.
        return lambda rows, feeds: network(
            rows, feeds | {name: np.rint(feeds[name]) for name in integers}
        )


def _take(part: InputPart, values: Array) -> Array:
    """Returns a part's columns of `values`: normalised, clipped and scaled, as far as it asks."""
    values = values[:, part.start : part.stop]
    if part.normalise:
        # A running sum rounds each row alike, however many rows there are.
        lengths = np.sqrt(np.square(values, dtype=np.float64).cumsum(axis=1)[:, -1:])
        values = values / np.maximum(lengths, _LEAST_LENGTH)
    if part.clip:
        values = values.clip(part.clip[0], part.clip[1])
    return values if part.scale == [1] else values * part.scale
