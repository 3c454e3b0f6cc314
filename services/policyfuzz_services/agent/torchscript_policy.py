"""Loads TorchScript modules on the CPU, and runs those that could not be converted to ONNX."""

import io
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from policyfuzz_services.agent.bundle import INPUT_SHAPE, TORCHSCRIPT_FILE, Bundle
from policyfuzz_services.agent.graph_policy import NetworkSession
from policyfuzz_services.agent.pipeline import Argument, Signature
from policyfuzz_services.agent.pipeline_policy import PipelinePolicy
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.randomness import EpisodeNoise
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import OBSERVATION

_RESET_METHODS = ("reset_memory", "reset")
_GPU = r"(?:cuda|mps|xpu)(?::\d+)?"
# How the code in an archive names a GPU, and what stands in its place.
_CPU_REPLACEMENTS = {rf'"{_GPU}"': '"cpu"', r"\btorch\.cuda\(": "torch.cpu("}


# A module draws from torch's one generator, which all threads share.
_GENERATOR_LOCK = threading.Lock()


class TorchScriptPolicy:
    """A TorchScript policy that runs in torch, one episode at a time."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        has_pipeline = bundle.description.pipeline
        self._pipeline = PipelinePolicy(bundle, _ModulePerEpisode) if has_pipeline else None

    def open(self, start: PolicyStart) -> NetworkSession:
        """Checks the observation's size, and starts a session for a batch of episodes."""
        if self._pipeline:
            return self._pipeline.open(start)
        data = self._bundle.arrays[TORCHSCRIPT_FILE].tobytes()
        shape = tuple(self._bundle.arrays[INPUT_SHAPE].tolist())
        preprocessor = Preprocessor(start.spaces.observations[0], self._bundle, shape[-1:])
        fits = preprocessor.fits and preprocessor.statistics_fit
        if len(start.spaces.observations) > 1 or not fits:
            raise SetupError(
                f"The policy takes {shape[-1]} numbers, but the environment has "
                f"{start.spaces}; check the environment, and the policy's `frame_stack` and "
                "`statistics`."
            )
        network = _ModulePerEpisode(data, Signature(arguments=[Argument(shape=shape)]), start.seeds)
        return NetworkSession(self._bundle, {OBSERVATION: preprocessor}, start, network)


def replace_gpu_with_cpu(data: bytes) -> bytes:
    """Returns a TorchScript file in whose code every GPU device is replaced by the CPU.

    `map_location` moves only the tensors, and leaves the code as it is.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = dict(members)
    for name in (name for name in members if re.fullmatch(r"[^/]+/code/.*\.py", name)):
        for pattern, replacement in _CPU_REPLACEMENTS.items():
            changed[name] = re.sub(pattern.encode(), replacement.encode(), changed[name])
    if changed == members:
        return data
    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as archive:
        for name, content in changed.items():
            # A bare ZipInfo has a fixed date, so the same file always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content)
    return rewritten.getvalue()


def load_module(data: bytes) -> Any:
    """Loads a TorchScript module on the CPU, in the state in which an episode begins.

    `data` comes from `replace_gpu_with_cpu`. The module shares no state with any other.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.jit.load(io.BytesIO(data), "cpu").eval()
    _ = module.forward
    for _, owner, name in module_attributes(module):
        value = owner._c.getattr(name)
        if isinstance(value, torch.device | str) and re.fullmatch(_GPU, str(value)):
            setattr(owner, name, type(value)("cpu"))
    # The module may have been saved in the middle of an episode.
    for reset in (getattr(module, name) for name in _RESET_METHODS if hasattr(module, name)):
        if all(argument.has_default_value() for argument in reset.schema.arguments[1:]):
            with torch.no_grad():
                reset()
    return module


def module_attributes(module: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields the dotted path, owning submodule and name of each attribute but the parameters.

    `state_dict` would leave out the plain attributes.
    """
    for prefix, submodule in module.named_modules():
        dumped = submodule._c.dump_to_str(False, False, False).partition("attributes {")[2]
        names = re.findall(r"^    (\w+) = ", dumped.partition("\n  }")[0], re.MULTILINE)
        excluded = dict([*submodule.named_children(), *submodule.named_parameters(recurse=False)])
        for name in (name for name in names if name not in excluded and name != "_flat_weights"):
            yield f"{prefix}.{name}".lstrip("."), submodule, name


def error_cause(error: Exception) -> str:
    """Returns the cause of a torch error, without the code and graph printed before it."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".") if len(lines) > 1 else describe(error)


def call_module(module: Any, signature: Signature, values: torch.Tensor) -> torch.Tensor:
    """Calls a module on the flat values of all its arguments, and returns its flat output."""
    return select_output(call_arguments(module, signature, values), signature.output)


def call_arguments(module: Any, signature: Signature, values: torch.Tensor) -> Any:
    """Shares flat values among a module's arguments, and returns what the module returns."""
    arguments = signature.arguments
    pieces = map(torch.clone, values.split(signature.sizes)) if len(arguments) > 1 else [values]
    named: dict[str, Any] = {}
    for argument, piece in zip(arguments, pieces, strict=True):
        tensor = piece.reshape(argument.shape)
        tensor = tensor if argument.kind == "float" else tensor.round().long()
        named[argument.name] = int(tensor) if argument.kind == "int" else tensor
    return module(named[""]) if "" in named else module(**named)


def select_output(returned: Any, output: int | str | None) -> torch.Tensor:
    """Returns the flat tensor at a position or key of a module's result, or else its action.

    Some modules return a latent vector or an estimate after the action.
    """
    if output is not None:
        selected = returned[output]
    else:
        selected = returned[0] if isinstance(returned, tuple | list) else returned
        if isinstance(selected, dict):
            selected = selected.get("actions", selected.get("action"))
    if not isinstance(selected, torch.Tensor):
        raise TypeError(
            "it returns no tensor of actions" if output is None else "it returns no tensor"
        )
    return selected.flatten()


class _ModulePerEpisode:
    """Runs a separate copy of a module for each episode, seeded by that episode's case."""

    def __init__(self, data: bytes, signature: Signature, seeds: Array) -> None:
        self._data, self._signature, self._noise = data, signature, EpisodeNoise(seeds)
        self._modules: dict[int, Any] = {}

    def __call__(self, rows: Array, feeds: Arrays) -> Array:
        """Returns the action of each episode in `rows`."""
        inputs = torch.tensor(feeds[OBSERVATION], dtype=torch.float32)
        seeds = (self._noise.uniform(rows, 1)[:, 0] * 2**52).astype(np.int64)
        actions = []
        # The JIT would fuse operations after some calls, which changes their rounding.
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]), torch.no_grad(), unfused:
            for row, seed, observation in zip(rows.tolist(), seeds.tolist(), inputs, strict=True):
                torch.default_generator.manual_seed(seed)
                if row not in self._modules:
                    self._modules[row] = load_module(self._data)
                try:
                    output = call_module(self._modules[row], self._signature, observation.clone())
                except (RuntimeError, torch.jit.Error) as error:
                    raise RuntimeError(error_cause(error)) from error
                actions.append(output.numpy())
        return np.array(actions)
