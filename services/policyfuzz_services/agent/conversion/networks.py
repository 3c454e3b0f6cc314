"""Converts an actor in an ONNX or TorchScript file, with any encoders in front of it.

The TorchScript reader is imported late, since torch takes seconds to import.
"""

from pathlib import Path

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion import formats
from policyfuzz_services.agent.conversion.onnx_file import load_model, read_onnx
from policyfuzz_services.agent.conversion.onnx_stage import convert_onnx_encoder
from policyfuzz_services.agent.conversion.pipeline_builder import ConvertedStage, PipelineBuilder
from policyfuzz_services.agent.conversion.policy_source import EncoderSource, PolicySource
from policyfuzz_services.agent.conversion.target_environment import TargetEnvironment
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.notices.notice import Notice


def read_networks(
    path: Path,
    policy: PolicySource,
    trust_code: bool,
    target: TargetEnvironment | None,
    has_statistics: bool,
) -> tuple[Bundle, list[Notice]]:
    """Returns one bundle of the actor in `path` and the policy's encoders, with their notices.

    `has_statistics` says that normalisation statistics are named or recorded for the policy.
    """
    for file in (path, *(Path(encoder.source) for encoder in policy.encoders.values())):
        _check_format(file, trust_code)
    builder = PipelineBuilder(policy, target)
    for name, encoder in policy.encoders.items():
        builder.add_encoder(name, _convert_encoder(encoder, builder))
    if formats.detect_format(path) == formats.ONNX:
        return read_onnx(path, policy, target, has_statistics, builder)
    from policyfuzz_services.agent.conversion.torchscript import read_torchscript

    return read_torchscript(path, policy, target, has_statistics, builder)


def _check_format(path: Path, trust_code: bool) -> None:
    """Refuses a file that is neither ONNX nor trusted TorchScript."""
    file_format = formats.detect_format(path)
    if file_format not in (formats.ONNX, formats.TORCHSCRIPT):
        raise SetupError(f"An encoder is an ONNX or TorchScript file, which {path} is not.")
    if file_format == formats.TORCHSCRIPT and not trust_code:
        raise SetupError(
            f"{path} is {file_format}, which holds code; pass --trust-code if you trust the "
            "file. Or export the policy to ONNX, or load it in a Python function of your own."
        )


def _convert_encoder(encoder: EncoderSource, builder: PipelineBuilder) -> ConvertedStage:
    """Converts an encoder, which may read the observations and the encoders before it."""
    path = Path(encoder.source)
    if formats.detect_format(path) == formats.ONNX:
        return convert_onnx_encoder(path, load_model(path), encoder, builder)
    if encoder.onnx:
        raise SetupError(f"The key `onnx` is for an .onnx file, which {path} is not.")
    from policyfuzz_services.agent.conversion.torchscript import convert_torchscript_encoder

    return convert_torchscript_encoder(path, encoder, builder)
