"""The bundle: a policy as one safetensors file with a JSON description, an ONNX graph and arrays.

A bundle holds no pickle. Its hash identifies the policy in every stored campaign, so a new field of
the description must be left out of the file while it is unset.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError, Message
from pydantic import Field, JsonValue
from safetensors import SafetensorError

from policyfuzz_services.agent.pipeline import Pipeline, network_key
from policyfuzz_services.agent.ports import Ports
from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.robot.scene.packing import is_scene, unpack_scene
from policyfuzz_services.robot.tasks.tracking.motion import Motion, is_motion
from policyfuzz_services.runtime.files import parse_document
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla.driving import Driver

FORMAT = 1
PCLA_NAME = r"^carl_[a-z0-9]{1,20}(_[0-9]{1,3})?$"

# The `function` of a TorchScript file that runs unconverted, which makes it count as code
# everywhere. Stored bundles hold this text, so that class must keep its module and its name.
UNCONVERTED = "policyfuzz_services.agent.torchscript_policy:TorchScriptPolicy"
# The arrays of such a bundle.
TORCHSCRIPT_FILE, INPUT_SHAPE = "torchscript/file", "torchscript/input_shape"


class Normalisation(Model):
    """Frozen VecNormalize settings; the arrays are "mean/KEY" and "variance/KEY"."""

    keys: list[str]
    clip: float
    epsilon: float


class BundleDescription(Model):
    """The JSON part of a bundle: what kind of policy it is, and how to run it."""

    format: int = FORMAT
    algorithm: str
    # Python code that acts in place of a graph, as module:name.
    function: str | None = None
    # A rule-based CARLA driver that acts in place of a graph.
    driver: Driver | None = None
    # The name of a camera-free agent in the PCLA checkout of the machine that runs the policy.
    pcla: str | None = Field(default=None, pattern=PCLA_NAME)
    # The network's spaces in training, after any frame stack. Unknown for a user's own graph.
    spaces: Spaces | None = None
    # The number of rows in a forward pass, for a graph whose rounding depends on that number.
    tile: int = Field(default=64, ge=1, le=4_096)
    normalisation: Normalisation | None = None
    frame_stack: int = Field(default=1, ge=1, le=256)
    # Whether the policy was trained with action masks.
    masked: bool = False
    # Why the policy cannot act stochastically, or None if it can.
    deterministic_because: str | None = None
    # How to rebuild the Stable-Baselines3 policy from the arrays "weights/NAME", critics included.
    training: dict[str, JsonValue] = Field(default_factory=dict)
    # The recipe and the measurements of an agent that ships with policyfuzz.
    provenance: dict[str, JsonValue] = Field(default_factory=dict)
    ports: Ports | None = omitted_unless_set(None)
    # Maps actions from the bounds in `spaces`, or else from [-1, 1], to the environment's.
    rescale_actions: bool = omitted_unless_set(False)
    # The bound to which training clipped the network's actions.
    action_clip: float | None = omitted_unless_set(None, ge=0)
    # Several networks, or one with several inputs, which act in place of a graph.
    pipeline: Pipeline | None = omitted_unless_set(None)
    # Whether the networks of the environment's sim2sim script act in place of a graph.
    in_script: bool = omitted_unless_set(False)


@dataclass(frozen=True)
class Bundle:
    """A converted policy, which any worker or server can run without the user's files."""

    description: BundleDescription
    graph: bytes = b""
    arrays: Arrays = field(default_factory=dict)

    @property
    def has_network(self) -> bool:
        """Whether the policy is a network, which can get normalisation and a frame stack."""
        return bool(self.graphs) or self.description.function == UNCONVERTED

    @property
    def graphs(self) -> list[bytes]:
        """All the ONNX graphs that the policy runs."""
        stages = self.description.pipeline.stages if self.description.pipeline else []
        keys = [network_key(index) for index, stage in enumerate(stages) if not stage.signature]
        return list(filter(None, [self.graph, *(self.arrays[key].tobytes() for key in keys)]))

    def with_description(self, **changes: Any) -> "Bundle":
        """Returns a copy in which the given fields of the description are changed."""
        return replace(self, description=self.description.replace(**changes))

    def to_bytes(self) -> bytes:
        """Returns the content of the bundle's safetensors file."""
        blobs = {"description": self.description.model_dump_json().encode(), "graph": self.graph}
        return safetensors.numpy.save(
            {name: np.frombuffer(blob, dtype=np.uint8) for name, blob in blobs.items()}
            | {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The policy") -> "Bundle":
        """Parses a safetensors file. `name` stands for the file in error messages."""
        try:
            arrays = safetensors.numpy.load(data)
            header = arrays.pop("description").tobytes()
            description = parse_document(header, BundleDescription, name)
            for index in range(len(description.pipeline.stages) if description.pipeline else 0):
                if not arrays[network_key(index)].size:
                    raise ValueError("a network is empty")
            return cls(description, arrays.pop("graph").tobytes(), arrays)
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise SetupError(
                f"{name} is damaged, or is no policyfuzz bundle ({describe(error):.100})."
            ) from error


def validate_upload(data: bytes) -> None:
    """Refuses an uploaded bundle, scene or motion that is damaged, or names code or files."""
    if is_scene(data):
        unpack_scene(data)
        return
    if is_motion(data):
        Motion.from_bytes(data)
        return
    bundle = Bundle.from_bytes(data)
    if function := bundle.description.function:
        CodeAccess(on_server=True).require_trust(function)
    for graph in bundle.graphs:
        refuse_external_data(graph)


def refuse_external_data(graph: bytes) -> None:
    """Raises SetupError if an ONNX graph keeps any tensor in another file.

    ONNX Runtime would read such weights from the files of the machine that loads the graph.
    """
    # Imported late, since the workers of a user's own run never need it.
    import onnx

    try:
        model = onnx.ModelProto.FromString(graph)
    except DecodeError as error:
        raise SetupError("The policy's graph is damaged, or is not ONNX.") from error
    for part in _walk_messages(model):
        if isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            raise SetupError(
                f"The policy keeps the tensor {part.name!r:.80} in another file; "
                "a bundle must hold all its weights."
            )


def _walk_messages(message: Message) -> Iterator[Message]:
    """Yields a protobuf message and every message nested in it.

    Tensors also sit in attributes, subgraphs, functions and sparse initialisers.
    """
    yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _walk_messages(part)
