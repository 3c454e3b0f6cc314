"""A TorchScript policy that could not be converted, and so runs in torch."""

import threading
from typing import Any

import numpy as np
import torch

from policyfuzz_services.agent import torchscript_module
from policyfuzz_services.agent.bundle import INPUT_SHAPE, TORCHSCRIPT_FILE, Bundle
from policyfuzz_services.agent.graph_policy import NetworkSession
from policyfuzz_services.agent.preprocessing import Preprocessor
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.policy_noise import Noise
from policyfuzz_services.domain.services import PolicyStart
from policyfuzz_services.domain.spaces import OBSERVATION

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
        self._data, self._shape, self._noise = data, shape, Noise(seeds)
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
                    self._modules[row] = torchscript_module.load(self._data)
                try:
                    returned = self._modules[row](seen.reshape(self._shape).clone())
                except (RuntimeError, torch.jit.Error) as error:
                    raise RuntimeError(torchscript_module.last_line(error)) from error
                actions.append(torchscript_module.action_in(returned).numpy())
        return np.array(actions)
