"""Runs an ONNX graph so that each row's result is independent of the other rows."""

import numpy as np
import onnxruntime

from policyfuzz_services.core.batches import Array, Arrays
from policyfuzz_services.core.errors import SetupError, describe

_ONNX_DTYPES = {"float": "float32", "double": "float64"}
_ERRORS_ONLY = 3


class Graph:
    """Threads may share it."""

    def __init__(self, model: bytes, tile: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = _ERRORS_ONLY
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise SetupError(f"ONNX Runtime cannot load the policy: {describe(error)}.") from error
        inputs = self._session.get_inputs()
        if not inputs or not all(node.shape for node in inputs):
            raise SetupError("Each input of the ONNX graph needs a batch axis in front.")
        self.shapes = {node.name: tuple(node.shape[1:]) for node in inputs}
        self.dtypes = {node.name: _dtype(node.type) for node in inputs}
        self.outputs: list[str] = [node.name for node in self._session.get_outputs()]
        batch_axis = inputs[0].shape[0]
        self._fixed_rows = batch_axis if isinstance(batch_axis, int) else None
        self._tile = self._fixed_rows or tile

    def rows_are_independent(self, shapes: dict[str, tuple[int, ...]]) -> bool:
        """Tries whether moving rows and changing their neighbours alters any bit of the result."""
        rng = np.random.default_rng(0)
        count = self._tile
        feeds = {name: self._probe(name, (count, *shape), rng) for name, shape in shapes.items()}
        some = rng.permutation(count)[: (count + 1) // 2]
        together = self.run(feeds)
        apart = self.run({name: batch[some] for name, batch in feeds.items()})
        return all(together[name][some].tobytes() == apart[name].tobytes() for name in together)

    def run(self, feeds: Arrays, row_by_row: bool = False) -> Arrays:
        count = len(next(iter(feeds.values())))
        used = 1 if row_by_row else self._tile
        size = self._fixed_rows or used
        passes = -(-count // used)
        tiles = {}
        for name, batch in feeds.items():
            tiles[name] = np.zeros((passes, size, *batch.shape[1:]), dtype=self.dtypes[name])
            slots = tiles[name][:, 0] if row_by_row else tiles[name].reshape(-1, *batch.shape[1:])
            slots[:count] = batch
        run, outputs = self._session.run, self.outputs
        results = [
            run(outputs, {name: tiled[index] for name, tiled in tiles.items()})
            for index in range(passes)
        ]
        return {
            name: np.concatenate([result[index][:used] for result in results])[:count]
            for index, name in enumerate(outputs)
        }

    def _probe(self, name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        if self.dtypes[name].kind == "f":
            return rng.standard_normal(shape)
        # Other integers may be indices, of which only the smallest are sure to be valid.
        return rng.integers(256 if self.dtypes[name] == np.uint8 else 2, size=shape)


def _dtype(onnx_type: str) -> np.dtype[np.generic]:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    try:
        return np.dtype(_ONNX_DTYPES.get(name, name))
    except TypeError as error:
        raise SetupError(f"The ONNX graph takes a {onnx_type}, which is not supported.") from error
