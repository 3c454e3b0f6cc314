"""A policy whose network is an ONNX graph.

Pairs each observation input of a graph with the environment's tensor for it.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from policyfuzz_services.agent.bundle import NOISE_INPUT, STATE_PREFIX, Bundle, Ports
from policyfuzz_services.agent.graph import Graph, RowByRow, Tiling
from policyfuzz_services.agent.preprocessing import Preprocessor, stacked_frames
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


def connect(graph: Graph, bundle: Bundle, spaces: Spaces) -> dict[str, Preprocessor]:
    """Returns a preprocessor by the name of each input, or says how the two differ."""
    trained, ports = bundle.description.spaces, bundle.description.ports or Ports()
    others = ports.state.keys() | ports.constants.keys()
    inputs = [
        n for n in graph.shapes if not n.startswith((NOISE_INPUT, STATE_PREFIX)) and n not in others
    ]
    offered = {spec.name: spec for spec in spaces.observations}
    if trained is None and not ports.inputs and len(inputs) == len(offered) == 1:
        offered = {inputs[0]: spaces.observations[0]}
    given = {n: offered[key] for n in inputs if (key := ports.inputs.get(n, n)) in offered}
    due = {
        name: graph.shapes[name] if trained else _row_shape(graph.whole_shapes[name], spec)
        for name, spec in given.items()
    }
    preprocessors = {name: Preprocessor(spec, bundle, due[name]) for name, spec in given.items()}
    complete = len(given) == len(inputs)
    matching = complete and (trained is None or _same_meaning(trained, given, spaces.action))
    if matching and all(preprocessor.fits for preprocessor in preprocessors.values()):
        for name, preprocessor in preprocessors.items():
            if not preprocessor.statistics_fit:
                raise SetupError(
                    f"The normalisation statistics have the shape {preprocessor.statistics_shape}, "
                    f"but the environment's {given[name].name!r} is {given[name]}; name those that "
                    "the policy was trained with."
                )
        return preprocessors

    frames = bundle.description.frame_stack
    counts = {stacked_frames(spec.shape, due[name]) for name, spec in given.items()}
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
    own = trained or f"the inputs { ({name: graph.whole_shapes[name] for name in inputs}) }"
    stacked = f" (stacked {frames} times for the policy)" if frames > 1 else ""
    raise SetupError(f"The policy has {own}, but the environment has {spaces}{stacked}; {advice}.")


def _row_shape(whole: tuple[object, ...], spec: TensorSpec) -> tuple[object, ...]:
    """An input's shape without the axes for the batch and for time, which it may lack."""
    extra = len(whole) - len(spec.shape)
    fixed = [size for size in whole[: max(extra, 0)] if isinstance(size, int) and size != 1]
    # Behind a batch axis, a longer one is part of the observation, such as a window of steps.
    return whole[extra:] if extra in (0, 1) or (extra > 1 and not fixed) else whole[1:]


def _same_meaning(trained: Spaces, given: dict[str, TensorSpec], action: TensorSpec) -> bool:
    pairs = [(spec, given[spec.name]) for spec in trained.observations if spec.name in given]
    return trained.action.shape == action.shape and all(
        due.kind == other.kind and ("discrete" not in due.kind or due.choices == other.choices)
        for due, other in [*pairs, (trained.action, action)]
    )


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
        (noise_size,) = self.graph.shapes.get(NOISE_INPUT, (0,))
        return NetworkSession(self.bundle, preprocessors, start, network, noise_size)

    def _network(self, shapes: dict[str, tuple[int, ...]], episodes: int) -> _Network:
        graph, ports = self.graph, self._ports
        if self.bundle.description.spaces or any(
            n.startswith((NOISE_INPUT, STATE_PREFIX)) for n in graph.shapes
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
            if name.startswith(STATE_PREFIX)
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
        self._actions = ActionDecoder(action)
        self._noise = EpisodeNoise(start.seeds) if start.policy.stochastic else None
        own = description.spaces.action if description.spaces else None
        self._rescale = ActionRescaler(own, action) if description.rescale_actions else None

    def act(self, rows: Array, observations: Arrays) -> Array:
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
        return self._actions.from_scores(
            output, observations[ACTION_MASK] if self._masked else None
        )

    def close(self) -> None:
        pass
