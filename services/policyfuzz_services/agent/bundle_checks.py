"""Refuses a bundle or a scene from outside that would reach beyond its own bytes."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError, Message

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.runtime.code import CodeAccess
from policyfuzz_services.runtime.scenes import is_scene, unpack_scene


def vet_upload(data: bytes) -> None:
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
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _nested(part)
