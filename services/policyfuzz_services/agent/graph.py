"""Runs an ONNX graph such that each row's result is independent of the other rows."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnxruntime

from policyfuzz_services.agent.ports import STATE_PREFIX, Ports
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe

_ONNX_DTYPES = {"float": "float32", "double": "float64"}
# ONNX Runtime raises its errors as well as logging them.
_LOG_FATAL_ONLY = 4
# Sizes of forward passes, in 16ths of a policy's tile. Large passes are the cheapest per row, and
# small ones waste the least on the last few episodes of a batch.
_PASS_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 40, 48, 56, 64)

Shapes: TypeAlias = dict[str, tuple[int, ...]]
"""The shape of one row of each input of a graph."""


@dataclass(frozen=True)
class Tiling:
    """How a batch is split into forward passes.

    A pass holds up to `max_rows` rows, and is padded to the first of `sizes` that fits.
    """

    sizes: tuple[int, ...]
    max_rows: int


class Graph:
    """An ONNX Runtime session with the shapes and types of its inputs. Threads may share it."""

    def __init__(self, model: bytes, outputs: Sequence[str] = ()) -> None:
        """Loads a serialised ONNX model.

        If `outputs` are named, only they and the next states are computed.
        """
        # Some builds for Windows ignore the variable that the package sets.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _LOG_FATAL_ONLY
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise SetupError(f"ONNX Runtime cannot load the policy: {describe(error)}.") from error
        inputs = self._session.get_inputs()
        if not inputs:
            raise SetupError("The ONNX graph has no input for the observation.")
        self.full_shapes = {node.name: tuple(node.shape) for node in inputs}
        self.shapes = {node.name: tuple(node.shape[1:]) for node in inputs}
        """The shape of each input without its first axis, which is normally the batch's."""
        self.dtypes = {node.name: _numpy_dtype(node.type) for node in inputs}
        all_outputs = [node.name for node in self._session.get_outputs()]
        states = [name for name in all_outputs if name.startswith(f"next_{STATE_PREFIX}")]
        self.outputs: list[str] = [*dict.fromkeys([*outputs, *states])] if outputs else all_outputs
        batch_axis = inputs[0].shape[0] if inputs[0].shape else 1
        self.fixed_rows = batch_axis if isinstance(batch_axis, int) else None
        """The size of the batch axis, or None if the graph takes any number of rows."""

    def choose_tiling(self, shapes: Shapes, tile: int) -> Tiling:
        """Returns the fastest tiling in which no bit of a row's result depends on other rows.

        Rounding can differ with the size of a pass and with a row's place in it, so both are tried.
        """
        ladder = sorted({max(1, tile * sixteenths // 16) for sixteenths in _PASS_SIZES})
        candidates = [(self.fixed_rows,)] if self.fixed_rows else [tuple(ladder), (tile,)]
        for sizes in candidates:
            if self._rows_are_independent(shapes, tiling := Tiling(sizes, sizes[-1])):
                return tiling
        return Tiling((self.fixed_rows or 1,), max_rows=1)

    def run(self, feeds: Arrays, tiling: Tiling) -> Arrays:
        """Runs a batch of any size in padded forward passes, and returns the outputs by name."""
        feeds = {name: np.asarray(batch, self.dtypes[name]) for name, batch in feeds.items()}
        count = len(next(iter(feeds.values())))
        passes = []
        for start in range(0, count, tiling.max_rows):
            rows = min(tiling.max_rows, count - start)
            size = tiling.sizes[bisect.bisect_left(tiling.sizes, rows)]
            tile = {name: _pad_rows(feeds[name][start : start + rows], size) for name in feeds}
            passes.append([output[:rows] for output in self._session.run(self.outputs, tile)])
        columns = passes[0] if len(passes) == 1 else map(np.concatenate, zip(*passes, strict=True))
        return dict(zip(self.outputs, columns, strict=True))

    def run_once(self, feeds: Arrays) -> Arrays:
        """Runs one forward pass on inputs that already have the graph's own shapes and types."""
        return dict(zip(self.outputs, self._session.run(self.outputs, feeds), strict=True))

    def _rows_are_independent(self, shapes: Shapes, tiling: Tiling) -> bool:
        """Tests whether random rows give identical bits in a full pass and in smaller ones."""
        rng = np.random.default_rng(0)
        count = tiling.max_rows
        feeds = {name: self._random_input(name, (count, *shapes[name]), rng) for name in shapes}
        together = self.run(feeds, tiling)
        for rows in (*tiling.sizes, (count + 1) // 2):
            subset = rng.permutation(count)[:rows]
            apart = self.run({name: batch[subset] for name, batch in feeds.items()}, tiling)
            if any(together[name][subset].tobytes() != apart[name].tobytes() for name in together):
                return False
        return True

    def _random_input(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Returns random values of a type and range that the input `name` accepts."""
        if self.dtypes[name].kind == "f":
            return rng.standard_normal(shape)
        # Other integers may be indices, of which only the smallest are sure to be valid.
        return rng.integers(256 if self.dtypes[name] == np.uint8 else 2, size=shape)


class RowByRowNetwork:
    """Runs a user's ONNX graph for one episode at a time, and keeps each episode's recurrent state.

    The graph may have its batch axis anywhere, or none.
    """

    def __init__(
        self, graph: Graph, ports: Ports, output: str, shapes: Shapes, episodes: int
    ) -> None:
        """Prepares the initial state of every episode, and runs the graph once as a test.

        `shapes` holds the shape of one observation for each input. Any axes of the input in front
        of those are filled by repeating the observation.
        """
        self._graph, self._output, self._state_outputs = graph, output, ports.state
        sizes = {
            name: tuple(size if isinstance(size, int) else 1 for size in shape)
            for name, shape in graph.full_shapes.items()
        }
        leading = {name: sizes[name][: len(sizes[name]) - len(shapes[name])] for name in shapes}
        self._shapes = {name: leading[name] + shape for name, shape in shapes.items()}
        self._copies = max(map(math.prod, leading.values()))
        initial_feeds = {
            name: np.full(sizes[name], value, graph.dtypes[name])
            for name, value in (dict.fromkeys(ports.state, 0.0) | ports.constants).items()
        }
        self._feeds = [dict(initial_feeds) for _ in range(episodes)]
        # A graph that cannot run thus fails as a fault of the set-up, and not of an episode.
        self(np.array([0]), {name: np.zeros((1, *shape)) for name, shape in shapes.items()})
        self._feeds[0] = initial_feeds

    def __call__(self, rows: Array, observations: Arrays) -> Array:
        """Returns the action output for each episode in `rows`, and advances their states."""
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
            for name, state_output in self._state_outputs.items():
                feeds[name] = outputs[state_output].reshape(feeds[name].shape)
            actions.append(outputs[self._output])
        return np.array(actions).reshape(len(rows), self._copies, -1)[:, 0]


def _pad_rows(batch: Array, size: int) -> Array:
    """Returns the batch with rows of zeros appended until it has `size` rows."""
    if len(batch) == size:
        return batch
    padded = np.zeros((size, *batch.shape[1:]), dtype=batch.dtype)
    padded[: len(batch)] = batch
    return padded


def _numpy_dtype(onnx_type: str) -> np.dtype[np.generic]:
    """Returns the NumPy type for an ONNX type such as "tensor(float)"."""
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_ONNX_DTYPES.get(name, name))
    except TypeError as error:
        raise SetupError(f"The ONNX graph takes a {onnx_type}, which is not supported.") from error
