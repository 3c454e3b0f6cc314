"""A policy as one safetensors file: a JSON description, an ONNX graph and arrays. No pickle.

Refuses a bundle or a scene from outside that would reach beyond its own bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import safetensors.numpy
from google.protobuf.message import DecodeError, Message
from pydantic import Field, JsonValue
from safetensors import SafetensorError

from policyfuzz_services.domain.batches import Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.model import Model, omitted_unless_set
from policyfuzz_services.domain.spaces import Spaces
from policyfuzz_services.runtime.files import parse_document
from policyfuzz_services.runtime.scenes import is_scene, unpack_scene
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.simulation.environments.carla.driving import Driver

FORMAT = 1
PCLA_NAME = r"^carl_[a-z0-9]{1,20}(_[0-9]{1,3})?$"

# Graph inputs that are no observations. Output "next_" + name follows each recurrent state.
NOISE_INPUT = "policy_noise"
STATE_PREFIX = "policy_state_"

# The `function` of a TorchScript file that runs unconverted, so that it counts as code everywhere.
UNCONVERTED = "policyfuzz_services.agent.torchscript_policy:TorchScriptPolicy"
# The arrays of such a bundle.
TORCHSCRIPT_FILE, INPUT_SHAPE = "torchscript/file", "torchscript/input_shape"


class Normalisation(Model):
    """Frozen VecNormalize settings; the arrays are "mean/KEY" and "variance/KEY"."""

    keys: list[str]
    clip: float
    epsilon: float


class Ports(Model):
    """What the inputs and outputs of a user's own ONNX graph are."""

    # The output that holds the action, or a score for each choice.
    action: str | None = None
    # The observation's key for each input that is not named after it.
    inputs: dict[str, str] = Field(default_factory=dict)
    # For each input of recurrent state, the output that holds its next value. It starts at zero.
    state: dict[str, str] = Field(default_factory=dict)
    # Inputs that are filled with one number.
    constants: dict[str, float] = Field(default_factory=dict)


class BundleDescription(Model):
    format: int = FORMAT
    algorithm: str
    # Code that acts in place of a graph.
    function: str | None = None
    # Or one of the rule-based drivers.
    driver: Driver | None = None
    # Or an agent in the PCLA checkout of the machine that runs it, of the family without cameras.
    pcla: str | None = Field(default=None, pattern=PCLA_NAME)
    # As the network was trained, so after any frame stack. Unknown for a foreign graph.
    spaces: Spaces | None = None
    # The rows of a forward pass, where rounding depends on their number.
    tile: int = Field(default=64, ge=1, le=4_096)
    normalisation: Normalisation | None = None
    frame_stack: int = Field(default=1, ge=1, le=256)
    masked: bool = False
    # Why it cannot act stochastically; None if it can.
    deterministic_because: str | None = None
    # How to rebuild the Stable-Baselines3 policy from the arrays "weights/NAME", critics included.
    training: dict[str, JsonValue] = Field(default_factory=dict)
    # For a bundled agent: its recipe and what was measured.
    provenance: dict[str, JsonValue] = Field(default_factory=dict)
    ports: Ports | None = omitted_unless_set(None)
    # Maps actions from the bounds in `spaces`, or else from [-1, 1], to the environment's.
    rescale_actions: bool = omitted_unless_set(False)
    # The bound to which training clipped the network's actions.
    action_clip: float | None = omitted_unless_set(None, ge=0)


@dataclass(frozen=True)
class Bundle:
    description: BundleDescription
    graph: bytes = b""
    arrays: Arrays = field(default_factory=dict)

    @property
    def has_network(self) -> bool:
        """Whether statistics, a frame stack and rescaling can be put around it."""
        return bool(self.graph) or self.description.function == UNCONVERTED

    def to_bytes(self) -> bytes:
        blobs = {"description": self.description.model_dump_json().encode(), "graph": self.graph}
        return safetensors.numpy.save(
            {name: np.frombuffer(blob, dtype=np.uint8) for name, blob in blobs.items()}
            | {name: np.asarray(array, order="C") for name, array in self.arrays.items()}
        )

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "The policy") -> "Bundle":
        try:
            arrays = safetensors.numpy.load(data)
            description = parse_document(
                arrays.pop("description").tobytes(), BundleDescription, name
            )
            graph = arrays.pop("graph").tobytes()
        except (SafetensorError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise SetupError(
                f"{name} is damaged, or is no policyfuzz bundle ({describe(error):.100})."
            ) from error
        return cls(description, graph, arrays)


def validate_upload(data: bytes) -> None:
    if is_scene(data):
        unpack_scene(data)
        return
    bundle = Bundle.from_bytes(data)
    if function := bundle.description.function:
        CodeAccess(on_server=True).require_trust(function)
    refuse_external_data(bundle.graph)


def refuse_external_data(graph: bytes) -> None:
    """ONNX Runtime would read such weights from the files of the machine that loads the graph."""
    # Late, since the workers of a user's own run never need it.
    import onnx

    try:
        model = onnx.ModelProto.FromString(graph)
    except DecodeError as error:
        raise SetupError("The policy's graph is damaged, or is not ONNX.") from error
    for part in _nested(model):
        if isinstance(part, onnx.TensorProto) and (part.data_location or part.external_data):
            raise SetupError(
                f"The policy keeps the tensor {part.name!r:.80} in another file; "
                "a bundle must hold all its weights."
            )


def _nested(message: Message) -> Iterator[Message]:
    """Tensors also sit in attributes, subgraphs, functions and sparse initialisers."""
    yield message
    for descriptor, value in message.ListFields():
        if descriptor.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _nested(part)
