"""A TorchScript policy that could not be converted, and so runs in torch.

A TorchScript file as a module on the CPU, in the state in which an episode begins.
"""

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
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError, describe
from policyfuzz_services.domain.randomness import EpisodeNoise
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import OBSERVATION

_RESETS = ("reset_memory", "reset")
_GPU = r"(?:cuda|mps|xpu)(?::\d+)?"
# How the code in an archive names a GPU, and what stands in its place.
_IN_CODE = {rf'"{_GPU}"': '"cpu"', r"\btorch\.cuda\(": "torch.cpu("}


def on_cpu(data: bytes) -> bytes:
    """Returns the file with the CPU wherever its code names a GPU, which `map_location` leaves."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = dict(members)
    for name in (name for name in members if re.fullmatch(r"[^/]+/code/.*\.py", name)):
        for pattern, replacement in _IN_CODE.items():
            changed[name] = re.sub(pattern.encode(), replacement.encode(), changed[name])
    if changed == members:
        return data
    rewritten = io.BytesIO()
    with zipfile.ZipFile(rewritten, "w") as archive:
        for name, content in changed.items():
            # A bare ZipInfo has a fixed date, so the same file always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), content)
    return rewritten.getvalue()


def load(data: bytes) -> Any:
    """Returns a module that shares no state with any other. Takes the result of `on_cpu`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.jit.load(io.BytesIO(data), "cpu").eval()
    _ = module.forward
    for _, part, name in attributes(module):
        value = part._c.getattr(name)
        if isinstance(value, torch.device | str) and re.fullmatch(_GPU, str(value)):
            setattr(part, name, type(value)("cpu"))
    # It may have been saved in the middle of an episode.
    for reset in (getattr(module, name) for name in _RESETS if hasattr(module, name)):
        if all(argument.has_default_value() for argument in reset.schema.arguments[1:]):
            with torch.no_grad():
                reset()
    return module


def attributes(module: Any) -> Iterator[tuple[str, Any, str]]:
    """Yields the path, the owner and the name of each attribute but the parameters.

    `state_dict` would leave out the plain ones.
    """
    for prefix, part in module.named_modules():
        dumped = part._c.dump_to_str(False, False, False).partition("attributes {")[2]
        own = re.findall(r"^    (\w+) = ", dumped.partition("\n  }")[0], re.MULTILINE)
        parts = {
            name for name, _ in [*part.named_children(), *part.named_parameters(recurse=False)]
        }
        for name in (name for name in own if name not in parts and name != "_flat_weights"):
            yield f"{prefix}.{name}".lstrip("."), part, name


def last_line(error: Exception) -> str:
    """Returns an error's cause, without the code and the graph that torch puts before it."""
    lines = str(error).strip().splitlines()
    return lines[-1].rstrip(".") if len(lines) > 1 else describe(error)


def action_in(returned: Any) -> torch.Tensor:
    """Some modules return their latent vector or an estimate after the action."""
    action = returned[0] if isinstance(returned, tuple | list) else returned
    if isinstance(action, dict):
        action = action.get("actions", action.get("action"))
    if not isinstance(action, torch.Tensor):
        raise TypeError("it returns no tensor of actions")
    return action.flatten()


# A module draws from torch's one generator, which all threads share.
_GENERATOR = threading.Lock()


class TorchScriptPolicy:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._data = bundle.arrays[TORCHSCRIPT_FILE].tobytes()
        self._shape = tuple(bundle.arrays[INPUT_SHAPE].tolist())

    def open(self, start: PolicyStart) -> NetworkSession:
        preprocessor = Preprocessor(start.spaces.observations[0], self._bundle, self._shape[-1:])
        fits = preprocessor.fits and preprocessor.statistics_fit
        if len(start.spaces.observations) > 1 or not fits:
            raise SetupError(
                f"The policy takes {self._shape[-1]} numbers, but the environment has "
                f"{start.spaces}; check the environment, and the policy's `frame_stack` and "
                "`statistics`."
            )
        network = _Modules(self._data, self._shape, start.seeds)
        return NetworkSession(self._bundle, {OBSERVATION: preprocessor}, start, network)


class _Modules:
    """Each episode has its own module, and its case fixes any random numbers that it draws."""

    def __init__(self, data: bytes, shape: tuple[int, ...], seeds: Array) -> None:
        self._data, self._shape, self._noise = data, shape, EpisodeNoise(seeds)
        self._modules: dict[int, Any] = {}

    def __call__(self, rows: Array, feeds: Arrays) -> Array:
        observations = torch.tensor(feeds[OBSERVATION], dtype=torch.float32)
        seeds = (self._noise.uniform(rows, 1)[:, 0] * 2**52).astype(np.int64)
        actions = []
        # The JIT would fuse operations after some calls, which changes their rounding.
        unfused = torch.jit.optimized_execution(False)  # type: ignore[attr-defined]
        with _GENERATOR, torch.random.fork_rng(devices=[]), torch.no_grad(), unfused:
            for row, seed, seen in zip(rows.tolist(), seeds.tolist(), observations, strict=True):
                torch.default_generator.manual_seed(seed)
                if row not in self._modules:
                    self._modules[row] = load(self._data)
                try:
                    returned = self._modules[row](seen.reshape(self._shape).clone())
                except (RuntimeError, torch.jit.Error) as error:
                    raise RuntimeError(last_line(error)) from error
                actions.append(action_in(returned).numpy())
        return np.array(actions)
