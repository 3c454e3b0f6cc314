"""The YAML file with which LEAPP describes an exported pipeline of graphs."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import BeforeValidator, Field
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.errors import SetupError, describe, size_limit_error
from policyfuzz_services.domain.model import Count, Positive
from policyfuzz_services.robot.importers.deployment_file import DeploymentSection

TARGET_KINDS = {
    "target/joint/position": "position",
    "target/joint/velocity": "speed",
    **dict.fromkeys(("target/joint/effort", "target/joint/torques"), "torque"),
}
GAIN_KINDS = ("kp", "kd")
_Shape = Annotated[
    list[Count], BeforeValidator(lambda shape: json.loads(shape) if type(shape) is str else shape)
]


class Tensor(DeploymentSection):
    """An input or an output of one graph."""

    IRRELEVANT = ("type",)

    name: str
    dtype: str
    shape: _Shape
    kind: str | None = None
    element_names: list[list[str] | None] | None = None
    isaaclab_connection: str | None = None

    @property
    def size(self) -> int:
        """The number of values."""
        return int(np.prod(self.shape))

    @property
    def elements(self) -> list[str]:
        """A name for each value; none if the export does not name them all."""
        names = (self.element_names or [None])[-1] or []
        return names if len(names) == self.size else []


class _GraphFile(DeploymentSection):
    """The `parameters` of a graph."""

    IRRELEVANT = ("md5sum", "opset_version", "device", "warp_segments")

    model_path: str
    sha256sum: str
    backend: str | None


class Node(DeploymentSection):
    """One graph of the pipeline."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    parameters: _GraphFile


class _Configs(DeploymentSection):
    """The settings of the whole pipeline."""

    frequency: Positive | None = None


class _Pipeline(DeploymentSection):
    """How the graphs are connected. A tensor is written as `graph/name`."""

    configs: _Configs = _Configs()
    data_flow: dict[str, list[str]] = Field(default_factory=dict)
    feedback_flow: dict[str, list[str]] = Field(default_factory=dict)
    initial_values: str | None = None
    inputs: dict[str, list[str]]
    outputs: dict[str, list[str]]


class _Keys(DeploymentSection):
    """The sections of the file."""

    IRRELEVANT = ("system information",)

    models: dict[str, Node] = Field(min_length=1)
    pipeline: _Pipeline


def is_export(document: Mapping[str, Any]) -> bool:
    """Whether a YAML document describes a LEAPP export."""
    return document.keys() >= {"models", "pipeline"}


class Export:
    """A LEAPP export whose graphs are ONNX files, and whose outputs drive a robot's joints.

    Its tensors are known by their keys, `graph/name`.
    """

    def __init__(self, file: Path, document: dict[str, Any]) -> None:
        """Reads the `document` that is in `file`, and refuses a pipeline that cannot run here."""
        keys = _Keys.read(document)
        self._folder, self._pipeline, self.nodes = file.parent, keys.pipeline, keys.models
        self.frequency = keys.pipeline.configs.frequency
        for name, node in self.nodes.items():
            if node.parameters.backend != "onnx":
                raise SetupError(
                    f"LEAPP has exported {name} as {node.parameters.backend}, and policyfuzz runs "
                    "only its ONNX graphs; export again with --export_method onnx-dynamo."
                )
        taken, given = (
            {
                f"{name}/{t.name}": t
                for name, node in self.nodes.items()
                for t in getattr(node, side)
            }
            for side in ("inputs", "outputs")
        )
        self.links, self.feedback = (
            {target: source for source, targets in flow.items() for target in targets}
            for flow in (keys.pipeline.data_flow, keys.pipeline.feedback_flow)
        )
        """The output that feeds each input: within a step, and from the step before."""
        results = [f"{name}/{t}" for name, names in keys.pipeline.outputs.items() for t in names]
        fed, sources = self.links | self.feedback, [*self.links.values(), *self.feedback.values()]
        if unknown := (fed.keys() - taken.keys()) | ({*sources, *results} - given.keys()):
            raise SetupError(f"pipeline names {min(unknown)!r:.100}, which no graph has.")
        self.inputs = {key: tensor for key, tensor in taken.items() if key not in fed}
        self.states = {key: taken[key] for key in self.feedback}
        self.outputs = {key: given[key] for key in results}
        self.targets = {key: t for key, t in self.outputs.items() if t.kind in TARGET_KINDS}
        """The outputs that are joints' targets, in the order in which they form the action."""
        for key, tensor in self.outputs.items():
            if tensor.kind not in (*TARGET_KINDS, *GAIN_KINDS) or not tensor.elements:
                raise SetupError(
                    f"the output {key} has the kind {tensor.kind}; policyfuzz needs each output to "
                    "be targets or gains of joints, with their element_names."
                )
        if not self.targets:
            raise SetupError("no output of the pipeline is a target of joints.")

    @property
    def joints(self) -> list[str]:
        """The joint of each element of the action."""
        return [joint for tensor in self.targets.values() for joint in tensor.elements]

    def input_name(self, key: str) -> str:
        """Returns the name of the observation group for one of the pipeline's inputs."""
        return key.partition("/")[2] if len(self.nodes) == 1 else key.replace("/", "_")

    def graph_file(self, name: str) -> Path:
        """Returns the file of a graph, and refuses one that the export does not describe."""
        parameters = self.nodes[name].parameters
        file = self._beside(parameters.model_path)
        if hashlib.sha256(file.read_bytes()).hexdigest() != parameters.sha256sum:
            raise SetupError(
                f"{file} is not the graph that LEAPP exported, by its sha256sum; export it again, "
                "or run `git lfs pull`."
            )
        return file

    def initial_states(self) -> Arrays:
        """Returns the value of each input that is fed back, before the first step."""
        try:
            states = {key: np.zeros(t.shape, t.dtype) for key, t in self.states.items()}
            if name := self._pipeline.initial_values:
                stored = safetensors.numpy.load_file(self._beside(name))
                for key in stored.keys() & states.keys():
                    states[key][...] = stored[key]
        except (SafetensorError, TypeError, ValueError, MemoryError) as error:
            raise SetupError(f"its initial values are damaged ({describe(error):.100}).") from error
        return states

    def _beside(self, path: str) -> Path:
        """Returns one of the export's files, which all lie in one folder."""
        file = self._folder / path.replace("\\", "/").rpartition("/")[2]
        if not file.is_file():
            raise SetupError(f"{file.name} is missing; put the export's files into one folder.")
        if (size := file.stat().st_size) > limits.MODEL_BYTES:
            raise size_limit_error(f"{file} is", size, limits.MODEL_BYTES)
        return file
