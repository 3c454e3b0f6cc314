"""Finds the sizes of a policy's inputs and action, without running any code of its file."""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from policyfuzz_services.agent.conversion.formats import refuse_on_error
from policyfuzz_services.robot.tasks.tracking.motion_files import TIME_INPUT

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class PolicySizes:
    """The sizes of a policy, as far as its file shows them."""

    inputs: dict[str, tuple[int, ...]]
    """The shape of each input that takes observations, without the batch's axis."""
    actions: int | None


def onnx_sizes(model: "onnx.ModelProto") -> PolicySizes:
    """Returns the sizes that an ONNX graph declares."""
    from policyfuzz_services.agent.conversion.onnx_ports import GraphStructure
    from policyfuzz_services.agent.graph_policy import default_output

    graph = GraphStructure(model.graph)
    action = default_output(list(graph.outputs))
    # An input that comes back as an output of the same shape is a recurrent state.
    states = [shape for name, shape in graph.outputs.items() if name != action]
    inputs = {
        name: tuple(size or 0 for size in shape[len(shape) > 1 :])
        for index, (name, shape) in enumerate(graph.inputs.items())
        if name != TIME_INPUT and not (index and shape in states)
    }
    known = {name: shape for name, shape in inputs.items() if math.prod(shape)}
    return PolicySizes(known, (graph.outputs[action] or [None])[-1])


def torch_sizes(path: Path) -> PolicySizes:
    """Returns the sizes of the first and the last layer in TorchScript or an rsl_rl checkpoint."""
    with refuse_on_error(f"{path} is damaged"), zipfile.ZipFile(path) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as file:
            matrices = dict(_matrices(_ShapeReader(file).load(), "", set()))
    weights = {key: matrices[key] for key in matrices if "weight" in key and "critic" not in key}
    recurrent = [shape for key, shape in weights.items() if key.endswith("weight_ih_l0")]
    layers = [shape for key, shape in weights.items() if key.endswith("weight")]
    layers = [
        shape for key, shape in weights.items() if "actor" in key and shape in layers
    ] or layers
    if not layers:
        return PolicySizes({}, None)
    return PolicySizes({"": ((recurrent or layers)[0][1],)}, layers[-1][0])


class _Inert:
    """Stands in for any class or function that a pickle names, and keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _ShapeReader(pickle.Unpickler):
    """Reads torch's pickle as plain data. It imports nothing, and calls nothing that is named."""

    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if name == "OrderedDict" else type("Inert", (_Inert,), {})

    def persistent_load(self, key: Any) -> None:
        """Leaves out a tensor's numbers."""


def _matrices(value: Any, place: str, seen: set[int]) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yields the dotted name and the shape of each tensor with two axes in a read pickle."""
    if id(value) in seen:
        return
    seen.add(id(value))
    match value:
        # A tensor is rebuilt from its storage, an offset, its shape, and more.
        case _Inert(arguments=(None, int(), (int(rows), int(columns)), *_)):
            yield place, (rows, columns)
        case _Inert():
            for part in (value.state, *value.arguments[:1]):
                yield from _matrices(part, place, seen)
        case dict():
            for key, part in value.items():
                yield from _matrices(part, f"{place}.{key}", seen)
