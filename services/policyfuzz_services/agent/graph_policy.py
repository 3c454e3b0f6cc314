"""Runs a policy whose network is an ONNX graph, and connects it to an environment's spaces."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.graph import Graph, RowByRowNetwork, Shapes, Tiling
from policyfuzz_services.agent.ports import NOISE_INPUT, STATE_PREFIX, Ports
from policyfuzz_services.agent.preprocessing import Preprocessor, count_stacked_frames
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import EpisodeError, SetupError, describe
from policyfuzz_services.domain.randomness import EpisodeNoise
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import (
    ACTION_MASK,
    ActionDecoder,
    ActionRescaler,
    Spaces,
    TensorSpec,
    refuse_nan,
)

Network: TypeAlias = Callable[[Array, Arrays], Array]
"""A function from the rows of episodes and their inputs to their actions or scores."""


class GraphPolicy:
    """A policy that runs a bundle's ONNX graph.

    Threads may share it, since the state of episodes lives in its sessions.
    """

    def __init__(self, bundle: Bundle) -> None:
        """Loads the bundle's graph into ONNX Runtime."""
        self.bundle = bundle
        self._ports = ports = bundle.description.ports or Ports()
        needed = [ports.action, *ports.state.values()] if ports.action else []
        self.graph = Graph(bundle.graph, needed)
        self._output = ports.action or default_output(self.graph.outputs)
        self._tiling: Tiling | None = None
        self._takes_batches = self.graph.fixed_rows != 1 and not (ports.state or ports.constants)

    def open(self, start: PolicyStart) -> "NetworkSession":
        """Checks the environment's spaces, and starts a session for a batch of episodes."""
        preprocessors = _build_preprocessors(self.graph, self.bundle, start.spaces)
        if self.bundle.description.masked and not start.spaces.action_mask:
            raise SetupError(
                "The policy was trained with action masks, but the environment has no method "
                "action_masks(); add one, or declare the wrapper that did in training."
            )
        shapes = {name: preprocessor.shape for name, preprocessor in preprocessors.items()}
        try:
            network = self._create_network(shapes, len(start.seeds))
        except Exception as error:
            raise SetupError(f"The policy's graph does not run: {describe(error)}.") from error
        (noise_size,) = self.graph.shapes.get(NOISE_INPUT, (0,))
        return NetworkSession(self.bundle, preprocessors, start, network, noise_size)

    def _create_network(self, shapes: Shapes, episodes: int) -> Network:
        """Returns a runner for the graph: batched if possible, and otherwise row by row."""
        graph, ports = self.graph, self._ports
        was_converted = any(name.startswith((NOISE_INPUT, STATE_PREFIX)) for name in graph.shapes)
        if self.bundle.description.spaces or was_converted:
            return self._create_batched_network(shapes, episodes)
        has_batch_axis = all(len(graph.full_shapes[key]) == len(shapes[key]) + 1 for key in shapes)
        if has_batch_axis and self._takes_batches:
            # A graph that was traced on one row may declare a batch axis and yet fail on more.
            with suppress(Exception):
                return self._create_batched_network(shapes, episodes)
            self._takes_batches = False
        return RowByRowNetwork(graph, ports, self._output, shapes, episodes)

    def _create_batched_network(self, shapes: Shapes, episodes: int) -> Network:
        """Returns a batched runner for the graph, and chooses the tiling on first use."""
        if self._tiling is None:
            tile = self.bundle.description.tile
            self._tiling = self.graph.choose_tiling(self.graph.shapes | shapes, tile)
        return BatchedNetwork(self.graph, self._tiling, self._output, episodes)


class NetworkSession:
    """Acts for a batch of episodes: preprocesses observations, runs a network, decodes actions."""

    def __init__(
        self,
        bundle: Bundle,
        preprocessors: dict[str, Preprocessor],
        start: PolicyStart,
        network: Network,
        noise_size: int = 0,
    ) -> None:
        """Starts the episodes of `start`. `noise_size` is the width of the graph's noise input."""
        description, action = bundle.description, start.spaces.action
        self._noise_size, self._clip = noise_size, description.action_clip
        self._preprocessors = preprocessors
        self._network = network
        self._episodes = len(start.seeds)
        self._masked = description.masked
        self._actions = ActionDecoder(action)
        self._noise = EpisodeNoise(start.seeds) if start.policy.stochastic else None
        trained = description.spaces.action if description.spaces else None
        self._rescale = ActionRescaler(trained, action) if description.rescale_actions else None

    def act(self, rows: Array, observations: Arrays) -> Array:
        """Returns the action for each episode in `rows`, given its observation."""
        feeds = {
            name: preprocess(rows, observations[preprocess.name], self._episodes)
            for name, preprocess in self._preprocessors.items()
        }
        if size := self._noise_size:
            noise = self._noise
            feeds[NOISE_INPUT] = noise.normal(rows, size) if noise else np.zeros((len(rows), size))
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
        mask = observations[ACTION_MASK] if self._masked else None
        return self._actions.from_scores(output, mask)

    def close(self) -> None:
        """Ends the session, which holds nothing that must be released."""


class BatchedNetwork:
    """Runs a graph that has a leading batch axis, and keeps each episode's recurrent state."""

    def __init__(self, graph: Graph, tiling: Tiling, output: str, episodes: int) -> None:
        """Starts `episodes` episodes with zero states. `output` names the graph's action."""
        self._graph, self._tiling, self._output = graph, tiling, output
        self._states = {
            name: np.zeros((episodes, *shape), dtype=graph.dtypes[name])
            for name, shape in graph.shapes.items()
            if name.startswith(STATE_PREFIX)
        }

    def __call__(self, rows: Array, feeds: Arrays) -> Array:
        """Returns the action output for the episodes in `rows`, and advances their states."""
        for name, state in self._states.items():
            feeds[name] = state[rows]
        outputs = self._graph.run(feeds, self._tiling)
        for name, state in self._states.items():
            state[rows] = outputs[f"next_{name}"]
        return outputs[self._output]


def _build_preprocessors(graph: Graph, bundle: Bundle, spaces: Spaces) -> dict[str, Preprocessor]:
    """Pairs each observation input of a graph with the environment's tensor for it.

    Returns a preprocessor by the name of each input. Raises SetupError, with advice, if the policy
    does not fit the environment.
    """
    trained, ports = bundle.description.spaces, bundle.description.ports or Ports()
    inputs = ports.observation_inputs(graph.shapes)
    available = {spec.name: spec for spec in spaces.observations}
    if trained is None and not ports.inputs and len(inputs) == len(available) == 1:
        available = {inputs[0]: spaces.observations[0]}
    keys = {name: ports.inputs.get(name, name) for name in inputs}
    matched = {name: available[key] for name, key in keys.items() if key in available}
    expected = {
        name: graph.shapes[name] if trained else _observation_shape(graph.full_shapes[name], spec)
        for name, spec in matched.items()
    }
    preprocessors = {name: Preprocessor(matched[name], bundle, expected[name]) for name in matched}
    complete = len(matched) == len(inputs)
    matching = complete and (not trained or _spaces_are_compatible(trained, matched, spaces.action))
    if matching and all(preprocessor.fits for preprocessor in preprocessors.values()):
        for name, preprocessor in preprocessors.items():
            if not preprocessor.statistics_fit:
                raise SetupError(
                    f"The normalisation statistics have the shape {preprocessor.statistics_shape}, "
                    f"but the environment's {matched[name].name!r} is {matched[name]}; name those "
                    "that the policy was trained with."
                )
        return preprocessors

    frames = bundle.description.frame_stack
    counts = {count_stacked_frames(spec.shape, expected[name]) for name, spec in matched.items()}
    if matching and len(counts) == 1 and (count := counts.pop()) and count != frames:
        advice = (
            f"if it was trained with a frame stack, declare `frame_stack: {count}` with the policy "
            "in a campaign file"
        )
    elif trained is None and not complete:
        advice = (
            "say which observation each input takes under the policy's `onnx.inputs` in a campaign "
            "file, and pair inputs of recurrent state with their outputs under `onnx.state`"
        )
    else:
        advice = (
            "check the environment's name and arguments, and declare the wrappers that the policy "
            "was trained with in a campaign file"
        )
    shapes = {name: graph.full_shapes[name] for name in inputs}
    stacked = f" (stacked {frames} times for the policy)" if frames > 1 else ""
    problem = f"The policy has {trained or f'the inputs {shapes}'}"
    raise SetupError(f"{problem}, but the environment has {spaces}{stacked}; {advice}.")


def default_output(outputs: list[str]) -> str:
    """Returns the output that is taken for the action if a bundle's description names none."""
    return next((name for name in outputs if name.startswith("action")), outputs[0])


def _observation_shape(input_shape: tuple[object, ...], spec: TensorSpec) -> tuple[object, ...]:
    """Returns a graph input's shape without any leading axes for the batch and for time."""
    extra = len(input_shape) - len(spec.shape)
    fixed = [size for size in input_shape[: max(extra, 0)] if isinstance(size, int) and size != 1]
    # Behind a batch axis, a longer one is part of the observation, such as a window of steps.
    return input_shape[extra:] if extra in (0, 1) or (extra > 1 and not fixed) else input_shape[1:]


def _spaces_are_compatible(
    trained: Spaces, given: dict[str, TensorSpec], action: TensorSpec
) -> bool:
    """Whether the environment's observations and action are of the same kinds as in training.

    The action's shape and the number of discrete choices must be the same too.
    """
    pairs = [(spec, given[spec.name]) for spec in trained.observations if spec.name in given]
    return trained.action.shape == action.shape and all(
        old.kind == new.kind and ("discrete" not in old.kind or old.choices == new.choices)
        for old, new in [*pairs, (trained.action, action)]
    )
