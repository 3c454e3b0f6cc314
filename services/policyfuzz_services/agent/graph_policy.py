"""A policy whose network is an ONNX graph."""

import numpy as np

from policyfuzz_services.agent.actions import Actions, refuse_nan
from policyfuzz_services.agent.bundle import NOISE, STATE, Bundle
from policyfuzz_services.agent.graph import Graph, Tiling
from policyfuzz_services.agent.noise import Noise
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.core.batches import Array, Arrays
from policyfuzz_services.core.errors import EpisodeError, SetupError, describe
from policyfuzz_services.core.services import PolicyStart
from policyfuzz_services.core.spaces import ACTION_MASK, Spaces, TensorSpec


class GraphPolicy:
    """Threads may share it; what belongs to episodes lives in its sessions."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.graph = Graph(bundle.graph)
        self._tiling: Tiling | None = None

    def open(self, start: PolicyStart) -> "GraphSession":
        preprocessors = self._connect(start.spaces)
        if self.bundle.description.masked and not start.spaces.action_mask:
            raise SetupError(
                "The policy was trained with action masks, but the environment has no method "
                "action_masks(); add one, or declare the wrapper that did in training."
            )
        if self._tiling is None:
            shapes = self.graph.shapes | {name: p.shape for name, p in preprocessors.items()}
            try:
                self._tiling = self.graph.choose_tiling(shapes, self.bundle.description.tile)
            except Exception as error:
                raise SetupError(f"The policy's graph does not run: {describe(error)}.") from error
        return GraphSession(self, preprocessors, start, self._tiling)

    def _connect(self, spaces: Spaces) -> dict[str, Preprocessor]:
        """Pairs each observation input of the graph with the environment's tensor for it."""
        trained = self.bundle.description.spaces
        inputs = [name for name in self.graph.shapes if not name.startswith((NOISE, STATE))]
        offered = {spec.name: spec for spec in spaces.observations}
        if trained is None and len(inputs) == len(offered) == 1:
            offered = {inputs[0]: spaces.observations[0]}
        preprocessors = {
            name: Preprocessor(offered[name], self.bundle, self.graph.shapes[name])
            for name in inputs
            if name in offered
        }
        if (
            len(preprocessors) == len(inputs)
            and all(preprocessor.fits for preprocessor in preprocessors.values())
            and (trained is None or _same_meaning(trained, offered, spaces.action))
        ):
            return preprocessors
        due = trained or f"observations { ({name: self.graph.shapes[name] for name in inputs}) }"
        frames = self.bundle.description.frame_stack
        stacked = f" (stacked {frames} times for the policy)" if frames > 1 else ""
        raise SetupError(
            f"The policy has {due}, but the environment has {spaces}{stacked}; if it was trained "
            "with a frame stack or wrappers, declare them with the policy in a campaign file."
        )


def _same_meaning(trained: Spaces, offered: dict[str, TensorSpec], action: TensorSpec) -> bool:
    pairs = [(spec, offered[spec.name]) for spec in trained.observations if spec.name in offered]
    return trained.action.shape == action.shape and all(
        due.kind == given.kind and ("discrete" not in due.kind or due.choices == given.choices)
        for due, given in [*pairs, (trained.action, action)]
    )


class GraphSession:
    def __init__(
        self,
        policy: GraphPolicy,
        preprocessors: dict[str, Preprocessor],
        start: PolicyStart,
        tiling: Tiling,
    ) -> None:
        graph = self._graph = policy.graph
        self._preprocessors = preprocessors
        self._tiling = tiling
        self._episodes = len(start.seeds)
        self._masked = policy.bundle.description.masked
        self._actions = Actions(start.spaces.action)
        self._noise = Noise(start.seeds) if start.policy.stochastic else None
        self._output = next((n for n in graph.outputs if n.startswith("action")), graph.outputs[0])
        self._states = {
            name: np.zeros((self._episodes, *shape), dtype=graph.dtypes[name])
            for name, shape in graph.shapes.items()
            if name.startswith(STATE)
        }

    def act(self, rows: Array, observations: Arrays) -> Array:
        feeds = {
            name: preprocess(rows, observations[preprocess.name], self._episodes)
            for name, preprocess in self._preprocessors.items()
        }
        for name, state in self._states.items():
            feeds[name] = state[rows]
        if NOISE in self._graph.shapes:
            (size,) = self._graph.shapes[NOISE]
            noise = self._noise
            feeds[NOISE] = noise.normal(rows, size) if noise else np.zeros((len(rows), size))
        try:
            outputs = self._graph.run(feeds, self._tiling)
        except Exception as error:
            raise EpisodeError(f"The policy raised {describe(error)}.") from error
        for name, state in self._states.items():
            state[rows] = outputs[f"next_{name}"]
        output = outputs[self._output]
        refuse_nan(output, observations)
        if not self._actions.are_scores(output):
            return self._actions.from_values(output)
        if self._noise:
            output = output + self._noise.gumbel(rows, output.shape[1])
        return self._actions.from_scores(
            output, observations[ACTION_MASK] if self._masked else None
        )

    def close(self) -> None:
        pass
